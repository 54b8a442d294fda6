"""Estimates how long a training will take, for `shardline plan`."""

from typing import NamedTuple

from components.hardware import machine_for
from components.jobs import search_budget
from components.jobs.auto_job import Machines, wants_backbone
from trainer.data.sampling import likely_embedded
from trainer.settings import Settings
from trainer.workspace.candidates import Candidate

PASSES_IN_A_STEP = 3  # the backward pass costs two forward ones
# An accelerator waits for images beyond this rate: about four cores decode for each.
IMAGES_A_SECOND_FOR_A_DEVICE = 8000
START_SECONDS = 300  # for a rented machine to start and fetch its image


class Duration(NamedTuple):
    hours: float | None
    basis: str


def likely_duration(
    settings: Settings, training: int, images: int, machines: Machines, measured_rate: float = 0.0
) -> Duration:
    """Estimates the hours for a dataset of `images` images, of which `training` are trained on.

    `measured_rate` is an earlier run's images a second, or 0 if there is none.
    """
    machine = machine_for(settings)
    rate = search_budget.compute_rate(settings, *machines)
    devices = 0 if machine.accelerator == "cpu" else machine.devices * settings.replicas

    def seconds_for(count: float, cost: float) -> float:
        return count * max(cost / rate, 1 / (IMAGES_A_SECOND_FOR_A_DEVICE * devices) if devices else 0)

    def seconds_of(candidate: Candidate) -> float:
        cost = search_budget.cost_of(candidate.model) * (candidate.image_size / 224) ** 2
        if candidate.epochs:
            return seconds_for(candidate.epochs * training, PASSES_IN_A_STEP * cost)
        return seconds_for(likely_embedded(images), cost)

    basis = f"The rate of {settings.hardware} is an estimate"
    if candidates := machines.planned(settings, training):
        seconds = sum(seconds_of(item) for item in candidates if item.seconds)
    elif measured_rate:
        seconds = settings.epochs * training / measured_rate
        basis = f"The rate, {measured_rate:,.0f} images/s, was measured in the last run"
    elif ":" in settings.model:
        return Duration(None, "The speed of your own network is known after its first run.")
    else:
        seconds = seconds_for(settings.epochs * training, PASSES_IN_A_STEP * _cost_of(settings))
        if wants_backbone(settings):
            seconds += seconds_of(search_budget.backbone_for(settings))
    if machines.laptop_cores:
        return Duration(seconds / 3600, f"{basis}.")
    return Duration((seconds + START_SECONDS) / 3600, f"{basis}. Five minutes to start is an estimate.")


def _cost_of(settings: Settings) -> float:
    """Returns the billions of multiply-adds in one image's forward pass."""
    size = settings.image_size
    import torch
    from torch.utils.flop_counter import FlopCounterMode

    from trainer.networks import models

    config = models.describe(settings.model, ["a", "b"], size, size, "#ffffff")
    with models.reporting_model_errors(config, images=2), FlopCounterMode(display=False) as counter:
        models.build(config).eval()(torch.zeros(1, 3, size, size))
    return counter.get_total_flops() / 2e9
