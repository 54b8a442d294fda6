"""The batch size and learning rate that `auto` stands for."""

import math

from trainer.data.augmentation import PHOTO_CROP_AREA, Augmentation
from trainer.data.window import Window
from trainer.errors import InputError
from trainer.settings import Settings
from trainer.storage.documents import Document
from trainer.workspace.job import Accelerator

RECIPE_FILE = "recipe.json"  # in the folder of checkpoints
MIN_STEPS_PER_EPOCH = 25
MIN_BATCH = 16
DEVICE_BATCH = {"cpu": 32, "gpu": 128, "tpu": 128}  # what does not fit is accumulated
REFERENCE_BATCH = 32
WARM_UP_FRACTION = 0.15
# A backbone with a fitted head has little to learn, and its lower layers least.
GENTLE_RATE, LAYER_DECAY = 5e-5, 0.8
TEXT_CROP_AREA = 0.9
# Two sizes in all, since each is compiled anew on a GPU or TPU.
EARLY_SIDE, SMALLEST_EARLY_SIZE, STRIDE = 0.7, 96, 32
FEWEST_PROGRESSIVE_EPOCHS = 6  # with fewer, the learning rate has all but ended when the full size comes


AUGMENTATIONS = {
    "auto": Augmentation(margins=True),
    "photo": Augmentation(PHOTO_CROP_AREA, flip=True),
    "any_way_up": Augmentation(PHOTO_CROP_AREA, flip=True, turn=True),
    "text": Augmentation(TEXT_CROP_AREA),
    "none": Augmentation(),
}


class Recipe(Document):
    """What depends on the hardware. The first attempt stores it, so that a resume on other hardware keeps it."""

    FORMAT = "shardline.recipe"

    batch_size: int
    learning_rate: float
    window: Window | None = None  # None is a full shuffle


def batch_size_for(settings: Settings, images: int, devices: int, accelerator: Accelerator) -> int:
    """The global batch size. `auto` fills the devices, unless that leaves a small dataset too few steps to learn in."""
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


def learning_rate_for(
    settings: Settings, batch_size: int, fine_tuning: bool, has_batch_norm: bool, gently: bool = False
) -> float:
    if settings.learning_rate != "auto":
        return settings.learning_rate
    # Transformers and ConvNeXts lose what they know at the rates that BatchNorm networks like.
    reference = 1e-4 if fine_tuning and not has_batch_norm else 1e-3
    if gently and not has_batch_norm:
        reference = GENTLE_RATE
    return reference * min(2.0, math.sqrt(batch_size / REFERENCE_BATCH))


def augmentation_for(settings: Settings) -> Augmentation:
    """The augmentation that the settings ask for. By default it neither mirrors an image nor crops its edges away."""
    usual = AUGMENTATIONS[settings.augment]
    if settings.augment == "auto" and settings.fit == "crop":  # the user has given up the edges
        usual = usual._replace(min_crop_area=PHOTO_CROP_AREA)
    return usual._replace(
        min_crop_area=usual.min_crop_area if settings.min_crop_area == "auto" else settings.min_crop_area,
        flip=usual.flip if settings.flip == "auto" else settings.flip,
    )


def early_size_for(settings: Settings) -> tuple[int, int]:
    """A smaller image size, and how many of the first epochs take it: none where it could do harm.

    Patience might stop a training before it has seen the full size, and text needs its pixels.
    """
    size = round(EARLY_SIDE * settings.image_size / STRIDE) * STRIDE
    is_wanted = settings.progressive and not settings.patience and settings.augment not in ("text", "none")
    if not is_wanted or size < SMALLEST_EARLY_SIZE or settings.epochs < FEWEST_PROGRESSIVE_EPOCHS:
        return settings.image_size, 0
    return size, settings.epochs * 2 // 3


def rate_factor(step: int, total: int) -> float:
    """A linear warm-up, then a cosine down to nothing."""
    warm_up = max(1, round(total * WARM_UP_FRACTION))
    if step < warm_up:
        return (step + 1) / warm_up
    return 0.5 * (1 + math.cos(math.pi * (step + 1 - warm_up) / (total + 1 - warm_up)))
