"""What model=auto tried decides whether a run is the last word. The steps run in this process."""

import functools
from pathlib import Path

import numpy as np
import pytest
from kfp import dsl

from components.records.run_plan import RunPlan
from components.run import evaluate
from components.run.prepare import prepare_run
from components.run.register import register_run
from components.run.runtime import start_run
from components.template_config import TemplateConfig
from pipelines import graph
from tests.support.backbones import plant_weights, tiny_backbone
from tests.support.colours import draw
from tests.support.training import job_for, run
from trainer.errors import InputError
from trainer.prediction.calibration import Threshold
from trainer.typed_text import format_overrides
from trainer.workspace.model_folder import is_complete

WORKSPACE = "out/image-classifier"
EVERY_KIND = ["layer", "mobilenetv3_large_100", "ensemble"]


@pytest.fixture(autouse=True)
def _images():
    draw("images", per_class=30)


def planned(fields=None, **typed):
    """As the template starts it: the form sends its defaults."""
    inputs = graph.image_classifier(TemplateConfig()).pipeline_spec.root.input_definitions.parameters
    form = {name: int(inputs[name].default_value.number_value) for name in ("epochs", "image_size")}
    overrides = format_overrides({"hardware": "cpu", "workers": 0} | typed)
    run_id = f"run-{len(list(Path(WORKSPACE).glob('runs/*')))}"
    arguments = "images", "out", overrides, "{}", False, run_id, "", "", ""
    changed, folder, *_ = start_run(*arguments, **form | (fields or {}))
    return RunPlan.of_run(folder) if changed else None


def whole_run(**typed):
    """None when the plan step ends it."""
    if (plan := planned(**{"image_size": 32} | typed)) is None:
        return None
    prepare_run(plan)
    if not is_complete(plan.job().model):
        run(plan.job())
    evaluate.evaluate_run(plan, dsl.Metrics(), dsl.ClassificationMetrics())
    return register_run(plan)


def kinds(record):
    return [tried.name.split()[0] for tried in record.training.candidates]


def test_a_larger_budget_gets_the_larger_search_and_a_smaller_one_keeps_it():
    plant_weights(WORKSPACE)
    search = functools.partial(whole_run, embedding_model=tiny_backbone("backbone"))
    small = search(max_hours=1e-6)
    assert (kinds(small), search(max_hours=1e-6)) == (["layer"], None)
    large = search()
    assert kinds(large) == EVERY_KIND and large.model != small.model
    assert (search(), search(max_hours=1e-6)) == (None, None)


def test_a_run_that_lost_a_candidate_is_repeated_once_its_weights_can_be_had():
    search = functools.partial(whole_run, embedding_model=tiny_backbone("backbone"))
    assert (kinds(search()), search()) == (["layer"], None)
    plant_weights(WORKSPACE)
    assert (kinds(search()), search()) == (EVERY_KIND, None)


def test_a_backbone_that_was_named_is_not_done_without(dataset):
    plant_weights("out")
    with pytest.raises(InputError, match="Could not fetch embedding_model=someone/backbone"):
        job_for(dataset, model="auto", code="none", embedding_model="someone/backbone")


def test_what_a_passing_fault_cost_a_run_is_made_up_by_the_next(monkeypatch):
    def out_of_memory(*_):
        raise MemoryError

    search = functools.partial(whole_run, embedding_model=tiny_backbone("backbone"), max_hours=1e-6)
    with monkeypatch.context() as patch:
        patch.setattr(evaluate, "ensure_export", out_of_memory)
        assert (search().outcome, search().export) == ("promoted", "")
    again = search()
    assert (again.outcome, Path(again.export, "model.onnx").exists(), search()) == ("unchanged", True, None)


def test_a_lasting_fault_does_not_start_the_machines_for_ever(monkeypatch):
    monkeypatch.setattr(evaluate, "ensure_export", lambda *_: np.empty(1 << 50))
    search = functools.partial(whole_run, embedding_model=tiny_backbone("backbone"), max_hours=1e-6)
    assert [search() is None for _ in range(5)] == [False] * 4 + [True]


def test_a_named_model_gets_its_audit_when_the_hub_is_back_and_then_starts_warm(monkeypatch):
    plant_weights(WORKSPACE, "test_resnet")
    named = functools.partial(whole_run, model="test_resnet", epochs=3, warm_start=True)
    first = named()
    assert (first.outcome, "could not be judged" in first.audit, named()) == ("promoted", True, None)
    folder = tiny_backbone("published")
    monkeypatch.setattr("huggingface_hub.hf_hub_download", lambda name, file: f"{folder}/{file}")
    again = named()
    assert (again.model, "could not be judged" in again.audit, named()) == (first.model, False, None)
    draw("images", per_class=5, seed=1)
    assert named().model != first.model


def test_a_file_that_was_away_for_one_run_is_taken_by_the_next():
    typed = {"embedding_model": tiny_backbone("backbone"), "max_hours": 1e-6, "image_size": 32}
    Path("elsewhere").mkdir()
    Path("images/red/0-0.png").rename("elsewhere/kept.png")
    Path("images/red/linked.png").symlink_to(Path("elsewhere/kept.png").absolute())
    plan = planned(**typed)
    Path("elsewhere").rename("unmounted")  # its file keeps its stamp
    prepare_run(plan)
    run(plan.job())
    evaluate.evaluate_run(plan, dsl.Metrics(), dsl.ClassificationMetrics())
    assert any("Left out 1 unreadable" in warning for warning in register_run(plan).warnings)
    Path("unmounted").rename("elsewhere")
    again = planned(**typed)
    assert again and again.signature == plan.signature


@pytest.mark.parametrize(
    ("fields", "typed", "tuned"),
    [
        ({}, {}, (128, 3)),
        ({"epochs": 10}, {}, (128, 10)),
        ({}, {"epochs": 10, "image_size": 224}, (224, 10)),
    ],
)
def test_a_setting_that_is_typed_at_its_default_is_used(monkeypatch, fields, typed, tuned):
    monkeypatch.setattr("trainer.host.machine.cpu_count", lambda: 2)
    plant_weights(WORKSPACE)
    prepare_run(plan := planned(fields, max_hours=0.001, **typed))
    assert [(item.image_size, item.epochs) for item in plan.job().lineup] == [tuned]


def test_a_target_that_is_set_back_to_its_default_reaches_the_champion():
    search = functools.partial(whole_run, embedding_model=tiny_backbone("backbone"), max_hours=1e-6)
    champion = search(target_precision=0.5).model
    assert search(seed=1, min_accuracy=1, target_precision=0.95).outcome == "rejected"
    assert Threshold.of(champion).target_precision == 0.95
