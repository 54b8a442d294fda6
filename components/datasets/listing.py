"""The frozen listing that a run works from: every image's place, label and split, but no pixels."""

import functools
import hashlib
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from components.sources.containers import Container
from components.sources.other_columns import Column, from_arrays, to_arrays
from components.sources.rows import (
    ANY_SPLIT,
    TEST,
    Reject,
    located,
    refuse_few_classes,
    some_of,
)
from components.sources.unlabelled import refuse_same
from trainer import migrations, storage
from trainer.errors import InputError
from trainer.settings import Settings, digest
from trainer.storage import arrays, columns
from trainer.storage.documents import Document
from trainer.tasks.task import Task, TaskName, task_named

PART_ROWS = 500_000
LISTED = np.dtype(
    [
        ("key", "<u8"),  # a hash of path, size and stamp: the same key means the same bytes
        ("name", "<u8"),  # a hash of the path
        ("group", "<u8"),
        ("size", "<u4"),
        ("label", "<u4"),  # a position in the listing's classes
        ("allowed", "u1"),  # a bit for each split that the image may go to
    ]
)


class ListingHeader(Document):
    FORMAT = "shardline.listing"
    FORMAT_VERSION = 2  # adds `containers` and `source`

    classes: list[str]  # in the order in which new ones get their ids
    count: int
    class_count: int
    record_image: str
    # Where `classes` holds the names of sets or numbers, this holds their classes, in the order of new ids.
    labels: list[str] = []
    task: TaskName = "single_label"
    new_labels: int = 0  # how many of the last rows come from that setting, and not from the data

    @classmethod
    def migrated(cls, fields: dict[str, Any], version: int) -> dict[str, Any]:
        return migrations.listing(fields)


@dataclass(frozen=True, eq=False)
class Listing:
    header: ListingHeader
    data: str
    base: str
    paths: list[str]
    rows: np.ndarray
    rejects: list[Reject]
    warnings: list[str]
    source: str = ""  # a sentence on how the data was read
    containers: list[Container] = field(default_factory=list)
    indexes: str = ""  # the folder that keeps the lists of tars, if any
    other_columns: dict[str, Column] = field(default_factory=dict)  # no part of the fingerprint

    def parts(self) -> "Iterator[Listing]":
        """The listing in pieces that fit in memory, in the order of its rows."""
        if len(self.rows) <= PART_ROWS:
            yield self
            return
        for start in range(0, len(self.rows), PART_ROWS):
            span = slice(start, start + PART_ROWS)
            yield replace(self, rows=self.rows[span], paths=self.paths[span], rejects=[])

    def row_batches(self) -> Iterator[np.ndarray]:
        """The rows of `parts`, which are quicker to get without the paths."""
        yield self.rows

    def take(self, rows: np.ndarray) -> "Listing":
        """A listing of these rows, in this order. Its header is still the whole one's."""
        return self.with_rows(self.rows[rows], [self.paths[row] for row in rows.tolist()])

    def with_rows(self, rows: np.ndarray, paths: list[str]) -> "Listing":
        """A listing in memory of other rows from the same source, without rejects and other columns."""
        return replace(self, rows=rows, paths=paths, rejects=[], other_columns={})

    def with_fields(self, **fields: Any) -> "Listing":
        """The listing with other values for fields that are not about its rows, such as `source`."""
        return replace(self, **fields)

    def extended(self, header: ListingHeader, rows: np.ndarray, paths: list[str]) -> "Listing":
        """The listing with more rows at its end, under another header."""
        return replace(self, header=header, rows=np.concatenate([self.rows, rows]), paths=self.paths + paths)

    def column(self, name: str) -> np.ndarray:
        """One field of every row."""
        return self.rows[name]

    @property
    def is_packed(self) -> bool:
        """Whether its images lie inside other files, which are best read from front to back."""
        return bool(self.containers or self.header.record_image)

    def cells(self, column: str) -> list[str]:
        """Each row's cell in one of `other_columns`, or a blank."""
        return self.other_columns[column].cells(self.rows["key"].tolist())

    @property
    def task(self) -> Task:
        return task_named(self.header.task)

    @property
    def class_names(self) -> list[str]:
        """What a model would have an output for. With several labels, the header's `classes` are sets of these."""
        return self.header.labels or self.header.classes

    def classes_among(self, labels: np.ndarray) -> list[str]:
        """The classes of rows with these values of `label`, in the order of new ids."""
        found = {
            name for label in np.unique(labels) for name in self.task.labels_in(self.header.classes[label])
        }
        return [name for name in self.class_names if name in found]

    def refuse_few_classes(self, labels: np.ndarray, rejects: list[Reject]) -> None:
        """`labels` are the distinct values of `label` that are left."""
        refuse_few_classes(self.data, self.task, (self.header.classes[label] for label in labels), rejects)

    def relabelled(self, names: Mapping[int, str]) -> "Listing":
        """The listing with other label names for these rows. A name may be that of a new set."""
        classes = list(dict.fromkeys([*self.header.classes, *names.values()]))
        places, rows = {name: place for place, name in enumerate(classes)}, self.rows.copy()
        rows["label"][list(names)] = [places[name] for name in names.values()]
        return replace(self, header=self.header.model_copy(update={"classes": classes}), rows=rows)

    def with_copies_merged(self, image_ids: np.ndarray) -> "Listing":
        """The listing in which copies of an image share their labels, if the task allows it. An id of 0 is no image."""
        order = np.flatnonzero(image_ids)
        order = order[np.argsort(image_ids[order])]
        bounds = np.r_[columns.run_starts(image_ids[order]), len(order)]
        names: dict[int, str] = {}
        for image in np.flatnonzero(np.diff(bounds) > 1):
            rows = order[bounds[image] : bounds[image + 1]]
            if merged := self.task.merged(self.header.classes[label] for label in self.rows["label"][rows]):
                names |= dict.fromkeys(rows.tolist(), merged)
        return self.relabelled(names) if names else self

    @property
    def count(self) -> int:
        return self.header.count

    @property
    def class_count(self) -> int:
        return self.header.class_count

    @property
    def total_bytes(self) -> int:
        return sum(int(rows["size"].sum(dtype=np.uint64)) for rows in self.row_batches())

    @functools.cached_property
    def fingerprint(self) -> str:
        rows = self.rows.take(np.argsort(self.rows["key"], kind="stable"))
        return digest(self.header.classes + self.header.labels, hashlib.sha256(rows.tobytes()).hexdigest())

    def class_counts(self) -> dict[str, int]:
        names = self.header.classes
        return counted(self.task, names, self.class_names, self._sizes("label", len(names)))

    def _sizes(self, name: str, values: int) -> np.ndarray:
        """How many rows have each value of a field."""
        sizes = (np.bincount(rows[name], minlength=values) for rows in self.row_batches())
        return sum(sizes, np.zeros(values, np.int64))

    def expected_test_count(self, test_fraction: float) -> int:
        """How many test images a first preparation gives, if every image is readable."""
        given, *may_be_tested = self._sizes("allowed", ANY_SPLIT + 1)[1 << TEST :].tolist()
        return given + round(test_fraction * sum(may_be_tested))

    def location(self, row: int) -> str:
        return located(self.base, self.paths[row])

    def save(self, location: str) -> None:
        paths = columns.text_column(self.paths)
        storage.write_bytes(
            location, arrays.pack(self.header, rows=self.rows, paths=paths, **self.note_arrays())
        )

    def note_arrays(self) -> dict[str, np.ndarray]:
        """All that is stored but the header, the rows and the paths."""
        return dict(
            notes=columns.text_column([self.data, self.base, *self.warnings]),
            rejects=columns.text_column(text for reject in self.rejects for text in reject[:2]),
            unreadable=np.array([reject.unreadable for reject in self.rejects], bool),
            source=columns.text_column([self.source, self.indexes]),
            containers=columns.text_column(text for container in self.containers for text in container),
            **to_arrays(self.other_columns),
        )

    @classmethod
    def load(cls, location: str) -> "Listing":
        header, stored = arrays.unpack(ListingHeader, storage.read_bytes(location), location)
        data, base, *warnings = columns.texts_of(stored["notes"])
        texts = columns.texts_of(stored["rejects"])
        rejects = list(map(Reject, texts[::2], texts[1::2], stored["unreadable"].tolist()))
        source, indexes = columns.texts_of(stored["source"]) if "source" in stored else ("", "")
        texts = columns.texts_of(stored["containers"]) if "containers" in stored else []
        containers = list(map(Container, texts[::3], texts[1::3], texts[2::3]))
        is_large = "part_sizes" in stored
        listing = Listing(
            header,
            data,
            base,
            [] if is_large else columns.texts_of(stored["paths"]),
            np.empty(0, LISTED) if is_large else stored["rows"],
            rejects,
            warnings,
            source,
            containers,
            indexes,
            from_arrays(stored),
        )
        if not is_large:
            return listing
        from components.datasets.large_listing import LargeListing, PartFiles  # it builds on this module

        return LargeListing(listing, PartFiles(location, stored["part_sizes"].tolist()))


def counted(task: Task, names: list[str], classes: list[str], sizes: np.ndarray) -> dict[str, int]:
    """The images of each class. `sizes` counts those of each label name."""
    counts = dict.fromkeys(classes, 0)
    for name, size in zip(names, sizes.tolist(), strict=True):
        for label in task.labels_in(name):
            counts[label] += size
    return counts


def scan(data: str, settings: Settings, datasets: str = "") -> Listing:
    """Recognises the source and lists it. Refuses all that can be refused without decoding an image.

    Given the workspace's `datasets`, it keeps the lists of tars there, so that an unchanged one is not read again.
    """
    from components.datasets.scanning import listed  # it builds on this module

    refuse_same(data, settings)
    return listed(storage.absolute(data), settings, _indexes_in(datasets), is_for_training=True)


def scan_unlabelled(data: str, settings: Settings, datasets: str = "") -> Listing | None:
    """As `scan`, for the images of the setting `unlabelled` if it is set. They all get one class."""
    from components.datasets.scanning import listed_unlabelled

    return None if settings.unlabelled == "none" else listed_unlabelled(data, settings, _indexes_in(datasets))


def _indexes_in(datasets: str) -> str:
    return storage.join(datasets, "indexes") if datasets else ""


def scan_for_scoring(data: str, settings: Settings) -> Listing:
    """As `scan`, but every image is a test image whatever the source says, and one class is enough."""
    from components.datasets.scanning import listed

    listing = listed(storage.absolute(data), settings, "", is_for_training=False)
    refuse_no_images(listing.data, listing.count, listing.rejects)
    return listing


def refuse_no_images(data: str, count: int, rejects: list[Reject]) -> None:
    if not count:
        raise InputError(
            f"{data} has no usable labelled images. Pass class folders such as DATA/cat/1.jpg, a label table "
            f"or TFRecords.{' Left out:' if rejects else ''}{some_of(rejects)}"
        )
