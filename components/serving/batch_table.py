"""From a batch job's output files, whose lines come in any order, to one CSV."""

import base64
import csv
import functools
import hashlib
import io
import json
import re
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from components.reports.prediction_table import COLUMNS, PredictionTable
from trainer import storage
from trainer.host.parallel import BUCKET_REQUESTS, bounded_map
from trainer.settings import digest
from trainer.storage.overwriting import refuse_foreign

READ_BYTES = 8 << 20

Answer = dict[str, Any]


def read_output(folder: str, paths: Sequence[str]) -> tuple[dict[str, Answer], str]:
    """Each file's prediction or error, and the first complaint that names no file."""
    answers: dict[str, Answer] = {}
    complaint = ""
    by_content = functools.cache(lambda: _by_content(paths))
    for line in _lines(folder) if folder else ():
        try:
            row = json.loads(line)
            answer, instance = _answer(row), row.get("instance", row)
            # Whether Vertex repeats a listed file's address or its bytes is not documented.
            given = instance if isinstance(instance, str) else instance["b64"]
            named = [given] if storage.is_bucket(given) else by_content()[_hash(base64.b64decode(given))]
        except (ValueError, KeyError, TypeError, AttributeError):
            complaint = complaint or line[:300].decode(errors="replace").strip()
            continue
        for path in named:
            if path not in answers or answers[path].get("error"):  # a retry may have succeeded
                answers[path] = answer
    return answers, complaint


def checksum_file_for(table: str, root: str) -> str:
    """A CSV has no room for a checksum, so it is kept in the root. No model's name starts with the underscore."""
    return storage.join(root, "_tables", f"{digest(table)}.sha256")


def refuse_foreign_table(table: str, checksum_file: str) -> None:
    def is_ours(content: bytes) -> bool:
        if storage.exists(checksum_file):
            return storage.read_bytes(checksum_file) == _hash(content).hex().encode()
        return _has_our_form(content)

    refuse_foreign(table, is_ours, "--out")


def _has_our_form(content: bytes) -> bool:
    """A spreadsheet that saves the file changes its line ends, or how it writes scores and flags."""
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
    table = PredictionTable(text, lists_labels=any("labels" in answer for _, answer in answers))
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
    """Of every file, because Google's documents name the files in two ways. One may be gigabytes long."""
    for entry in sorted(storage.list_files(folder)):
        rest = b""
        with storage.open_read(storage.join(folder, entry.path)) as file:
            while entry.size and (chunk := file.read(READ_BYTES)):
                *lines, rest = (rest + chunk).split(b"\n")
                yield from lines
        yield rest


def _by_content(paths: Sequence[str]) -> dict[bytes, list[str]]:
    def hash_of(path: str) -> bytes:
        try:
            return _hash(storage.read_bytes(path))
        except FileNotFoundError:  # deleted since
            return b""

    found: dict[bytes, list[str]] = {}
    for path, hash_ in zip(paths, bounded_map(hash_of, paths, BUCKET_REQUESTS), strict=True):
        found.setdefault(hash_, []).append(path)
    return found


def _hash(data: bytes) -> bytes:
    return hashlib.sha256(data).digest()
