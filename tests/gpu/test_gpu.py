"""`make gpu` runs these on a CUDA device, and they fail without one.

`make check-gpu-tests` rehearses them on a CPU, which shows that the tests themselves work.
"""

import contextlib
import json
import os
import shutil
import subprocess
import sys

import pytest
import torch
import torch.distributed as dist

from components.jobs import search_budget
from tests.support.backbones import plant_weights, tiny_backbone
from tests.support.sharding import notes, on_ranks, sharded_job
from tests.support.training import interrupt, job_for, run, train, weights
from trainer.data.loader import batches
from trainer.errors import OutOfMemoryError
from trainer.prediction.classifier import Classifier
from trainer.session import Session, devices
from trainer.session.stored_weights import StoredWeights
from trainer.trainers import fine_tune, search_rules
from trainer.training import batch_norm
from trainer.workspace.model_folder import ModelFolder

IS_REHEARSAL = bool(os.environ.get("SHARDLINE_REHEARSE_GPU"))
needs_cuda = pytest.mark.skipif(IS_REHEARSAL, reason="nothing on a CPU is like it")
HERE = {"hardware": "cpu" if IS_REHEARSAL else "t4x1"}
TIMM = {"model": "test_resnet", "pretrained": False, "code": "none"}
# How far two trainings' updates may differ, as a share of their size. A lost step or a wrong rate gives far more.
SAME, SAME_IN_HALF_PRECISION = 0.1, 0.3


def difference(first, second, start):
    def update(model):
        trained = weights(model)
        return torch.cat(
            [
                (trained[name] - start[name]).flatten()
                for name in start
                if "running" not in name and "tracked" not in name
            ]
        )

    return float((update(first) - update(second)).norm() / update(second).norm())


@pytest.fixture
def start(dataset):
    """A network's first weights: those of a training that moves nothing."""
    return lambda **settings: weights(
        train(dataset, "start", **settings | {"learning_rate": 1e-30, "epochs": 1})
    )


@pytest.fixture
def half_type(request, monkeypatch):
    open_device = devices.open_device

    def opened(*arguments, **options):
        device = open_device(*arguments, **options)
        if device.torch.type == "cuda" or IS_REHEARSAL:
            device.half_type, device.steps_between_reads = request.param, devices.Gpu.steps_between_reads
        return device

    monkeypatch.setattr("trainer.session.session.open_device", opened)
    return request.param


@pytest.fixture
def with_ddp(monkeypatch):
    """One rank does all that it would among many machines. Gives the back end of each all-reduce."""
    backends, all_reduce = [], dist.all_reduce

    def noting(tensor, **options):
        backends.append(dist.get_backend())
        return all_reduce(tensor, **options)

    def begin():
        monkeypatch.setattr(Session, "shares_gradients", True)
        monkeypatch.setattr(Session, "spans_machines", True)
        monkeypatch.setattr(dist, "all_reduce", noting)
        return backends

    return begin


@needs_cuda
def test_copies_arrive_whole_while_slots_are_reused(dataset):
    gpu = devices.Gpu(mixed_precision=True)
    options = {"batch_size": 8, "image_size": 64, "workers": 2, "epochs": 5}
    copied = [gpu.put(images) for images, _ in batches(dataset, "train", **options)]
    expected = [images.clone() for images, _ in batches(dataset, "train", **options)]
    assert copied[0].is_cuda and torch.equal(torch.cat(copied).cpu(), torch.cat(expected))


def test_updates_agree_with_the_cpus(dataset, start):
    first, on_cpu = start(), train(dataset, "cpu", learning_rate=1e-3)
    model = train(dataset, **HERE, precision="fp32", learning_rate=1e-3)
    assert IS_REHEARSAL or model.completion.training.device == torch.cuda.get_device_name()
    assert difference(model, on_cpu, first) < SAME
    assert difference(train(dataset, "cpu", learning_rate=5e-4), on_cpu, first) > SAME_IN_HALF_PRECISION


@pytest.mark.parametrize("half_type", [torch.float16, torch.bfloat16], indirect=True)
def test_half_precision_updates_are_near_full_precisions(dataset, start, half_type, monkeypatch):
    model = train(dataset, **HERE)
    monkeypatch.setattr("trainer.session.session.open_device", devices.open_device)
    assert 0 < difference(model, train(dataset, "cpu"), start()) < SAME_IN_HALF_PRECISION


@pytest.mark.parametrize("half_type", [None, torch.float16, torch.bfloat16], indirect=True)
def test_channels_last_resumes(dataset, start, half_type, monkeypatch):
    monkeypatch.setattr(torch.backends.cudnn, "deterministic", True)
    settings, layouts = TIMM | HERE | {"checkpoint_every_steps": 4}, set()

    def note(layer, inputs):
        if isinstance(layer, torch.nn.Conv2d) and layer.kernel_size == (3, 3):
            layouts.add(layer.weight.is_contiguous(memory_format=torch.channels_last))

    with torch.nn.modules.module.register_module_forward_pre_hook(note):
        resumed = run(interrupt(job_for(dataset, **settings), 12))
    assert layouts == {True} and resumed.completion.training.resumed_from_step > 0
    assert difference(resumed, train(dataset, "unbroken", **settings), start(**TIMM)) < SAME


@pytest.mark.parametrize("half_type", [torch.float16], indirect=True)
def test_one_overflow_costs_one_step(dataset, half_type):
    model = train(dataset, model="tiny_models:overflows_once", epochs=4, **HERE)
    epochs = model.completion.training.epochs
    assert epochs[-1].loss < epochs[0].loss and all(
        tensor.isfinite().all() for tensor in weights(model).values()
    )


@pytest.mark.parametrize("half_type", [torch.float16, torch.bfloat16], indirect=True)
def test_ddp_over_nccl_with_shared_statistics_and_half_precision_gradients(
    dataset, start, half_type, with_ddp, monkeypatch
):
    settings = {"model": "tiny_models:normalised", **HERE}
    first, alone = start(model=settings["model"]), train(dataset, "alone", **settings)
    backends = with_ddp()
    monkeypatch.setattr(batch_norm, "statistics_for", lambda *_: "shared")
    model = train(dataset, **settings)
    # Each step: the gradients, and two layers' statistics both ways.
    assert backends.count("gloo" if IS_REHEARSAL else "nccl") >= 5 * model.completion.training.steps
    assert difference(model, alone, first) < SAME_IN_HALF_PRECISION


def test_a_graph_is_really_compiled_both_ways_under_ddp(dataset, start, with_ddp):
    settings = {"model": "tiny_models:traced", "precision": "fp32", "batch_size": 32, **HERE}
    first, eager = start(model=settings["model"]), train(dataset, "eager", **settings)
    with_ddp()
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        model = train(dataset, **settings, compile=True)
    backward_passes = sum(event.name == "CompiledFunctionBackward" for event in profile.events())
    assert backward_passes >= model.completion.training.steps
    assert difference(model, eager, first) < SAME


@contextlib.contextmanager
def memory_of(gigabytes):
    """Beside the margin that the trainer keeps."""
    card, spare = torch.cuda.get_device_properties(0), devices.Gpu(mixed_precision=True).spare_bytes
    torch.cuda.empty_cache()
    torch.cuda.set_per_process_memory_fraction((spare + gigabytes * 2**30) / card.total_memory)
    try:
        yield
    finally:
        torch.cuda.set_per_process_memory_fraction(1.0)


@needs_cuda
def test_a_real_lack_of_memory_leads_to_smaller_passes_or_one_message(dataset, capsys):
    settings = TIMM | HERE | {"model": "resnet50", "image_size": 224, "batch_size": 128, "epochs": 1}
    with memory_of(2):
        summary = train(dataset, **settings).completion.training
    assert "Accumulating gradients" in capsys.readouterr().err
    assert 0 < summary.peak_gpu_memory_bytes < devices.Gpu(mixed_precision=True).spare_bytes + 2 * 2**30
    with memory_of(0.2), pytest.raises(OutOfMemoryError, match="Lower device_batch_size"):
        train(dataset, "none", **settings)


def test_every_candidate_of_auto_learns_and_answers_as_on_a_cpu(dataset, monkeypatch):
    for rule, answer in (("is_unbeatable", False), ("is_too_far_behind", False), ("helps_an_ensemble", True)):
        monkeypatch.setattr(search_rules, rule, lambda *_, answer=answer: answer)
    monkeypatch.setattr(fine_tune, "is_hopeless", lambda *_, **__: False)
    for name in (search_budget.SMALL, search_budget.LARGE):
        plant_weights("out", name)
    backbone = tiny_backbone(
        "backbone", architecture="test_vit" if IS_REHEARSAL else "vit_small_patch14_dinov2"
    )
    search = {"model": "auto", "code": "none", "candidates": "auto,backbone,student"}
    job = job_for(dataset, **search, embedding_model=backbone, image_size=56, epochs=6, **HERE)
    assert all(tried.validation_accuracy is not None for tried in run(job).completion.training.candidates)
    for candidate in job.lineup:
        location = f"{job.checkpoints}/models/{candidate.key}"
        epochs = ModelFolder.open(location).completion.training.epochs
        # The backbone starts under a fitted head, so its training loss has little room to fall.
        figure = "validation_loss" if candidate.kind == "backbone" else "loss"
        assert not candidate.epochs or getattr(epochs[-1], figure) < getattr(epochs[0], figure)
        model = Classifier(location)
        size = model.config.preprocessing.image_size
        images, _ = next(batches(dataset, "test", batch_size=16, image_size=size, workers=0))
        with monkeypatch.context() as patch:
            patch.setattr(torch.cuda, "is_available", lambda: False)
            expected = Classifier(location).logits(images).softmax(1)
        torch.testing.assert_close(model.logits(images).softmax(1), expected, atol=0.05, rtol=0)


def test_the_launcher_uses_every_gpu(dataset):
    job = job_for(dataset, **TIMM | HERE, workers="auto")
    subprocess.run([sys.executable, "-m", "trainer.task", *job.arguments()], check=True)
    summary = ModelFolder.open(job.model).completion.training
    expected = (1, "cpu") if IS_REHEARSAL else (torch.cuda.device_count(), torch.cuda.get_device_name())
    assert (summary.world_size, summary.device, summary.restarts) == (*expected, 0)


def test_sharded_state_survives_a_kill_on_every_gpu_and_loads_on_a_cpu(monkeypatch):
    ranks = 2 if IS_REHEARSAL else torch.cuda.device_count()
    monkeypatch.setenv("PLAN", json.dumps({"notes": "notes", "SIGKILL": 4}))
    job = sharded_job(checkpoint_every_steps=2, **HERE)
    assert on_ranks(job, ranks) == 0
    model, seen = ModelFolder.open(job.model), notes()
    step = model.completion.training.resumed_from_step
    assert model.is_sharded and step in (2, 4) and seen[f"began-{step}"] == seen[f"after-{step}"]
    exported = dict(StoredWeights(model))
    shutil.rmtree(job.model)
    on_a_cpu = run(job.model_copy(update={"accelerator": "cpu"}))
    assert notes()["began-6"] == seen["after-6"]
    torch.testing.assert_close(dict(StoredWeights(on_a_cpu)), exported, rtol=0, atol=0)
