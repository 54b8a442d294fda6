"""Text files as people and spreadsheets save them, read into rows of cells."""

import csv
import io
import itertools
import json
import re
from collections import Counter
from collections.abc import Iterable, Iterator
from typing import Any, TextIO

from components.sources.text import decode_text
from trainer import storage
from trainer.errors import InputError

MAX_TABLE_BYTES = 1 << 30
SAMPLE_ROWS = 300
VERTEX_SPLIT = "aiplatform.googleapis.com/ml_use"
LIST_SEPARATOR = "\x1f"  # between the items of a JSON list
EMPTY_LIST = "[]"  # an image with no label, where a blank is one that nobody has labelled

Row = tuple[int, list[str]]  # with its line number

_SEPARATORS = ("\t", ";", ",", "|")


def table_bytes(location: str) -> bytes:
    entry = storage.stat(location)
    if entry and entry.size > MAX_TABLE_BYTES:
        raise InputError(
            f"{location} is over the limit of 1 GiB for a file of labels in this form. A CSV, JSONL or Parquet "
            "table that gives each image's whole path may be larger."
        )
    return storage.read_bytes(location)


def tidy_rows(rows: Iterable[Row]) -> Iterator[Row]:
    """Without blank rows, the spaces around cells, and blank cells at the end."""
    for line, cells in rows:
        cells = [cell.strip().strip("\ufeff\u200b\x1a\0") for cell in cells]
        while cells and not cells[-1]:
            cells.pop()
        if cells:
            yield line, cells


class TextFile:
    def __init__(self, location: str, encoding: str) -> None:
        self.location = location
        self.description = f"the table {storage.name(location)}"
        self.list_columns: set[str] = set()
        self.has_nulls = False
        self.warnings: list[str] = []
        self._kinds: dict[tuple[str, type], None] = {}  # of JSON's fields
        self._load(encoding)

    def _load(self, encoding: str) -> None:
        # Kept as UTF-8, since a StringIO takes four bytes for each character.
        self._data = decode_text(table_bytes(self.location), self.location, encoding).encode()

    def count_lines(self) -> int:
        return self._data.count(b"\n")

    def where(self, line: int) -> str:
        return f"{self.location}, line {line:,}"

    def lines(self) -> TextIO:
        return io.TextIOWrapper(io.BytesIO(self._data), "utf-8", newline="")

    def rows(self) -> Iterator[Row]:
        start = self.lines().read(200).lstrip()
        is_json = re.match(r'\{\s*["\']|\[\s*\{', start) or self.location.endswith(".jsonl")
        return tidy_rows(self._json_rows(start[:1] == "[") if is_json else self.separated_rows())

    def separated_rows(self, spaces: bool = True) -> Iterator[Row]:
        """Without `spaces`, a file that has no other separator is one column."""
        sample = [line for line in itertools.islice(self.lines(), SAMPLE_ROWS) if line.strip()]
        separator = _separator(sample)
        separator = "," if separator == " " and not spaces else separator
        lines = map(str.strip, self.lines()) if separator == " " else self.lines()
        reader = csv.reader(lines, delimiter=separator, skipinitialspace=True)
        line = 1
        try:
            for cells in reader:
                if reader.line_num - line > 20:
                    raise csv.Error("a quotation mark is never closed")
                yield line, cells
                line = reader.line_num + 1
        except csv.Error as error:
            raise InputError(
                f"{self.location}, line {line:,}, is not valid CSV ({error}). Correct it."
            ) from None

    def _json_rows(self, is_array: bool) -> Iterator[Row]:
        kinds = self._kinds = self._kinds or dict.fromkeys(
            (name, type(value)) for _, item in self._objects(is_array) for name, value in item.items()
        )
        names = list(dict.fromkeys(name for name, _ in kinds))
        self.list_columns = {name for name, kind in kinds if kind is list}
        self.has_nulls = True
        yield 0, names
        for line, item in self._objects(is_array):
            yield line, [as_label(item.get(name)) for name in names]

    def _objects(self, is_array: bool) -> Iterator[tuple[int, dict[str, Any]]]:
        line = 1
        try:
            if is_array:
                for line, item in enumerate(json.load(self.lines()), 1):
                    yield line, _flattened(item)
                return
            for line, text in enumerate(self.lines(), 1):
                if text := text.strip().lstrip("\ufeff"):
                    yield line, _flattened(json.loads(text))
        except (ValueError, AttributeError, TypeError, RecursionError) as error:
            raise InputError(
                f"{self.location}, line {line:,}, is not a JSON object that describes one image ({error}). "
                'Write one to a line, such as {"file_name": "1.jpg", "label": "cat"}.'
            ) from None


def _separator(lines: list[str]) -> str:
    """The separator that cuts most lines into the same number of cells.

    csv.Sniffer gives up on title rows and on Vertex's rows of two or three cells. CleverCSV cuts `1.jpg,a|b|c` at
    the bars, and gives up on tabs before labels that hold commas.
    """
    if lines and (declared := re.fullmatch(r'"?sep=(.)"?\s*', lines[0], re.IGNORECASE)):
        return declared[1]

    def evenness(separator: str) -> tuple[int, int]:
        cut = [re.sub(r'"[^"]*"', "", line).count(separator) for line in lines]
        widths = Counter(count for count in cut if count)
        return widths.total(), max(widths.values(), default=0)

    best = max(_SEPARATORS, key=evenness)
    return best if 2 * evenness(best)[0] >= evenness(" ")[0] else " "


def _flattened(item: dict[str, Any]) -> dict[str, Any]:
    """A line of Vertex's import file becomes a path, a label and a split."""
    if "imageGcsUri" not in item.keys():  # noqa: SIM118 (raises for anything but an object)
        return item
    annotations = item.get("classificationAnnotations") or [item.get("classificationAnnotation") or {}]
    return {
        "image_uri": item["imageGcsUri"],
        "label": [annotation.get("displayName") for annotation in annotations],
        "split": (item.get("dataItemResourceLabels") or {}).get(VERTEX_SPLIT),
    }


def as_label(value: Any) -> str:
    return EMPTY_LIST if value == [] else as_cell(value)


def as_cell(value: Any) -> str:
    if isinstance(value, list):
        return LIST_SEPARATOR.join(map(as_cell, value))
    return "" if value is None else str(value).replace("\0", "")
