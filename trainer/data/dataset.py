"""A prepared dataset version: its manifest, its indexes and the shards that they point into.

datasets/shards/*.tfrecord            shared between versions, never changed
datasets/<fingerprint>/<split>.index  one INDEX_ROW for each record
datasets/<fingerprint>/manifest.json  written last
"""

import contextlib
import functools
import hashlib
import os
import shutil
import tempfile
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from typing import Any, Literal

import numpy as np
from filelock import FileLock
from pydantic import BaseModel

from trainer import migrations, storage
from trainer.data import records
from trainer.errors import CorruptDataError, InputError
from trainer.host import machine, progress
from trainer.host.temporary import TemporaryFolder
from trainer.pixel_mapping import PixelMapping
from trainer.settings import Settings, digest
from trainer.storage.documents import Document
from trainer.tasks.costs import CostTable
from trainer.tasks.label_sets import LabelSets, Targets
from trainer.tasks.metric import Metric
from trainer.tasks.metric_choice import metric_for
from trainer.tasks.task import Task, TaskName, sets_named, task_named

SPLITS = ("train", "validation", "test")
TRAINING_SPLITS = SPLITS[:2]
MANIFEST = "manifest.json"
PARALLEL_DOWNLOADS = 16
FREE_DISK_SHARE = 0.8  # what disk_cache_gb=auto takes
AUTO_CACHE_VARIABLE = "SHARDLINE_AUTO_CACHE_GB"  # set by a platform that reserves only a part of a disk
MAPPED_FROM_IMAGES = 1_000_000

INDEX_ROW = np.dtype(
    [
        ("image_id", "<u8"),  # a hash of the source's bytes, so it survives renaming and relabelling
        ("offset", "<u8"),
        ("length", "<u4"),  # of the whole record, framing included
        ("shard", "<u4"),  # a position in the split's list of shards
        ("label", "<u4"),
        ("height", "<u2"),
        ("width", "<u2"),
    ]
)


class Shard(BaseModel):
    name: str
    records: int
    size: int


class Split(BaseModel):
    shards: list[Shard]
    index_sha256: str

    @property
    def count(self) -> int:
        return sum(shard.records for shard in self.shards)


class Manifest(Document, PixelMapping):
    FORMAT = "shardline.dataset"
    FORMAT_VERSION = 2  # adds `label_sets` and `task`

    fingerprint: str  # the same fingerprint means the same records in the same index order
    classes: list[str]  # in id order; a class keeps its place after its last image has gone
    task: TaskName = "single_label"
    shorter_side: int
    background: str
    restart_markers: bool = False
    splits: dict[str, Split]
    # Only with several labels. An index's `label` is then a position here, and not in `classes`.
    label_sets: list[str] = []

    @classmethod
    def migrated(cls, fields: dict[str, Any], version: int) -> dict[str, Any]:
        return migrations.dataset(fields)


@dataclass(frozen=True)
class Dataset:
    location: str
    manifest: Manifest
    downloads: str = field(default="", compare=False)  # where readers share their copies of a bucket's shards
    disk_cache_gb: float | Literal["auto"] = field(default="auto", compare=False)
    _arrays: dict[str, np.ndarray] = field(default_factory=dict, init=False, compare=False, repr=False)

    @classmethod
    def open(
        cls,
        location: "str | os.PathLike[str]",
        downloads: str = "",
        disk_cache_gb: float | Literal["auto"] = "auto",
    ) -> "Dataset":
        location = storage.absolute(os.fspath(location)).removesuffix(f"/{MANIFEST}")
        manifest = Manifest.find(storage.join(location, MANIFEST))
        if manifest is None:
            raise InputError(
                f"{location} is not a prepared dataset: it has no {MANIFEST}. "
                "Pass the location that `shardline prepare` printed."
            )
        return cls(location, manifest, downloads, disk_cache_gb)

    @property
    def classes(self) -> list[str]:
        return self.manifest.classes

    @property
    def task(self) -> Task:
        return task_named(self.manifest.task)

    @property
    def label_names(self) -> list[str]:
        """The name that each value of an index's `label` stands for."""
        return self.manifest.label_sets or self.classes

    @functools.cached_property
    def label_sets(self) -> LabelSets:
        """The class ids of each of `label_names`."""
        return sets_named(self.task, self.label_names, self.classes)

    def targets(self, split: str) -> Targets:
        return Targets(self.classes, self.label_sets, self.index(split)["label"], self.label_names)

    def metric(self, settings: Settings, costs: CostTable | None) -> Metric:
        """The metric that these settings choose. A dataset that is only scored has no train split to complete it from."""
        return metric_for(
            self.task, settings, costs, self.targets("train" if self.count("train") else "test")
        )

    def labels(self, split: str) -> LabelSets:
        return self.targets(split).labels

    @property
    def size(self) -> int:
        return sum(shard.size for split in self.manifest.splits.values() for shard in split.shards)

    @property
    def image_bytes(self) -> float:
        """The mean size of a training record."""
        return sum(shard.size for shard in self._split("train").shards) / max(1, self.count("train"))

    @functools.cached_property
    def cache_bytes(self) -> int:
        """How much of this machine's disk the copies of a bucket's shards may take."""
        if self.disk_cache_gb != "auto":
            return round(self.disk_cache_gb * 1e9)
        free = shutil.disk_usage(self.downloads or tempfile.gettempdir()).free
        reserved = float(os.environ.get(AUTO_CACHE_VARIABLE, "inf")) * 1e9
        return round(min(free * FREE_DISK_SHARE / machine.replicas_here(), reserved))

    def fits(self, cache_bytes: int) -> bool:
        """Whether all shards can be at hand together. Those on a disk are read where they are, so they always fit."""
        return not storage.is_bucket(self.location) or self.size <= cache_bytes

    @functools.cached_property
    def is_streamed(self) -> bool:
        return storage.is_bucket(self.location) and not self.fits(self.cache_bytes)

    def shared(self, name: str, make: Callable[[], np.ndarray]) -> np.ndarray:
        """Makes an array that must not be changed. When streaming, all ranks of a machine map one copy of a large one."""
        if not (self.downloads and self.is_streamed):
            return make()
        if name not in self._arrays and self.count("train") < MAPPED_FROM_IMAGES:
            self._arrays[name] = make()
        elif name not in self._arrays:
            file = os.path.join(self.downloads, digest(self.location, name))
            with FileLock(f"{file}.lock"):
                if not os.path.exists(file):
                    np.save(f"{file}.npy", make())
                    os.replace(f"{file}.npy", file)
            self._arrays[name] = np.asarray(np.load(file, mmap_mode="r"))
        return self._arrays[name]

    def count(self, split: str) -> int:
        return self._split(split).count

    def class_counts(self) -> dict[str, int]:
        """The number of images of each class over all splits. Classes without images are left out."""
        counts = LabelSets.joined(map(self.labels, SPLITS)).counts(len(self.classes))
        return {self.classes[label]: int(counts[label]) for label in np.flatnonzero(counts)}

    def shard_locations(self, split: str) -> list[str]:
        folder = storage.join(storage.parent(self.location), "shards")
        return [storage.join(folder, shard.name) for shard in self._split(split).shards]

    def index(self, split: str) -> np.ndarray:
        return self.shared(f"index of {split}", lambda: self._read_index(split))

    def storage_order(self, split: str) -> np.ndarray:
        """The rows of a split's index, in the order in which the shards hold them."""
        return self.shared(f"order of {split}", lambda: storage_order(self.index(split)))

    def _read_index(self, split: str) -> np.ndarray:
        expected = self._split(split).index_sha256
        location = storage.join(self.location, f"{split}.index")
        with contextlib.suppress(FileNotFoundError):
            data = storage.read_bytes(location)
            if hashlib.sha256(data).hexdigest() == expected:
                return np.frombuffer(data, INDEX_ROW)
        raise CorruptDataError(
            f"{location} is missing or damaged. Delete {self.location} and prepare the data again."
        )

    def _split(self, split: str) -> Split:
        if split not in SPLITS:
            raise InputError(f"There is no split '{split}'. Use one of: {', '.join(SPLITS)}.")
        return self.manifest.splits[split]


def storage_order(index: np.ndarray) -> np.ndarray:
    """The positions of these index rows, sorted by shard and offset. A bucket gives neighbours in one request."""
    return np.argsort(index["shard"].astype(np.uint64) << np.uint64(40) | index["offset"]).astype(np.uint32)


def image_record(
    jpeg: bytes, height: int, width: int, label: int | list[int], class_name: str | list[str], source: str
) -> bytes:
    """One framed record of a shard."""
    features: dict[str, Any] = {
        "image/encoded": jpeg,
        "image/format": "jpeg",
        "image/height": height,
        "image/width": width,
        "image/class/label": np.array(label, np.int64, ndmin=1),
        "image/class/text": class_name,
        "image/filename": source,
    }
    return records.frame(records.encode_example(features))


def jpeg_of(record: bytes, location: str, offset: int) -> bytes:
    """The image in one framed record of a shard, with the checksums verified."""
    return records.first_bytes(records.unframe(record, location, offset), "image/encoded")


@contextlib.contextmanager
def local_copies(
    shards: Sequence[str], on_progress: Callable[[], object] = lambda: None, folder: str = ""
) -> Iterator[list[str]]:
    """The shards as files on this machine. Those in a bucket are downloaded, in parallel, unless `folder` has them."""
    with contextlib.ExitStack() as cleanup:
        if not folder and any(map(storage.is_bucket, shards)):
            folder = cleanup.enter_context(TemporaryFolder())
        files = [
            os.path.join(folder, digest(shard)) if storage.is_bucket(shard) else shard for shard in shards
        ]
        absent = [
            (shard, file) for shard, file in zip(shards, files, strict=True) if not os.path.exists(file)
        ]
        if absent:
            with (
                ThreadPoolExecutor(PARALLEL_DOWNLOADS) as pool,
                progress.bar("Fetching shards", len(absent)) as advance,
            ):
                for _ in pool.map(_download, *zip(*absent, strict=True)):
                    advance()
                    on_progress()
        yield files


def _download(shard: str, file: str) -> None:
    try:
        if not storage.is_bucket(shard):
            raise FileNotFoundError(shard)
        storage.download(shard, file)
    except FileNotFoundError:
        raise missing_shard(shard) from None


def missing_shard(shard: str) -> CorruptDataError:
    return CorruptDataError(
        f"The shard {shard} is missing. Prepare the data again. To move a dataset, move the whole "
        "datasets folder: its versions share their shards."
    )
