"""Training a tiny model: in this process where one rank is enough, since a launch takes seconds."""

import contextlib
import uuid

import safetensors.torch
import torch

from pipelines.local import training
from tests.support import CHECKOUT
from trainer import storage
from trainer.launch import rank
from trainer.settings import parse_settings
from trainer.workspace.model_folder import ModelFolder

TINY = {
    "model": "tiny_models:plain",
    "code": str(CHECKOUT / "tests/support/tiny_models.py"),
    "image_size": 32,
    "epochs": 2,
    "batch_size": 16,
    "hardware": "cpu",
}


class Killed(BaseException):
    pass


def job_for(dataset, out="out", **settings):
    location = getattr(dataset, "location", dataset)
    return training.job_for(
        str(location), str(out), parse_settings(TINY | {"workers": 0} | settings), uuid.uuid4().hex
    )


def train(dataset, out="out", **settings):
    return run(job_for(dataset, out, **settings))


def run(job):
    rank.train(job)
    return ModelFolder.open(job.model)


def interrupt(job, beats):
    """Stops a job abruptly. It beats twice as it starts, then after each step and validation batch."""
    count = iter(range(beats))

    def beat():
        if next(count, None) is None:
            raise Killed

    with contextlib.suppress(Killed):
        rank.train(job, beat)
    assert not storage.exists(f"{job.model}/complete.json")
    return job


def weights(model):
    return safetensors.torch.load(
        storage.read_bytes(f"{getattr(model, 'location', model)}/model.safetensors")
    )


def assert_same_weights(first, second, tolerance=0.0):
    torch.testing.assert_close(weights(first), weights(second), rtol=0, atol=tolerance)
