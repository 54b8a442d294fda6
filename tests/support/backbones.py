"""Networks for model=auto that need no hub."""

import functools
import json
from pathlib import Path

import safetensors.torch
import timm
import torch

from components.jobs.search_budget import SMALL

HEADS = ("fc.", "classifier.", "head.fc.")


def tiny_backbone(folder, seed=0, licence="mit", architecture="test_vit"):
    """A timm folder with random weights, whose features still tell colours apart."""
    Path(folder).mkdir(parents=True, exist_ok=True)
    safetensors.torch.save_file(_random_weights(architecture, seed), f"{folder}/model.safetensors")
    config = {"architecture": architecture, "pretrained_cfg": {"license": licence}}
    Path(folder, "config.json").write_text(json.dumps(config))
    return str(Path(folder).absolute())


def plant_weights(workspace, architecture=SMALL):
    """Where a first run would have stored the published weights."""
    from trainer import storage

    storage.write_bytes(f"{workspace}/inputs/{architecture}.safetensors", _headless(architecture))


@functools.cache
def _headless(architecture):
    weights = _random_weights(architecture, 0)
    return safetensors.torch.save(
        {name: value for name, value in weights.items() if not name.startswith(HEADS)}
    )


@functools.cache
def _random_weights(architecture, seed):
    torch.manual_seed(seed)
    return timm.create_model(architecture).state_dict()


def write_timm_model(
    location,
    architecture,
    classes,
    image_size=32,
    shorter_side=48,
    fit="crop",
    resize="pillow",
    int8_weights=False,
):
    from trainer.export.int8_weights import round_weights
    from trainer.networks import models
    from trainer.workspace import model_folder

    torch.manual_seed(0)
    config = models.describe(
        architecture, classes, image_size, shorter_side, "#204060", fit, restart_markers=True
    )
    config.preprocessing.resize = resize
    network = models.build(config)
    with torch.no_grad():  # timm starts many weights at zero, which would hide differences in the input
        for parameter in network.parameters():
            parameter += 0.1 * torch.randn_like(parameter)
    if int8_weights:
        config.int8_weights = True
        round_weights(network)
    files = {
        model_folder.WEIGHTS: safetensors.torch.save(network.state_dict()),
        model_folder.CONFIG: config.to_bytes(),
        model_folder.TRAINED_ON: b"",
    }
    model_folder.write_model_folder(str(location), files, model_folder.TrainingSummary(steps=0))
    return str(location)
