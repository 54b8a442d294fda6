"""Reads a user's own TFRecord files of tf.train.Example in any order, and verifies their checksums."""

import contextlib
import os
from array import array
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np
from filelock import FileLock

from trainer import storage
from trainer.data import records
from trainer.data.dataset import local_copies
from trainer.errors import InputError
from trainer.settings import digest

GZIP_MAGIC = b"\x1f\x8b\x08"


class RecordSet(contextlib.ExitStack):
    """The records of every file under `location/folder` with .tfrec in its name, in the order of the names."""

    def __init__(
        self,
        location: str,
        folder: str = "",
        on_progress: Callable[[], object] = lambda: None,
        downloads: str = "",
    ) -> None:
        super().__init__()
        location = storage.join(location, folder) if folder else location
        self._locations = [storage.join(location, entry.path) for entry in record_files(location)]
        # The machine's first rank to get here downloads for all.
        with FileLock(os.path.join(downloads, ".lock")) if downloads else contextlib.nullcontext():
            self._files = self.enter_context(local_copies(self._locations, on_progress, downloads))
        self._offsets = []
        for file, shown in zip(self._files, self._locations, strict=True):
            self._offsets.append(_record_offsets(file, shown))
            on_progress()
        self._firsts = np.cumsum([0] + [len(offsets) - 1 for offsets in self._offsets])

    def __len__(self) -> int:
        return int(self._firsts[-1])

    def __getitem__(self, index: int) -> dict[str, list[Any]]:
        if not 0 <= index < len(self):
            raise IndexError(index)
        file = int(np.searchsorted(self._firsts, index, side="right")) - 1
        position = index - self._firsts[file]
        start, end = self._offsets[file][position : position + 2]
        with open(self._files[file], "rb", buffering=0) as stream:
            record = os.pread(stream.fileno(), end - start, start)
        try:
            return records.parse_example(records.unframe(record, self._locations[file], start))
        except ValueError:
            raise InputError(f"{self._locations[file]} holds a record that is no tf.train.Example.") from None

    def columns(self, indices: Iterable[int]) -> dict[str, np.ndarray]:
        """Returns each feature of those records as an array of records x values. Features must have fixed lengths."""
        examples = [self[index] for index in indices]
        return {
            # NumPy's own bytes type drops trailing zero bytes.
            name: np.array(
                [example[name] for example in examples],
                object if values and isinstance(values[0], bytes) else None,
            )
            for name, values in (examples[0] if examples else {}).items()
        }


def is_record_file(entry: storage.Entry) -> bool:
    name = storage.name(entry.path).lower()
    return ".tfrec" in name and not name.startswith(".")


def record_files(location: str) -> list[storage.Entry]:
    entries = sorted(filter(is_record_file, storage.list_files(location)))
    if not entries:
        raise InputError(f"{location} is no folder of TFRecord files. Their names must contain .tfrec.")
    return entries


def fingerprint(entries: list[storage.Entry]) -> str:
    return digest([(entry.path, entry.size, entry.stamp) for entry in entries])


def check_start(start: bytes, size: int, location: str) -> None:
    """Refuses a file by its first bytes, unless they are the header of a record that fits in it."""
    with contextlib.suppress(InputError):
        if not size or records.FRAME_BYTES + records.payload_length(start, location, 0) <= size:
            return
    if start.startswith(GZIP_MAGIC):
        raise InputError(f"{location} is compressed, so it cannot be read at random. Unpack it with gunzip.")
    raise InputError(
        f"{location} has .tfrec in its name, but does not begin with a whole TFRecord. If it is an index or a "
        "note, move it out of the folder; if it is compressed, unpack it; if it is damaged, restore it."
    )


def _record_offsets(file: str, location: str) -> array:
    """Returns the offset at which each record starts, followed by the one at which the last record ends."""
    offsets = array("q", [0])
    with open(file, "rb") as stream:
        check_start(stream.read(records.HEADER_BYTES), os.path.getsize(file), location)
        stream.seek(0)
        while header := stream.read(records.HEADER_BYTES):
            offsets.append(
                stream.seek(records.payload_length(header, location, offsets[-1]) + 4, os.SEEK_CUR)
            )
    return offsets
