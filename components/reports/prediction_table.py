"""The CSV of `predict` and `batch`: a row for each file."""

import csv
from collections.abc import Mapping
from typing import Any, TextIO

from trainer.typed_text import as_text

COLUMNS = ("path", "label", "score", "error", "unsure", "unfamiliar")


class PredictionTable:
    """Writes the header at once, and each row as it is added."""

    def __init__(self, file: TextIO, lists_labels: bool, top_k: int = 1, has_heatmaps: bool = False) -> None:
        self._writer = csv.writer(file, lineterminator="\n")
        self._quoting_writer = csv.writer(file, lineterminator="\n", quoting=csv.QUOTE_ALL)
        ranks = [f"{name}_{rank}" for rank in range(2, top_k + 1) for name in ("label", "score")]
        self._header = [*COLUMNS, *["labels"] * lists_labels, *["heatmap"] * has_heatmaps, *ranks]
        self._lists_labels, self._top_k, self._has_heatmaps = lists_labels, top_k, has_heatmaps
        self._writer.writerow(self._header)

    def add(self, path: str, answer: Mapping[str, Any]) -> None:
        """`answer` has the server's keys. One that is absent leaves its cell empty."""
        cells = [as_text(path), *_label_and_score(answer), as_text(answer.get("error"))]
        flags = answer.get("unsure"), answer.get("unfamiliar")
        cells += ["" if flag is None else str(flag).lower() for flag in flags]
        if self._lists_labels:
            cells.append(as_text("|".join(answer.get("labels") or ())))
        if self._has_heatmaps:
            cells.append(as_text(answer.get("heatmap")))
        for ranked in (answer.get("top") or [])[1 : self._top_k]:
            cells += _label_and_score(ranked)
        cells += [""] * (len(self._header) - len(cells))
        # Older Pythons leave a lone carriage return unquoted, which would start a new row.
        (self._quoting_writer if "\r" in "".join(cells) else self._writer).writerow(cells)


def _label_and_score(answer: Mapping[str, Any]) -> tuple[str, str]:
    score = answer.get("score")
    return as_text(answer.get("label")), "" if score is None else f"{score:.6f}"
