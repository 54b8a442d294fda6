"""What a run does not pay for: torch in a step that runs no network, and answers that it already has."""

import csv
import os
import re
from pathlib import Path

import pytest

from components.evaluation import calibrating
from components.evaluation.prediction_cache import cache_folder, scores_of
from pipelines.local import runner
from tests.support.colours import FOUR, Runs, draw, outputs_of, write_model
from trainer.prediction import classifier
from trainer.tasks.metric import ACCURACY
from trainer.workspace.model_folder import ModelFolder

# Python runs this at the start of every process of the run.
WITNESS = """
import os, sys

def note(what):
    words = sys.orig_argv
    who = words[words.index("--function_to_execute") + 1] if "--function_to_execute" in words else words[2]
    with open(os.path.join(os.path.dirname(__file__), "seen"), "a") as file:
        print(what, repr(who), file=file)

class Witness:
    def find_spec(self, name, path, target=None):
        if name == "torch" or name.startswith("timm."):
            note("imported")

note("started")
sys.meta_path.insert(0, Witness())
"""


def test_only_steps_that_run_a_network_import_torch_or_timm(cold, shapes, tmp_path, monkeypatch):
    Path("sitecustomize.py").write_text(WITNESS)
    monkeypatch.setenv("PYTHONPATH", str(tmp_path), prepend=os.pathsep)
    typed = {"model": "resnet10t", "pretrained": False, "image_size": 32, "epochs": 1, "hardware": "cpu"}
    typed["min_accuracy"] = 1

    def run(**changes):
        Path("seen").write_text("")
        result = runner.run_pipeline(str(shapes), "out", typed | changes)
        seen = Path("seen").read_text()
        return result, *(set(re.findall(rf"{what} '(.*)'", seen)) for what in ("started", "imported"))

    first, started, imported = run()
    assert {"plan", "prepare", "evaluate"} <= imported  # plan asks timm about a named model
    assert "convert" not in started
    assert {"register", "result", "pipelines.local.job_launcher"} <= started - imported

    again, started, imported = run(target_precision=0.5)
    assert (first["outcome"], again["outcome"], again["metrics"]) == (
        "rejected",
        "rejected",
        first["metrics"],
    )
    assert "evaluate" in started and "trainer.task" not in started
    assert imported == {"plan"}


@pytest.fixture
def runs(tmp_path):
    return Runs(tmp_path / "out", draw(tmp_path / "images"))


@pytest.mark.parametrize("calibrated_on", [3, 5000])
def test_one_network_sees_each_held_out_image_once(runs, monkeypatch, calibrated_on):
    seen, logits = [], classifier.Classifier.logits
    monkeypatch.setattr(
        classifier.Classifier,
        "logits",
        lambda self, images: seen.extend([self] * len(images)) or logits(self, images),
    )
    monkeypatch.setattr(calibrating, "MOST_IMAGES", calibrated_on)
    record = runs.run(["red"], min_accuracy=0.99)
    assert (len(set(seen)), len(seen)) == (1, 100)  # calibrating samples all of so small a train split
    rows = list(csv.DictReader(Path(record.predictions).read_text().splitlines()))
    assert len(rows) == 100 - runs.dataset.count("train")
    assert all((row["predicted"] == row["label"]) == (row["label"] != "red") for row in rows)


def test_answers_are_reused_only_for_the_same_model_images_and_code(runs, tmp_path, monkeypatch):
    loaded, load = [], classifier.Classifier
    monkeypatch.setattr(
        classifier, "Classifier", lambda location, **more: loaded.append(location) or load(location, **more)
    )
    plan, model = runs.training("run"), ModelFolder.open(write_model(tmp_path / "a", FOUR, blind=["red"]))

    def ran_the_network(plan=plan, model=model, split="test"):
        loaded.clear()
        scores_of(plan, outputs_of(plan, model, runs.dataset), split, ACCURACY)
        return bool(loaded)

    fresh, stored = (
        vars(scores_of(plan, outputs_of(plan, model, runs.dataset), "test", ACCURACY)) for _ in range(2)
    )
    assert len(loaded) == 1
    for name in fresh.keys() - {"repeats", "classes", "known", "table", "columns"}:
        assert (fresh[name].dtype, fresh[name].tolist()) == (stored[name].dtype, stored[name].tolist())
    assert (fresh["classes"], fresh["known"]) == (stored["classes"], stored["known"])

    [file] = Path(cache_folder(plan.workspace)).glob("*/*")
    file.write_text("{")
    assert [ran_the_network(), ran_the_network()] == [True, False]
    assert ran_the_network(split="validation")
    other_rules = ModelFolder.open(write_model(tmp_path / "b", FOUR, blind=["red"], untrained=["blue"]))
    assert other_rules.weights_sha256 == model.weights_sha256
    assert ran_the_network(model=other_rules)
    assert [ran_the_network(), ran_the_network(plan.model_copy(update={"code_version": "newer"}))] == [
        True,
        True,
    ]
    assert ran_the_network()
    draw(runs.data, seed=1)
    runs.prepare()
    assert ran_the_network()
