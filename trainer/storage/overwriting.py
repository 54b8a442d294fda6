"""Keeps a command from overwriting a file that Shardline did not write, or that someone has edited since."""

import hashlib
import os
import re
from collections.abc import Callable

from trainer import storage
from trainer.errors import InputError

_CHECKSUM_LINE = re.compile(rb"(?:# |<!-- )Shardline checksum ([0-9a-f]{16})(?: -->)?\n")


def refuse_foreign(location: str, is_ours: Callable[[bytes], bool], option: str) -> None:
    """`is_ours` is given the content of the file that is there. `option` is how the user names another."""
    if os.path.isdir(location):
        raise InputError(
            f"{location} is a folder, and a file is to be written there. Choose another {option}."
        )
    if storage.exists(location) and not is_ours(storage.read_bytes(location)):
        raise InputError(
            f"{location} is already there, and Shardline did not write it or it has been edited since. "
            f"Move it away, or choose another {option}."
        )


def with_checksum(content: bytes, comment: str) -> bytes:
    """Adds a last line by which an edit can be noticed. `comment` is the format's own: "# {}" or "<!-- {} -->"."""
    content = content.removesuffix(b"\n") + b"\n"
    return content + comment.format(f"Shardline checksum {_checksum(content)}").encode() + b"\n"


def is_unedited(content: bytes, looks_like_ours: Callable[[bytes], bool]) -> bool:
    """By its checksum line. A file without one is judged by its form."""
    if line := _CHECKSUM_LINE.search(content):
        return line.end() == len(content) and line[1].decode() == _checksum(content[: line.start()])
    return looks_like_ours(content)


def _checksum(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()[:16]
