"""Several labels for one image, from training to a served answer."""

import csv
import io
import json
import subprocess
import sys
from pathlib import Path

import pytest

import shardline
from components.platforms.vertex import batch_table, try_out
from components.platforms.vertex.registry import VertexRegistry
from components.records.registry import FolderRegistry
from components.records.run_plan import RunPlan
from components.records.run_record import Evaluation
from components.run.plan import plan_run
from components.template_config import TemplateConfig
from tests.support import command
from tests.support.backbones import tiny_backbone
from tests.support.channels import LIGHTS, draw_lights
from tests.support.colours import Runs, draw
from tests.support.image_sets import prepared
from tests.support.training import assert_same_weights, interrupt, job_for, run, train
from trainer.prediction.predictor import Predictor
from trainer.server.instances import answer
from trainer.settings import Settings


@pytest.fixture(scope="module")
def lights(tmp_path_factory):
    folder = tmp_path_factory.mktemp("lights")
    return prepared(draw_lights(folder / "images")[0], folder / "out").dataset


def test_two_replicas_give_one_processs_weights_and_so_does_a_killed_run(lights):
    from pipelines.local import training

    settings = {"epochs": 2, "batch_size": 15, "class_weights": "balanced", "checkpoint_every_steps": 3}
    alone = train(lights, "alone", **settings)
    assert_same_weights(alone, run(interrupt(job_for(lights, "killed", **settings), beats=9)))
    job = job_for(lights, "shared", replicas=2, **settings)
    shared = training.train(lights.location, "shared", job.settings)
    assert shared["world_size"] == 2
    assert_same_weights(alone, shared["model"], tolerance=1e-4)
    assert shared["epochs"][-1]["validation_mean_average_precision"] == pytest.approx(
        alone.completion.training.epochs[-1].validation_accuracy, abs=0.02
    )
    with pytest.raises(AssertionError):
        assert_same_weights(alone, train(lights, "other", **settings | {"epochs": 1}), tolerance=1e-4)


def test_from_a_table_to_every_use_of_the_model(tmp_path, monkeypatch, model_registry):
    table, truth = draw_lights("images", 160)
    result = shardline.run(
        table, "out", embedding_model=tiny_backbone("backbone"), image_size=32, hardware="cpu"
    )
    assert (result.outcome, result.metrics.mean_average_precision, result.metrics.micro_f1) == (
        "promoted",
        1,
        1,
    )
    assert "multi-label" in result.source and result.reasons[0].startswith(
        "Mean average precision is 100.00%"
    )
    assert "green: precision by recall" in Path(result.report).read_text() and Path(result.review).exists()
    assert shardline.evaluate("default", table, out="out").mean_average_precision > 0.99

    files = [f"images/{number}.png" for number in range(8)]
    expected = [set(truth[Path(file).name]) for file in files]
    printed = subprocess.check_output(command("predict", result.model, *files), text=True)
    assert [set(row["labels"].split("|")) - {""} for row in csv.DictReader(io.StringIO(printed))] == expected
    lines = subprocess.check_output([sys.executable, f"{result.export}/example.py", *files]).splitlines()
    assert [set(json.loads(line)["labels"]) for line in lines] == expected
    found = shardline.drift(result.model, [f"images/{number}.png" for number in range(64)])
    assert not found.drifted and {share.label: share.share for share in found.class_shares} == dict.fromkeys(
        LIGHTS, 0.5
    )

    new = draw_lights("new", 24, start=160)[1]
    chosen = shardline.select(result.model, "new", count=6, out="out").images
    assert len(chosen) == 6
    for image in chosen:
        assert image.guess == ("|".join(sorted(new[Path(image.path).name])) or "(no label)")

    predictor, plan = Predictor(result.model), RunPlan.of_run(str(Path(result.report).parent))
    version = FolderRegistry(plan.workspace).champion()

    def ask(instances, parameters):
        return answer(predictor, json.dumps({"instances": instances, "parameters": parameters}).encode())[
            "predictions"
        ]

    examination = try_out.examination_for(version)
    assert "evaluation's answer" in try_out.try_out(1, examination, ask).summary
    with pytest.raises(shardline.PermanentError, match="no traffic"):
        try_out.try_out(
            1, examination, lambda *asked: [row | {"labels": row["labels"][:1]} for row in ask(*asked)]
        )
    batch_table.write_table("batch.csv", [("a.jpg", {"label": "red", "score": 1, "labels": ["red", "blue"]})])
    assert next(csv.DictReader(io.StringIO(Path("batch.csv").read_text())))["labels"] == "red|blue"

    metrics = Evaluation.load(plan.file("evaluation.json")).metrics
    VertexRegistry(plan.workspace, "my-project", "europe-west4").add(
        version.lineage, metrics, TemplateConfig(cpu_image="host/image:1")
    )
    assert "auPrc" in str(model_registry.evaluations)

    # Weeks in which no image has two labels leave the task as it is.
    later = plan_run(draw(tmp_path / "folders"), plan.root, Settings(), TemplateConfig(), "later", "", "")[0]
    assert "multi-label" in later.source


def test_a_single_label_champion_keeps_its_task_until_asked(tmp_path):
    runs = Runs(tmp_path / "out", draw(tmp_path / "colours"))
    runs.run()
    table = str(draw_lights("images")[0])
    with pytest.raises(shardline.InputError, match="task=multi_label"):
        plan_run(table, runs.root, Settings(), TemplateConfig(), "auto", "", "")
    for command_ in (shardline.prepare, shardline.plan):
        with pytest.raises(shardline.InputError, match="task=multi_label"):
            command_(table, out="out")
    asked = plan_run(table, runs.root, Settings(task="multi_label"), TemplateConfig(), "asked", "", "")[0]
    assert "has task=single_label" in asked.warnings[0]


def test_warm_starts_are_judged_against_the_champion(tmp_path):
    from kfp import dsl

    from components.records.registry import FolderRegistry
    from components.run.evaluate import evaluate_run
    from components.run.prepare import prepare_run
    from components.run.register import promote_run, register_run
    from pipelines.api.runs import list_runs
    from tests.support.training import TINY
    from trainer.workspace import Workspace

    table = str(draw_lights("images", 160)[0])

    def whole_run(name, **changes):
        settings = Settings(**TINY | {"workers": 0, "test_fraction": 0.4} | changes)
        plan = plan_run(table, str(tmp_path / "out"), settings, TemplateConfig(), name, "", "")[0]
        prepare_run(plan)
        run(plan.job())
        evaluate_run(plan, dsl.Metrics(), dsl.ClassificationMetrics())
        return register_run(plan)

    first = whole_run("first", epochs=1, learning_rate=1e-9)
    assert first.outcome == "rejected"
    promote_run(FolderRegistry(Workspace(first.workspace)), "first")
    better = whole_run("better", epochs=6, learning_rate=0.02, warm_start=True)
    assert better.outcome == "promoted" and any(
        "Better than the champion: mAP" in reason for reason in better.reasons
    )
    result, figure = first.result(), first.metrics.mean_average_precision
    assert result["metrics"]["accuracy"] == result["metrics"]["exact_match"] != figure
    listed = list_runs(str(tmp_path / "out")).runs[0]
    assert (listed.test_accuracy, listed.test_mean_average_precision) == (first.metrics.exact_match, figure)
    assert listed.validation_accuracy is None is not listed.validation_mean_average_precision
    same = whole_run("same", epochs=1, learning_rate=1e-9, warm_start=True)
    assert_same_weights(better.model, same.model, 1e-5)
    assert same.outcome == "rejected" and same.reasons[0].startswith("Tied")
    worse = whole_run("worse", epochs=1, learning_rate=2e-9)
    assert (
        any(reason.startswith("The model has lost 'blue' outright") for reason in worse.reasons)
        and "wrongly given" in Path(worse.report).read_text()
    )
