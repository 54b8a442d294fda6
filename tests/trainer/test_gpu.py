"""Skipped without a CUDA device. `make gpu` runs these and the GPU benchmark."""

import pytest
import torch

from tests.support import shardline
from tests.support.training import TINY, assert_same_weights, interrupt, job_for, run, train
from trainer.data.loader import batches
from trainer.session import devices

pytestmark = [pytest.mark.gpu, pytest.mark.skipif(not torch.cuda.is_available(), reason="no CUDA device")]
ON_GPU = {"hardware": "t4x1", "model": "tiny_models:stateful"}


def test_copies_arrive_whole_while_slots_are_reused(dataset):
    gpu = devices.Gpu(mixed_precision=True)
    options = {"batch_size": 8, "image_size": 64, "workers": 2, "epochs": 5}
    copied = [gpu.put(images) for images, _ in batches(dataset, "train", **options)]
    assert torch.equal(
        torch.cat(copied).cpu(), torch.cat([images for images, _ in batches(dataset, "train", **options)])
    )


def test_full_precision_agrees_with_the_cpu(dataset):
    assert_same_weights(
        train(dataset, "gpu", hardware="t4x1", precision="fp32"), train(dataset), tolerance=5e-3
    )


@pytest.mark.parametrize("half_type", [torch.float16, torch.bfloat16])
def test_mixed_precision_learns_and_resumes(dataset, monkeypatch, half_type):
    monkeypatch.setattr(devices, "half_type_for", lambda major: half_type)
    job = interrupt(job_for(dataset, epochs=15, checkpoint_every_steps=5, mixup=0.2, **ON_GPU), 30)
    summary = run(job).completion.training
    assert summary.resumed_from_step > 0 and summary.peak_gpu_memory_bytes > 0
    assert summary.epochs[-1].loss < 0.8 * summary.epochs[0].loss


def test_the_launcher_uses_every_gpu_with_a_compiled_model(dataset):
    result = shardline("train", dataset.location, "--out", "out", **TINY | ON_GPU, compile=True)
    assert (result["world_size"], result["device"]) == (
        torch.cuda.device_count(),
        torch.cuda.get_device_name(),
    )
