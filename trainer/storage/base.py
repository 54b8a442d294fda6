"""What the two kinds of storage have in common."""

from collections.abc import Callable
from typing import NamedTuple

OnError = Callable[[str, OSError], None]


class Entry(NamedTuple):
    """One file of a listing. `stamp` changes whenever the content does."""

    path: str  # relative to the listed folder, with forward slashes
    size: int
    stamp: str
    modified: float  # seconds since 1970


class Conflict(Exception):
    """A conditional write lost: the file is not at the generation that the writer expected."""


ABSENT = 0  # the generation of a file that does not exist
