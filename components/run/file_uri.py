"""A template's parameters are UTF-8. A local folder whose name is not travels as a file:// URI."""

import os
from urllib.parse import quote, unquote_to_bytes

from trainer import storage

SCHEME = "file://"


def to_parameter(location: str) -> str:
    if storage.is_text(location) or storage.is_bucket(location):
        return location
    return SCHEME + quote(os.fsencode(location))


def from_parameter(text: str) -> str:
    return os.fsdecode(unquote_to_bytes(text.removeprefix(SCHEME))) if text.startswith(f"{SCHEME}/") else text
