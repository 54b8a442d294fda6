"""The review page: one file with the findings, their pictures, and a script that turns decisions into a CSV."""

import base64
from typing import Any

import numpy as np

from components.audit.detection import Detected
from components.audit.findings import Findings, name_of, suggestible
from components.datasets.browsing import Images
from components.datasets.corrections import COLUMNS, Corrections, id_text
from components.reports import html
from trainer import storage
from trainer.data.dataset import SPLITS, Dataset
from trainer.settings import digest
from trainer.tasks.label_sets import NO_LABEL, SEPARATOR, LabelSets

MOST_SUSPECTS, MOST_COPIES, MOST_STRAYS, MOST_PAIRS = 2000, 500, 200, 20
EXAMPLES = 3
MOST_COMPARED = 4  # classes beside one image
MOST_ILLUSTRATED_CLASSES = 1500


def render(images: Images, detected: Detected, findings: Findings, corrections: Corrections) -> str:
    dataset, labels, label_errors = images.dataset, images.index["label"], detected.label_errors
    given = LabelSets.one_each(labels) if dataset.task.is_numeric else dataset.label_sets.take(labels)
    suspects = [
        {
            "row": row,
            "suggested": name_of(dataset, label_errors.suggested(row)),
            "compared": _compared(given.of_image(row), label_errors.suggested(row)),
            "note": label_errors.reason(row, dataset.classes),
        }
        for row in detected.suspects[:MOST_SUSPECTS].tolist()
    ]
    copies = [_copy(row, group, labels, dataset) for group in detected.groups[:MOST_COPIES] for row in group][
        :MOST_COPIES
    ]
    strays = [
        {
            "row": row,
            "compared": _compared(given.of_image(row), []),
            "note": f"{detected.strangeness[row]:.1f} times as far from its neighbours as is usual",
        }
        for row in detected.strays[:MOST_STRAYS].tolist()
    ]
    items: list[dict[str, Any]] = [*suspects, *copies, *strays]
    wanted = dict.fromkeys(label for item in items for label in item.get("compared", ()))
    examples = _examples(given, label_errors.as_example, list(wanted)[:MOST_ILLUSTRATED_CLASSES])
    shown = {row for item in items for row in (item["row"], *item.get("copies", ()))}.union(
        *examples.values()
    )
    sections = [
        {"title": "Suspect labels", "items": suspects, "count": len(detected.suspects)},
        {"title": "Near copies", "items": copies, "count": sum(map(len, detected.groups))},
        {"title": "Like no other", "items": strays, "count": len(detected.strays)},
    ]
    review = {
        # Another dataset version keeps the decisions, and another model's page has its own.
        "store": f"shardline-{digest(storage.parent(dataset.location))}",
        "columns": COLUMNS,
        "classes": suggestible(dataset),
        "numeric": dataset.task.is_numeric,
        "present": list(dataset.class_counts()),
        "sets": _spelling_of_sets(dataset),
        "sections": sections,
        "examples": examples,
        "images": {row: _described(images, row, jpeg) for row, jpeg in images.thumbnails(shown).items()},
        "applied": [decision.model_dump() for decision in corrections.decisions],
    }
    return html.render(
        "review.html",
        review=review,
        summary=findings.summary,
        confused=findings.confused_classes[:MOST_PAIRS],
        unjudged=findings.unjudged_classes,
    )


def _spelling_of_sets(dataset: Dataset) -> dict[str, Any] | None:
    """How the page's script writes a set of labels. It gets Python's order, since a browser sorts differently."""
    spelling = {"separator": SEPARATOR, "none": NO_LABEL, "order": sorted(dataset.class_counts())}
    return spelling if dataset.task.lists_labels else None


def _compared(given: list[int], suggested: list[int]) -> list[int]:
    """The classes in doubt: those that it would lose, then those that it would gain."""
    return [*sorted(set(given) - set(suggested)), *sorted(set(suggested) - set(given))][:MOST_COMPARED]


def _copy(row: int, group: list[int], labels: np.ndarray, dataset: Dataset) -> dict[str, Any]:
    others = sorted(
        (other for other in group if other != row), key=lambda other: labels[other] == labels[row]
    )
    item = {"row": row, "copies": others[:EXAMPLES], "note": f"One of {len(group)} near copies"}
    if labels[others[0]] != labels[row]:
        item |= {
            "suggested": dataset.label_names[labels[others[0]]],
            "note": f"{item['note']} under different labels",
        }
    return item


def _examples(given: LabelSets, as_example: np.ndarray, wanted: list[int]) -> dict[int, list[int]]:
    """The images that show each class best."""
    order = np.lexsort((-as_example, given.ids))
    rows, bounds = given.owners[order], np.searchsorted(given.ids[order], np.arange(given.ids.max() + 2))
    return {label: rows[bounds[label] : bounds[label + 1]][:EXAMPLES].tolist() for label in wanted}


def _described(images: Images, row: int, jpeg: bytes) -> dict[str, Any]:
    return {
        "id": id_text(int(images.index["image_id"][row])),
        "path": images.short_path(row),
        "label": images.dataset.label_names[images.index["label"][row]],
        "split": SPLITS[images.splits[row]],
        "jpeg": base64.b64encode(jpeg).decode(),
    }
