"""Keeps one model's logits for one split, so that judging it again runs no network."""

import contextlib
from collections.abc import Callable, Iterable
from typing import NamedTuple

import numpy as np

from trainer import storage
from trainer.errors import CorruptDataError
from trainer.storage.arrays import pack, unpack
from trainer.storage.documents import Document

MOST_CACHED_LOGITS = 1 << 22


class CacheEntry(NamedTuple):
    """Where a task may keep one model's predictions for one split."""

    stem: str  # the file's location without its ending
    made_by: str  # a digest of the model and the code; a file with another is out of date
    may_write: Callable[[], bool]  # to be asked once the logits have been read


class CachedLogits(Document):
    FORMAT = "shardline.logits"

    made_by: str


def cached_logits(logits: Iterable[np.ndarray], count: int, cache: CacheEntry) -> Iterable[np.ndarray]:
    """The same `count` logits, which are left unread if the cache has them. Too many are not kept."""
    if not 0 < count <= MOST_CACHED_LOGITS:
        return logits
    location, header = f"{cache.stem}.npz", CachedLogits(made_by=cache.made_by)
    with contextlib.suppress(FileNotFoundError, CorruptDataError):  # they can be made again
        stored, arrays = unpack(CachedLogits, storage.read_bytes(location), location)
        if stored == header:
            return [arrays["logits"]]
    whole = np.concatenate(list(logits))
    if cache.may_write():
        storage.write_bytes(location, pack(header, logits=whole))
    return [whole]
