"""The review page: one file with the findings, their pictures, and a script that turns decisions into a CSV."""

import base64
from typing import Any

import numpy as np

from components.audit.detection import Detected
from components.audit.findings import Findings
from components.data.corrections import COLUMNS, Corrections, id_text
from components.data.data_report.browsing import Images
from components.reports import html
from trainer import storage
from trainer.data.dataset import SPLITS
from trainer.settings import digest

MOST_SUSPECTS, MOST_COPIES, MOST_STRAYS, MOST_PAIRS = 2000, 500, 200, 20
EXAMPLES = 3
MOST_ILLUSTRATED_CLASSES = 1500


def render(images: Images, detected: Detected, findings: Findings, corrections: Corrections) -> str:
    labels, opinions = images.index["label"], detected.opinions
    suspects = [
        {
            "row": row,
            "suggested": int(opinions.rival[row]),
            "note": f"{opinions.of_rival[row]:.0%} against {opinions.of_label[row]:.0%} for its label",
        }
        for row in detected.suspects[:MOST_SUSPECTS].tolist()
    ]
    copies = [_copy(row, group, labels) for group in detected.groups[:MOST_COPIES] for row in group][
        :MOST_COPIES
    ]
    strays = [
        {"row": row, "note": f"{detected.strangeness[row]:.1f} times as far from its neighbours as is usual"}
        for row in detected.strays[:MOST_STRAYS].tolist()
    ]
    items: list[dict[str, Any]] = [*suspects, *copies, *strays]
    named = (
        label
        for item in items
        for label in (int(labels[item["row"]]), item.get("suggested"))
        if label is not None
    )
    examples = _examples(labels, opinions.of_label, list(dict.fromkeys(named))[:MOST_ILLUSTRATED_CLASSES])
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
        "store": f"shardline-{digest(storage.parent(images.dataset.location))}",
        "columns": COLUMNS,
        "classes": images.dataset.classes,
        "present": list(images.dataset.class_counts()),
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
    )


def _copy(row: int, group: list[int], labels: np.ndarray) -> dict[str, Any]:
    others = sorted(
        (other for other in group if other != row), key=lambda other: labels[other] == labels[row]
    )
    item = {"row": row, "copies": others[:EXAMPLES], "note": f"One of {len(group)} near copies"}
    if labels[others[0]] != labels[row]:
        item |= {"suggested": int(labels[others[0]]), "note": f"{item['note']} under different labels"}
    return item


def _examples(labels: np.ndarray, of_label: np.ndarray, wanted: list[int]) -> dict[int, list[int]]:
    """The images whose label is surest."""
    order = np.lexsort((-of_label, labels))
    bounds = np.searchsorted(labels[order], np.arange(int(labels.max()) + 2))
    return {label: order[bounds[label] : bounds[label + 1]][:EXAMPLES].tolist() for label in wanted}


def _described(images: Images, row: int, jpeg: bytes) -> dict[str, Any]:
    return {
        "id": id_text(int(images.index["image_id"][row])),
        "path": images.short_path(row),
        "label": int(images.index["label"][row]),
        "split": SPLITS[images.splits[row]],
        "jpeg": base64.b64encode(jpeg).decode(),
    }
