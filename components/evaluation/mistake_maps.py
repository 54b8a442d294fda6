"""The heat maps beside a report's worst mistakes. They are cached, so that judging a model again loads no network."""

import contextlib

import numpy as np
import simplejpeg
from PIL import Image

from components.evaluation.outputs import Outputs
from components.evaluation.prediction_cache import cache_file, stamp_of
from components.evaluation.scoring import batches_of_files
from components.records.run_plan import RunPlan
from trainer import storage
from trainer.errors import InputError
from trainer.host import progress

SIDE, QUALITY = 144, 80


class MistakeMaps:
    def __init__(self, plan: RunPlan, outputs: Outputs, split: str, rows: np.ndarray) -> None:
        """An image goes by its position among these `rows` of the split."""
        self._plan, self._outputs, self._split, self._rows = plan, outputs, split, rows
        self._has_failed = False

    def of(self, image: int, name: str = "") -> bytes | None:
        """A JPEG of what speaks for the class `name`, or for the only output. None if the network has no maps."""
        outputs, row = self._outputs, self._rows[image : image + 1]
        if self._has_failed or (name and name not in outputs.config.classes):
            return None
        output = outputs.config.classes.index(name) if name else 0
        image_id = outputs.dataset.index(self._split)["image_id"][row[0]]
        ending = f"{stamp_of(self._plan, outputs.model)}-{image_id:016x}-{output}.jpg"
        location = cache_file(self._plan, outputs.model, outputs.dataset, ending)
        with contextlib.suppress(FileNotFoundError):
            return storage.read_bytes(location)
        try:
            jpeg = self._drawn(row, output)
        except (
            InputError,
            MemoryError,
        ) as error:  # a report without maps must not keep a model from the registry
            progress.say(f"The report has no heat maps. {error}")
            self._has_failed = True
            return None
        storage.write_bytes(location, jpeg)
        return jpeg

    def _drawn(self, row: np.ndarray, output: int) -> bytes:
        from trainer.prediction.heatmaps import overlays  # it imports torch

        classifier = self._outputs.classifier
        (square,) = batches_of_files(classifier, self._outputs.originals, self._split, row)
        (overlay,) = overlays(classifier, square.transpose(0, 2, 3, 1), [output])
        return simplejpeg.encode_jpeg(np.array(Image.fromarray(overlay).resize((SIDE, SIDE))), QUALITY)
