"""Every image's logit for every label, on disk: written image by image, and read label by label."""

import tempfile
import weakref
from collections.abc import Iterable

import numpy as np

CELLS_AT_ONCE = 1 << 21


class LogitTable:
    def __init__(self, batches: Iterable[np.ndarray], columns: int) -> None:
        self._file = tempfile.SpooledTemporaryFile(8 * CELLS_AT_ONCE)  # noqa: SIM115
        weakref.finalize(self, self._file.close)
        self._columns = columns
        self._tiles: list[int] = []  # the number of images in each; inside one, a label's logits lie together
        self._first, self._block = 0, np.empty((0, 0), np.float32)
        held: list[np.ndarray] = []
        for batch in batches:
            held.append(batch)
            if sum(map(len, held)) * columns >= CELLS_AT_ONCE:
                self._write(held)
        self._write(held)

    def _write(self, held: list[np.ndarray]) -> None:
        if held:
            self._tiles.append(sum(map(len, held)))
            self._file.write(np.concatenate(held).astype(np.float32).T.tobytes())
            held.clear()

    def column(self, column: int) -> np.ndarray:
        if not 0 <= column - self._first < len(self._block):
            width = max(1, CELLS_AT_ONCE // max(1, sum(self._tiles)))
            self._first = column - column % width
            width, start = min(width, self._columns - self._first), 0
            parts = [np.empty((width, 0), np.float32)]
            for images in self._tiles:
                self._file.seek(4 * (start + self._first * images))
                parts.append(
                    np.frombuffer(self._file.read(4 * width * images), np.float32).reshape(width, images)
                )
                start += self._columns * images
            self._block = np.hstack(parts)
        return self._block[column - self._first]
