"""The metrics that a user may choose: their values, their tests, and what they decide."""

import numpy as np
import pytest
import scipy.stats
import torch
from click.testing import CliRunner
from sklearn import metrics as sklearn

import shardline
from components.evaluation.gate import decide
from pipelines.api.results import Run
from pipelines.cli.main import shardline as cli
from pipelines.cli.printing import run_summary
from tests.support.colours import Runs, draw
from tests.support.metric_simulation import CASES, drawn, passes_equal_model, scored
from tests.support.report_text import text_of
from tests.support.scoring import judged, marked, one_each
from trainer.errors import InputError
from trainer.settings import Settings, parse_settings
from trainer.tasks.metric import COST
from trainer.tasks.metric_choice import chosen_metric
from trainer.tasks.single_label.decoding import log_probabilities
from trainer.tasks.statistics import StudentT
from trainer.tasks.task import TASKS
from trainer.training.history import History
from trainer.workspace.model_folder import Epoch

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")


def recall_at_precision(truth, scores):
    precision, recall, _ = sklearn.precision_recall_curve(truth, scores)
    return recall[precision >= 0.6].max()


RANKING = {
    "auroc": sklearn.roc_auc_score,
    "average_precision": sklearn.average_precision_score,
    "recall_at_precision:0.6": recall_at_precision,
}


def value(*arguments, **settings):
    return judged(*scored(*arguments, **settings)).standing.value


@pytest.mark.parametrize("seed", range(8))
def test_single_label_metrics_agree_with_scikit_learn(seed):
    random = np.random.default_rng(seed)
    labels = random.choice(5, 60, p=[0.5, 0.3, 0.15, 0.05, 0])  # the last class has no image
    logits = (np.eye(5)[labels] + random.normal(size=(12, 5))[random.integers(0, 12, 60)]).astype(
        "f4"
    )  # ties
    targets, predicted, logs = one_each(labels, 5), logits.argmax(axis=1), log_probabilities(logits, [])
    expected = {
        "accuracy": sklearn.accuracy_score(labels, predicted),
        "balanced_accuracy": sklearn.balanced_accuracy_score(labels, predicted),
        "macro_f1": sklearn.f1_score(labels, predicted, average="macro"),
    }
    for key, theirs in RANKING.items():
        expected[key] = np.mean([theirs(labels == id_, logs[:, id_]) for id_ in np.unique(labels)])
        assert value("single_label", key, logits, targets, positive_class="1") == pytest.approx(
            theirs(labels == 1, logs[:, 1])
        )
    assert {key: value("single_label", key, logits, targets) for key in expected} == pytest.approx(expected)


@pytest.mark.parametrize("seed", range(8))
def test_multi_label_metrics_agree_with_scikit_learn(seed):
    random = np.random.default_rng(seed)
    marks = random.random((60, 4)) < [0.5, 0.3, 0.2, 0]
    logits = (2 * marks + random.integers(-2, 2, marks.shape) - 0.5).astype("f4")
    expected = {
        "exact_match": sklearn.accuracy_score(marks, logits > 0),
        "macro_f1": sklearn.f1_score(marks, logits > 0, average="macro"),
        "micro_f1": sklearn.f1_score(marks, logits > 0, average="micro"),
    }
    expected |= {key: np.mean(list(map(theirs, marks.T[:3], logits.T))) for key, theirs in RANKING.items()}
    assert {key: value("multi_label", key, logits, marked(marks)) for key in expected} == pytest.approx(
        expected
    )


def test_of_two_classes_the_rarer_is_looked_for_and_very_sure_scores_keep_their_order():
    labels, logits = (
        np.array([0, 0, 0, 1, 0, 1]),
        np.array([[0, level] for level in (-90, -80, 50, 60, 70, 80)], "f4"),
    )
    scores, metric = scored("single_label", "average_precision", logits, one_each(labels, 2))
    assert (metric.title, judged(scores, metric).standing.value) == (
        "average precision of '1'",
        pytest.approx(5 / 6),
    )


@pytest.mark.parametrize(("task", "key"), [case for case in CASES if case[1] != "cost"])
def test_training_validates_by_the_metric_that_the_gate_tests(task, key):
    random = np.random.default_rng(0)
    targets = drawn(task, random, 300)
    logits = (3 * targets.labels.marks(3) - 1.5 + random.normal(size=(300, 3))).astype("f4")
    scores, metric = scored(task, key, logits, targets)
    objective = TASKS[task].objective(targets, Settings(), torch.device("cpu"), metric)
    batches = zip(torch.tensor(logits).split(64), torch.tensor(targets.stored).split(64), strict=True)
    tally = sum(
        (objective.tally(some, objective.targets(labels)) for some, labels in batches),
        objective.blank_tally(),
    )
    assert objective.figures(tally, 300)[0] == pytest.approx(judged(scores, metric).standing.value, abs=0.015)


def test_an_undefined_metric_promotes_nothing_and_says_why():
    model = judged(*scored("single_label", "auroc", np.zeros((20, 2)), one_each(np.zeros(20, int), 2)))
    (check,) = decide(model, None, np.zeros(0, bool), Settings()).checks
    assert not check.passed and check.reason.startswith(
        "AUROC is undefined on the test images, which are only of '0'"
    )
    assert model.metrics().metric.model_dump(include={"value", "interval"}) == {
        "value": None,
        "interval": None,
    }


def test_an_undefined_metric_is_no_score_anywhere(tmp_path):
    draw("images/train", ["red", "green"])
    draw("images/test", ["red"], seed=1)
    runs = Runs(tmp_path / "out", tmp_path / "images")
    record = runs.run(metric="auroc")
    assert record.result()["metrics"]["metric"]["value"] is record.leaks.accuracy_without is None
    assert "auroc" not in runs.metrics.metadata and "undefinedAUROC on 25" in text_of(record.report)
    assert shardline.list_runs(runs.root).runs[0].test_value is None
    shardline.promote_model(run=record.run_id, out=runs.root)
    evaluate = ["evaluate", record.model, "images/test", "--trust-code", "--set", "metric=auroc"]
    assert "AUROC undefined on 25 images" in CliRunner().invoke(cli, evaluate).output
    assert "AUROC     undefined on 25" in run_summary(Run.model_validate(record.result()))


def test_min_accuracy_is_held_against_the_mean_over_all_labels():
    marks = np.random.default_rng(0).random((200, 2)) < 0.5
    logits = np.column_stack([marks[:, 0], ~marks[:, 1]]).astype("f4")  # one is always right, and one never
    model = judged(*scored("multi_label", "auto", logits, marked(marks), positive_class="0"))
    assert (model.figure.title, model.figure.value) == ("average precision of '0'", 1)
    floor = decide(model, None, np.zeros(0, bool), Settings(min_accuracy=0.9)).checks[0]
    assert not floor.passed and floor.reason.startswith("Mean average precision is 7")


def test_the_epoch_with_the_lowest_cost_is_the_best():
    history = History(torch.device("cpu"), COST)
    history.epochs = [
        Epoch(epoch=n, loss=1, validation_accuracy=cost) for n, cost in enumerate((3.0, 1.5, 2.0), 1)
    ]
    assert history.best.epoch == 2


@pytest.mark.parametrize(("task", "key"), CASES)
def test_an_equal_model_seldom_passes_where_groups_err_together(task, key):
    # Taking these images as independent would pass about one in four.
    assert sum(passes_equal_model(task, key, seed, 200, 10) for seed in range(40, 80)) <= 5


@pytest.mark.parametrize(("task", "key"), CASES)
def test_a_much_better_model_is_clearly_better_and_groups_widen_its_interval(task, key):
    random, groups = np.random.default_rng(0), np.arange(600) // 10
    targets = drawn(task, random, 60)
    targets = targets._replace(stored=targets.stored[groups])
    signal, noise = 2 * targets.labels.marks(3) - 1, random.normal(size=(60, 3))[groups]
    (model, metric), (champion, _) = (
        scored(task, key, gap * signal + 2 * noise, targets) for gap in (2.5, 0.3)
    )
    comparison = judged(model, metric).compare(champion, np.zeros(600, bool), frozenset(), Settings())
    assert (
        0
        < comparison.lower
        < metric.gain(comparison.accuracy, comparison.champion_accuracy)
        < comparison.upper
    )
    assert judged(model, metric).baseline(0.95).beaten
    assert (
        not judged(scored(task, key, random.normal(size=(600, 3)), targets)[0], metric).baseline(0.95).beaten
    )
    if not key.startswith("recall"):  # which is zero for so weak a model
        alone, grouped = (np.ptp(judged(champion, metric, of).standing.interval) for of in (None, groups))
        assert grouped > 1.5 * alone


@pytest.mark.parametrize("freedom", [1, 2, 7, 255])
def test_students_t_agrees_with_scipy(freedom):
    assert StudentT(freedom).quantile(0.975) == pytest.approx(scipy.stats.t.ppf(0.975, freedom), rel=1e-3)
    assert StudentT(freedom).cdf(-1.3) == pytest.approx(scipy.stats.t.cdf(-1.3, freedom), rel=1e-3)


@pytest.mark.parametrize(
    ("task", "settings", "says"),
    [
        (
            "multi_label",
            {"metric": "Balanced Accuracy"},
            "metric=balanced_accuracy does not suit task=multi_label",
        ),
        ("single_label", {"metric": "aurok"}, "auroc"),
        ("single_label", {"metric": "cost"}, "Name it with the setting costs"),
        ("single_label", {"metric": "auroc:0.9"}, "only recall_at_precision takes"),
        ("single_label", {"metric": "recall_at_precision:90"}, "Setting metric cannot be"),
        ("single_label", {"metric": "auroc", "positive_class": "cats"}, "no class of this data.*'cat'"),
        ("single_label", {"positive_class": "cat"}, "accuracy does not"),
        ("multi_label", {"costs": "costs.csv"}, "costs needs one class for each image"),
    ],
)
def test_a_metric_that_does_not_suit_is_refused(task, settings, says):
    with pytest.raises(InputError, match=says):
        chosen_metric(TASKS[task], parse_settings(settings), ["cat", "dog"])


def test_the_gate_and_the_record_go_by_the_chosen_metric(tmp_path):
    runs = Runs(tmp_path / "out", draw(tmp_path / "images"))
    first = runs.run(["blue"], metric="macro_f1", min_accuracy=0.7)
    assert first.outcome == "promoted" and first.metrics.headline.value == first.metrics.macro_f1 < 0.7
    assert "Accuracy is 75.00% on 40 test images, which meets min_accuracy=0.7" in " ".join(first.reasons)
    tied = runs.run([], metric="auroc")  # the champion never answers blue, but it ranks blue images first
    assert tied.reasons[0].startswith("Tied with the champion, which stays: AUROC 100.00%")
    assert (tied.result()["metrics"]["metric"]["name"], runs.metrics.metadata["auroc"]) == ("AUROC", 1)
    assert runs.run([], metric="macro_f1").outcome == "promoted"
    assert (
        runs.run(["red"], metric="balanced_accuracy")
        .reasons[0]
        .startswith("Worse than the champion: balanced accuracy 75.00%")
    )
