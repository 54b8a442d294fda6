import json
import shutil
import subprocess
import sys
from pathlib import Path
from unittest.mock import Mock

import pytest

import shardline
from components.evaluation import exporting
from tests.support import colours
from tests.support import shardline as command_line
from tests.support.backbones import write_timm_model
from tests.support.colours import Runs, draw
from tests.support.serving import Server, encoded
from trainer.export import onnx_folder
from trainer.export.runtime import Runtime
from trainer.prediction.classifier import Classifier
from trainer.prediction.predictor import Predictor

# Importing any of these then fails, as in an environment without them.
WITHOUT = "import runpy, sys; sys.modules.update(dict.fromkeys(sys.argv.pop(1).split())); sys.argv.pop(0); "


@pytest.fixture
def runs(tmp_path):
    return Runs(tmp_path / "out", draw(tmp_path / "images"))


def test_the_example_and_the_server_give_pytorchs_answers_without_it(runs):
    record = runs.run(model={"untrained": ["blue"]}, max_class_drop=1)
    files = sorted(map(str, Path(draw("new", per_class=2, seed=1)).rglob("*.png")))
    made = command_line("export", "default", "--runs", "out", "--out", "onnx")
    assert (made["agreement"], made["checked_images"], made["warnings"]) == (1, 40, [])
    assert Path(made["onnx"]).read_bytes() == Path(record.export, onnx_folder.GRAPH).read_bytes()

    example = [sys.executable, "-c", f"{WITHOUT}runpy.run_path(sys.argv[0], run_name='__main__')"]
    lines = subprocess.check_output([*example, "torch trainer cv2", made["example"], *files]).splitlines()
    serve = f"{WITHOUT}sys.argv.insert(0, ''); runpy.run_module('trainer.serve', run_name='__main__')"
    with Server(
        [sys.executable, "-c", serve, "torch timm kfp pynvml", record.model, "--port", "0"]
    ) as server:
        served = server.ready().predict([encoded(file) for file in files], top_k=9).json()["predictions"]
    Path(record.export, onnx_folder.GRAPH).write_bytes(b"damaged")
    assert isinstance(Predictor(record.model).engine, Classifier)
    expected = shardline.predict(record.model, files).predictions
    for rows in (list(map(json.loads, lines)), served):
        assert [(row["label"], row["unsure"]) for row in rows] == [
            (row.label, row.unsure) for row in expected
        ]
        assert [row["score"] for row in rows] == pytest.approx([row.score for row in expected], abs=1e-3)
    assert [row["unfamiliar"] for row in served] == [row.unfamiliar for row in expected]
    assert {len(row["top"]) for row in served} == {3}


def test_a_run_exports_its_model_once_and_promotion_makes_up_for_a_lost_export(runs, monkeypatch):
    traced = Mock(wraps=exporting.traced)
    monkeypatch.setattr(exporting, "traced", traced)
    assert runs.run(trial=True).export and isinstance(Predictor(runs.run().model).engine, Runtime)
    assert traced.call_count == 1
    rejected = runs.run(blind=["red"])
    assert rejected.outcome == "rejected"
    shutil.rmtree(rejected.export)
    shardline.promote_model(run=rejected.run_id, out="out")
    assert onnx_folder.has_export(rejected.model)
    assert Path(shardline.export(1, "out").onnx).is_relative_to(
        Path("out/image-classifier/exports").absolute()
    )


@pytest.mark.parametrize(
    ("forward", "words"),
    [
        ("super().forward(x) * (1 if x.std().item() > 0.5 else -1)", "gives PyTorch's label for 0.0%"),
        ("super().forward(torch.special.digamma(x.abs() + 1) * 0 + x)", "digamma"),
    ],
)
def test_an_export_that_differs_or_fails_is_refused_and_the_run_goes_on(runs, monkeypatch, forward, words):
    odd = f"class Odd(torch.nn.Sequential):\n    def forward(self, x):\n        return {forward}\n"
    monkeypatch.setattr(colours, "CODE", colours.CODE.replace("torch.nn.Sequential", "Odd") + odd)
    record = runs.run()
    assert (record.outcome, record.export) == ("promoted", "") and any(
        words in text for text in record.warnings
    )
    with pytest.raises(shardline.PermanentError, match=words):
        shardline.export(record.model, "onnx")
    assert not Path("onnx").exists()


@pytest.mark.parametrize("architecture", ["test_resnet", "test_vit"])
def test_int8_makes_the_file_smaller(runs, monkeypatch, architecture):
    model = write_timm_model("model", architecture, runs.dataset.classes)
    assert "drawn images" in shardline.export(model, "whole").warnings[0]
    with pytest.raises(shardline.InputError, match="--dataset"):
        shardline.export(model, "small", int8=True)
    monkeypatch.setattr(exporting, "INT8_AGREEMENT", 0.5)
    monkeypatch.setattr(exporting, "INT8_LOSS", 1)
    made = shardline.export(model, "small", int8=True, dataset=runs.dataset.location)
    assert made.int8 and "other CPUs" in made.warnings[0]
    assert Path(made.onnx).stat().st_size < 0.8 * Path("whole", onnx_folder.GRAPH).stat().st_size


def test_a_model_with_int8_weights_is_exported_so_and_can_still_be_quantised(runs, monkeypatch):
    model = write_timm_model("model", "test_vit", runs.dataset.classes, int8_weights=True)
    made = shardline.export(model, "onnx", dataset=runs.dataset.location)
    assert (made.agreement, made.int8, made.warnings) == (1, False, [])
    assert made.model_mb < 0.6 * Path(model, "model.safetensors").stat().st_size / 1e6
    monkeypatch.setattr(exporting, "INT8_AGREEMENT", 0.5)
    monkeypatch.setattr(exporting, "INT8_LOSS", 1)
    assert shardline.export(model, "integers", int8=True, dataset=runs.dataset.location).int8
