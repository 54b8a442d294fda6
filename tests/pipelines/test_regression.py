"""Numbers through the real pipeline and every command."""

import csv
import io
import json
import subprocess
import sys
from pathlib import Path

import numpy as np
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
from tests.support.image_sets import prepared
from tests.support.shades import draw_shades
from tests.support.training import job_for, run, train
from trainer.prediction.predictor import Predictor, predict_paths
from trainer.server.instances import answer
from trainer.settings import Settings


def test_from_a_table_to_every_use_of_the_model(model_registry):
    ages = np.random.default_rng(0).uniform(-20, 80, 240).round(1).tolist()
    table, backbone = draw_shades("images", ages), tiny_backbone("backbone")
    settings = {"embedding_model": backbone, "image_size": 32, "hardware": "cpu", "test_fraction": 0.2}
    result = shardline.run(table, "out", task="regression", **settings)
    metrics = result.metrics
    assert (result.outcome, metrics.accuracy, metrics.weighted_kappa) == ("promoted", None, None)
    assert metrics.mean_error == metrics.metric.value < 4 and metrics.rank_correlation > 0.97
    assert metrics.coverage > 0.7 and result.candidates[0].validation_mean_error < 4
    assert 'alt="heat map"' in Path(result.report).read_text() and Path(result.review).exists()
    assert shardline.evaluate("default", table, out="out").mean_error < 4

    files = [f"images/{at}.png" for at in range(8)]
    predictor, plan = Predictor(result.model), RunPlan.of_run(str(Path(result.report).parent))

    def ask(instances, parameters):
        body = json.dumps({"instances": instances, "parameters": parameters})
        return answer(predictor, body.encode())["predictions"]

    def numbers(rows):
        return np.array([[row[name] for name in ("low", "value", "high")] for row in rows], float)

    ours = numbers(row.to_dict() for row in shardline.predict(result.model, files).predictions)
    assert (np.diff(ours) > 0).all() and ours[:, 1] == pytest.approx(ages[:8], abs=10)
    printed = subprocess.check_output(command("predict", result.model, *files), text=True)
    assert numbers(csv.DictReader(io.StringIO(printed))) == pytest.approx(ours, abs=1e-3)
    lines = subprocess.check_output([sys.executable, f"{result.export}/example.py", *files]).splitlines()
    assert numbers(map(json.loads, lines)) == pytest.approx(ours, abs=0.1)
    assert "ean error" in subprocess.check_output(command("evaluate", result.model, table), text=True)
    assert "mean error" in subprocess.check_output(command("models", "list", "--out", "out"), text=True)
    assert shardline.export(result.model, "small", int8=True).int8

    found = shardline.drift(result.model, [f"images/{at}.png" for at in range(64)])
    assert (
        not found.drifted and " to " in found.class_shares[0].label and found.strangest[0].value is not None
    )

    draw_shades("new", ages[::-1][:20])
    chosen = shardline.select(result.model, [f"new/{at}.png" for at in range(20)], count=4, out="out").images
    true_ages = [ages[::-1][int(Path(image.path).stem)] for image in chosen]
    assert len(chosen) == 4 and [float(image.guess) for image in chosen] == pytest.approx(true_ages, abs=10)

    batch_table.write_table(
        "batch.csv", [("a.jpg", {"value": -2.5, "low": -3.0, "high": 1.0}), ("b.jpg", {"error": "x"})]
    )
    assert Path("batch.csv").read_text().splitlines()[1:] == ["a.jpg,-2.5,-3,1,,", "b.jpg,,,,x,"]
    assert Path(shardline.predict(result.model, files[0], heatmaps="maps").predictions[0].heatmap).exists()

    version = FolderRegistry(plan.workspace).champion()
    examination = try_out.examination_for(version)
    assert "evaluation's answer" in try_out.try_out(1, examination, ask).summary
    with pytest.raises(shardline.PermanentError, match="no traffic"):
        try_out.try_out(1, examination, lambda *asked: [row | {"value": 30} for row in ask(*asked)])
    VertexRegistry(plan.workspace, "my-project", "europe-west4").add(
        version.lineage,
        Evaluation.load(plan.file("evaluation.json")).metrics,
        TemplateConfig(cpu_image="host/image:1"),
    )
    assert all(
        word in str(model_registry.evaluations) for word in ("regression_metrics", "meanAbsoluteError")
    )

    # The task follows the champion, and a network that has hardly learnt does not replace it.
    draw_shades("images", [*ages, *ages[:30]])
    worse = shardline.run(table, "out", model="test_resnet", pretrained=False, epochs=1, **settings)
    assert worse.outcome == "rejected" and worse.drift
    assert any(reason.startswith("Worse than the champion: mean error") for reason in worse.reasons)
    with pytest.raises(shardline.InputError, match="weighted_kappa is for whole numbers"):
        plan_run(str(table), plan.root, Settings(metric="qwk"), TemplateConfig(), "later", "", "")


@pytest.fixture(scope="module")
def grades(tmp_path_factory):
    folder = tmp_path_factory.mktemp("grades")
    table = draw_shades(folder / "images", [100, 110, 120, 130] * 30)
    return prepared(table, folder / "out", task="regression").dataset, table.parent


def test_a_warm_start_goes_on_from_the_champions_numbers(grades):
    first = train(grades[0], "first", epochs=8, batch_size=16)
    job = job_for(grades[0], "second", epochs=1, learning_rate=1e-6)
    job.champion = first.location
    warm, cold = run(job), train(grades[0], "third", epochs=1, learning_rate=1e-6)
    losses = [model.completion.training.epochs[-1].validation_loss for model in (first, warm, cold)]
    assert losses[1] < 1.2 * losses[0] < losses[2]


def test_a_named_model_learns_grades_far_from_zero_and_answers_without_calibration(grades):
    dataset, images = grades
    model = train(dataset, "out", epochs=8, batch_size=16, metric="rmse")
    errors = [epoch.validation_accuracy for epoch in model.completion.training.epochs]
    assert model.completion.training.validation_accuracy == min(errors) < 4
    rows = list(predict_paths(model.location, [f"{images}/{at}.png" for at in range(4)]))
    assert [row.value for row in rows] == pytest.approx([100, 110, 120, 130], abs=8) and rows[0].low is None
