"""What the two kinds of storage have in common."""

from collections.abc import Callable, Iterator
from typing import BinaryIO, NamedTuple, Protocol

OnError = Callable[[str, OSError], None]


class Entry(NamedTuple):
    """One file of a listing. `stamp` changes whenever the content does."""

    path: str  # relative to the listed folder, with forward slashes
    size: int
    stamp: str
    modified: float  # seconds since 1970


class Overlay(Protocol):
    """Files that are read as though they lay in a folder, such as an archive's."""

    def covers(self, location: str) -> bool: ...
    def stat(self, location: str) -> Entry | None: ...
    def open_read(self, location: str) -> BinaryIO: ...
    def list_files(self, folder: str) -> Iterator[Entry]: ...


class Conflict(Exception):
    """A conditional write lost: the file is not at the generation that the writer expected."""


ABSENT = 0  # the generation of a file that does not exist
