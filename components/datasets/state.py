"""datasets/state.npz: what one preparation hands to the next. Writing it makes a version the latest."""

import contextlib
import hashlib
import uuid
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any, TypeVar

import numpy as np
from pydantic import BaseModel

from components.datasets.detail_hash import DETAIL
from components.datasets.engine import Engine, table_of
from components.datasets.perceptual_hash import PERCEPTUAL_HASH
from trainer import migrations, storage
from trainer.data.dataset import INDEX_ROW, MANIFEST, SPLITS, Dataset, Manifest, Shard
from trainer.errors import CorruptDataError
from trainer.pixel_mapping import PixelMapping
from trainer.storage import arrays, columns
from trainer.storage.documents import Document
from trainer.tasks.task import TaskName, task_named

STATE, TABLES = "state.npz", "tables"
MOST_ROWS_INSIDE = 500_000  # a longer table is a Parquet file of its own
ATTEMPTS = 20
Result = TypeVar("Result")

# An index row whose `shard` counts over all splits, with a hash of the record's file name.
RECORD = np.dtype([*INDEX_ROW.descr, ("name", "<u8"), ("split", "u1")])
KNOWN_FILE = np.dtype([("key", "<u8"), ("image_id", "<u8")])
PAST_SPLIT = np.dtype([("key", "<u8"), ("split", "u1")])  # of an image or a group
EDIT = np.dtype([("key", "<u8"), ("image_id", "<u8")])  # an edited image, and the first of its line
NAME = np.dtype([("key", "<u8"), ("image_id", "<u8"), ("group", "<u8")])  # the last image that had a name


class Changes(BaseModel):
    previous: str
    added: int
    removed: int
    relabelled: int
    renamed: int
    moved: int
    new_classes: list[str]
    reconverted: bool


class StateHeader(Document, PixelMapping):
    FORMAT = "shardline.dataset-state"
    FORMAT_VERSION = (
        3  # 2 adds `names`, `edits` and `likenesses`; 3 adds `details`, `edited_copies` and `tables`
    )

    fingerprint: str = ""
    task: TaskName = "single_label"
    classes: list[str] = []
    label_sets: list[str] = []  # as in the latest version's manifest
    conversion: str = ""  # names all that decides the stored pixels
    # Settled as a workspace begins, so that all its models and versions have one encoder's pixels.
    restart_markers: bool = False
    is_measured: bool = False  # the stored images were checked for the mapping that they need
    has_transparency: bool = False  # the setting `alpha` has said so
    has_edited_copies: bool = False  # they have been sought among the latest version's images
    shards: list[Shard] = []
    faults: dict[int, str] = {}
    changes: Changes | None = None
    tables: dict[str, str] = {}  # the file in tables/ of each one that is too long for state.npz

    @classmethod
    def migrated(cls, fields: dict[str, Any], version: int) -> dict[str, Any]:
        return migrations.dataset(fields)


@dataclass(frozen=True, eq=False)
class State:
    """Each table is sorted by its first column. One that the header lists is empty here, and `load` gives it."""

    header: StateHeader = field(default_factory=StateHeader)
    records: np.ndarray = field(default_factory=lambda: np.empty(0, RECORD))
    files: np.ndarray = field(default_factory=lambda: np.empty(0, KNOWN_FILE))
    history: np.ndarray = field(default_factory=lambda: np.empty(0, PAST_SPLIT))
    names: np.ndarray = field(default_factory=lambda: np.empty(0, NAME))
    edits: np.ndarray = field(default_factory=lambda: np.empty(0, EDIT))
    # The perceptual hashes. Each table is stored under its field's name.
    likenesses: np.ndarray = field(default_factory=lambda: np.empty(0, PERCEPTUAL_HASH))
    details: np.ndarray = field(default_factory=lambda: np.empty(0, DETAIL))
    edited_copies: np.ndarray = field(
        default_factory=lambda: np.empty((0, 2), np.uint64)
    )  # pairs of image ids

    def originals(self, image_ids: np.ndarray) -> np.ndarray:
        first = columns.look_up(self.edits["key"], self.edits["image_id"], image_ids, 0)
        return np.where(first > 0, first, image_ids)

    @classmethod
    def read(cls, datasets: str) -> "tuple[State, int]":
        """The state, and the generation to pass to `commit`."""
        location = storage.join(datasets, STATE)
        try:
            data, generation = storage.read_versioned(location)
        except FileNotFoundError:
            return _recovered(datasets), storage.ABSENT
        header, tables = arrays.unpack(StateHeader, data, location)
        if "names" not in tables:
            names = np.zeros(len(tables["records"]), NAME)
            names["key"], names["image_id"] = tables["records"]["name"], tables["records"]["image_id"]
            tables["names"] = columns.merged("key", names)
        return cls(header, **tables), generation

    @classmethod
    def read_relatives(cls, datasets: str) -> "State":
        """A state whose `edits` are whole, and whose `names` include all that have a group."""
        while (state := cls.read(datasets)[0]).header.tables.keys() & {"edits", "names"}:
            with Engine() as engine, contextlib.suppress(FileNotFoundError):
                for name in ("edits", "names"):
                    state.load(name, name, engine, datasets)
                names = engine.rows('FROM names WHERE "group" > 0 ORDER BY key', NAME)
                return replace(state, edits=engine.rows("FROM edits ORDER BY key", EDIT), names=names)
        return state

    def load(self, name: str, table: str, engine: Engine, datasets: str) -> None:
        """Puts the table `name` into the engine as `table`."""
        engine.put(table, getattr(self, name))
        if name not in self.header.tables:
            return
        location, copy = storage.join(datasets, TABLES, self.header.tables[name]), engine.file(name)
        with contextlib.suppress(FileNotFoundError):
            storage.download(location, copy)
            if location.endswith(f"-{_checksum(copy)}.parquet"):
                engine.add_file(table, copy)
                return storage.delete(copy)
        if State.read(datasets)[0].header.tables != self.header.tables:
            raise FileNotFoundError(location)  # another run has committed, and deleted it
        raise CorruptDataError(
            f"{location} is missing or damaged. Restore it, or remove {storage.join(datasets, STATE)} and run again, "
            "which keeps the splits and converts every image again."
        )

    @classmethod
    def of(cls, header: StateHeader, edited_copies: np.ndarray, engine: Engine, datasets: str) -> "State":
        """The state with the engine's tables of the same names. The long ones are stored, ready for `commit`."""
        inside, outside = {}, {}
        for name, empty in vars(cls()).items():
            if name in ("header", "edited_copies"):
                continue
            if engine.count(name) <= MOST_ROWS_INSIDE:
                inside[name] = engine.rows(f"FROM {name} ORDER BY {empty.dtype.names[0]}", empty.dtype)
                continue
            engine.write_file(name, file := engine.file(name))
            # No two states share a file, so deleting an old state's never harms a new one.
            outside[name] = f"{name}-{uuid.uuid4().hex[:16]}-{_checksum(file)}.parquet"
            engine.upload(file, storage.join(datasets, TABLES, outside[name]))
        return cls(header.model_copy(update={"tables": outside}), edited_copies=edited_copies, **inside)

    def delete_tables(self, datasets: str) -> None:
        """For a state that has been replaced, or whose `commit` was refused."""
        for file in self.header.tables.values():
            storage.delete(storage.join(datasets, TABLES, file))

    def succeed(self, last: "State", datasets: str, generation: int) -> None:
        """Commits this state in place of the `last`, and deletes the tables of whichever of the two is not kept."""
        try:
            self.commit(datasets, generation)
        except storage.Conflict:
            self.delete_tables(datasets)
            raise
        last.delete_tables(datasets)

    def commit(self, datasets: str, generation: int) -> None:
        tables = {name: table for name, table in vars(self).items() if name != "header"}
        packed = arrays.pack(self.header, **tables)
        storage.write_bytes(storage.join(datasets, STATE), packed, generation)


def with_retries(datasets: str, attempt: Callable[[State, int], Result]) -> Result:
    """Calls `attempt` with the state and its generation, and again whenever another run has committed meanwhile."""
    for _ in range(ATTEMPTS - 1):
        state, generation = State.read(datasets)
        try:
            return attempt(state, generation)
        except (storage.Conflict, FileNotFoundError):
            # The other run may also have cleared staged chunks that both were using.
            continue
    return attempt(*State.read(datasets))


def versions(datasets: str) -> list[tuple[Dataset, float]]:
    """Every finished version with the time that it was written, oldest first."""
    found = []
    for folder in storage.list_folders(datasets):
        location = storage.join(datasets, folder)
        if entry := storage.stat(storage.join(location, MANIFEST)):
            found.append((Dataset(location, Manifest.load(storage.join(location, MANIFEST))), entry.modified))
    return sorted(found, key=lambda version: version[1])


def _checksum(file: str) -> str:
    checksum = hashlib.sha256()
    with open(file, "rb") as stream:
        while data := stream.read(1 << 20):
            checksum.update(data)
    return checksum.hexdigest()[:16]


def _recovered(datasets: str) -> State:
    """Class ids and splits survive the loss of the state, for as long as the versions do."""
    state = State(StateHeader(restart_markers=True))
    for dataset, _ in versions(datasets):
        ids = (dataset.index(name)["image_id"] for name in SPLITS)
        splits = (table_of(key=keys, split=np.full(len(keys), at, np.uint8)) for at, keys in enumerate(ids))
        is_alike = task_named(state.header.task).is_numeric == dataset.task.is_numeric
        classes = max(state.header.classes if is_alike else [], dataset.classes, key=len)
        header = StateHeader(
            task=dataset.manifest.task,
            classes=classes,
            label_sets=dataset.manifest.label_sets,
            restart_markers=dataset.manifest.restart_markers,
            value_range=dataset.manifest.value_range,
            ignores_alpha=dataset.manifest.ignores_alpha,
            usual_values=dataset.manifest.usual_values,
        )
        state = State(header, history=columns.merged("key", *splits, state.history))
    return state
