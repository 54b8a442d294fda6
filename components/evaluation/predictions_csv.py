"""predictions.csv: a model's answer for each held-out image."""

import csv
import io
from collections.abc import Mapping

import numpy as np

from components.datasets.browsing import Images
from components.datasets.corrections import as_text_cell, id_text
from trainer import storage
from trainer.tasks.scores import Scores

COLUMNS = ("image_id", "path", "split", "label", "predicted")  # the task's details and copy_in_train follow


def write_predictions(
    location: str, images: Images, by_split: Mapping[str, Scores], leaked: np.ndarray
) -> None:
    text, is_numeric = io.StringIO(), images.dataset.task.is_numeric  # a negative number is no formula
    writer = csv.writer(text)
    writer.writerow([*COLUMNS, *next(iter(by_split.values())).details, "copy_in_train"])
    for split, scores in by_split.items():
        details = scores.details.values()
        writer.writerows(
            (
                id_text(int(images.index["image_id"][row])),
                images.path(row),  # absolute, so never a formula
                split,
                *(scores.named(place) if is_numeric else map(as_text_cell, scores.named(place))),
                *("" if np.isnan(column[place]) else f"{column[place]:.6f}" for column in details),
                str(leaked[row]).lower(),
            )
            for place, row in enumerate(images.rows_of(split).tolist())
        )
    # With the mark by which Excel knows UTF-8.
    storage.write_bytes(location, text.getvalue().encode("utf-8-sig", errors="backslashreplace"))
