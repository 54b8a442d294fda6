"""corrections=FILE: a person's decisions on single images, applied on top of the source's labels.

An image goes by a hash of its bytes, so a decision follows it through a rename.
"""

import re
import unicodedata
from collections import Counter
from collections.abc import Collection, Iterator, Mapping
from decimal import Decimal
from typing import Literal, NamedTuple

import numpy as np
from pydantic import BaseModel

from components.datasets.listing import Listing
from components.sources import numbers
from components.sources.rows import Reject, class_name
from components.sources.table_text import Row, TextFile
from trainer import storage
from trainer.errors import InputError, did_you_mean, remedy
from trainer.settings import Settings
from trainer.storage import columns
from trainer.storage.documents import Document
from trainer.tasks.label_sets import NO_LABEL, SEPARATOR, set_name
from trainer.tasks.task import Task

COLUMNS = ("image_id", "path", "label", "action", "new_label")
WITHDRAW = "withdraw"
ACTIONS = ("keep", "relabel", "drop", WITHDRAW)
DROPPED = "dropped by corrections"
# A spreadsheet would run a cell that begins so. The review page's script has the same rule.
_FORMULA = re.compile(r"[=+\-@\t\r']")
_SHORTEST_NUMBER = re.compile(r"-?(0|[1-9][0-9]*)(\.[0-9]*[1-9])?")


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
    """The corrections in force in a workspace. A run has its own copy, so that no edit changes it while it lasts."""

    FORMAT = "shardline.corrections"

    decisions: list[Decision] = []
    withdrawn: list[str] = []  # the ids of rows that said so, or a browser would offer the old decision again

    def apply(self, listing: Listing, image_ids: np.ndarray) -> Corrected:
        """`image_ids` has one for each row of the listing."""
        if not self.decisions:
            return Corrected(listing, image_ids, [], [])
        decisions = sorted(self.decisions, key=lambda decision: id_number(decision.image_id))
        places = columns.positions(
            np.array([id_number(item.image_id) for item in decisions], np.uint64), image_ids
        )
        kept, known, task = image_ids.copy(), set(listing.class_names), listing.task
        rows = np.flatnonzero(places >= 0).tolist()
        given = {row: listing.header.classes[listing.rows["label"][row]] for row in rows}
        of_copies: dict[int, list[str]] = {}
        for row in rows:
            of_copies.setdefault(places[row], []).append(given[row])
        relabelled, dropped, overtaken, homeless = {}, [], [], []
        for row in rows:
            # The page showed the labels of all of an image's files together, where the task merges them.
            decision, merged = decisions[places[row]], task.merged(of_copies[places[row]])
            # Where copies have conflicting labels, a decision that starts from any one of them settles all.
            settles = not merged and decision.label in of_copies[places[row]]
            label = decision.label if settles else merged or given[row]
            # A drop with no label holds whatever the source says. One with a label holds for all copies.
            if decision.action == "drop" and decision.label in ("", label, *of_copies[places[row]]):
                kept[row] = 0
                dropped.append(Reject(listing.location(row), DROPPED, unreadable=False))
            elif decision.action == "drop":
                overtaken.append((listing.location(row), decision))
            elif decision.action == "relabel" and not known.issuperset(task.labels_in(decision.new_label)):
                homeless.append(decision)
            elif settles or (decision.action == "relabel" and label == decision.label):
                relabelled[row] = decision.final_label
            elif decision.action == "relabel" and label != decision.new_label:
                overtaken.append((listing.location(row), decision))
        warnings = []
        if overtaken:
            warnings.append(
                f"{len(overtaken):,} correction(s) were not applied, because the source now gives the image another "
                f"label than their row does, as with {overtaken[0][0]}. Update the row's label. "
                + _how_to_withdraw(overtaken[0][1])
            )
        if homeless:
            warnings.append(
                f"{len(homeless):,} correction(s) were not applied, because their new_label is no class of this data, "
                f"such as {homeless[0].new_label!r} for {homeless[0].path or homeless[0].image_id}. "
                f"Correct those rows. {_how_to_withdraw(homeless[0])}"
            )
        if absent := sorted(set(range(len(decisions))) - set(places.tolist())):
            warnings.append(
                f"{len(absent):,} correction(s) are of images that have been edited or removed, such as "
                f"{decisions[absent[0]].path or decisions[absent[0]].image_id}. "
                + _how_to_withdraw(decisions[absent[0]])
            )
        return Corrected(listing.relabelled(relabelled), kept, dropped, warnings)

    def confirmed(self, image_ids: np.ndarray, labels: np.ndarray, names: list[str]) -> np.ndarray:
        """Which of these images have the label that a person gave or kept. `labels` are positions in `names`."""
        decided = {id_number(decision.image_id): decision.final_label for decision in self.decisions}
        pairs = zip(image_ids.tolist(), labels.tolist(), strict=True)
        return np.array([decided.get(image_id) == names[label] for image_id, label in pairs], bool)


class Edits(NamedTuple):
    """What the `corrections` setting asks for."""

    rows: dict[str, Decision | None]  # by image id; None withdraws the image's decision
    withdraws_all: bool = False

    def applied_to(self, earlier: Corrections) -> Corrections:
        """An image that the file does not mention keeps its decision."""
        kept = {} if self.withdraws_all else {decision.image_id: decision for decision in earlier.decisions}
        merged = {**kept, **self.rows}
        decisions = [decision for key in sorted(merged) if (decision := merged[key])]
        return Corrections(decisions=decisions, withdrawn=withdrawn_after(earlier.withdrawn, self.rows))


def withdrawn_after(earlier: list[str], rows: Mapping[str, object]) -> list[str]:
    """The ids whose last row withdrew them. Such a row is None."""
    return sorted(key for key, row in (dict.fromkeys(earlier) | dict(rows)).items() if row is None)


def _how_to_withdraw(decision: Decision) -> str:
    return (
        f"To forget that one, give corrections a file in which {decision.image_id} has the action withdraw."
    )


def id_text(image_id: int) -> str:
    """An image id as text. It has a prefix, or a spreadsheet would take some ids for numbers."""
    return f"id-{image_id:016x}"


def id_number(text: str) -> int:
    return int(text[3:], 16)


def as_text_cell(text: str) -> str:
    return f"'{text}" if _FORMULA.match(text) else text


def corrections_for(settings: Settings, listing: Listing) -> Corrections:
    """Only the decisions in the file that the settings name, for work that has no workspace."""
    return edits_for(settings, listing).applied_to(Corrections())


def edits_for(settings: Settings, listing: Listing) -> Edits:
    """Reads the corrections file, and refuses one that does not fit these classes.

    Of two rows for an image, the later counts.
    """
    if settings.corrections == "none":
        return Edits({}, withdraws_all="corrections" in settings.model_fields_set)
    location = storage.absolute(settings.corrections)
    if not storage.exists(location):
        raise InputError(f"corrections={location} is not a file. Name the CSV that the review page gave you.")
    reader = cell_reader(listing.task, listing.class_names)
    return Edits(
        {
            cells["image_id"].lower(): _decision(cells, reader, f"{location}, line {line:,},")
            for line, cells in _records(location, TextFile(location, settings.encoding).rows())
        }
    )


def _records(location: str, rows: Iterator[Row]) -> Iterator[tuple[int, dict[str, str]]]:
    """Yields each row with its line number. Titles may stand above the header, and joined files may repeat it."""
    header: list[str] = []
    for line, cells in rows:
        names = [re.sub(r"[\s-]+", "_", cell.lower()) for cell in cells]
        if {"image_id", "label", "action", "new_label"} <= set(names):
            header = names
        elif {"path", "label"} <= set(names) and not header:
            raise InputError(
                f"corrections={location} has no column new_label, so it seems to hold labels for new images. Give it "
                f"as new_labels={location}, or name the CSV that the review page gave you.",
                remedies=[remedy("Train on its images too.", corrections="", new_labels=location)],
            )
        elif header:
            yield line, dict.fromkeys(COLUMNS, "") | dict(zip(header, cells, strict=False))
    if not header:
        raise InputError(
            f"corrections={location} has no header with the columns {', '.join(COLUMNS)}. Name the CSV that the "
            "review page gave you."
        )


class _ClassCells:
    """Reads cells that name one class."""

    def __init__(self, classes: list[str]) -> None:
        self.spellings = {_plain(name): name for name in classes}
        alike = Counter(map(_folded, classes))
        self._retyped = {_folded(name): name for name in classes if alike[_folded(name)] == 1}
        self._numbered: dict[Decimal, list[str]] = {}
        for name in classes:
            if (number := _number(name)) is not None:
                self._numbered.setdefault(number, []).append(name)

    def name_in(self, cell: str) -> str:
        text = _plain(cell)
        exact = self.spellings.get(from_text_cell(text)) or self.spellings.get(text)
        bare = from_text_cell(text)
        if text.startswith("'") and _number(text[1:]) is not None:  # marked as text, so taken as written
            return exact or text[1:]
        alike = self._same_number(bare)
        return exact or self._retyped.get(_folded(bare)) or (alike[0] if len(alike) == 1 else bare)

    def doubt_in(self, cell: str) -> str:
        """Why the cell could mean several classes, or nothing. A spreadsheet saves 002 as 2, and 1.10 as 1.1."""
        text = _plain(cell)
        alike = self._same_number(text)
        if len(alike) < 2 or (text in alike and not _SHORTEST_NUMBER.fullmatch(text)):
            return ""
        return (
            f"{text!r}, which may be the class {' or '.join(alike)}, because spreadsheets drop zeros. "
            f"Write the class after an apostrophe, as in '{alike[0]}"
        )

    def _same_number(self, text: str) -> list[str]:
        number = _number(text)
        return [] if number is None else self._numbered.get(number, [])

    def form_fault_in(self, cell: str) -> str:
        """Why the cell is no label, whatever the classes are, or nothing."""
        return "" if class_name(cell) else f"{cell!r}, which is blank."

    def slip_in(self, cell: str) -> str:
        """What is wrong with a new label, or nothing."""
        name, classes = self.name_in(cell), self.spellings.values()
        is_wrong = not name or _is_slip(name, classes)
        return f"{name!r}, which is no class of this data.{did_you_mean(name, classes)}" if is_wrong else ""


class _SetCells:
    """Reads cells that name any number of labels, in any order."""

    def __init__(self, classes: list[str]) -> None:
        self.one = _ClassCells(classes)

    def name_in(self, cell: str) -> str:
        return set_name(map(self.one.name_in, self._parts(cell)))

    def doubt_in(self, cell: str) -> str:
        return next(filter(None, map(self.one.doubt_in, self._parts(cell))), "")

    def form_fault_in(self, cell: str) -> str:
        # A blank cell may have been forgotten, so it takes no labels away.
        if not cell.strip(f"{SEPARATOR} ") or any(map(self._is_another_notation, self._unknown(cell))):
            return f"{cell!r}. Several labels are written as a{SEPARATOR}b, and none as {NO_LABEL}."
        return ""

    def slip_in(self, cell: str) -> str:
        return self.form_fault_in(cell) or next(filter(None, map(self.one.slip_in, self._unknown(cell))), "")

    def _unknown(self, cell: str) -> list[str]:
        return [
            part for part in self._parts(cell) if self.one.name_in(part) not in self.one.spellings.values()
        ]

    def _parts(self, cell: str) -> list[str]:
        parts = map(_plain, cell.split(SEPARATOR))
        return [part for part in parts if part and part.lower() != NO_LABEL]

    def _is_another_notation(self, part: str) -> bool:
        lists = (re.split(marks, part.strip("[]")) for marks in (r"[,;+/&\n\x1f]", r"\s+"))
        return part.lower() in ("no label", "none", "-", "[]") or any(
            all(item.strip(" '\"") in self.one.spellings for item in items) for items in lists
        )


class _NumberCells:
    """Reads cells that hold a number, however a spreadsheet has spelt it."""

    def name_in(self, cell: str) -> str:
        return numbers.name_in(cell.strip().removeprefix("'"))

    def doubt_in(self, cell: str) -> str:
        return self.slip_in(cell) if numbers.are_numbers([cell]) else ""

    def slip_in(self, cell: str) -> str:
        return numbers.fault_in(cell.strip().removeprefix("'"), with_commas=False)

    form_fault_in = slip_in


CellReader = _ClassCells | _SetCells | _NumberCells


def cell_reader(task: Task, classes: list[str]) -> CellReader:
    if task.is_numeric:
        return _NumberCells()
    return _SetCells(classes) if task.lists_labels else _ClassCells(classes)


def _decision(cells: dict[str, str], reader: CellReader, place: str) -> Decision | None:
    """The decision in a row, or None for a row that withdraws one."""
    image_id, action = cells["image_id"].lower(), cells["action"].lower()
    if not re.fullmatch(r"id-[0-9a-f]{16}", image_id):
        raise InputError(
            f"{place} has the image_id {cells['image_id']!r}. Copy one such as id-0123456789abcdef from the review "
            "page's file or predictions.csv, or remove the row."
        )
    if action not in ACTIONS:
        raise InputError(f"{place} has the action {cells['action']!r}. Use keep, relabel, drop or withdraw.")
    if action == WITHDRAW:
        return None
    for column in ("label", "new_label"):
        if doubt := reader.doubt_in(cells[column]):
            raise InputError(f"{place} has the {column} {doubt}")
    # Only a slip is refused. A class that has left the data must not stop a schedule.
    if action == "relabel" and (slip := reader.slip_in(cells["new_label"])):
        raise InputError(f"{place} has the new_label {slip} Correct it, or remove the row.")
    if action != "relabel" and cells["new_label"].strip():
        raise InputError(f"{place} has a new_label and the action {action}. Clear the one, or write relabel.")
    return Decision(
        image_id=image_id,
        path=from_text_cell(cells["path"]),
        label=reader.name_in(cells["label"]) if cells["label"] or action != "drop" else "",
        action=action,
        new_label=reader.name_in(cells["new_label"]) if action == "relabel" else "",
    )


def _is_slip(name: str, classes: Collection[str]) -> bool:
    """Whether a name looks like a misspelt class. One that differs only in its digits does not count."""
    letters = {re.sub(r"\d", "", other) for other in classes}
    return re.sub(r"\d", "", name) not in letters and bool(did_you_mean(name, classes))


def _number(text: str) -> Decimal | None:
    """The number that a cell holds, or None. A comma is no decimal point, since it may separate thousands or labels."""
    return Decimal(text) if re.fullmatch(r"[+-]?[0-9]+(\.[0-9]+)?", text) else None


def _plain(name: str) -> str:
    return unicodedata.normalize("NFC", name.strip())


def _folded(name: str) -> str:
    """A name without what a spreadsheet or a keyboard changes unasked: case, no-break spaces, full-width letters."""
    return unicodedata.normalize("NFKC", name).strip().casefold()


def from_text_cell(cell: str) -> str:
    return cell[1:] if cell.startswith("'") and _FORMULA.match(cell, 1) else cell
