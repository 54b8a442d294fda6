"""A composed pipeline has Shardline evaluate and register a model, or use a dataset version, of its own choice."""

import shutil
from pathlib import Path

import numpy as np
import pytest
import yaml
from kfp import dsl

from components.records.run_plan import RunPlan
from components.records.run_record import Evaluation, RunRecord
from components.run import entries
from components.run.plan import _is_final
from components.run.prepare import _finished_model
from components.run.register import promote, register_run
from components.run.runtime import start_run
from components.template_config import TemplateConfig
from pipelines.clean import clean_workspace
from pipelines.compiler import compile_template
from pipelines.local import runner
from tests.support import CHECKOUT
from tests.support.colours import FOUR, Runs, draw, write_model
from trainer.workspace import model_folder


@pytest.fixture
def runs(tmp_path):
    return Runs(tmp_path / "out", draw(tmp_path / "images"))


def trained(runs, key="trained", **settings):
    plan = runs.training(key, **settings)
    write_model(plan.job().model, runs.dataset.classes, blind=["red"])
    return plan


def mine(runs, name="mine", **model):
    return dsl.Model(uri=write_model(Path(name).absolute(), runs.dataset.classes, **model))


def evaluated(plan, given, dataset=None):
    model, report = dsl.Model(), dsl.HTML(uri=str(Path("report.html").absolute()))
    entries.evaluate(plan.folder, dataset, model, dsl.Metrics(), dsl.ClassificationMetrics(), report, given)
    return model


def registered(plan, model):
    entries.register(plan.folder, model, "")
    return RunRecord.load(plan.file("record.json"))


def test_a_copy_with_other_weights_is_registered_under_a_key_of_its_own(runs):
    plan, folder = trained(runs), Path("changed").absolute()
    shutil.copytree(evaluated(plan, None).uri, folder)
    shutil.copy(f"{mine(runs).uri}/model.safetensors", folder)
    given = dsl.Model(uri="minio://mlpipeline/model", metadata={"folder": str(folder)})
    record = registered(plan, evaluated(plan, given))
    champion = runs.registry.champion()
    assert (record.outcome, record.metrics.accuracy, champion.lineage.origin) == ("promoted", 1, str(folder))
    assert Path(champion.model).parent == Path(plan.job().model).parent and champion.model != plan.job().model
    assert not model_folder.damage(champion.model)

    # The next run asks the user's task again, and gives it the trained model and not the changed one.
    again = trained(runs)
    assert not _is_final(again, record)
    assert _finished_model(again, runs.dataset, "", champion) == plan.job().model
    assert registered(again, evaluated(again, given)).outcome == "unchanged"


def test_register_gates_a_model_that_was_not_evaluated_and_a_rollback_holds(runs):
    runs.run(["red"])
    plan = trained(runs)
    evaluated(plan, None)
    record = registered(plan, mine(runs, "worse", blind=["red", "blue"]))
    assert (record.outcome, record.metrics.per_class["blue"].recall) == ("rejected", 0)
    assert registered(trained(runs), mine(runs)).version == 2
    promote(runs.registry, 1)
    assert "rolled back" in registered(trained(runs), mine(runs)).reasons[0]


def test_register_goes_by_the_evaluation_that_it_is_given(runs):
    earlier = runs.dataset
    draw(runs.data, ["cyan"])
    runs.prepare()
    plan, given = trained(runs), mine(runs, blind=["cyan"])
    on_new_data = evaluated(plan, given)
    evaluated(plan, given, dsl.Dataset(uri=earlier.location))
    record = registered(plan, on_new_data)
    assert (record.outcome, record.dataset) == ("rejected", runs.dataset.location)
    assert Evaluation.load(plan.file("evaluation.json")).origin == given.uri


def test_a_run_that_has_registered_keeps_its_evaluation(runs, capsys):
    plan = trained(runs)
    record = registered(plan, evaluated(plan, None))
    with pytest.raises(SystemExit):
        evaluated(plan, mine(runs))
    assert "a run has one result" in capsys.readouterr().err
    assert Evaluation.load(plan.file("evaluation.json")).model == record.model


def test_metadata_that_a_task_copied_does_not_hide_its_model(runs):
    plan, given = trained(runs), mine(runs)
    given.metadata = evaluated(plan, None).metadata | {"folder": plan.job().model}
    assert registered(plan, given).metrics.accuracy == 1
    assert runs.registry.champion().lineage.origin == given.uri


def test_an_exact_copy_of_the_champion_changes_nothing(runs):
    copy = shutil.copytree(runs.run().model, Path("copy").absolute())
    assert registered(trained(runs), dsl.Model(uri=str(copy))).outcome == "unchanged"


def test_a_model_is_not_scored_on_images_that_it_trained_on(runs):
    tested = runs.dataset.index("test")["image_id"]
    record = registered(trained(runs), mine(runs, "all", trained_on=tested))
    assert (record.outcome, record.metrics.count) == ("rejected", 0)
    record = registered(trained(runs), mine(runs, "some", trained_on=tested[:7]))
    assert record.metrics.count == len(tested) - 7
    assert any(reason.startswith("7 test images do not count") for reason in record.reasons)


def test_clean_keeps_what_a_run_with_a_given_model_still_needs(runs):
    first, second, third = (trained(runs, key) for key in ("first", "second", "third"))
    worse = mine(runs, "worse", blind=FOUR[1:])
    registered(first, worse)
    champion = registered(second, mine(runs)).model
    waiting = evaluated(third, worse).uri  # rejected once, and now between evaluate and register
    clean_workspace(runs.registry, None, 7, dry_run=False)
    kept = map(model_folder.is_complete, (first.job().model, second.job().model, champion, waiting))
    assert list(kept) == [False, True, True, True]
    Path(first.file("job.json")).write_text("damaged")
    registered(third, worse)
    clean_workspace(runs.registry, None, 7, dry_run=False)
    assert model_folder.is_complete(second.job().model)  # the source of a version stays


def test_a_pipeline_with_a_model_of_its_own_has_work_on_unchanged_data(runs):
    def changed(run_id, **given):
        return start_run(runs.data, runs.root, "none", "{}", False, run_id, "", "", "", **given)[0]

    changed("first")
    signature = RunPlan.of_run(runs.workspace.run("first")).signature
    register_run(runs.evaluated()).model_copy(update={"signature": signature}).save(
        f"{runs.workspace.run('run-1')}/record.json"
    )
    assert (changed("plain"), changed("own", judges_given=True)) == (False, True)
    example = f"{CHECKOUT}/examples/pipelines/own_model.py:half_precision_training"
    tasks = yaml.safe_load(compile_template(TemplateConfig(), pipeline=example))["root"]["dag"]["tasks"]
    assert tasks["plan"]["inputs"]["parameters"]["judges_given"] == {"runtimeValue": {"constant": True}}


def test_an_earlier_dataset_version_is_used_and_a_foreign_one_refused(runs, tmp_path, capsys):
    earlier = runs.dataset
    draw(runs.data, per_class=5, seed=1)
    runs.prepare()
    plan = trained(runs)
    evaluated(plan, None, dsl.Dataset(uri=earlier.location))
    evaluation = Evaluation.load(plan.file("evaluation.json"))
    assert (evaluation.dataset, evaluation.metrics.count) == (earlier.location, earlier.count("test"))
    foreign = Runs(tmp_path / "other", draw(tmp_path / "few", per_class=10, seed=2)).dataset
    with pytest.raises(SystemExit):
        evaluated(plan, None, dsl.Dataset(uri=foreign.location))
    assert "is not a dataset version in" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("spoil", "said"),
    [
        (lambda folder: (shutil.rmtree(folder), folder.write_text("a file")), "not a model folder"),
        (lambda folder: (folder / "trained_on.ids").write_bytes(np.uint64(1).tobytes()), "trained_on.ids is"),
        (lambda folder: (folder / "model.safetensors").write_text("no weights"), "do not fit its network"),
        (lambda folder: (shutil.rmtree(folder), write_model(folder, ["cat", "dog"])), "none of this data's"),
    ],
)
def test_what_is_not_a_usable_model_gets_one_message(runs, capsys, spoil, said):
    plan, given = trained(runs), mine(runs)
    spoil(Path(given.uri))
    capsys.readouterr()
    with pytest.raises(SystemExit):
        evaluated(plan, given)
    (message,) = capsys.readouterr().err.splitlines()
    assert said in message and given.uri in message
    assert [path.name for path in Path(plan.job().model).parent.iterdir()] == ["trained"]


def test_the_example_registers_its_own_model_through_the_compiled_template():
    settings = {"model": "small_cnn:build", "code": str(CHECKOUT / "examples/own_model/small_cnn.py")}
    settings |= {"image_size": 16, "epochs": 10, "batch_size": 16, "learning_rate": 0.01, "hardware": "cpu"}
    pipeline = f"{CHECKOUT}/examples/pipelines/own_model.py:half_precision_training"
    result = runner.run_pipeline(draw("images", per_class=40), "out", settings, pipeline)
    assert (result["outcome"], result["champion_model"]) == ("promoted", result["model"])
    sizes = {
        file.parent: file.stat().st_size for file in Path(result["model"]).parent.glob("*/*.safetensors")
    }
    assert len(sizes) == 2 and min(sizes, key=sizes.get) == Path(result["model"])
