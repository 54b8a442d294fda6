import json
import re
import shutil
from html.parser import HTMLParser
from pathlib import Path

import numpy as np
import pytest
from click.testing import CliRunner
from hypothesis import given
from hypothesis import strategies as st
from sklearn import metrics as sklearn

from components.records.run_record import Evaluation
from pipelines.cli.main import shardline as cli
from tests.support import colours, refusal, shardline
from tests.support.colours import FOUR, TRAINING, Runs, draw, write_model
from tests.support.scoring import evaluate_model
from trainer.errors import InputError
from trainer.tasks.metrics import small_confusion
from trainer.tasks.single_label.decoding import log_probabilities
from trainer.tasks.single_label.scores import ClassScores
from trainer.workspace import EVALUATION
from trainer.workspace.model_folder import Epoch


@pytest.fixture
def runs(tmp_path):
    return Runs(tmp_path / "out", draw(tmp_path / "images"))


@given(st.lists(st.tuples(st.integers(0, 6), st.integers(0, 6)), min_size=1, max_size=60), st.integers(1, 8))
def test_metrics_agree_with_scikit_learn(pairs, most_classes):
    labels, predicted = np.array(pairs).T
    classes, ones = list("abcdefg"), np.ones(len(labels))
    metrics = ClassScores(classes, labels, predicted, ones, ones, ones > 0, frozenset(classes)).metrics()
    assert metrics.accuracy == pytest.approx(sklearn.accuracy_score(labels, predicted))
    assert metrics.macro_f1 == pytest.approx(sklearn.f1_score(labels, predicted, average="macro"))
    expected = sklearn.precision_recall_fscore_support(labels, predicted, labels=range(7), zero_division=0)
    ours = [(of.precision, of.recall, of.f1, of.count) for of in metrics.per_class.values()]
    np.testing.assert_allclose(ours, np.transpose(expected))
    assert (
        small_confusion(metrics, 7)[1]
        == sklearn.confusion_matrix(labels, predicted, labels=range(7)).tolist()
    )
    names, rows = small_confusion(metrics, most_classes)
    assert len(names) == len(rows) <= most_classes + 1
    assert np.sum(rows) == len(labels)


def test_top_five_and_log_loss_agree_with_scikit_learn(runs, tmp_path):
    from trainer.data.loader import batches
    from trainer.prediction.classifier import Classifier

    classes = ["yellow", "cyan", "red", "black", "blue", "green", "night"]  # other ids than the dataset's
    model = write_model(tmp_path / "model", classes, blind=["blue"], preprocessing={"resize": "opencv"})
    images, labels = next(batches(runs.dataset.location, "test", batch_size=500, image_size=16, workers=0))
    outputs = log_probabilities(Classifier(model).logits(images).numpy(), [])
    truth = [classes.index(runs.dataset.classes[label]) for label in labels]
    metrics = evaluate_model(model, runs.dataset.location)
    assert metrics.accuracy == sklearn.accuracy_score(truth, outputs.argmax(axis=1)) < 1
    assert metrics.top5_accuracy == sklearn.top_k_accuracy_score(truth, outputs, k=5, labels=range(7)) < 1
    expected = sklearn.log_loss(truth, np.maximum(np.exp(outputs), 1e-15), labels=range(7))
    assert metrics.log_loss == pytest.approx(expected)


def test_the_command_scores_every_test_image(runs, tmp_path):
    result = shardline(
        "evaluate",
        write_model(tmp_path / "model", FOUR, blind=["blue"]),
        runs.dataset.location,
        "--trust-code",
    )
    blue = result["per_class"]["blue"]
    assert result["count"] == runs.dataset.count("test")
    assert result["accuracy"] == pytest.approx(1 - blue["count"] / result["count"])
    assert (blue["recall"], result["per_class"]["yellow"]["recall"], result["top5_accuracy"]) == (0, 1, None)


@pytest.mark.parametrize("name", ["evaluate", "predict", "predict CSV", "promote"])
def test_what_a_models_own_code_prints_stays_out_of_a_commands_result(runs, monkeypatch, name):
    monkeypatch.setattr(colours, "CODE", colours.CODE.replace("    return", "    print('Built')\n    return"))
    rejected = runs.run(["red"], min_accuracy=0.99)
    shutil.rmtree(rejected.export)  # which would run none of its code
    arguments, start = {
        "evaluate": (["evaluate", rejected.model, rejected.dataset, "--json"], "{"),
        "predict": (["predict", rejected.model, runs.data, "--json"], "{"),
        "predict CSV": (["predict", rejected.model, runs.data], "path,"),
        "promote": (["models", "promote", "--run", rejected.run_id, "--out", runs.root, "--json"], "{"),
    }[name]
    done = CliRunner().invoke(cli, arguments, catch_exceptions=False)
    assert done.stdout.startswith(start) and "Built" in done.stderr


def test_a_model_without_its_completion_marker_is_refused(runs, tmp_path):
    model = write_model(tmp_path / "model", FOUR)
    Path(model, "complete.json").unlink()
    assert "no completion marker" in refusal("evaluate", model, runs.dataset.location)

    from components.run.evaluate import evaluate_run

    with pytest.raises(InputError, match="no completion marker"):
        evaluate_run(runs.training("unfinished"), None, None)


def test_classes_that_the_model_lacks_count_as_wrong(runs, tmp_path, capsys):
    metrics = evaluate_model(write_model(tmp_path / "a", FOUR, untrained=["red"]), runs.dataset.location)
    assert (metrics.per_class["red"].recall, metrics.per_class["blue"].recall) == (0, 1)
    assert "does not know 1 of the dataset's classes, such as 'red'" in capsys.readouterr().err
    with pytest.raises(InputError, match="share no class"):
        evaluate_model(write_model(tmp_path / "b", ["cat", "dog"]), runs.dataset.location)


def test_the_step_fills_the_pipelines_artifacts(runs):
    runs.evaluated()
    assert runs.metrics.metadata["accuracy"] == runs.metrics.metadata["recall/red"] == 1
    matrix = runs.confusion.metadata["confusionMatrix"]
    assert [spec["displayName"] for spec in matrix["annotationSpecs"]] == runs.dataset.classes
    counts = np.bincount(runs.dataset.index("test")["label"])
    assert [row["row"] for row in matrix["rows"]] == np.diag(counts).tolist()


def test_the_champion_is_scored_again_on_todays_images_in_its_own_way(runs, tmp_path):
    own_way = {"image_size": 20, "shorter_side": 300, "mean": (3, -3, 0), "std": (0.1, 1, 2)}
    first = runs.run(model={"classes": FOUR[::-1], "preprocessing": own_way})
    draw(tmp_path / "images", seed=1)
    runs.prepare()
    verdict = Evaluation.load(runs.evaluated(["red"]).file(EVALUATION)).verdict
    assert verdict.comparison.count == runs.dataset.count("test") > first.metrics.count
    assert verdict.comparison.champion_accuracy == 1


def test_nan_is_rejected_and_reaches_no_metadata(runs):
    diverged = TRAINING.model_copy(update={"epochs": [Epoch(epoch=1, loss=3.0)]})
    record = runs.run(model={"broken": True, "training": diverged})
    assert (record.outcome, record.version) == ("rejected", None)
    assert record.metrics.unanswered == record.metrics.count
    json.dumps([runs.metrics.metadata, runs.confusion.metadata, record.result()], allow_nan=False)


def test_a_thousand_classes_fit_vertexs_limit_and_one_page(runs):
    classes = [*FOUR, *(f"{'🦋' * 100}{number}" for number in range(996))]
    plan = runs.evaluated(["red"], {"classes": classes})
    assert len(json.dumps([runs.metrics.metadata, runs.confusion.metadata], indent=2)) < 131_072 / 2
    assert len(Evaluation.load(plan.file(EVALUATION)).metrics.per_class) == 1000
    unfolded = re.sub(r"<details>.*</details>", "", Path(plan.file("report.html")).read_text(), flags=re.S)
    assert unfolded.count("<tr>") < 70


class Page(HTMLParser):
    def __init__(self, location):
        super().__init__()
        self.tags, self.text = [], ""
        self.feed(Path(location).read_text())

    def handle_starttag(self, tag, attributes):
        self.tags.append((tag, dict(attributes)))

    def handle_data(self, data):
        self.text += data


def test_the_report_explains_a_rejection_and_stands_alone(runs, tmp_path):
    name = '<script>alert("x")<b> & {{ co }}'
    draw(tmp_path / "more", ["cyan"])
    (tmp_path / "more/cyan").rename(tmp_path / "images" / name)
    runs.prepare()
    runs.run(max_class_drop=1)
    record = runs.run(["blue"])
    page = Page(record.report)
    for expected in (
        "Rejected by the gate",
        *record.reasons,
        name,
        "1,234",
        "1.50",
        "2 restarts",
        "-100.0",
    ):
        assert expected in page.text
    tags = [tag for tag, _ in page.tags]
    assert ("script" in tags, tags.count("polyline"), tags.count("img")) == (False, 6, 32)
    links = [value for _, of in page.tags for key, value in of.items() if key in ("src", "href")]
    files = [Path(record.report).parent / link for link in links if not link.startswith("data:image/jpeg")]
    assert [str(file.resolve()) for file in files] == [record.data_report, record.review, record.predictions]
    assert page.text.index("What to try next") < page.text.index("images a second")


@given(st.lists(st.floats(0, 1e6), max_size=700))
def test_any_curve_stays_inside_its_chart(losses):
    from components.reports import charts

    epochs = [Epoch(epoch=number, loss=loss) for number, loss in enumerate(losses, 1)]
    chart = charts.by_epoch("Loss", epochs, {"training": "loss"}, "{:g}")
    assert (chart is None) == (not losses)
    for x, y in chart.curves["training"] if chart else []:
        assert charts.LEFT <= x <= charts.RIGHT and charts.TOP <= y <= charts.BOTTOM
