"""Finds the lists, tables and workbooks that name the images, so that none is passed over in silence."""

import contextlib
import fnmatch
import functools
import heapq
import itertools
import json
import re
from collections.abc import Callable, Iterator
from typing import Any

from components.sources import in_parts, label_studio_uploads, table_formats
from components.sources.finder import bare_name, looks_like_image
from components.sources.parquet_table import HoldsImages
from components.sources.rows import NO_SPLIT, TEST, Rows, located, split_of_list
from components.sources.table_layout import LABEL_NAMES, PATH_NAMES, NotALabelTable, plain
from components.sources.table_text import SAMPLE_ROWS, TextFile
from components.sources.text import UndecodableText
from trainer import storage
from trainer.errors import InputError, Remedy, remedy
from trainer.settings import SPLIT_LISTS, Settings
from trainer.storage import Entry
from trainer.typed_text import format_names

MOST_TABLES = 12
MOST_OPENED = 40
FEW_IMAGES = 20  # as many as a README may show or mention
_OTHER_LISTS = (".lst", ".names")
_UNOPENED = (".numbers", ".csv.gz", ".tsv.gz", ".jsonl.gz")
_ENDINGS = (*table_formats.TABLE_ENDINGS, *_OTHER_LISTS, *_UNOPENED)
_FOREIGN = (".xml", ".yaml", ".yml", ".ndjson", ".manifest", ".dat")
_NOTES = re.compile(
    r"^(readme|licen[cs]e)\..*txt$|^~\$|^shardline-corrections"
    r"|(^|[_-])(licen[cs]e|attribution|credit|copyright|(md5|sha\d+|check)sum)s?\.txt$",
    re.IGNORECASE,
)
_PROSE = re.compile(
    r"(read_?me|(?<![a-z])(notes?|to_?do|change(s|log)|history|log|about|comments?|guide(lines?)?|instructions?"
    r"|citation|how_?to)|^(info|description|sources?))(?![a-z]).*\.txt$",
    re.IGNORECASE,
)


class Neighbours:
    def __init__(self, base: str, files: list[Entry], settings: Settings, is_strict: bool = True) -> None:
        self.base, self.files, self._settings, self._is_strict = base, files, settings, is_strict
        self.unreadable: dict[str, InputError] = {}
        self.unclear: dict[str, InputError] = {}  # tables in which no column is surely the labels
        self._named: dict[str, bool] = {}
        paths = [file.path for file in files if file.path.lower().endswith(_ENDINGS)]
        paths = [path for path in paths if not _NOTES.search(storage.name(path))]
        # Corrections and new labels name images and labels too, but only a few.
        answers = {storage.absolute(file) for file in {settings.corrections, settings.new_labels} - {"none"}}
        paths = [path for path in paths if located(base, path) not in answers]
        self._submissions = [path for path in paths if _is_submission(path)][:MOST_TABLES]
        paths = [path for path in paths if not _is_submission(path)]
        if len(paths) > MOST_TABLES:  # most are then annotations of single images
            paths = [path for path in paths if bare_name(path.rpartition(".")[0]) not in self._image_names]
        paths = [path for path in paths if not self._is_prose(path)]
        paths.sort(key=lambda path: (path.count("/"), is_notes(path), path))
        # A workspace remembers those, so their file may lie here without being named.
        self.paths = [path for path in paths[:MOST_OPENED] if not _holds_answers(located(base, path))]
        self.paths += paths[MOST_OPENED:]

    def names_images(self, path: str) -> bool:
        if path not in self._named:
            try:
                self._named[path] = self._names_images(located(self.base, path))
            except InputError as fault:
                self.refuse_undecodable_list(path, fault)
                self._named[path], self.unreadable[path] = False, fault
        is_uncut = (part := in_parts.view.get()) and located(self.base, path) not in part.tables
        # Where images are numbered, the lines of classes.txt seem to name them.
        if is_uncut and self._named[path] and "class" not in storage.name(path).lower():
            raise in_parts.NeedsWhole(
                f"{path} is matched with the images by their names", _passing_over([path])
            )
        return self._named[path]

    def refuse_undecodable_list(self, path: str, fault: InputError) -> None:
        """Stops for a file that names the images, since a run without it could have other labels or splits."""
        if self._is_strict and isinstance(fault, UndecodableText) and self._may_be_list(path):
            raise fault

    def doubt_unused(self, rows: Rows, uses: Callable[[str], list[Remedy]]) -> None:
        """`uses` gives the remedies that would take the labels from a file."""
        others = [path for path in self.paths if located(self.base, path) not in rows.accounted_for]
        # Of very many files, one stands for all that differ from it only in their numbers.
        kinds = {re.sub(r"\d+", "", storage.name(path)): path for path in others[MOST_OPENED:]}
        others[MOST_OPENED:] = list(kinds.values())[: 5 * MOST_OPENED]
        unused = [path for path in others if not _is_unopened(path) and self.names_images(path)]
        doubtful = [path for path in unused if self._could_change(rows, path)]
        if harmless := [self._pattern_for(path, unused, rows) for path in unused if path not in doubtful]:
            patterns = format_names(dict.fromkeys(harmless))
            rows.warnings.append(
                f"Lists that name the images were not used. To silence this, set exclude={patterns}."
            )
        if doubtful:
            self._doubt_lists(rows, doubtful, uses)
        rows.warnings += self.passed_submissions()
        for path in others:
            if path not in unused and (fault := self._why_unread(rows, path)):
                remedies = [_passing_over([path])]
                if isinstance(self.unreadable.get(path), HoldsImages) and rows.labels_from == "folders":
                    packed = remedy(
                        "Read the Parquet files, and not the folders.", exclude=format_names(rows.classes)
                    )
                    remedies.insert(len(rows.paths) > FEW_IMAGES, packed)
                rows.doubt(f"{fault} To pass over it, set exclude={path}.", *remedies)
        if rows.labels_from == "folders" and (foreign := list(self._foreign_lists())):
            rows.doubt(
                f"{located(self.base, foreign[0])} names these images, in a form that is not read. If it holds their "
                f"labels, write them as a CSV of file and label, and pass that; otherwise set exclude={foreign[0]}.",
                _passing_over(foreign),
            )

    def _why_unread(self, rows: Rows, path: str) -> str:
        """What is wrong with a file that may hold labels or splits, though no image's name was read in it."""
        location, fault = located(self.base, path), self.unreadable.get(path)
        if fault:
            is_text = path.lower().endswith(("sv", ".jsonl")) or is_notes(path)
            return f"{path} was not used. {fault}" if not is_text or self._may_be_list(path) else ""
        if _is_unopened(path):
            return f"{location} was not opened. If it holds labels or splits, save it as CSV."
        if rows.labels_from != "folders":
            return ""
        # A table of the classes has a row for each.
        most = 2 * len(rows.classes) + 2
        try:
            start = list(itertools.islice(cells_in(location, self._settings), most))
        except InputError:
            return ""
        titles = set(map(plain, start[0])) if len(start) == most else set()
        if not is_notes(path) and titles & set(PATH_NAMES) and titles & set(LABEL_NAMES):
            return (
                f"{location} looks like a label table, but names none of these files. If it holds their labels, "
                "write the files' whole names in it."
            )
        is_open = self._settings.split_column != "none" and rows.splits.count(NO_SPLIT) == len(rows.paths)
        has_ids = titles and all(len(cells) == 3 and cells[1].isdecimal() for cells in start[1:])
        if is_open and has_ids and "split" in storage.name(path).lower():
            return f"{location} seems to give splits by ids. If so, write the files' names in their place."
        return ""

    def _is_prose(self, path: str) -> bool:
        """Whether it is named as notes are, and mentions only some of the images."""
        if not _PROSE.search(storage.name(path)) or split_of_list(storage.name(path)) != NO_SPLIT:
            return False
        named = set(map(bare_name, self._first_words(path))) & self._image_names
        return len(named) <= min(len(self._image_names) / 2, FEW_IMAGES)

    def _could_change(self, rows: Rows, path: str) -> bool:
        """Whether an unused file may hold labels or splits that no setting has settled."""
        settings, split = self._settings, split_of_list(path)
        lists_are_chosen = any(getattr(settings, name) != "auto" for name in SPLIT_LISTS)
        labels_are_chosen = (settings.label_pattern, settings.label_column) != ("none", "auto")
        if is_of_places(path) or (labels_are_chosen and split == NO_SPLIT and path not in self.unclear):
            return False
        lines = list(itertools.islice(cells_in(located(self.base, path), settings), SAMPLE_ROWS))
        is_plain_list = all(
            len(set(cells)) == 1 or bare_name(cells[0]) in self._image_names for cells in lines
        )
        is_plain_list &= path.lower().endswith((".txt", ".lst")) or all(len(cells) == 1 for cells in lines)
        if (lists_are_chosen or settings.split_column == "none") and (is_plain_list or split != NO_SPLIT):
            return False
        if is_plain_list and split == NO_SPLIT and TEST in rows.splits:  # as all.txt beside test.txt
            return False
        if split != TEST and not is_plain_list:
            return True
        # A competition lists its test images, which have no labels.
        read = set(rows.paths)
        unread = (file.path for file in self.files if file.path not in read and looks_like_image(file.path))
        names = set(map(bare_name, read)).difference(map(bare_name, unread))
        return any(bare_name(cell) in names for cells in lines for cell in cells[:2])

    def _doubt_lists(self, rows: Rows, paths: list[str], uses: Callable[[str], list[Remedy]]) -> None:
        path, patterns = paths[0], list(dict.fromkeys(self._pattern_for(one, paths, rows) for one in paths))
        lists = {SPLIT_LISTS[split]: one for one in paths[::-1] if (split := split_of_list(one)) != NO_SPLIT}
        if len(lists) > 1:
            lists.pop("train_list", None)  # it may overlap the others, and is what they leave
        remedies, advice = uses(path), []
        if fault := self.unclear.get(path):
            remedies, advice = list(fault.remedies), [str(fault)]
            if rows.labels_from == "folders":
                joined = remedy(
                    "Take the classes from the folders, and join the table to them.", label_column="none"
                )
                marks = sum(
                    "task" in one["settings"] for one in remedies[:1]
                )  # are likelier labels than folders
                remedies.insert(len(remedies) if marks else 0, joined)
                advice.append("If the folders are the classes, set label_column=none.")
            lists = {}
        elif remedies:
            how = (
                "pass it in place of the folder"
                if "data" in remedies[0]
                else "set path_column to its column of names"
            )
            advice.append(f"If it holds their labels, {how}.")
        if lists:
            remedies.insert(0, remedy(f"Take the splits from {' and '.join(lists.values())}.", None, **lists))
            advice.insert(0, f"If it lists a split, set {' and '.join(map('='.join, lists.items()))}.")
        elif not remedies:
            advice.append(f"If it lists a split, set train_list, validation_list or test_list to {path}.")
        rows.doubt(
            f"{located(self.base, path)} names these images and was not used, so the labels or splits may be wrong. "
            f"{' '.join(advice)} Otherwise set exclude={format_names(patterns)}.",
            *remedies,
            _passing_over(patterns),
        )

    def passed_submissions(self) -> list[str]:
        """A competition's sample gives every image the same answer, and is worth no word."""
        warnings = []
        for path in filter(self.names_images, self._submissions):
            lines = itertools.islice(cells_in(located(self.base, path), self._settings), 1, None)
            # Without the name and the whole line, which are the first cell or two and the last.
            answers = (tuple(cells[2:] if path.lower().endswith(".txt") else cells[1:-1]) for cells in lines)
            with contextlib.suppress(InputError):
                first = next(answers, ())
                if any(answer != first for answer in answers):
                    warnings.append(
                        f"{located(self.base, path)} was taken for a competition's submission, and not used. "
                        f"If it holds the labels, pass it in place of the folder; otherwise set exclude={path}."
                    )
        return warnings[:3]

    def _pattern_for(self, path: str, unused: list[str], rows: Rows) -> str:
        """One pattern for files such as n01_boxes.txt and n02_boxes.txt, unless it takes a used one too."""
        name = storage.name(path)
        pattern = re.sub(r"^.*(?=[_-])", "*", name)
        alike = fnmatch.filter(map(storage.name, unused), pattern)
        used = fnmatch.filter(map(storage.name, rows.accounted_for), pattern)
        return pattern if len(alike) > 1 and not used and split_of_list(name) == NO_SPLIT else path

    def _may_be_list(self, path: str) -> bool:
        """For text that cannot be decoded, in which endings and ids are still plain."""
        words = self._first_words(path)
        ids = set(map(bare_name, words)) & self._image_names
        return sum(map(looks_like_image, words)) > 1 or len(ids) > (3 if "".join(ids).isdecimal() else 1)

    def _first_words(self, path: str) -> list[str]:
        try:
            start = storage.read_start(located(self.base, path), 1 << 18).decode(errors="replace")
        except (InputError, PermissionError):
            return []
        return re.split(r"""[\s"'<>:,;|]+""", start)

    def _foreign_lists(self) -> Iterator[str]:
        """Such as CVAT's annotations.xml. Only their start is searched, for names of images."""
        paths = (file.path for file in self.files if file.path.lower().endswith(_FOREIGN))
        paths = (path for path in paths if bare_name(path.rpartition(".")[0]) not in self._image_names)
        for path in heapq.nsmallest(MOST_TABLES, paths, key=lambda path: (path.count("/"), path)):
            words = filter(looks_like_image, self._first_words(path))
            if len(set(map(bare_name, words)) & self._image_names) > 1:
                yield path

    def _names_images(self, location: str) -> bool:
        def names_file(cell: str) -> bool:
            return bare_name(cell) in self._image_names

        most = None if location.lower().endswith(".json") else SAMPLE_ROWS  # JSON may name them anywhere
        rows = list(itertools.islice(cells_in(location, self._settings, names_file), most))
        if location.lower().endswith(".txt"):  # a sentence may mention an image
            rows = [cells for cells in rows if names_file(cells[1]) or not _is_sentence(cells, names_file)]
        if len({cell for cells in rows for cell in cells if not cell.isdecimal() and names_file(cell)}) > 1:
            return True
        # Where images are numbered, a few numbers prove nothing.
        for column in itertools.zip_longest(*(cells[:3] for cells in rows), fillvalue=""):
            if len(set(filter(names_file, column))) >= max(4, 0.7 * len(rows)):
                return True
        return False

    @functools.cached_property
    def _image_names(self) -> set[str]:
        paths = (file.path for file in self.files if looks_like_image(file.path))
        return {
            bare_name(name) for path in paths for name in (path, *label_studio_uploads.stored_forms(path))
        }


def _is_sentence(cells: list[str], names_file: Callable[[str], bool]) -> bool:
    return not names_file(cells[0]) and sum(word.isalpha() for word in cells[0].split()) > 2


def _passing_over(patterns: list[str]) -> Remedy:
    return remedy(
        f"Pass over {', '.join(patterns[:3])}{' and more' if patterns[3:] else ''}.",
        exclude=format_names(patterns),
    )


def _holds_answers(location: str) -> bool:
    """Whether the review page or the labelling page wrote the file."""
    if not location.lower().endswith((".csv", ".tsv")):
        return False
    try:
        start = storage.read_start(location, 1024).replace(b"\0", b"")  # the zeros of UTF-16
    except (FileNotFoundError, PermissionError, InputError):  # reading it as a table reports that
        return False
    has_header = b"image_id" in start and b"action" in start
    return has_header and bool(re.search(rb"new_label|id-[0-9a-f]{16}", start))


def is_sidecar(path: str) -> bool:
    """Whether a file's ending is that of a list or table that may name the images."""
    return path.lower().endswith((*_ENDINGS, *_FOREIGN))


def is_of_places(path: str) -> bool:
    """Whether a list is named for places in the images, and so holds no classes or splits."""
    return re.search(r"box|landmark|keypoint", storage.name(path), re.IGNORECASE) is not None


def is_notes(path: str) -> bool:
    """Whether files with this ending are more often something else than a table."""
    return path.lower().endswith((".txt", ".json", *_OTHER_LISTS))


def cells_in(
    location: str, settings: Settings, names_file: Callable[[str], bool] | None = None
) -> Iterator[list[str]]:
    """The rows of a table. A whole line counts as a cell too, as names hold spaces; JSON gives its texts."""
    if location.lower().endswith(".json"):
        try:
            document = json.loads(TextFile(location, settings.encoding).lines().read())
        except (ValueError, RecursionError):
            pass  # it may have an object on each line
        else:
            yield from ([text] for text in _texts_in(document))
            return
    if location.lower().endswith((".txt", ".lst")):
        for line in filter(None, map(str.strip, TextFile(location, settings.encoding).lines())):
            yield [line, *(cell.strip('"') for cell in re.split(r"[\s,;|]+", line))]
        return
    try:
        table = table_formats.open_table(location, settings, names_file)
    except HoldsImages:
        raise
    except NotALabelTable:
        return
    for _, cells in table.rows():
        yield [*cells, " ".join(cells)] if len(cells) > 1 else cells


def _texts_in(document: Any) -> Iterator[str]:
    """Its keys and strings, each once."""
    waiting, seen = [document], set()
    while waiting:
        item = waiting.pop()
        if isinstance(item, dict):
            waiting += [*item.values(), *item]
        elif isinstance(item, list):
            waiting += item
        elif isinstance(item, str) and item not in seen:
            seen.add(item)
            yield item


def _is_submission(path: str) -> bool:
    return "submission" in storage.name(path).lower()


def _is_unopened(path: str) -> bool:
    return path.lower().endswith(_UNOPENED)
