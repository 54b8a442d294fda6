"""Reads the instances for a custom loop's predictor, from JSON lines or a CSV."""

import json
import re
from collections.abc import Iterator
from typing import Any, NamedTuple

from components.sources.table_text import TextFile, tidy_rows
from components.sources.text import UndecodableText
from trainer import storage
from trainer.errors import InputError

# Only what would be written back alike, so that an id such as 007 or 1e5 stays text.
NUMBER = re.compile(r"(0|-?[1-9][0-9]{0,17})|-?(0|[1-9][0-9]{0,17})\.[0-9]+")
FORMS = "Give a file of JSON lines, or a CSV with a header."


class Instance(NamedTuple):
    line: int  # or its place in a JSON list, from 1
    value: Any
    fault: str | None = None  # why it could not be read


class _InstanceFile(TextFile):
    def table(self) -> Iterator[Instance]:
        rows = tidy_rows(self.separated_rows(spaces=False))
        _, names = next(rows, (0, []))
        if names and names[0].lower().startswith("sep="):  # Excel's line that names the separator
            _, names = next(rows, (0, []))
        if "" in names[1:] or len(set(names)) < len(names):
            raise InputError(f"The first row of {self.location} must give each column a name of its own.")
        for line, cells in rows:
            if len(cells) > len(names):
                yield Instance(line, None, f"the row has {len(cells)} cells, and the header has {len(names)}")
            else:
                cells += [""] * (len(names) - len(cells))
                yield Instance(
                    line, {name: _typed(cell) for name, cell in zip(names, cells, strict=True) if name}
                )

    def documents(self) -> Iterator[Instance]:
        if self.location.lower().endswith(".json"):
            whole = _parsed(1, self.lines().read())
            listed = (
                whole.value.get("instances", [whole.value]) if isinstance(whole.value, dict) else whole.value
            )
            if isinstance(listed, list):
                yield from (Instance(place, value) for place, value in enumerate(listed, 1))
                return
        for line, text in enumerate(self.lines(), 1):
            if text := text.strip().strip("\ufeff\x1a"):
                yield _parsed(line, text)


def read_instances(location: str) -> Iterator[Instance]:
    """A CSV's row becomes an object. A .json file may also hold a list, or a request as the server takes it."""
    if not storage.exists(location):
        raise InputError(f"{location} is not a file, and a custom loop's model predicts from one. {FORMS}")
    try:
        file = _InstanceFile(location, "utf-8")
    except UndecodableText:
        raise InputError(f"{location} is not UTF-8 text. {FORMS}") from None
    return file.table() if location.lower().endswith((".csv", ".tsv")) else file.documents()


def _parsed(line: int, text: str) -> Instance:
    try:
        return Instance(
            line, json.loads(text, parse_constant=lambda _: None)
        )  # pandas writes NaN for a blank
    except (ValueError, RecursionError) as error:
        return Instance(line, None, f"not valid JSON ({getattr(error, 'msg', 'too large')})")


def _typed(cell: str) -> Any:
    return json.loads(cell) if NUMBER.fullmatch(cell) else cell or None
