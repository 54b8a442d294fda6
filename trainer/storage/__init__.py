"""Files at a location: a local path or a gs:// URI, always held as `str` because `Path` damages URIs.

A missing file raises FileNotFoundError, an outage or full disk OSError, and a bucket's refusal InputError.
"""

import os
import re
from collections.abc import Callable, Iterator
from types import ModuleType
from typing import BinaryIO

from trainer.errors import InputError
from trainer.storage import disk
from trainer.storage.base import ABSENT, Conflict, Entry, OnError

__all__ = ["ABSENT", "Conflict", "Entry"]


def is_bucket(location: str) -> bool:
    return location.startswith("gs://")


def absolute(location: str) -> str:
    """A typed location in the form that every process reads alike."""
    if re.match(r"gs://[^/]", location.strip(), re.IGNORECASE):
        return "gs://" + location.strip()[5:].rstrip("/")
    if not location or re.match(r"[A-Za-z][A-Za-z0-9]+://|gs:/", location):
        raise InputError(f"Cannot use the location {location!r}. Give a local path or gs://BUCKET/FOLDER.")
    return os.path.abspath(os.path.expanduser(location))


def is_text(location: str) -> bool:
    """False for a name whose bytes are not UTF-8, which neither a template nor a job can carry."""
    return not re.search("[\ud800-\udfff]", location)


def require_text(name: str, location: str) -> None:
    if not is_text(location):
        shown = os.fsencode(location).decode(errors="backslashreplace")
        raise InputError(
            f"{name} is {shown}, which is not a UTF-8 name. Rename it, or pass the whole path of a link to it "
            "that has a plain name."
        )


def join(location: str, *parts: str) -> str:
    return "/".join((location.rstrip("/"), *parts))


def parent(location: str) -> str:
    return location.rstrip("/").rpartition("/")[0] or "/"


def name(location: str) -> str:
    return location.rstrip("/").rpartition("/")[2]


def stat(location: str) -> Entry | None:
    """None when there is no such file; a folder is no file."""
    return _backend(location).stat(location)


def exists(location: str) -> bool:
    return stat(location) is not None


def open_read(location: str) -> BinaryIO:
    return _backend(location).open_read(location)


def read_bytes(location: str) -> bytes:
    return _backend(location).read_bytes(location)


def read_versioned(location: str) -> tuple[bytes, int]:
    """The content, and the generation to pass to `write_bytes`."""
    return _backend(location).read_versioned(location)


def write_bytes(location: str, data: bytes, if_generation: int | None = None) -> None:
    """Writes all or nothing. Raises Conflict unless the file is at `if_generation`; ABSENT only creates."""
    _backend(location).write_bytes(location, data, if_generation)


def download(location: str, file: str) -> None:
    _backend(location).download(location, file)


def upload(file: str, location: str) -> None:
    _backend(location).upload(file, location)


def list_files(
    folder: str, skip: Callable[[str], bool] = lambda _: False, on_error: OnError | None = None
) -> Iterator[Entry]:
    """Every file below the folder, at any depth. A missing folder is an empty one.

    `skip` is given relative paths. A folder that it accepts is not opened, so it must accept its files too.
    With `on_error`, what cannot be listed on a disk is passed to it by its relative path, and the rest goes on.
    """
    if is_bucket(folder):
        return (entry for entry in _backend(folder).list_files(folder) if not skip(entry.path))
    return disk.list_files(folder, skip, on_error)


def list_folders(folder: str) -> list[str]:
    return _backend(folder).list_folders(folder)


def delete(location: str) -> None:
    """Deleting a missing file is no error."""
    _backend(location).delete(location)


def delete_folder(folder: str) -> None:
    _backend(folder).delete_folder(folder)


def _backend(location: str) -> ModuleType:
    if not is_bucket(location):
        return disk
    from trainer.storage import bucket  # Google's client is slow to import

    return bucket
