"""The CSV of `predict` and `batch`: a row for each file."""

import csv
from collections.abc import Mapping
from typing import Any, TextIO

from trainer.tasks.label_numbers import number_name
from trainer.typed_text import as_text

COLUMNS = ("path", "label", "score", "error", "unsure", "unfamiliar")
NUMBERS = ("value", "low", "high")


class PredictionTable:
    """Writes the header at once, and each row as it is added."""

    def __init__(self, file: TextIO, lists_labels: bool, top_k: int = 1, has_heatmaps: bool = False) -> None:
        self._file = file
        ranks = [f"{name}_{rank}" for rank in range(2, top_k + 1) for name in ("label", "score")]
        self._header = [*COLUMNS, *["labels"] * lists_labels, *["heatmap"] * has_heatmaps, *ranks]
        self._lists_labels, self._top_k, self._has_heatmaps = lists_labels, top_k, has_heatmaps
        _write(file, self._header)

    def add(self, path: str, answer: Mapping[str, Any]) -> None:
        """`answer` has the server's keys. One that is absent leaves its cell empty."""
        cells = [as_text(path), *_label_and_score(answer), as_text(answer.get("error"))]
        cells += [_flag(answer.get("unsure")), _flag(answer.get("unfamiliar"))]
        if self._lists_labels:
            cells.append(as_text("|".join(answer.get("labels") or ())))
        if self._has_heatmaps:
            cells.append(as_text(answer.get("heatmap")))
        for ranked in (answer.get("top") or [])[1 : self._top_k]:
            cells += _label_and_score(ranked)
        _write(self._file, cells + [""] * (len(self._header) - len(cells)))


class NumberTable:
    """The same for a model that predicts a number."""

    def __init__(self, file: TextIO, has_heatmaps: bool = False) -> None:
        self._file, self._last = file, ["heatmap"] * has_heatmaps
        _write(file, ["path", *NUMBERS, "error", "unfamiliar", *self._last])

    def add(self, path: str, answer: Mapping[str, Any]) -> None:
        numbers = ("" if answer.get(name) is None else number_name(answer[name]) for name in NUMBERS)
        cells = [as_text(path), *numbers, as_text(answer.get("error")), _flag(answer.get("unfamiliar"))]
        _write(self._file, cells + [as_text(answer.get(name)) for name in self._last])


def _write(file: TextIO, cells: list[str]) -> None:
    """Older Pythons leave a lone carriage return unquoted, which would start a new row."""
    quotes_all = "\r" in "".join(cells)
    csv.writer(
        file, lineterminator="\n", quoting=csv.QUOTE_ALL if quotes_all else csv.QUOTE_MINIMAL
    ).writerow(cells)


def _flag(flag: bool | None) -> str:
    return "" if flag is None else str(flag).lower()


def _label_and_score(answer: Mapping[str, Any]) -> tuple[str, str]:
    score = answer.get("score")
    return as_text(answer.get("label")), "" if score is None else f"{score:.6f}"
