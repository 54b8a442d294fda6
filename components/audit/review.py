"""The review page: one file with the findings, their pictures, and a script that turns decisions into a CSV."""

import base64
from collections import Counter
from typing import Any

import numpy as np

from components.audit.detection import Detected
from components.audit.findings import Findings, name_of, suggestible
from components.datasets.browsing import Images
from components.datasets.corrections import COLUMNS, WITHDRAW, Corrections, id_number, id_text
from components.datasets.for_review import ForReview, SourceImage
from components.reports import html
from components.reports.decision_page import page_data, preview, printable, section, within_budget
from trainer import storage
from trainer.data.dataset import SPLITS
from trainer.data.transforms import decode
from trainer.tasks.label_sets import LabelSets

Item = dict[str, Any]  # an image as the page's script reads it

MOST_SUSPECTS, MOST_COPIES, MOST_STRAYS, MOST_PAIRS = 2000, 500, 200, 20
MOST_APPLIED_PICTURES = 500
EXAMPLES = 3
MOST_COMPARED = 4  # classes beside one image
MOST_ILLUSTRATED_CLASSES = 1500
MOST_PICTURE_BYTES, MOST_EXAMPLE_BYTES = 36_000_000, 9_000_000


def render(
    images: Images,
    detected: Detected,
    findings: Findings,
    corrections: Corrections,
    source: ForReview,
    confirmed: np.ndarray,
) -> str:
    """`confirmed` marks the images whose label a person has given or kept."""
    dataset, items = images.dataset, _Items(images, detected, source)
    copies = [row for group in detected.groups for row in _asked_of(group, confirmed)]
    conflicts = [items.conflict(image) for image in source.images if image.is_conflict]
    sections = [
        section("Conflicting copies", conflicts, source.conflict_count - len(conflicts)),
        items.section("Suspect labels", detected.suspects.tolist(), MOST_SUSPECTS),
        items.section("Near copies", copies, MOST_COPIES),
        items.section("Like no other", detected.strays.tolist(), MOST_STRAYS),
    ]
    # A workspace also remembers decisions on images that this source lacks, such as another dataset's.
    applied = [decision for decision in corrections.decisions if decision.image_id in items.of_source]
    paths = {image.image_id: image.paths[0] for image in source.images}
    asked = {item["id"] for each in sections for item in each["items"]}
    settled = items.applied([decision.image_id for decision in applied if decision.image_id not in asked])
    examples = items.examples()
    page = page_data(
        title=source.data,
        identity=[storage.parent(dataset.location), source.data],
        file="shardline-corrections",
        columns=COLUMNS,
        task=dataset.task,
        classes=list(dataset.class_counts()),
    )
    page |= {
        "sections": sections,
        "settled": section("Applied", settled),
        "examples": [(name, list(map(items.id_of, rows))) for name, rows in examples.items()],
        "applied": [decision.model_dump() | {"path": paths[decision.image_id]} for decision in applied],
        "unlisted": {image_id: {"action": WITHDRAW} for image_id in corrections.withdrawn},
    }
    return html.render(
        "review.html",
        page=page,
        pictures=items.pictures({row for rows in examples.values() for row in rows}),
        summary=findings.summary,
        confused=findings.confused_classes[:MOST_PAIRS],
        unjudged=findings.unjudged_classes,
    )


class _Items:
    """Describes each image once, however many findings it has, and notes the pictures that the page will need."""

    def __init__(self, images: Images, detected: Detected, source: ForReview) -> None:
        self._images, self._detected, self._dataset = images, detected, images.dataset
        self._labels = images.index["label"]
        is_numeric = self._dataset.task.is_numeric
        self._given = (
            LabelSets.one_each(self._labels) if is_numeric else self._dataset.label_sets.take(self._labels)
        )
        self.of_source = {image.image_id: image for image in source.images}
        self._group_of = {row: group for group in detected.groups for row in group}
        self._suspects, self._strays = set(detected.suspects.tolist()), set(detected.strays.tolist())
        self._listed: set[int] = set()
        self._pictured: set[int] = set()
        self._compared: dict[int, None] = {}

    def id_of(self, row: int) -> str:
        return id_text(int(self._images.index["image_id"][row]))

    def section(self, title: str, rows: list[int], most: int) -> dict[str, Any]:
        rows = [row for row in rows if row not in self._listed]
        self._listed.update(rows)
        return section(title, list(map(self._finding, rows[:most])), max(0, len(rows) - most))

    def conflict(self, image: SourceImage) -> Item:
        files = ", ".join(image.paths[:MOST_COMPARED]) + (
            " and others" if image.paths[MOST_COMPARED:] else ""
        )
        note = f"This image has several labels, so it is left out until you choose one. It is {files}."
        return _of_source(image, note)

    def applied(self, image_ids: list[str]) -> list[Item]:
        """The dropped images come first, since no other page shows them."""
        wanted = np.array(list(map(id_number, image_ids)), np.uint64)
        rows = np.flatnonzero(np.isin(self._images.index["image_id"], wanted)).tolist()
        row_of = {self.id_of(row): row for row in rows}
        images = sorted(
            map(self.of_source.__getitem__, image_ids), key=lambda one: (not one.is_left_out, one.paths)
        )
        shown = [row_of[image.image_id] for image in images if image.image_id in row_of]
        self._pictured.update(shown[:MOST_APPLIED_PICTURES])
        items = [_of_source(image, "An earlier file holds a decision on this image.") for image in images]
        return [
            item | {"label": self._label(row_of[item["id"]])} if item["id"] in row_of else item
            for item in items
        ]

    def examples(self) -> dict[str, list[int]]:
        """The images that best show each class that an item is compared with."""
        given, names = self._given, suggestible(self._dataset)
        order = np.lexsort((-self._detected.label_errors.as_example, given.ids))
        rows, bounds = given.owners[order], np.searchsorted(given.ids[order], np.arange(len(names) + 1))
        wanted = list(self._compared)[:MOST_ILLUSTRATED_CLASSES]
        return {names[label]: rows[bounds[label] : bounds[label + 1]][:EXAMPLES].tolist() for label in wanted}

    def pictures(self, examples: set[int]) -> dict[str, bytes]:
        def previews(rows: set[int]) -> dict[str, bytes]:
            found = self._images.pictures(rows, lambda stored: preview(decode(stored)))
            return {self.id_of(row): jpeg for row, jpeg in found.items()}

        left_out = {key: base64.b64decode(image.jpeg) for key, image in self.of_source.items() if image.jpeg}
        return {
            **within_budget(previews(self._pictured) | left_out, MOST_PICTURE_BYTES),
            **within_budget(previews(examples - self._pictured), MOST_EXAMPLE_BYTES),
        }

    def _label(self, row: int) -> str:
        return self._dataset.label_names[self._labels[row]]

    def _finding(self, row: int) -> Item:
        label_errors, label, group = (
            self._detected.label_errors,
            self._label(row),
            self._group_of.get(row, []),
        )
        copies = sorted(
            (other for other in group if other != row), key=lambda other: self._label(other) == label
        )
        notes, suggested, compared = [], None, []
        if row in self._suspects:
            notes.append(label_errors.reason(row, self._dataset.classes))
            suggested = name_of(self._dataset, label_errors.suggested(row))
            compared = _in_doubt(self._given.of_image(row), label_errors.suggested(row))
        if copies:
            differ = self._label(copies[0]) != label
            notes.append(f"One of {len(group)} near copies{' under different labels' if differ else ''}")
            suggested = suggested or _commonest(list(map(self._label, group)), label)
        if row in self._strays:
            notes.append(
                f"{self._detected.strangeness[row]:.1f} times as far from its neighbours as is usual"
            )
            compared = compared or _in_doubt(self._given.of_image(row), [])
        self._pictured.update([row, *copies[:EXAMPLES]])
        self._compared |= dict.fromkeys(compared)
        known, names = self.of_source.get(self.id_of(row)), suggestible(self._dataset)
        return {
            "id": self.id_of(row),
            "path": printable(self._images.short_path(row)),
            "label": label,
            "given": known.labels if known else [label],
            "suggested": suggested,
            "note": ". ".join([*notes, f"It is in {SPLITS[self._images.splits[row]]}."]),
            "compared": [names[each] for each in compared],
            "copies": [
                {
                    "id": self.id_of(other),
                    "label": self._label(other),
                    "split": SPLITS[self._images.splits[other]],
                }
                for other in copies[:EXAMPLES]
            ],
        }


def _of_source(image: SourceImage, note: str) -> Item:
    return {
        "id": image.image_id,
        "path": image.paths[0],
        "label": image.labels[0] if len(image.labels) == 1 else None,
        "given": image.labels,
        "note": note,
        "compared": [],
        "copies": [],
    }


def _asked_of(group: list[int], confirmed: np.ndarray) -> list[int]:
    """The undecided copies. A group that is open though all are decided is shown whole, since its labels differ."""
    return [row for row in group if not confirmed[row]] or group


def _commonest(labels: list[str], own: str) -> str:
    """In a tie, a label other than the image's `own`."""
    counts = Counter(labels)
    return max(counts, key=lambda label: (counts[label], label != own))


def _in_doubt(given: list[int], suggested: list[int]) -> list[int]:
    """The classes that an image would lose, then those that it would gain."""
    return [*sorted(set(given) - set(suggested)), *sorted(set(suggested) - set(given))][:MOST_COMPARED]
