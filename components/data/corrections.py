"""corrections=FILE: a person's decisions on single images, applied on top of the source's labels.

An image goes by a hash of its bytes, so a decision follows it through a rename.
"""

import dataclasses
import re
import unicodedata
from collections.abc import Collection, Iterator
from typing import Literal, NamedTuple

import numpy as np
from pydantic import BaseModel

from components.data import columns
from components.data.listing import Listing
from components.data.sources.rows import Reject
from components.data.sources.tables.table_text import Row, TextFile
from trainer import storage
from trainer.errors import InputError, did_you_mean
from trainer.settings import Settings
from trainer.storage.documents import Document

COLUMNS = ("image_id", "path", "label", "action", "new_label")
ACTIONS = ("keep", "relabel", "drop")
DROPPED = "dropped by corrections"
# A spreadsheet would run a cell that begins so. The review page's script has the same rule.
_FORMULA = re.compile(r"[=+\-@\t\r']")


class Decision(BaseModel):
    image_id: str  # as `id_text` writes it
    path: str  # only for the reader
    label: str  # the source's, when the decision was made
    action: Literal["keep", "relabel", "drop"]
    new_label: str = ""

    @property
    def final_label(self) -> str:
        return self.new_label if self.action == "relabel" else self.label


class Corrected(NamedTuple):
    listing: Listing
    image_ids: np.ndarray  # 0 where an image is dropped
    dropped: list[Reject]
    warnings: list[str]


class Corrections(Document):
    """The plan step stores them, so that a run is not changed by an edit made while it lasts."""

    FORMAT = "shardline.corrections"

    decisions: list[Decision] = []

    def apply(self, listing: Listing, image_ids: np.ndarray) -> Corrected:
        """`image_ids` has one for each row of the listing."""
        if not self.decisions:
            return Corrected(listing, image_ids, [], [])
        decisions = sorted(self.decisions, key=lambda decision: id_number(decision.image_id))
        places = columns.positions(
            np.array([id_number(item.image_id) for item in decisions], np.uint64), image_ids
        )
        classes, rows, kept = listing.header.classes, listing.rows.copy(), image_ids.copy()
        labels = {name: label for label, name in enumerate(classes)}
        dropped, overtaken, homeless = [], [], []
        for row in np.flatnonzero(places >= 0).tolist():
            decision, label = decisions[places[row]], classes[rows["label"][row]]
            if decision.action == "drop":
                kept[row] = 0
                dropped.append(Reject(listing.location(row), DROPPED, unreadable=False))
            elif decision.action == "relabel" and decision.new_label not in labels:
                homeless.append(decision)
            elif decision.action == "relabel" and label == decision.label:
                rows["label"][row] = labels[decision.new_label]
            elif decision.action == "relabel" and label != decision.new_label:
                overtaken.append(listing.location(row))
        warnings = []
        if overtaken:
            warnings.append(
                f"{len(overtaken):,} correction(s) were not applied, because the source now gives the image another "
                f"label than their row does, as with {overtaken[0]}. Update the row's label, or remove the row."
            )
        if homeless:
            warnings.append(
                f"{len(homeless):,} correction(s) were not applied, because their new_label is no class of this data, "
                f"such as {homeless[0].new_label!r} for {homeless[0].path or homeless[0].image_id}. "
                "Correct or remove those rows."
            )
        if absent := sorted(set(range(len(decisions))) - set(places.tolist())):
            warnings.append(
                f"{len(absent):,} correction(s) are of images that have been edited or removed, such as "
                f"{decisions[absent[0]].path or decisions[absent[0]].image_id}. Remove those rows."
            )
        return Corrected(dataclasses.replace(listing, rows=rows), kept, dropped, warnings)

    def confirmed(self, image_ids: np.ndarray, labels: np.ndarray, classes: list[str]) -> np.ndarray:
        """Which of these images have the label that a person gave or kept."""
        decided = {id_number(decision.image_id): decision.final_label for decision in self.decisions}
        pairs = zip(image_ids.tolist(), labels.tolist(), strict=True)
        return np.array([decided.get(image_id) == classes[label] for image_id, label in pairs], bool)


def id_text(image_id: int) -> str:
    """With a prefix, or a spreadsheet would take some for numbers."""
    return f"id-{image_id:016x}"


def id_number(text: str) -> int:
    return int(text[3:], 16)


def as_text_cell(text: str) -> str:
    return f"'{text}" if _FORMULA.match(text) else text


def corrections_for(settings: Settings, listing: Listing) -> Corrections:
    """Refuses a file that cannot be applied to these classes. Of two rows for one image, the later counts."""
    if settings.corrections == "none":
        return Corrections()
    location = storage.absolute(settings.corrections)
    if not storage.exists(location):
        raise InputError(f"corrections={location} is not a file. Name the CSV that the review page gave you.")
    spellings = {_plain(name): name for name in listing.header.classes}
    decisions = {}
    for line, cells in _records(location, TextFile(location).rows()):
        decision = _decision(cells, spellings, f"{location}, line {line:,},")
        decisions[decision.image_id] = decision
    return Corrections(decisions=[decisions[image_id] for image_id in sorted(decisions)])


def _records(location: str, rows: Iterator[Row]) -> Iterator[tuple[int, dict[str, str]]]:
    """Titles may stand above the header, and files that were joined repeat it."""
    header: list[str] = []
    for line, cells in rows:
        names = [re.sub(r"[\s-]+", "_", cell.lower()) for cell in cells]
        if {"image_id", "label", "action", "new_label"} <= set(names):
            header = names
        elif header:
            yield line, dict.fromkeys(COLUMNS, "") | dict(zip(header, cells, strict=False))
    if not header:
        raise InputError(
            f"corrections={location} has no header with the columns {', '.join(COLUMNS)}. Name the CSV that the "
            "review page gave you."
        )


def _decision(cells: dict[str, str], spellings: dict[str, str], place: str) -> Decision:
    def class_in(column: str) -> str:
        text = _plain(cells[column])
        return spellings.get(_unquoted(text)) or spellings.get(text) or _unquoted(text)

    image_id, action = cells["image_id"].lower(), cells["action"].lower()
    if not re.fullmatch(r"id-[0-9a-f]{16}", image_id):
        raise InputError(
            f"{place} has the image_id {cells['image_id']!r}. Copy one such as id-0123456789abcdef from the review "
            "page's file or predictions.csv, or remove the row."
        )
    if action not in ACTIONS:
        raise InputError(f"{place} has the action {cells['action']!r}. Use keep, relabel or drop.")
    new_label = class_in("new_label")
    # Only a slip is refused. A class that has left the data must not stop a schedule.
    if action == "relabel" and (not new_label or _is_slip(new_label, spellings.values())):
        raise InputError(
            f"{place} has the new_label {new_label!r}, which is no class of this data."
            f"{did_you_mean(new_label, spellings.values())} Correct it, or remove the row."
        )
    if action != "relabel" and new_label:
        raise InputError(f"{place} has a new_label and the action {action}. Clear the one, or write relabel.")
    return Decision(
        image_id=image_id,
        path=_unquoted(cells["path"]),
        label=class_in("label"),
        action=action,
        new_label=new_label,
    )


def _is_slip(name: str, classes: Collection[str]) -> bool:
    """Numbered classes differ from each other by as little."""
    letters = {re.sub(r"\d", "", other) for other in classes}
    return re.sub(r"\d", "", name) not in letters and bool(did_you_mean(name, classes))


def _plain(name: str) -> str:
    return unicodedata.normalize("NFC", name.strip())


def _unquoted(cell: str) -> str:
    return cell[1:] if cell.startswith("'") and _FORMULA.match(cell, 1) else cell
