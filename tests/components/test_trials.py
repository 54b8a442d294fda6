"""Trials, and the objections of a user's own check."""

from pathlib import Path

import pytest

from components.records.run_record import RunRecord, last_finished
from components.run.plan import plan_run
from components.run.prepare import prepare_run
from components.run.register import promote_run, register_run
from components.template_config import TemplateConfig
from pipelines.clean import clean_workspace
from tests.support import CHECKOUT
from tests.support.colours import Runs, draw, write_model
from trainer.errors import InputError
from trainer.settings import parse_settings
from trainer.workspace import model_folder

OWN = {
    "model": "small_cnn:build",
    "code": str(CHECKOUT / "examples/own_model/small_cnn.py"),
    "image_size": 32,
}


@pytest.fixture
def runs(tmp_path):
    return Runs(tmp_path / "out", draw(tmp_path / "images"))


def planned(runs, run_id, **typed):
    settings = parse_settings(OWN | {"test_fraction": 0.4} | typed)
    return plan_run(runs.data, runs.root, settings, TemplateConfig(), run_id, "", "")


def through_the_steps(runs, run_id, objection="", **typed):
    """The record, and whether a model had to be made."""
    from kfp import dsl

    from components.run.evaluate import evaluate_run

    plan, changed = planned(runs, run_id, **typed)
    if not changed:
        return RunRecord.load(plan.file("record.json")), False
    prepare_run(plan)
    if trained := not model_folder.is_complete(plan.job().model):
        write_model(plan.job().model, runs.dataset.classes)
    evaluate_run(plan, dsl.Metrics(), dsl.ClassificationMetrics())
    return register_run(plan, objection), trained


def test_a_trial_needs_no_test_image_and_changes_nothing_shared(runs):
    first = runs.run(["red"])
    registry = {file: file.read_bytes() for file in Path(runs.workspace.location, "registry").iterdir()}
    for shard in runs.dataset.shard_locations("test"):
        Path(shard).unlink()
    trial = runs.run(trial=True)
    assert (trial.outcome, trial.metrics, trial.version) == ("trial", None, 1)
    assert (trial.validation.accuracy, trial.validation.count) == (1, runs.dataset.count("validation"))
    assert runs.metrics.metadata["validation_accuracy"] == 1
    assert not {"accuracy", "test_images", "passed_gate"} & set(runs.metrics.metadata)
    assert "A trial" in Path(trial.report).read_text()
    assert last_finished(runs.workspace).run_id == first.run_id
    assert registry == {
        file: file.read_bytes() for file in Path(runs.workspace.location, "registry").iterdir()
    }
    with pytest.raises(InputError, match="was a trial"):
        promote_run(runs.registry, trial.run_id)


def test_a_real_run_takes_the_newest_trials_model_and_a_trial_is_never_unchanged(runs):
    steps = [
        {"trial": True},
        {"trial": True, "force": True},
        {"trial": True, "force": True},
        {},
        {"trial": True},
        {},
    ]
    ended = [through_the_steps(runs, f"r{number}", **typed) for number, typed in enumerate(steps)]
    assert [record.outcome for record, _ in ended] == ["trial"] * 3 + ["promoted", "trial", "unchanged"]
    assert [trained for _, trained in ended] == [True] * 3 + [False] * 3
    assert ended[3][0].model == ended[2][0].model
    assert through_the_steps(runs, "other", epochs=2)[1]


def test_a_custom_loop_has_no_trial(runs):
    with pytest.raises(InputError, match="Leave out trial"):
        planned(runs, "r", trial=True, entry_point="small_cnn:build")


def test_clean_keeps_a_trials_model_for_a_while_and_for_good_once_it_is_promoted(runs):
    tried, taken = runs.run(["red"], trial=True), runs.run(trial=True)
    assert runs.run().model == taken.model
    assert {removal.kind for removal in clean_workspace(runs.registry, None, 14, False)} == {"checkpoints"}
    removed = clean_workspace(runs.registry, None, 0, False)
    assert [(removal.kind, removal.location) for removal in removed] == [("trial model", tried.model)]


def test_an_objection_rejects_for_good_until_a_person_overrules_it(runs):
    record, _ = through_the_steps(runs, "checked", "It is too slow.")
    assert (record.outcome, record.reasons[0], record.version) == ("rejected", "It is too slow.", None)
    assert through_the_steps(runs, "next-week")[0].outcome == "unchanged"
    version, _ = promote_run(runs.registry, "checked")
    assert (version.model, runs.registry.champion().version) == (record.model, 1)
    assert "It is too slow." in version.lineage.reasons[0]


@pytest.mark.parametrize("trial", [False, True])
def test_only_a_run_that_tests_warns_of_a_small_test_split(runs, trial):
    settings = parse_settings(OWN | {"trial": trial})
    plan, _ = plan_run(runs.data, runs.root, settings, TemplateConfig(), "run", "", "")
    prepare_run(plan)
    assert any("test split" in warning for warning in plan.preparation().warnings) != trial
