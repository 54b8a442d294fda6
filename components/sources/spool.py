"""Lists that are kept in scratch files, and read back a batch at a time."""

import errno
import functools
import os
import pickle
import uuid
from collections.abc import Iterator
from typing import Any, BinaryIO

from trainer.host.temporary import TemporaryFolder


class Scratch:
    """A folder that is made when it is first needed, and deleted when nothing refers to it."""

    @functools.cached_property
    def _folder(self) -> TemporaryFolder:
        return TemporaryFolder()

    def file(self, name: str = "") -> str:
        return os.path.join(self._folder.path, name or uuid.uuid4().hex)


def append(file: str, data: bytes) -> None:
    try:
        with open(file, "ab") as stream:
            stream.write(data)
    except OSError as error:  # a failed write names no file
        raise OSError(error.errno or errno.EIO, error.strerror, file) from None


class Spool:
    def __init__(self, scratch: Scratch) -> None:
        self._scratch, self._file = scratch, ""

    def add(self, batch: Any) -> None:
        self._file = self._file or self._scratch.file()
        append(self._file, pickle.dumps(batch, pickle.HIGHEST_PROTOCOL))

    def clear(self) -> None:
        if self._file:
            os.unlink(self._file)
        self._file = ""

    def __iter__(self) -> Iterator[Any]:
        if self._file:
            with open(self._file, "rb") as stream:
                yield from _batches(stream, os.path.getsize(self._file))


def _batches(stream: BinaryIO, size: int) -> Iterator[Any]:
    while stream.tell() < size:
        yield pickle.load(stream)
