"""A dataset's images as the user's files hold them. `predict` is given such files, and not the stored copies."""

import contextlib
import os
import tempfile
import weakref
from collections.abc import Callable, Iterator
from typing import TypeVar

import numpy as np

from components.datasets.browsing import Sources
from components.datasets.convert import sources_of
from components.datasets.listing import LISTED, Listing, ListingHeader
from components.sources.containers import Container
from trainer import storage
from trainer.data.dataset import Dataset, jpeg_of
from trainer.data.sampling import Subset
from trainer.errors import InputError
from trainer.host import machine
from trainer.host.parallel import bounded_map
from trainer.storage import columns

T = TypeVar("T")

PARALLEL_READS = 32


class Originals:
    """Reads a dataset's source files. Where one has been changed or removed, its stored copy stands in."""

    def __init__(self, dataset: Dataset) -> None:
        self.dataset = dataset
        self.stand_ins: set[int] = set()  # image ids
        self._ids, self._listing = _listed(dataset)
        # A sample lies scattered over all of a packed source's files, which would have to be read whole.
        self.uses_stored = isinstance(dataset, Subset) and _is_packed(self._listing)
        # An archive is read from front to back, so its images wait in a file for their turn.
        self._unpacked = tempfile.TemporaryFile()  # noqa: SIM115
        weakref.finalize(self, self._unpacked.close)
        self._spans: dict[int, tuple[int, int] | None] = {}  # by row of the listing

    def map(self, function: Callable[[bytes], T], split: str, rows: np.ndarray) -> Iterator[T]:
        """Applies `function` to the file of each of these rows of a split, in their order."""
        index, shards = self.dataset.index(split)[rows], self.dataset.shard_locations(split)
        listed = columns.positions(self._ids, index["image_id"])
        if self.uses_stored:
            listed[:] = -1
        self._unpack(listed[listed >= 0])

        def of_file(place: int) -> T:
            image_id, offset, length, shard = index[["image_id", "offset", "length", "shard"]][place].tolist()
            if (data := self._read(int(listed[place]))) and columns.hash64(data) == image_id:
                return function(data)
            if not self.uses_stored:
                self.stand_ins.add(image_id)
            return function(jpeg_of(storage.read_range(shards[shard], offset, length), shards[shard], offset))

        is_remote = self._listing is not None and storage.is_bucket(self._listing.location(0))
        is_remote |= self.uses_stored and storage.is_bucket(self.dataset.location)
        return bounded_map(of_file, range(len(rows)), PARALLEL_READS if is_remote else machine.thread_count())

    @property
    def are_listed(self) -> bool:
        return self._listing is not None

    @property
    def warnings(self) -> list[str]:
        said = (
            f"{len(self.stand_ins):,} file(s) have been changed or removed since {self.dataset.location} was "
            "prepared, so their stored, smaller copies were scored."
        )
        return [said] if self.stand_ins else []

    def _unpack(self, rows: np.ndarray) -> None:
        listing = self._listing
        if listing is None or not _is_packed(listing) or not len(rows):
            return
        rows = np.setdiff1d(rows, list(self._spans)).astype(np.int64)
        self._spans |= dict.fromkeys(rows.tolist())
        with contextlib.suppress(InputError, FileNotFoundError):  # it has changed, or gone
            for source in sources_of(listing, rows):
                if source.data:
                    self._spans[source.row] = self._unpacked.tell(), self._unpacked.write(source.data)
        self._unpacked.flush()

    def _read(self, row: int) -> bytes | None:
        if span := self._spans.get(row):
            return os.pread(self._unpacked.fileno(), span[1], span[0])
        with contextlib.suppress(
            FileNotFoundError, NotADirectoryError, IsADirectoryError, PermissionError, InputError
        ):
            return storage.read_bytes(self._listing.location(row)) if self._listing and row >= 0 else None
        return None


def _is_packed(listing: Listing | None) -> bool:
    return listing is not None and bool(listing.containers or listing.header.record_image)


def _listed(dataset: Dataset) -> tuple[np.ndarray, Listing | None]:
    """The image ids, sorted, and a listing with a row for each. A dataset without a file of sources has neither."""
    try:
        image_ids, base, paths, keys, packing = Sources.of(dataset)
    except FileNotFoundError:
        return np.empty(0, np.uint64), None
    record_image, indexes, *texts = packing or ("", "")
    rows = np.zeros(len(paths), LISTED)
    rows["key"] = keys
    header = ListingHeader(classes=[], count=len(paths), class_count=0, record_image=record_image)
    containers = list(map(Container, texts[::3], texts[1::3], texts[2::3]))
    return image_ids, Listing(header, base, base, paths, rows, [], [], "", containers, indexes)
