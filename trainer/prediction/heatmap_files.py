"""The PNG files of `predict --heatmaps`."""

import hashlib
import importlib.util
import os
import re
from collections.abc import Sequence

import cv2

from trainer import storage
from trainer.data import images
from trainer.errors import InputError
from trainer.host import progress
from trainer.prediction.predictor import square_of

SHORTER_SIDE = 512  # a map has no finer detail, and a larger PNG is slow to write
LONGEST_STEM = 40  # characters, which fit any file system's limit in bytes


class HeatmapFiles:
    """Draws a model's heat maps into a folder. `paths` are the files and folders that are being predicted."""

    def __init__(self, model: str, folder: str, paths: Sequence[str]) -> None:
        if importlib.util.find_spec("torch") is None:
            raise InputError(
                "Heat maps need PyTorch, which is not installed. Run `pip install torch torchvision timm`, "
                "or leave out --heatmaps."
            )
        from trainer.prediction.classifier import Classifier

        self._as_typed, self._folder = folder, storage.absolute(folder)
        _check_folder(folder, paths)
        self._classifier = Classifier(model)

    def write(self, path: str, label: str | None) -> str | None:
        """Explains `label`, or a model's only output. Returns the PNG's path, or None if the image has since gone."""
        from trainer.prediction import heatmaps

        config, source = self._classifier.config, storage.absolute(path)
        rules = config.preprocessing
        try:
            data = storage.read_bytes(source)
            square = square_of(data, rules)
            image = images.to_pixels(data, SHORTER_SIDE, rules.background, rules)
        except (images.UnreadableImage, InputError, OSError, MemoryError) as error:
            progress.warn(f"{path} has no heat map, since it could not be read a second time: {error}")
            return None
        output = config.classes.index(label) if label is not None and config.num_classes > 1 else 0
        overlay = heatmaps.overlay_on(image, heatmaps.heat_of(self._classifier, square, output), rules)
        png = cv2.imencode(".png", cv2.cvtColor(overlay, cv2.COLOR_RGB2BGR))[1].tobytes()
        name = _name_of(source, png)
        # The name follows from the content, so a file that has it is this map, or someone's edit of it.
        if not storage.exists(location := storage.join(self._folder, name)):
            storage.write_bytes(location, png)
        return storage.join(self._as_typed, name)


def _name_of(source: str, png: bytes) -> str:
    stem = re.sub(r"\W", "_", os.path.splitext(storage.name(source))[0])[:LONGEST_STEM]
    return f"{stem}-{hashlib.sha256(os.fsencode(source) + png).hexdigest()[:16]}.png"


def _check_folder(folder: str, paths: Sequence[str]) -> None:
    storage.require_writable(folder, "--heatmaps")
    resolved = _resolved(folder)
    for path in paths:
        try:
            is_inside = resolved.startswith(_resolved(path))
        except InputError:  # its row will say what is wrong with it
            continue
        if is_inside:
            raise InputError(
                f"The heat maps in {folder} would be taken for images of {path} from then on. "
                f"Give --heatmaps a folder outside {path}."
            )


def _resolved(location: str) -> str:
    """Without links, and with a closing slash."""
    location = storage.absolute(location)
    return storage.join(location if storage.is_bucket(location) else os.path.realpath(location), "")
