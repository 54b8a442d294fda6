"""Decoded images in shared memory: one flag byte for each image, then the pixels, filled as they are first read."""

import os
import tempfile

import numpy as np

from trainer.data.memory_budget import CACHE_SHARE
from trainer.host import machine

UNCACHED = -1


def shared_memory(size: int) -> int:
    """Allocates zeroed memory that children can inherit and no crash can leave behind, and returns its descriptor.

    Unlike a file in /dev/shm, it is not bound by that mount's size, which is 64 MB in many containers.
    """
    if hasattr(os, "memfd_create"):
        descriptor = os.memfd_create("shardline")
    else:
        with tempfile.TemporaryFile() as file:
            descriptor = os.dup(file.fileno())
    os.ftruncate(descriptor, size)
    return descriptor


def needed_bytes(index: np.ndarray) -> int:
    return len(index) + int(_sizes(index).sum())


def affordable_bytes() -> int:
    return int(machine.available_memory() * CACHE_SHARE)


def pixel_offsets(index: np.ndarray, capacity: int) -> np.ndarray:
    """Returns each image's offset in the cache, or UNCACHED for one that would end past the capacity."""
    sizes = _sizes(index)
    ends = len(index) + np.cumsum(sizes)
    return np.where(ends <= capacity, ends - sizes, UNCACHED)


def places(index: np.ndarray, capacity: int, added: range) -> tuple[np.ndarray | None, np.ndarray]:
    """Returns the offsets of each image's flag and of its pixels. Without `added` rows, a flag's is its row.

    The `added` rows have their flags and pixels after all others, which so keep the places that they have alone.
    """
    if not added:
        return None, pixel_offsets(index, capacity)
    others, own = np.delete(index, added), index[added.start : added.stop]
    start = needed_bytes(others)
    offsets = pixel_offsets(own, capacity - start)
    offsets[offsets != UNCACHED] += start
    return (
        np.insert(np.arange(len(others)), added.start, start + np.arange(len(own))),
        np.insert(pixel_offsets(others, capacity), added.start, offsets),
    )


def _sizes(index: np.ndarray) -> np.ndarray:
    return index["height"].astype(np.int64) * index["width"] * 3
