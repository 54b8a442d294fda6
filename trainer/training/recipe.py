"""The batch size and learning rate that `auto` stands for."""

import math

from trainer.errors import InputError
from trainer.settings import Settings
from trainer.storage.documents import Document
from trainer.workspace.job import Accelerator

MIN_STEPS_PER_EPOCH = 25
MIN_BATCH = 16
DEVICE_BATCH = {"cpu": 32, "gpu": 128, "tpu": 128}  # what does not fit is accumulated
REFERENCE_BATCH = 32
WARM_UP_FRACTION = 0.15


class Recipe(Document):
    """Stored by the first attempt, so that a resume on other hardware goes on with the same samples."""

    FORMAT = "shardline.recipe"

    batch_size: int
    learning_rate: float


def batch_size_for(settings: Settings, images: int, devices: int, accelerator: Accelerator) -> int:
    """Enough to fill the devices, unless that leaves a small dataset too few steps to learn in."""
    if settings.batch_size != "auto":
        return min(settings.batch_size, images)
    largest_useful = 2 ** round(math.log2(max(MIN_BATCH, images / MIN_STEPS_PER_EPOCH)))
    share = max(2, min(DEVICE_BATCH[accelerator], largest_useful // devices))  # BatchNorm needs two images
    return min(share * devices, images)


def refuse_idle_devices(batch_size: int, devices: int) -> None:
    if batch_size < devices:
        raise InputError(
            f"A batch of {batch_size} images cannot be shared by {devices} devices. "
            "Use fewer replicas, a larger batch_size or more images."
        )


def learning_rate_for(settings: Settings, batch_size: int, fine_tuning: bool, has_batch_norm: bool) -> float:
    if settings.learning_rate != "auto":
        return settings.learning_rate
    # Transformers and ConvNeXts lose what they know at the rates that BatchNorm networks like.
    reference = 1e-4 if fine_tuning and not has_batch_norm else 1e-3
    return reference * min(2.0, math.sqrt(batch_size / REFERENCE_BATCH))


def rate_factor(step: int, total: int) -> float:
    """A linear warm-up, then a cosine down to nothing."""
    warm_up = max(1, round(total * WARM_UP_FRACTION))
    if step < warm_up:
        return (step + 1) / warm_up
    return 0.5 * (1 + math.cos(math.pi * (step + 1 - warm_up) / (total + 1 - warm_up)))
