"""Keeps a command from overwriting a file that Shardline did not write, or that someone has edited since."""

import hashlib
import os
import re
from collections.abc import Callable

from trainer import storage
from trainer.errors import InputError

_CHECKSUM_LINE = re.compile(rb"(?:# |<!-- )Shardline checksum ([0-9a-f]{16})(?: -->)?\n")


def refuse_overwrite(location: str, is_ours: Callable[[bytes], bool], option: str) -> None:
    """Raises if a file is at `location` and `is_ours` rejects its content. `option` is the flag that chose it."""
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
    """Appends a checksum line that shows later edits. `comment` is the file's comment syntax, such as "# {}"."""
    content = content.removesuffix(b"\n") + b"\n"
    return content + comment.format(f"Shardline checksum {_checksum(content)}").encode() + b"\n"


def is_unedited(content: bytes, looks_like_ours: Callable[[bytes], bool] = lambda _: False) -> bool:
    """Whether the content matches its checksum line. Without such a line, `looks_like_ours` decides."""
    if line := _CHECKSUM_LINE.search(content):
        return line.end() == len(content) and line[1].decode() == _checksum(content[: line.start()])
    return looks_like_ours(content)


def _checksum(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()[:16]
