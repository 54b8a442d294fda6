"""Turns a batch job's output files, whose lines come in any order, into one CSV."""

import csv
import hashlib
import io
import json
import re
from collections.abc import Iterable, Iterator
from typing import Any

from components.reports.prediction_table import COLUMNS, NumberTable, PredictionTable
from trainer import storage
from trainer.settings import digest
from trainer.storage.overwriting import refuse_overwrite

READ_BYTES = 8 << 20

Answer = dict[str, Any]


def read_output(folder: str) -> tuple[dict[str, Answer], str]:
    """Each file's prediction or error, and the first complaint that names no file."""
    answers: dict[str, Answer] = {}
    complaint = ""
    for line in _lines(folder) if folder else ():
        try:
            row = json.loads(line)
            answer, path = _answer(row), row["instance"]  # for a list of files, that is the address
            if path not in answers or answers[path].get("error"):  # a retry may have succeeded
                answers[path] = answer
        except (ValueError, KeyError, TypeError, AttributeError):
            complaint = complaint or line[:300].decode(errors="replace").strip()
    return answers, complaint


def checksum_file_for(table: str, root: str) -> str:
    """Where the table's checksum is kept: under the root, in a folder whose underscore no model's name can have."""
    return storage.join(root, "_tables", f"{digest(table)}.sha256")


def refuse_foreign_table(table: str, checksum_file: str) -> None:
    def is_ours(content: bytes) -> bool:
        if storage.exists(checksum_file):
            return storage.read_bytes(checksum_file) == _hash(content).hex().encode()
        return _has_our_form(content)

    refuse_overwrite(table, is_ours, "--out")


def _has_our_form(content: bytes) -> bool:
    """Whether the CSV is as we write it. A spreadsheet changes its line ends, or how scores and flags are written."""
    if not content.startswith(tuple(f"{','.join(COLUMNS)}{end}\n".encode() for end in ("", ",labels"))):
        return False
    try:
        header, *rows = csv.reader(io.StringIO(content.decode(errors="replace"), newline=""))
    except csv.Error:
        return False
    return all(
        len(row) == len(header)
        and re.fullmatch(r"(\d\.\d{6})?", row[2])
        and set(row[4:6]) <= {"true", "false", ""}
        for row in rows
    )


def write_table(location: str, answers: Iterable[tuple[str, Answer]], checksum_file: str = "") -> int:
    """Returns how many rows hold an error."""
    text, answers = io.StringIO(), list(answers)
    keys = {key for _, answer in answers for key in answer}
    table = NumberTable(text) if "value" in keys else PredictionTable(text, lists_labels="labels" in keys)
    for path, answer in answers:
        table.add(path, answer)
    content = text.getvalue().encode(errors="backslashreplace")
    storage.write_bytes(location, content)
    if checksum_file:
        storage.write_bytes(checksum_file, _hash(content).hex().encode())
    return sum(bool(answer.get("error")) for _, answer in answers)


def _answer(row: dict[str, Any]) -> Answer:
    if "prediction" in row:
        return dict(row["prediction"])
    error = row["error"]
    return {"error": str(error.get("message", error) if isinstance(error, dict) else error)}


def _lines(folder: str) -> Iterator[bytes]:
    """Streams the lines of every output file, because Google documents two ways of naming them and one may be huge."""
    for entry in sorted(storage.list_files(folder)):
        rest = b""
        with storage.open_read(storage.join(folder, entry.path)) as file:
            while entry.size and (chunk := file.read(READ_BYTES)):
                *lines, rest = (rest + chunk).split(b"\n")
                yield from lines
        yield rest


def _hash(data: bytes) -> bytes:
    return hashlib.sha256(data).digest()
