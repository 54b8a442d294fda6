"""The gate under max_model_mb and max_latency_ms, and the size and latency that every report gives."""

import itertools
import json
import shutil
from pathlib import Path

import pytest
import timm
import torch
from PIL import Image

import shardline
from components.evaluation import exporting, limits
from tests.support import colours
from tests.support import shardline as cli
from tests.support.backbones import write_timm_model
from tests.support.colours import Runs, draw
from trainer.export.footprint import Footprint
from trainer.host import machine

# Each changes the logits `y` of the colour model.
LARGE = "y + 1e-9 * (y[:, :1] * torch.arange(50_000.0).sin()).mean(1, keepdim=True)"
SLOPPY = "torch.where((x[:, 0, 4, 4] - x[:, 0].mean((1, 2)) > 0.1)[:, None], y.roll(1, 1), y)"
UNEXPORTABLE = "y + 0 * torch.special.digamma(y.abs() + 1)"
SMALL = {"max_model_mb": 0.1}


@pytest.fixture
def runs(tmp_path):
    return Runs(tmp_path / "out", draw(tmp_path / "images"))


@pytest.fixture
def run(runs, monkeypatch):
    """Runs a variant of the colour model. Another `seed` gives another model with the same answers."""
    plain = colours.CODE.replace("torch.nn.Sequential", "Variant")

    def run(logits="y", seed=0, **settings):
        variant = "class Variant(torch.nn.Sequential):\n  def forward(self, x):\n    y = super().forward(x)\n"
        monkeypatch.setattr(colours, "CODE", f"{plain}{variant}    return {logits}\n")
        mean = (0.5 + len(logits) / 1e4 + seed / 1e6, 0.5, 0.5)
        return runs.run(model={"preprocessing": {"mean": mean}}, **settings)

    return run


@pytest.fixture
def timings(monkeypatch):
    """Sets the next latencies that are measured. The last one stays."""

    def timings(*values):
        each = itertools.chain(values, itertools.repeat(values[-1]))
        for module in (exporting, limits):
            monkeypatch.setattr(
                module, "measure", lambda *_: Footprint(mb=1, latency_ms=next(each), cpu="Z80")
            )

    return timings


def said(record):
    return " ".join(record.reasons)


def test_every_report_gives_size_and_latency(runs, run):
    for outcome, settings in (("trial", {"trial": True}), ("promoted", {}), ("rejected", {"blind": ["red"]})):
        record = run(**settings)
        size = Path(record.export, "model.onnx").stat().st_size / 1e6
        result = shardline.Run(**record.result())
        assert (result.outcome, result.model_mb, result.latency_cpu) == (outcome, size, machine.cpu_name())
        assert runs.metrics.metadata["latency_ms"] == result.latency_ms > 0
        assert runs.metrics.metadata["model_mb"] == size
        page = Path(record.report).read_text()
        assert result.footprint.size in page and result.footprint.latency in page
        assert shardline.show_run(record.run_id, out="out").footprint == result.footprint
    assert shardline.show_model(out="out").model_mb == size
    assert cli("evaluate", "default", runs.data, "--out", "out")["model_mb"] == size
    assert cli("export", "default", "--runs", "out", "--out", "onnx")["model_mb"] == size


def test_a_model_that_is_too_large_or_has_no_export_is_not_promoted(run):
    large, unexportable = run(LARGE, **SMALL), run(UNEXPORTABLE, **SMALL)
    assert (large.outcome, unexportable.outcome, unexportable.model_mb) == ("rejected", "rejected", None)
    assert "MB is over max_model_mb=0.1. Raise the limit" in large.reasons[0]
    assert "no ONNX export" in unexportable.reasons[0]


def test_a_model_that_fits_replaces_a_better_one_that_does_not_and_is_then_the_best(runs, run):
    large = run(LARGE)
    assert run(SLOPPY).outcome == "rejected"
    assert run(SLOPPY, min_accuracy=0.999, **SMALL).outcome == "rejected"
    assert "lost 'red' outright" in run(blind=["red"], **SMALL).reasons[0]

    small = run(SLOPPY, **SMALL)
    cost = 100 * (large.metrics.accuracy - small.metrics.accuracy)
    assert small.outcome == "promoted" and cost > 0
    assert f"costs {cost:.2f} points" in said(small) and small.footprint.brief in said(small)
    assert f"It has {large.footprint.size} and" in said(small)
    assert runs.registry.champion().lineage.best_version is None
    assert "Tied with the champion" in run(SLOPPY, seed=1, **SMALL).reasons[0]


def test_other_limits_bring_back_a_version_that_a_run_replaced_but_not_one_that_a_person_did(run):
    half_wrong = SLOPPY.replace("> 0.1", "> 0.05")
    ended = [run(LARGE), run(half_wrong, **SMALL), run(LARGE), run(half_wrong, **SMALL)]
    assert [(record.outcome, record.version) for record in ended] == [("promoted", n) for n in (1, 2, 1, 2)]
    shardline.promote_model(1, out="out")
    assert "Only a person" in run(half_wrong, max_model_mb=0.11).reasons[0]


@pytest.mark.parametrize(
    ("champion", "outcome"), [(LARGE, "promoted"), ("y", "rejected"), (UNEXPORTABLE, "promoted")]
)
def test_a_champion_without_figures_or_an_export_is_measured(runs, run, champion, outcome):
    first = run(champion)
    shutil.rmtree(Path(first.model, "export"), ignore_errors=True)
    file = Path(runs.registry.location)
    catalogue = json.loads(file.read_text())
    for name in ("model_mb", "latency_ms", "latency_cpu"):
        del catalogue["versions"]["1"][name]
    file.write_text(json.dumps(catalogue))
    assert run(SLOPPY, **SMALL).outcome == outcome
    assert not Path(first.model, "export").exists()


def test_a_model_that_fits_is_not_held_to_a_best_version_that_does_not(runs, run):
    run(LARGE)
    for seed, settings, best in ((1, {}, 1), (2, SMALL, 2)):
        draw(runs.data, per_class=5, seed=seed)
        runs.prepare()
        assert run(seed=seed, **settings).outcome == "promoted"
        assert runs.registry.champion().lineage.best_version == best


def test_a_slow_timing_neither_rejects_a_model_nor_unseats_a_champion(run, timings):
    timings(13)
    assert "13 ms on Z80 is over max_latency_ms=10" in run(max_latency_ms=10).reasons[0]
    timings(30, 11.5, 20)
    first = run(max_latency_ms=10)
    assert (first.outcome, first.latency_ms) == ("promoted", 11.5) and "within the 20%" in first.warnings[-1]
    timings(5, 30)
    assert run(SLOPPY, max_latency_ms=10).outcome == "rejected"
    timings(11.5)  # both are only tolerated
    assert run(SLOPPY, seed=1, max_latency_ms=9.9).outcome == "rejected"
    assert run(SLOPPY, max_latency_ms=9.9).outcome == "promoted"  # it was exported at 5 ms


def test_load_gives_a_module_that_answers_as_predict_does():
    model = write_timm_model("model", "test_resnet", list(colours.FOUR))
    file = next(Path(draw("images", per_class=1)).rglob("*.png"))
    network = shardline.load(model)
    transform = timm.data.create_transform(**timm.data.resolve_model_data_config(network))
    with torch.no_grad():
        score, id_ = network(transform(Image.open(file))[None]).softmax(1)[0].max(0)
    [row] = shardline.predict(model, file).predictions
    assert (row.label, row.score) == (
        network.pretrained_cfg["label_names"][id_],
        pytest.approx(float(score), abs=2e-3),
    )
