"""How values travel as a template's parameters, which are UTF-8 and are never left unset."""

import os
from collections.abc import Mapping
from typing import Any
from urllib.parse import quote, unquote_to_bytes

from trainer import storage
from trainer.settings import Settings

# The version of the calls from a template to its image. Raise it, here and in the plan step's declaration,
# whenever a declaration changes what it calls.
STEPS_VERSION = 7
SCHEME = "file://"


def to_parameter(location: str) -> str:
    if storage.is_utf8(location) or storage.is_bucket(location):
        return location
    return SCHEME + quote(os.fsencode(location))


def from_parameter(text: str) -> str:
    return os.fsdecode(unquote_to_bytes(text.removeprefix(SCHEME))) if text.startswith(f"{SCHEME}/") else text


# model=auto fits them to its budget unless they are set.
ZERO_IS_UNSET = ("epochs", "image_size")


def default_of(name: str) -> Any:
    return 0 if name in ZERO_IS_UNSET else Settings.model_fields[name].default


def description_of(name: str) -> str:
    field = Settings.model_fields[name]
    unset = f" 0: {field.default}, or what model=auto has time for." if name in ZERO_IS_UNSET else ""
    return f"{field.description}{unset}"


def filled_in(fields: Mapping[str, Any]) -> dict[str, Any]:
    return {
        name: value
        for name, value in fields.items()
        if value is not None and not (name in ZERO_IS_UNSET and value == 0)
    }
