"""A template's form sends a value for every field, so these two need one that means "not set"."""

from collections.abc import Mapping
from typing import Any

from trainer.settings import Settings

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
