"""Gives a table's raw cells their meaning: labels, splits, groups and missing values, whatever the format."""

import functools
import itertools
import re
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import NamedTuple

from components.sources import numbers
from components.sources.finder import looks_like_image
from components.sources.label_cells import PLURAL_TITLES, are_decimals, is_one_label, listed
from components.sources.label_sets import SetRows, is_multi_label
from components.sources.other_columns import MOST_COLUMNS, Column
from components.sources.rows import (
    AS_MULTI_LABEL,
    NEEDS_TASK,
    NO_SPLIT,
    TEST,
    TRAIN,
    VALIDATION,
    MaybeSeveralLabels,
    Rows,
    SeveralLabels,
    split_named,
)
from components.sources.table import Table
from components.sources.table_layout import MINUS_ONE, REST, SPLIT_FLAGS, UNCERTAIN, Layout, plain, truth
from components.sources.table_text import EMPTY_LIST, LIST_SEPARATOR, SAMPLE_ROWS, TextFile
from trainer import storage
from trainer.errors import InputError, remedy
from trainer.settings import Settings

NO_VALUE = {"#N/A", "N/A", "NaN", "nan", "NULL", "null", "<NA>", "#REF!", "#VALUE!"}
_UNASSIGNED = ("", "unassigned")
_NUMBERED_SPLITS = {"0": TRAIN, "1": VALIDATION, "2": TEST}  # as CelebA's
_NONE, _BLANK = listed([]), listed(["", ""])
# As in Open Images, where a row with 0 says that the label is absent.
_PRESENCE = ("confidence", "present", "ispresent", "presence", "value")
# With such a column, an image's several rows are opinions or boxes.
_NOT_OF_THE_IMAGE = ("annotator", "worker", "rater", "labeler", "labeller", "reviewer", "xmin", "bbox")
# A table looks unfinished when this share of its cells is blank, or when it ends in a run of rows with no label
# that is this long, and this unlikely by the rows before it.
_UNFINISHED_SHARE, _UNFINISHED_END, _UNFINISHED_CHANCE = 0.25, 5, 0.001
_BLANK_ADVICE = (
    "If nobody has labelled such rows yet, set blank_labels=unlabelled. If they have none of the labels, set "
    "blank_labels=absent."
)
_COMMA_ADVICE = "Write decimals with a point, or put quotation marks around a cell that holds the separator."
_ARE_ABSENT = remedy("Take those rows for images with none of the labels.", blank_labels="absent")
_ARE_UNLABELLED = remedy("Leave out those rows, which nobody has labelled yet.", blank_labels="unlabelled")


@dataclass(slots=True)  # quicker to make than a NamedTuple
class Item:
    line: int
    path: str
    label: str
    split: int
    group: str
    cells: list[str]


class _Progress(NamedTuple):
    """How far the labelling of a table has come."""

    splits: set[int]  # those in which some row is filled in
    last_line: int  # of the labelled rows
    labelled: int
    empty: list[int]  # the lines of the empty rows in those splits


def meaning_of(
    table: Table, layout: Layout, settings: Settings, names_file: Callable[[str], bool]
) -> "Meaning":
    kind = MultiLabelMeaning if is_multi_label(settings) else Meaning
    return (NumberMeaning if numbers.is_numeric(settings) else kind)(table, layout, settings, names_file)


class Meaning:
    """Reads one label for each image. The caller finds each item's file, calls `add`, and ends with `finish`."""

    def __init__(
        self, table: Table, layout: Layout, settings: Settings, names_file: Callable[[str], bool]
    ) -> None:
        self._table, self._layout, self._settings, self._names_file = table, layout, settings, names_file
        self._width = len(layout.header) or 1 + max(layout.used)
        self._split_title = self._title(layout.split)
        self._class_in = functools.cache(self._class)
        self._first_lines: dict[str, int] = {}  # by label
        self._kept: list[tuple[int, Column]] = []
        self._start = self._first_of_zeros = self._last_labelled = 0
        self._labelled: dict[int, int] = defaultdict(int)  # by split
        self._minus_ones: Counter[int] = Counter()  # by split, the rows that were left out for a -1

    def begin(self, rows: Rows) -> None:
        layout = self._layout
        rows.warnings += self._table.warnings
        rows.applied |= {*layout.applied, "minus_one", "blank_labels"}
        rows.lacking |= layout.lacking
        rows.label_file, rows.label_title = self._table.location, self._title(layout.label)
        if layout.group is not None:
            rows.group_is_guessed = layout.group_is_guessed
        self.keep_columns_in(rows)
        self._first_lines, self._start = {}, len(rows.paths)

    def keep_columns_in(self, rows: Rows) -> None:
        layout = self._layout
        used = {layout.path, layout.label, layout.split, *layout.one_hot}
        others = [(at, title) for at, title in enumerate(layout.header) if title and at not in used]
        self._kept = [(at, rows.columns.setdefault(title, Column())) for at, title in others[:MOST_COLUMNS]]

    def items(self) -> Iterator[Item]:
        read = self._by_columns if self._layout.header or self._layout.by_number else self._by_shape
        return itertools.starmap(read, self._body())

    def add(self, rows: Rows, item: Item, path: str, size: int, stamp: str, split: int) -> None:
        self._first_lines.setdefault(item.label, item.line)
        if item.label:
            self._labelled[split] += 1
            self._last_labelled = item.line
        elif self._label_cell(item.cells) == "-1":
            self._minus_ones[split] += 1
        count = len(rows.keys)
        rows.add(path, size, stamp, item.label, split, item.group)
        if self._kept and len(rows.keys) > count:
            self.keep_columns(rows.keys[-1], item)

    def keep_columns(self, key: int, item: Item) -> None:
        for at, column in self._kept:
            column.add(key, "" if item.cells[at] in NO_VALUE else item.cells[at])

    def finish(self, rows: Rows) -> None:
        labels = self._first_lines
        self._refuse_lists()
        # A split that has nothing but -1, as a competition's test images have, is surely unlabelled.
        is_mixed = self._minus_ones.keys() & self._labelled.keys()
        if is_mixed and self._settings.minus_one != "unlabelled" and self._other_labels == {"0", "1"}:
            self._doubt_minus_one(rows)
        if self._first_of_zeros and self._settings.task == "auto":
            leave_out = remedy("Leave out the images that have no label.", task="single_label")
            is_unfinished = self._first_of_zeros > self._last_labelled
            rows.doubt(
                f"{self._table.where(self._first_of_zeros)}, marks none of the labels. If an image may have none, "
                "set task=multi_label; to leave such rows out, set task=single_label.",
                *((leave_out, AS_MULTI_LABEL) if is_unfinished else (AS_MULTI_LABEL, leave_out)),
            )
        if "" in labels:
            count = sum(reject.reason == "no label" for reject in rows.rejects)
            rows.warnings.append(
                f"Left out {count:,} unlabelled image(s), such as that of {self._table.where(labels[''])}."
            )

    def _doubt_minus_one(self, rows: Rows) -> None:
        keep = remedy("Take -1 for a third class.", minus_one="class")
        leave_out = remedy("Leave out the images that have -1.", minus_one="unlabelled")
        is_rare = 4 * self._minus_ones.total() < sum(self._labelled.values())
        rows.doubt(
            f"{self._table.location} has the labels -1, 0 and 1, so -1 may be a class or mean unlabelled. "
            "Set minus_one to class or unlabelled.",
            *((leave_out, keep) if is_rare else (keep, leave_out)),
        )

    def _body(self) -> Iterator[tuple[int, list[str]]]:
        first, header = self._layout.first_line, self._layout.header
        return (row for row in self._table.rows() if row[0] >= first and row[1] != header)

    def _sample(self) -> Iterator[list[str]]:
        return (cells for _, cells in itertools.islice(self._body(), SAMPLE_ROWS))

    def _by_columns(self, line: int, cells: list[str]) -> Item:
        layout, width = self._layout, self._width
        if len(cells) != width:
            self._fit(line, cells)
        label = self._label(line, cells)
        if "\n" in label or "\n" in cells[layout.path]:
            raise self._fault(
                line, "runs over several lines. Close its quotation mark, or take out the line break."
            )
        split = NO_SPLIT if layout.split is None else self._split(line, cells[layout.split])
        group = "" if layout.group is None else _tidied(cells[layout.group])
        return Item(line, cells[layout.path], label, split, group, cells)

    def _fit(self, line: int, cells: list[str]) -> None:
        layout, width = self._layout, self._width
        if len(cells) > width and layout.label == width - 1 == layout.path + 1 and self._labels_hold_spaces:
            cells[width - 1 :] = [" ".join(cells[width - 1 :])]
        is_note = cells[0].startswith("#") or not any(cells[:width])
        if layout.header and len(cells) > width and not is_note:
            self._fit_extra_cells(line, cells, width)
        cells += [""] * (width - len(cells))

    def _fit_extra_cells(self, line: int, cells: list[str], width: int) -> None:
        said = (
            f"has {len(cells)} cells under a header of {width}. Put quotation marks around a cell that holds "
            "the separator."
        )
        if self._layout.label == width - 1:
            raise self._fault(line, f"{said} {NEEDS_TASK}", MaybeSeveralLabels)
        raise self._fault(line, said)

    def _by_shape(self, line: int, cells: list[str]) -> Item:
        """Reads a row without a header: an optional split, the path, and an optional label."""
        at = next((at for at, cell in enumerate(cells) if looks_like_image(cell)), self._layout.path)
        if at >= len(cells):
            return Item(line, "", "", NO_SPLIT, "", cells)
        before, labels = cells[:at], [cell for cell in cells[at + 1 :] if cell]
        split = ""
        if before and (labels or split_named(before[0]) != NO_SPLIT or before[0].lower() in _UNASSIGNED):
            split = before.pop(0)
        elif self._ends_in_split(labels):
            split = labels.pop()
        if len(labels) > 1 and not before and self._labels_hold_spaces:
            labels = [" ".join(labels)]
        labels = before + labels
        label = self._several(line, labels, cells) if labels[1:] else self._class("".join(labels))
        use_split = self._settings.split_column == "auto"
        return Item(line, cells[at], label, self._split(line, split if use_split else ""), "", cells)

    def _ends_in_split(self, labels: list[str]) -> bool:
        return len(labels) == 2 and split_named(labels[1]) != NO_SPLIT

    def _several(self, line: int, labels: list[str], cells: list[str]) -> str:
        """Where nearly all rows are equally long, the cells are more likely columns than labels."""
        numbers = [at + 1 for at, cell in enumerate(cells) if cell in labels]
        choices = [
            remedy(f"Take the classes from column {at}, as in '{cells[at - 1]}'.", label_column=at)
            for at in numbers[:3]
        ]
        advice = [
            f"If these are columns, choose one by its number, as with --set label_column={numbers[0]}.",
            NEEDS_TASK,
        ]
        if self._is_spaced:
            advice[0] += f" If they are one label, set label_column={REST}."
            choices.append(remedy(f"Take all after the name, as in '{' '.join(labels)}'.", label_column=REST))
        widths = Counter(len(row) for row in self._sample() if not row[0].startswith("#"))
        are_columns = widths[len(cells)] >= 0.8 * widths.total()
        raise MaybeSeveralLabels(
            f"{self._table.where(line)}, has several cells that may be labels ({', '.join(labels[:5])}). "
            + " ".join(advice if are_columns else reversed(advice)),
            remedies=[*choices, AS_MULTI_LABEL] if are_columns else [AS_MULTI_LABEL, *choices],
        )

    def _label(self, line: int, cells: list[str]) -> str:
        if self._layout.label is not None:
            return self._class_in(cells[self._layout.label])
        if (marked := self._one_hot(line, cells)) is None:
            return ""
        if not marked and any(cells[at] for at in self._layout.one_hot):
            self._first_of_zeros = self._first_of_zeros or line
        if len(labels := [name for name in marked if name != "Unlabeled"]) > 1:  # Roboflow's no label
            raise self._multi_label(line, labels)
        return "".join(labels)

    def _class(self, cell: str) -> str:
        return "" if (label := _tidied(cell)) == "-1" and self._minus_one_is_unlabelled else label

    @functools.cached_property
    def _minus_one_is_unlabelled(self) -> bool:
        """It is among classes that count from 0, and a class beside 1 alone or other negative numbers."""
        if self._settings.minus_one in ("unlabelled", "class"):
            return self._settings.minus_one == "unlabelled"
        others = self._other_labels
        return others not in ({"0"}, {"1"}) and not any(label.startswith("-") for label in others)

    @functools.cached_property
    def _other_labels(self) -> set[str]:
        return {self._label_cell(cells) for _, cells in self._body()} - {"", "-1"}

    def _label_cell(self, cells: list[str]) -> str:
        at = -1 if self._layout.label is None else self._layout.label
        return _tidied(cells[at]) if at < len(cells) and not self._layout.one_hot else ""

    def _one_hot(self, line: int, cells: list[str]) -> list[str] | None:
        """The titles of the marked columns, or None for a row that is to be left out."""
        header, labels = self._layout.header, []
        for column in self._layout.one_hot:
            if (marked := truth(cell := cells[column])) is None:
                raise self._fault(line, f"has '{cell}' under '{header[column]}'. Write 0 or 1.")
            if cell in MINUS_ONE:
                if self._settings.minus_one == "unlabelled":
                    return None
                if self._settings.minus_one in ("auto", "class") and self._layout.is_uncertain:
                    raise InputError(
                        f"{self._table.where(line)}, has -1 under '{header[column]}', in columns that also hold 0 "
                        "and 1, so it may mean uncertain. Set minus_one to absent, present or unlabelled.",
                        remedies=UNCERTAIN,
                    )
                marked = self._settings.minus_one == "present"
            if marked:
                labels.append(header[column])
        return labels

    def _split(self, line: int, cell: str) -> int:
        if cell.lower() in _UNASSIGNED or cell in NO_VALUE:
            return NO_SPLIT
        if flag := SPLIT_FLAGS.get(self._split_title):
            return flag[bool(truth(cell))]
        if self._split_title == "partition" and cell in _NUMBERED_SPLITS:
            return _NUMBERED_SPLITS[cell]
        if (split := split_named(cell)) == NO_SPLIT:
            raise InputError(
                f"{self._table.where(line)}, has the split '{cell}'. Write train, validation or test, or set "
                "split_column=none.",
                remedies=[remedy("Pass over the table's splits, and draw new ones.", split_column="none")],
            )
        return split

    def _refuse_lists(self) -> None:
        """Refuses `cat|dog` where cat and dog are labels too; `tench, Tinca tinca` is one name."""
        labels = self._first_lines
        plural = self._title(self._layout.label) in PLURAL_TITLES
        for label, line in () if are_decimals(labels) else labels.items():
            parts = [part.strip(" '\"") for part in re.split(r"[|;,\x1f]", label.strip("[]"))]
            if len(parts) == 1 and (plural or (" " in label and self._is_spaced)):
                parts = label.split()
            is_list = LIST_SEPARATOR in label or re.fullmatch(r"\[.*\]", label) or "|" in label
            if len(parts) > 1 and (is_list or all(part and part in labels for part in parts)):
                fault = self._multi_label(line, parts)
                if numbers.are_numbers(labels.keys() - {""}):  # as 2,7 may be
                    fault.args = (f"{fault} If these are decimal numbers to predict, set task=regression.",)
                    fault.remedies = [*fault.remedies, numbers.as_numbers()]
                raise fault

    @functools.cached_property
    def _is_spaced(self) -> bool:
        """Whether only spaces divide the cells, so that those of a label were cut apart too."""
        if not isinstance(self._table, TextFile):
            return False
        line, cells = next(self._body(), (1, []))
        text = next(itertools.islice(self._table.lines(), max(line - 1, 0), None), "")
        return "\t" not in text and text.split() == cells

    @functools.cached_property
    def _labels_hold_spaces(self) -> bool:
        if not self._is_spaced or self._settings.label_column == REST:
            return self._is_spaced
        start = self._layout.path + 1
        rows = (cells for _, cells in self._body() if cells[start:] and not cells[0].startswith("#"))
        labels = Counter(tuple(cells[start:]) for cells in rows)
        return is_one_label(labels, self._layout.by_number)

    def _title(self, column: int | None) -> str:
        return plain(self._layout.header[column]) if self._layout.header and column is not None else ""

    def _multi_label(self, line: int, labels: list[str]) -> InputError:
        text = f"gives one image several labels ({', '.join(labels[:5])}). {NEEDS_TASK}"
        return self._fault(line, text, SeveralLabels)

    def _fault(self, line: int, text: str, kind: type[InputError] = InputError) -> InputError:
        return kind(f"{self._table.where(line)}, {text}")


class MultiLabelMeaning(Meaning):
    """Reads any number of labels for each image."""

    _has_loose_cells = _has_empty_rows = False

    def items(self) -> Iterator[Item]:
        for item in super().items():
            if self._is_empty(item):
                self._has_empty_rows = True
                item.label = self._meant(item)
            yield item

    def _is_empty(self, item: Item) -> bool:
        """Whether the row may be as it was before anybody labelled it: blank, or filled with zeros."""
        return item.label == _BLANK or (item.label == _NONE and bool(self._layout.one_hot))

    def _meant(self, item: Item) -> str:
        """Somebody passed an empty row on the way to later ones, but may not have reached those at the end."""
        choice, is_at_end = self._settings.blank_labels, item.line > self._progress.last_line
        if item.label == _BLANK and (choice == "unlabelled" or item.split not in self._progress.splits):
            return ""  # as a competition's test images
        is_pending = choice == "unlabelled" or (choice == "auto" and not self._layout.one_hot)
        return "" if is_at_end and is_pending else _NONE

    @functools.cached_property
    def _progress(self) -> _Progress:
        splits, empty, last_line, labelled = set(), [], 0, 0
        for item in super().items():
            if item.label not in ("", _BLANK):
                splits.add(item.split)
            if self._is_empty(item):
                empty.append((item.line, item.split))
            elif item.label:
                last_line, labelled = item.line, labelled + 1
        return _Progress(splits, last_line, labelled, [line for line, split in empty if split in splits])

    def finish(self, rows: Rows) -> None:
        assert isinstance(rows, SetRows)
        super().finish(rows)
        layout = self._layout
        is_vertex = not layout.header and all(map(storage.is_bucket, filter(None, layout.paths[:1])))
        rows.has_loose_cells |= self._has_loose_cells and not is_vertex
        if any(plain(title).startswith(_NOT_OF_THE_IMAGE) for title in layout.header):
            rows.is_doubtful |= len(set(rows.paths[self._start :])) < len(rows.paths) - self._start
        if self._has_empty_rows and self._settings.blank_labels == "auto" and self._progress.labelled:
            self._judge_empty_rows(rows)

    def _judge_empty_rows(self, rows: SetRows) -> None:
        _, last_line, labelled, empty = self._progress
        at_end = sum(line > last_line for line in empty)
        passed, are_cells = len(empty) - at_end, not self._layout.one_hot
        ends_early = (
            at_end >= _UNFINISHED_END and (passed / (passed + labelled)) ** at_end < _UNFINISHED_CHANCE
        )
        are_many = are_cells and len(empty) > max(2, _UNFINISHED_SHARE * (len(empty) + labelled))
        if ends_early or are_many:
            count, first = (at_end, empty[passed]) if ends_early else (len(empty), empty[0])
            rows.doubt(
                f"{self._table.location} may be unfinished: {count:,} rows have no label, from line {first:,}. "
                + _BLANK_ADVICE,
                _ARE_UNLABELLED,
                _ARE_ABSENT,
            )
        elif are_cells and passed:
            where = self._table.where(empty[0])
            rows.warnings.append(
                f"{where}, has a blank label, which was taken for none of the labels. {_BLANK_ADVICE}"
            )

    def _label(self, line: int, cells: list[str]) -> str:
        layout = self._layout
        if layout.label is None:
            given = [cells[column] for column in layout.one_hot]
            if not any(given):
                return _NONE if layout.is_uncertain else "" if self._writes_zeros else self._blank(cells)
            if layout.holds_names:
                return listed(names) if (names := [cell for cell in given if cell not in NO_VALUE]) else ""
            labels = self._one_hot(line, cells)
            return "" if labels is None or labels == ["Unlabeled"] else listed(labels)
        cell = cells[layout.label]
        if cell in NO_VALUE or (cell in MINUS_ONE and self._minus_one_is_unlabelled):
            return ""
        if cell == EMPTY_LIST or (cell and self._presence is not None and not truth(cells[self._presence])):
            return _NONE
        if layout.header and layout.header[layout.label] in self._table.list_columns:  # a blank is null
            return cell and listed(cell.split(LIST_SEPARATOR))
        return cell or (
            "" if self._table.has_nulls and self._settings.blank_labels != "absent" else self._blank(cells)
        )

    def _blank(self, cells: list[str]) -> str:
        """A note below the table is no image."""
        path = cells[self._layout.path]
        return _BLANK if path and (looks_like_image(path) or self._names_file(path)) else ""

    def _fit_extra_cells(self, line: int, cells: list[str], width: int) -> None:
        if self._layout.label != width - 1:
            super()._fit_extra_cells(line, cells, width)
        cells[width - 1 :] = [self._several(line, cells[width - 1 :], cells)]

    def _several(self, line: int, labels: list[str], cells: list[str]) -> str:
        self._has_loose_cells = True
        return listed(label for label in labels if label not in NO_VALUE)

    def _ends_in_split(self, labels: list[str]) -> bool:
        return bool(labels) and self._has_last_splits and split_named(labels[-1]) != NO_SPLIT

    def _refuse_lists(self) -> None:
        pass

    @functools.cached_property
    def _has_last_splits(self) -> bool:
        """Unless every row ends in one, `train` is a label, as in `1.jpg,person,train`."""
        return all(split_named(cells[-1]) != NO_SPLIT for cells in self._sample() if len(cells) > 1)

    @functools.cached_property
    def _writes_zeros(self) -> bool:
        """If so, a row of blanks is one that nobody has filled in."""
        if self._layout.holds_names or self._settings.blank_labels == "absent":
            return False
        columns = set(self._layout.one_hot)
        marks = (cell for cells in self._sample() for at, cell in enumerate(cells) if cell and at in columns)
        return any(truth(cell) is False for cell in marks)

    @functools.cached_property
    def _presence(self) -> int | None:
        for at, title in enumerate(self._layout.header):
            if plain(title) in _PRESENCE and at != self._layout.label:
                cells = [row[at] for row in self._sample() if at < len(row)]
                if any(cells) and all(cell and truth(cell) is not None for cell in cells):
                    return at
        return None


class NumberMeaning(Meaning):
    """Reads a number for each image. A blank is an image that nobody has labelled."""

    def add(self, rows: Rows, item: Item, path: str, size: int, stamp: str, split: int) -> None:
        """Only here is a row known to name an image, and not to be a note or a total."""
        if item.label:
            item.label = self._checked(item)
        super().add(rows, item, path, size, stamp, split)

    def finish(self, rows: Rows) -> None:
        super().finish(rows)
        labels = self._first_lines
        is_lone = "-1" in labels and not any(label.startswith("-") for label in labels.keys() - {"-1"})
        if is_lone and self._settings.minus_one not in ("class", "unlabelled"):
            rows.doubt(
                f"{self._table.where(labels['-1'])}, has -1 and no row has another negative number, so it may mean "
                "unlabelled. Set minus_one to unlabelled, or to class if it is a number like the others.",
                remedy("Leave out the images that have -1.", minus_one="unlabelled"),
                remedy("Take -1 for a number like the others.", minus_one="class"),
            )

    def _class(self, cell: str) -> str:
        if cell in (*NO_VALUE, "NA") and self._settings.blank_labels == "unlabelled":
            return ""
        return "" if numbers.name_in(cell) == "-1" and self._settings.minus_one == "unlabelled" else cell

    def _checked(self, item: Item) -> str:
        if fault := numbers.fault_in(item.label, self._has_decimal_commas):
            is_gap = item.label in (*NO_VALUE, "NA")
            advice = " To leave such rows out, set blank_labels=unlabelled." if is_gap else ""
            raise InputError(
                f"{self._table.where(item.line)}, has the label {fault}{advice}",
                remedies=[_ARE_UNLABELLED] if is_gap else [],
            )
        return numbers.name_in(item.label)

    @functools.cached_property
    def _has_decimal_commas(self) -> bool:
        return numbers.has_decimal_commas(item.label for item in self.items())

    def _fit_extra_cells(self, line: int, cells: list[str], width: int) -> None:
        raise self._fault(line, f"has {len(cells)} cells under a header of {width}. {_COMMA_ADVICE}")

    def _several(self, line: int, labels: list[str], cells: list[str]) -> str:
        raise self._fault(
            line,
            f"has several cells that may be its number ({', '.join(labels[:5])}). If these are columns, choose one "
            f"by its number, as with --set label_column={cells.index(labels[0]) + 1}. {_COMMA_ADVICE}",
        )

    def _refuse_lists(self) -> None:
        pass


def _tidied(cell: str) -> str:
    """Undoes what data frames do: 3.0 for 3 in a column with gaps, and ['cat'] for a list of one."""
    if cell.endswith((".0", "]")) and (match := re.fullmatch(r"(-?\d+)\.0|\[['\"]([^'\"]*)['\"]\]", cell)):
        return match[1] or match[2] or ""
    return "" if cell in NO_VALUE or cell == EMPTY_LIST else cell
