"""new_labels=FILE: images from outside the data that a person has labelled, and that a workspace remembers.

They become the last rows of the listing, so they are frozen, converted and corrected as any other image is.
`train_only.py` keeps them out of validation and test.
"""

import contextlib
import difflib
import re
import threading
from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np
from pydantic import BaseModel

from components.datasets.corrections import (
    WITHDRAW,
    as_text_cell,
    cell_reader,
    id_number,
    id_text,
    withdrawn_after,
)
from components.datasets.listing import LISTED, Listing
from components.datasets.new_labels_file import (
    ADD,
    CHANGED,
    Image,
    Row,
    read_image,
    read_rows,
    refuse_many_unread,
)
from components.sources.path_groups import possible_groups
from components.sources.rows import TRAIN, class_name, file_key
from trainer import storage
from trainer.data.images import UnreadableImage, to_pixels
from trainer.errors import InputError, remedy
from trainer.host import machine, progress
from trainer.host.parallel import bounded_map
from trainer.settings import Settings
from trainer.storage.columns import hash64
from trainer.storage.documents import Document
from trainer.tasks.label_sets import NO_LABEL, SEPARATOR
from trainer.tasks.task import Task, TaskName, task_named
from trainer.workspace import Workspace

ANSWERS, IMAGES = "answers.json", "images"
THREADS = 16
MISSPELT = 0.8  # difflib's ratio, from which a new class is taken for a slip

NO_ANSWER = ("?", "??", "???", "-", "skip", "skipped", "unsure", "not sure", "unclear")


class Answer(BaseModel):
    path: str  # where the image was when it was labelled
    label: str = ""  # blank for an image that was skipped
    task: TaskName = "single_label"
    group: str = ""  # from a column of the file

    @property
    def classes(self) -> list[str]:
        task = task_named(self.task)
        return list(task.labels_in(self.label)) if self.label and not task.is_numeric else []


class NewLabels(Document):
    FORMAT = "shardline.new-labels"

    answers: dict[str, Answer] = {}  # by image id, as `id_text` writes it
    # For rows without an image_id: by path and then label, the image that the row was first found to mean.
    rows: dict[str, dict[str, str]] = {}
    withdrawn: list[str] = []  # image ids, so that a browser does not offer the old answer again
    shared_classes: list[str] = []  # of the answers, which the data has had too

    @classmethod
    def of(cls, workspace: Workspace) -> "NewLabels":
        return cls.find(storage.join(workspace.new_labels, ANSWERS)) or cls()


class _Edits(NamedTuple):
    answers: dict[str, Answer | None]  # None withdraws the image's answer
    rows: dict[str, dict[str, str]]
    warnings: list[str]

    def applied_to(self, earlier: NewLabels, classes: list[str]) -> NewLabels:
        """`classes` are the data's."""
        merged = earlier.answers | self.answers
        answers = {key: answer for key in sorted(merged) if (answer := merged[key])}
        labels = {label for answer in answers.values() for label in answer.classes}
        return NewLabels(
            answers=answers,
            rows=earlier.rows | self.rows,
            withdrawn=withdrawn_after(earlier.withdrawn, self.answers),
            shared_classes=sorted(labels & {*earlier.shared_classes, *classes}),
        )


class _File(NamedTuple):
    location: str
    size: int
    stamp: str


def answered_ids(workspace: Workspace) -> np.ndarray:
    """The sorted ids of the images that have been labelled or skipped."""
    return np.array(sorted(map(id_number, NewLabels.of(workspace).answers)), np.uint64)


def with_new_labels(
    listing: Listing,
    settings: Settings,
    workspace: Workspace | None,
    keeps: bool = True,
    check: Callable[..., None] | None = None,
) -> Listing:
    """Adds the images that the workspace remembers, and those of the setting's file.

    Unless it is a trial or `keeps` is false, the workspace stores the file's answers and a copy of each image.
    `check` is a platform's `check_locations`.
    """
    before = NewLabels.of(workspace) if workspace else NewLabels()
    if settings.new_labels == "none" and not before.answers:
        return listing
    folder = workspace.new_labels if workspace else ""
    keeps = bool(folder) and keeps and not settings.trial
    images, edits = _Images(folder, keeps, check), _Edits({}, {}, [])
    if settings.new_labels != "none":
        rows = _merged(_spelt(read_rows(settings), listing, before, settings), listing.task, settings)
        if keeps:  # first, since this file marks the copies as ours where a workspace lies inside the data
            before = before.save_once(storage.join(folder, ANSWERS))
        edits = _edits(rows, before, images, listing.task, settings)
    after = edits.applied_to(before, listing.class_names)
    if keeps and after != before:
        NewLabels.update(
            storage.join(folder, ANSWERS), lambda now: edits.applied_to(now or before, listing.class_names)
        )
    return _extended(listing, after, images.files, settings, edits.warnings)


class _Images:
    """`files` says where each image can be read, by its id: in the workspace, or else where a row has it."""

    def __init__(self, folder: str, keeps: bool, check: Callable[..., None] | None) -> None:
        self._folder, self._keeps, self._check = storage.join(folder, IMAGES), keeps, check
        self._decoders = threading.Semaphore(machine.thread_count())
        listed = storage.list_files(self._folder) if folder else ()
        self.files = {
            file.path[: len(id_text(0))]: _File(storage.join(self._folder, file.path), file.size, file.stamp)
            for file in sorted(listed)
        }

    def read(self, row: Row) -> Image:
        """Identifies a row's image, and copies it if the row labels it. The result has no data."""
        if row.image_id and (row.action != ADD or id_text(row.image_id) in self.files):
            return Image(image_id=row.image_id)
        try:
            if self._check:
                self._check(**{"an image": row.uploaded or row.path})
        except InputError as error:
            return Image(str(error))
        image = read_image(row)
        if image.file and row.action == ADD and (key := id_text(image.image_id)) not in self.files:
            if fault := self._fault_in(image.data):  # a copy that is kept would stop every later run
                return Image(fault)
            location, file = image.location, image.file
            if self._keeps:
                name = re.sub(r"[^\w.-]", "_", storage.name(row.path))[-50:]
                location = storage.join(self._folder, f"{key}-{name}")
                with contextlib.suppress(storage.Conflict):  # another run has listed its copy by now
                    storage.write_bytes(location, image.data, storage.ABSENT)
                file = storage.stat(location) or file
            # Of two files with the same bytes, the next run lists the last.
            copy = _File(location, file.size, file.stamp)
            self.files[key] = max(copy, self.files.setdefault(key, copy))
        return image._replace(data=b"")

    def _fault_in(self, data: bytes) -> str:
        try:
            with self._decoders:
                to_pixels(data, 32, "#ffffff")
        except UnreadableImage as error:
            return str(error)
        return ""


def _edits(rows: list[Row], before: NewLabels, images: _Images, task: Task, settings: Settings) -> _Edits:
    edits, answered = _Edits({}, {}, []), [row for row in rows if row.action]
    unread, changed = [], []
    with progress.bar("Reading new labels", len(answered)) as advance:
        for row, image in zip(answered, bounded_map(images.read, answered, THREADS), strict=True):
            advance()
            key = _image_meant(row, image, before.rows.get(row.path, {}))
            is_known = key in before.answers or key in images.files
            if row.action == ADD and image.fault not in ("", CHANGED) and not is_known:
                unread.append((row, image.fault))
            if row.action == ADD and key and not row.image_id:
                edits.rows[row.path] = before.rows.get(row.path, {}) | {row.label: key}
                if image.image_id not in (0, id_number(key)):
                    changed.append(row)
            if key:
                answer = Answer(path=row.path, label=row.label, task=task.name, group=row.group)
                edits.answers[key] = None if row.action == WITHDRAW else answer
    refuse_many_unread(settings, unread, rows)
    for some, what, advice in (
        ([row for row in rows if not row.action], "have no label", ""),
        ([row for row, _ in unread if not row.image_id], "name an image that cannot be read", ""),
        (changed, "name a file that has changed since it got that label", " Give a new image a new name."),
    ):
        if some:
            edits.warnings.append(
                f"{len(some):,} row(s) of new_labels {what}, and were passed over, such as line {some[0].line:,} "
                f"with {some[0].path}.{advice}"
            )
    return edits


def _image_meant(row: Row, image: Image, earlier: dict[str, str]) -> str:
    """The id of a row's image, or nothing if that cannot be told. `earlier` has the rows that had its path before."""
    if row.image_id:
        return id_text(row.image_id)
    if row.label in earlier:
        return earlier[row.label]
    if image.image_id:
        return id_text(image.image_id)
    known = set(earlier.values())
    return known.pop() if len(known) == 1 else ""


def _spelt(rows: list[Row], listing: Listing, before: NewLabels, settings: Settings) -> list[Row]:
    """The rows with label names in place of cells. Refuses a cell that is unclear."""
    task, names, spelt = listing.task, _Names(listing), []
    for answer in before.answers.values():
        names.of_answer(answer)
    for row in rows:
        if row.action != ADD:
            spelt.append(row._replace(label=""))
            continue
        place = f"{storage.absolute(settings.new_labels)}, line {row.line:,}, has the label"
        if fault := names.reader.doubt_in(row.label) or names.reader.form_fault_in(row.label):
            raise InputError(f"{place} {fault}")
        count = len(names.classes)
        spelt.append(row._replace(label=names.of_cell(row.label)))
        for name in names.classes[count:]:
            if SEPARATOR in name or name.lower() == NO_LABEL:
                raise InputError(f"{place} {name!r}, and each image of this data has one class. Give it one.")
            # On the labelling page, where rows get their ids, a person has to ask for a new class.
            is_meant = row.image_id or settings.similar_classes == "keep"
            if not is_meant and (slip := _slip_in(name, names.classes[:count], task)):
                raise InputError(
                    f"{place} {name!r}, which is no class of this data. {slip} Correct it, or set "
                    "similar_classes=keep if it is a new class.",
                    remedies=[remedy(f"Make {name!r} a new class.", similar_classes="keep")],
                )
    return spelt


def _merged(rows: list[Row], task: Task, settings: Settings) -> list[Row]:
    """One row for each image."""
    merged: dict[int | str, Row] = {}
    for row in rows:
        first = merged.setdefault(key := row.image_id or row.path, row)
        if first is not row:
            if (label := task.merged([first.label, row.label])) is None:
                raise InputError(
                    f"{storage.absolute(settings.new_labels)} gives {row.path} the label {first.label!r} on line "
                    f"{first.line:,}, and {row.label!r} on line {row.line:,}. Remove the wrong row."
                )
            merged[key] = first._replace(label=label)
    return list(merged.values())


def _slip_in(name: str, classes: list[str], task: Task) -> str:
    """Why a new class seems to be a slip, or nothing. Names that differ only in their digits are different classes."""
    letters = {re.sub(r"\d", "", other).casefold(): other for other in classes}
    if (own := re.sub(r"\d", "", name).casefold()) in letters:
        return ""
    if re.search(r"[\x00-\x1f]", name):
        return "It holds a line break or another control character."
    if own in NO_ANSWER:
        return "For an image that has no answer, leave the cell blank."
    if near := difflib.get_close_matches(own.strip("*_.!?"), letters, n=1, cutoff=MISSPELT):
        return f"Did you mean {letters[near[0]]!r}?"
    parts = re.split(r"[,;\s]+" if task.lists_labels else r"\s*[,;]\s*", own)
    if len(parts) < 2 or letters.keys().isdisjoint(parts):
        return ""
    return (
        f"Several labels are written as a{SEPARATOR}b." if task.lists_labels else "It seems to name several."
    )


class _Names:
    """Spells labels as the data does, and a new class as it was first spelt."""

    def __init__(self, listing: Listing) -> None:
        self._task, self.classes = listing.task, list(listing.class_names)
        self.reader = cell_reader(self._task, self.classes)

    def of_cell(self, cell: str) -> str:
        name = class_name(self.reader.name_in(cell))
        labels = [] if self._task.is_numeric else self._task.labels_in(name)
        if new := [label for label in labels if label not in self.classes]:
            self.classes += new
            self.reader = cell_reader(self._task, self.classes)
        return name

    def of_answer(self, answer: Answer) -> str:
        """Blank if the image was skipped, or labelled for a task whose label this one cannot use."""
        then, now = task_named(answer.task), self._task
        labels = [answer.label] if then.is_numeric else answer.classes
        if (
            not answer.label
            or then.is_numeric != now.is_numeric
            or not (now.lists_labels or len(labels) == 1)
        ):
            return ""
        return self.of_cell(SEPARATOR.join(map(as_text_cell, labels)))


def _extended(
    listing: Listing, labels: NewLabels, files: dict[str, _File], settings: Settings, warnings: list[str]
) -> Listing:
    names = _Names(listing)
    # A class that the data has renamed or dropped must not live on in a few answers.
    gone = set(labels.shared_classes) - set(listing.class_names)
    outdated = [key for key, answer in labels.answers.items() if gone.intersection(answer.classes)]
    current = {key: answer for key, answer in labels.answers.items() if gone.isdisjoint(answer.classes)}
    spelt = {key: names.of_answer(answer) for key, answer in current.items() if answer.label}
    for keys, what in (
        (outdated, f"have a class that has left the data ({min(gone, default='')!r})"),
        ([key for key in spelt if not spelt[key]], "are for another task"),
        ([key for key in spelt if key not in files], "are of images that have changed or gone since"),
    ):
        if keys:
            warnings.append(
                f"{len(keys):,} new label(s) {what}, and are not used, such as that of "
                f"{labels.answers[keys[0]].path}. Give new_labels a file in which {keys[0]} has a label that "
                "fits, or the action withdraw."
            )
    used = {key: name for key, name in spelt.items() if name and key in files}
    listing = listing.with_fields(warnings=[*listing.warnings, *warnings])
    if not used:
        return listing

    header, task = listing.header, listing.task
    classes = list(dict.fromkeys([*header.classes, *sorted(used.values())]))
    found = sorted(
        {label for name in used.values() for label in task.labels_in(name)} - {*listing.class_names}
    )
    places, rows = {name: place for place, name in enumerate(classes)}, np.zeros(len(used), LISTED)
    rows["key"] = [file_key(*files[key]) for key in used]
    rows["name"] = [
        hash64(key) for key in used
    ]  # and not the path's, so a trial's version is the next run's too
    rows["size"], rows["label"] = [files[key].size for key in used], [places[name] for name in used.values()]
    rows["group"], rows["allowed"] = (
        list(_groups(listing, [labels.answers[key] for key in used], settings)),
        1 << TRAIN,
    )
    changes = {
        "classes": classes,
        "labels": header.labels and header.labels + found,
        "count": header.count + len(used),
        "class_count": header.class_count + len(found),
        "new_labels": len(used),
    }
    return listing.extended(header.model_copy(update=changes), rows, [files[key].location for key in used])


def _groups(listing: Listing, answers: list[Answer], settings: Settings) -> Iterator[int]:
    """Each image's group: one of the data's if its path or cell names one, or else its own, which may be 0."""
    possible = [possible_groups(answer.path, answer.group, settings) for answer in answers]
    every = np.array([group for groups in possible for group in groups], np.uint64)
    known = {
        group for rows in listing.row_batches() for group in every[np.isin(every, rows["group"])].tolist()
    }
    return (next((group for group in groups if group and group in known), groups[0]) for groups in possible)
