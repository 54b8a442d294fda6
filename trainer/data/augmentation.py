"""How training images are varied."""

from typing import NamedTuple

PHOTO_CROP_AREA = 0.4


class Augmentation(NamedTuple):
    """The defaults leave an image as it is."""

    min_crop_area: float = 1.0
    flip: bool = False
    turn: bool = False  # all four quarter turns
    margins: bool = False  # around an image that is not cropped: they shrink and move it, and hide nothing
