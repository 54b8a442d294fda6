"""Rows whose classes are sets of labels."""

import re
from array import array
from collections.abc import Mapping

from components.sources import rows
from components.sources.label_cells import are_interchangeable, cut
from components.sources.rows import NO_SPLIT, Rows, means_no_label, too_many_classes
from components.sources.table_text import LIST_SEPARATOR
from trainer.errors import InputError
from trainer.settings import Settings
from trainer.tasks.label_sets import NO_LABEL, SEPARATOR
from trainer.tasks.multi_label.task import MultiLabel

TASK = MultiLabel()
_NONE = re.compile(r"none[ _-]?of[ _-]?the[ _-]?above", re.IGNORECASE)  # as Vertex advises to call it
_WORD = re.compile(r"[^\s|;,]+")
_WORDS_IN_A_LABEL = 4


def is_multi_label(settings: Settings) -> bool:
    return settings.task == TASK.name


def rows_for(base: str, settings: Settings) -> Rows:
    return SetRows(base) if is_multi_label(settings) else Rows(base)


class SetRows(Rows):
    """While a source is read, `classes` holds its cells as written. `settle` makes them names of sets."""

    def __init__(self, base: str) -> None:
        super().__init__(base)
        self.task = TASK
        self.is_doubtful = False  # its several labels may be something else
        self.has_loose_cells = False  # labels came from cells that no header speaks for
        self._words: set[str] = set()
        self._is_settled = False

    @classmethod
    def of(cls, plain: Rows) -> "SetRows":
        """Settled. A class of a source that gives each file one is a set of one."""
        if isinstance(plain, SetRows):
            plain.settle()
            return plain
        sets = cls(plain.base)
        vars(sets).update(vars(plain), task=TASK)
        sets._name_sets([[name] for name in plain.classes])
        return sets

    def label_names(self) -> list[str]:
        self.settle()
        return list(dict.fromkeys(label for name in self.classes for label in TASK.labels_in(name)))

    def lost_classes(self) -> list[str]:
        if not (lost := super().lost_classes()):
            return []
        labels = cut([*lost, *self.labels_kept], self.label_title, are_sets=True).labels
        return sorted(set().union(*labels[: len(lost)]).difference(*labels[len(lost) :]))

    def rename(self, names: Mapping[str, str]) -> None:
        self._name_sets([[names[label] for label in TASK.labels_in(name)] for name in self.classes])

    def settle(self) -> None:
        if self._is_settled:
            return
        found = cut(self.classes, self.label_title, are_sets=True)
        self.is_doubtful |= not found.is_plain and any(labels[1:] for labels in found.labels)
        if self.has_loose_cells:
            widths = {cell.strip(LIST_SEPARATOR).count(LIST_SEPARATOR) for cell in self.classes}
            self.is_doubtful |= len(widths) < 2 or not are_interchangeable(found.labels)
        self.source += f", with {found.how}" if found.how else ""
        if found.uncut:
            self.warnings.append(
                f"Took '{found.uncut}' in {self._where} for one label. If it is several, put {SEPARATOR} between them."
            )
        self._name_sets(found.labels)

    def join_repeats(self) -> None:
        """Leaves one row for each file, with all its labels, in the most held-out of its splits."""
        if len(set(self.paths)) == len(self.paths):
            return
        names, first = list(self.classes), dict[str, int]()
        more: dict[int, list[str]] = {}
        joined: dict[int, int] = {}  # groups that share an image are one
        torn = set()

        def root(group: int) -> int:
            while group in joined:
                group = joined[group]
            return group

        for row, path in enumerate(self.paths):
            if (kept := first.setdefault(path, row)) == row:
                continue
            more.setdefault(kept, [names[self.labels[kept]]]).append(names[self.labels[row]])
            splits = {self.splits[kept], self.splits[row]} - {NO_SPLIT}
            self.splits[kept] = max(splits, default=NO_SPLIT)
            if len(splits) > 1:
                torn.add(path)
            low, high = sorted((root(self.groups[kept]), root(self.groups[row])))
            if low and low != high:
                joined[high] = low
            self.groups[kept] = high
        for kept, given in more.items():
            self.labels[kept] = self.classes.setdefault(TASK.merged(given) or NO_LABEL, len(self.classes))
        self.groups = array("Q", map(root, self.groups))
        self.keep(list(first.values()))
        if torn:
            self.warnings.append(
                f"{len(torn):,} image(s), such as {min(torn)}, have rows in several splits of {self._where}. "
                "Each went to the most held-out one. Give all rows of an image one split."
            )

    @property
    def _where(self) -> str:
        return self.label_file or self.base

    def _class_of(self, label: str) -> str:
        return label

    def _check_new_class(self, name: str) -> None:
        """Labels are not yet known, but their words are, and so an oversized source is not read to its end."""
        self._words.update(_WORD.findall(name))
        if len(self._words) > _WORDS_IN_A_LABEL * rows.MAX_CLASSES:
            raise too_many_classes(self.base)

    def _means_no_label(self, name: str) -> bool:
        return name != NO_LABEL and len(name) < 40 and means_no_label(name)

    def _name_sets(self, labels: list[list[str]]) -> None:
        """`labels` has those of each of `classes`."""
        distinct = {label for items in labels for label in items}
        if len(distinct) > rows.MAX_CLASSES:
            raise too_many_classes(self.base)
        if wrong := [label for label in distinct if SEPARATOR in label or label == NO_LABEL]:
            raise InputError(
                f"{self._where} has the label '{min(wrong)}'. In multi-label data a label may not hold "
                f"'{SEPARATOR}' or be '{NO_LABEL}'. Rename it; for an image with no label, write None_of_the_above."
            )
        real = {label for label in distinct if not _NONE.fullmatch(label) and not means_no_label(label)}
        self.classes, self._is_settled = {}, True
        ids = [
            self.classes.setdefault(TASK.name_of(real.intersection(items)), len(self.classes))
            for items in labels
        ]
        self.labels = array("I", (ids[label] for label in self.labels))
