"""A task that is only an entry in TASKS is evaluated, gated and reported like the others."""

import json
import subprocess
import sys
from pathlib import Path

import pytest

from tests.support import CHECKOUT
from tests.support.channels import draw_lights
from tests.support.colours import Runs, draw
from tests.support.image_sets import prepared
from trainer.data.dataset import Dataset
from trainer.errors import CorruptDataError
from trainer.tasks.metric import Metric
from trainer.tasks.single_label.scores import ClassScores
from trainer.tasks.single_label.task import SingleLabel
from trainer.tasks.task import TASKS

ERROR_RATE = Metric("error rate", higher_is_better=False)


class ErrorScores(ClassScores):
    @property
    def standing(self):
        usual = super().standing
        low, high = usual.interval
        return usual._replace(metric=ERROR_RATE, value=1 - usual.value, interval=(1 - high, 1 - low))

    def values(self, metric, resamples):
        return 1 - resamples.mean(self.correct)

    def compare(self, *arguments):
        usual = super().compare(*arguments)
        errors = {"accuracy": 1 - usual.accuracy, "champion_accuracy": 1 - usual.champion_accuracy}
        return usual.model_copy(update=errors)


class ErrorRate(SingleLabel):
    name, metric, metrics = "error_rate", ERROR_RATE, (ERROR_RATE,)

    def cached_scores(self, *arguments):
        return ErrorScores(**vars(super().cached_scores(*arguments)))


def rewrite_manifest(dataset, change):
    file = Path(dataset.location, "manifest.json")
    file.write_text(json.dumps(change(json.loads(file.read_text()))))


def test_the_gate_follows_a_third_tasks_metric_where_lower_is_better(tmp_path, monkeypatch):
    runs, model = Runs(tmp_path / "out", draw(tmp_path / "images")), {"task": ErrorRate.name}
    rewrite_manifest(runs.dataset, lambda fields: fields | model)
    with pytest.raises(CorruptDataError, match="task"):
        Dataset.open(runs.dataset.location)

    monkeypatch.setitem(TASKS, ErrorRate.name, ErrorRate())
    assert runs.run(["blue"], model).outcome == "promoted"
    better = runs.run([], model)
    assert better.outcome == "promoted" and runs.metrics.metadata["gain_over_champion"] == 0.25
    assert "error rate 0.00% against the champion&#39;s 25.00%" in Path(better.report).read_text()
    worse = runs.run(["red"], model)
    assert worse.outcome == "rejected"
    assert any(reason.startswith("Worse than the champion: error rate 25.00%") for reason in worse.reasons)


@pytest.mark.parametrize("task", ["single_label", "multi_label"])
def test_a_manifest_names_its_task_and_one_without_the_field_opens_alike(tmp_path, task):
    data = draw_lights(tmp_path / "lights", 32)[0] if task == "multi_label" else draw(tmp_path / "images")
    dataset = prepared(data, tmp_path / "out").dataset
    assert json.loads(Path(dataset.location, "manifest.json").read_text())["task"] == task
    rewrite_manifest(dataset, lambda fields: {name: fields[name] for name in fields.keys() - {"task"}})
    assert Dataset.open(dataset.location).task is TASKS[task]


def test_the_table_of_tasks_loads_without_torch():
    program = "import sys, trainer.tasks.task; print('torch' in sys.modules)"
    assert subprocess.check_output([sys.executable, "-c", program], cwd=CHECKOUT, text=True) == "False\n"
