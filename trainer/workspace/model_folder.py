"""A finished model: its weights, its description, the images that it has seen, and complete.json written last."""

import contextlib
import hashlib
import os
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np
from pydantic import BaseModel

from trainer import storage
from trainer.errors import CorruptDataError, InputError
from trainer.pixel_mapping import PixelMapping
from trainer.storage.documents import Document
from trainer.tasks.decision import Scale
from trainer.tasks.task import TaskName
from trainer.workspace.candidates import Candidate, Part
from trainer.workspace.tensor_index import TensorIndex

WEIGHTS = "model.safetensors"
# A sharded model has these two in its place: the folder of its parts, and their index.
PARTS = "weights"
INDEX = "weights.index.json"
CONFIG = "config.json"
TRAINED_ON = "trained_on.ids"
VALIDATED_ON = "validated_on.ids"
CODE = "code.zip"
MARKER = "complete.json"
OF_THE_JOB = {"device", "world_size", "restarts", "hours", "gpu_hours"}
HASHED_AT_ONCE = 64 << 20


class Preprocessing(PixelMapping):
    shorter_side: int
    background: str
    restart_markers: bool = False  # which encoder stored its images
    image_size: int
    crop_fraction: float
    fit: Literal["crop", "pad", "squash"] = "crop"  # the last two keep the whole image
    resize: Literal["opencv", "pillow"] = "opencv"  # pillow is timm's transform; format 1 has no such field
    mean: tuple[float, float, float]
    std: tuple[float, float, float]


class ModelConfig(Document):
    """`architecture`, `num_classes`, `label_names`, `model_args` and `pretrained_cfg` are what timm reads."""

    FORMAT = "shardline.model"
    FORMAT_VERSION = (
        3  # 2 adds `fit`, `resize` and `task`; 3 adds the pixel mapping, `parts`, `int8_weights` and `scale`
    )

    architecture: str
    classes: list[str]
    task: TaskName = "single_label"
    scale: Scale | None = None  # where the network's one output is a number
    untrained_classes: list[int] = []  # ids that had no training image, and are never predicted
    preprocessing: Preprocessing
    num_classes: int
    label_names: list[str]
    model_args: dict[str, Any] = {}
    pretrained_cfg: dict[str, Any] = {}
    weights_licence: str = ""  # of the weights that training began with; blank when it began with none
    parts: list[Part] = []  # only for the architecture layer_probe, which timm does not know
    int8_weights: bool = False  # its weights are rounded to 8 bits, and its export stores them so


class Epoch(BaseModel):
    epoch: int
    loss: float
    validation_loss: float | None = None  # None when there are no validation images
    validation_accuracy: float | None = None
    validation_count: int = 0


class CandidateResult(BaseModel):
    """How one candidate of model=auto did."""

    name: str
    model: str
    image_size: int
    epochs: int = 0
    validation_accuracy: float | None = None  # None when it was not trained, or there is no validation split
    cross_validated_accuracy: float | None = None
    members: list[str] = []  # of an ensemble, by name
    hours: float = 0.0  # of the attempt that finished it
    chosen: bool = False
    note: str = ""


class CurvePoint(BaseModel):
    images: int
    accuracy: float


class TrainingSummary(BaseModel):
    steps: int
    resumed_from_step: int = 0
    batch_size: int = 0
    learning_rate: float = 0.0
    epochs: list[Epoch] = []
    best_epoch: int = 0
    images_per_second: float = 0.0
    data_wait_fraction: float = 0.0
    bottleneck: str = ""
    gpu_utilisation: float | None = None
    peak_memory_bytes: int = 0
    peak_gpu_memory_bytes: int | None = None
    device: str = "cpu"
    world_size: int = 1
    restarts: int = 0
    hours: float = 0.0
    gpu_hours: float = 0.0
    sample: str = ""  # says which figures come from a sample of a large dataset
    candidates: list[CandidateResult] = []  # this and the rest only for model=auto
    lineup: list[Candidate] = []  # as they were planned
    embedded: int = 0  # images that had no embedding yet
    cross_validated_accuracy: float | None = None
    learning_curve: list[CurvePoint] = []  # of the linear head
    frozen_accuracy: dict[
        str, float
    ] = {}  # of a layer probe: the held-out metric of each of its networks alone
    int8_fault: str = ""  # why its rounded weights failed their check

    def of_the_model(self) -> dict[str, Any]:
        """The fields that go with the weights into another model folder. The others describe the whole job."""
        return {name: value for name, value in self if name not in OF_THE_JOB}

    @property
    def validation_accuracy(self) -> float | None:
        """The task's validation metric in the epoch whose weights were kept."""
        return next((e.validation_accuracy for e in self.epochs if e.epoch == self.best_epoch), None)


class Completion(Document):
    FORMAT = "shardline.completion"

    sha256: dict[str, str]
    training: TrainingSummary


@dataclass(frozen=True)
class ModelFolder:
    location: str
    completion: Completion

    @classmethod
    def open(cls, location: "str | os.PathLike[str]") -> "ModelFolder":
        location = storage.absolute(os.fspath(location))
        completion = Completion.find(storage.join(location, MARKER))
        if completion is None:
            raise InputError(
                f"{location} is not a finished model: it has no completion marker ({MARKER}). Pass the model "
                "folder that `shardline run` or `shardline train` printed, or run that again to finish it."
            )
        return cls(location, completion)

    @property
    def is_sharded(self) -> bool:
        return WEIGHTS not in self.completion.sha256

    @property
    def weights_sha256(self) -> str:
        """Stands for all of the weights, since an index holds the checksums of its parts."""
        return self.completion.sha256[INDEX if self.is_sharded else WEIGHTS]

    @property
    def other_files(self) -> list[str]:
        """The names of the files that are not weights."""
        names = self.completion.sha256
        if not self.is_sharded:
            return [name for name in names if name != WEIGHTS]
        weights = {INDEX, *_part_checksums(self.tensor_index())}
        return [name for name in names if name not in weights]

    def tensor_index(self) -> TensorIndex:
        return TensorIndex.from_bytes(self.read(INDEX), storage.join(self.location, INDEX))

    def read(self, name: str) -> bytes:
        data = self.read_if_whole(name)
        if data is None:
            raise self._damaged(name)
        return data

    def require_whole(self, name: str) -> None:
        if not self.is_whole(name):
            raise self._damaged(name)

    def is_whole(self, name: str) -> bool:
        """Verifies a file's checksum, in bounded memory."""
        location, checksum, start = storage.join(self.location, name), hashlib.sha256(), 0
        try:
            while True:
                data = storage.read_range(location, start, HASHED_AT_ONCE)
                checksum.update(data)
                start += len(data)
                if len(data) < HASHED_AT_ONCE:
                    return checksum.hexdigest() == self.completion.sha256.get(name)
        except FileNotFoundError:
            return False

    def _damaged(self, name: str) -> CorruptDataError:
        return CorruptDataError(
            f"{storage.join(self.location, name)} is missing or differs from what training wrote. "
            "Restore it, or train again with force=true."
        )

    def read_if_whole(self, name: str) -> bytes | None:
        with contextlib.suppress(FileNotFoundError):
            data = storage.read_bytes(storage.join(self.location, name))
            if hashlib.sha256(data).hexdigest() == self.completion.sha256.get(name):
                return data
        return None

    def config(self) -> ModelConfig:
        return ModelConfig.from_bytes(self.read(CONFIG), storage.join(self.location, CONFIG))

    def trained_on(self) -> np.ndarray:
        """Ids of the images that shaped these weights, those of a warm start's ancestors included."""
        return np.frombuffer(self.read(TRAINED_ON), "<u8")

    def validated_on(self) -> np.ndarray:
        """Ids of the images that chose the epoch, a warm start's included. A model of format version 1 lists none."""
        return np.frombuffer(
            self.read(VALIDATED_ON) if VALIDATED_ON in self.completion.sha256 else b"", "<u8"
        )


def damage(location: str) -> str:
    """Says what is wrong with a model folder, or returns "" when it is whole. It reads every file."""
    marker = storage.join(location, MARKER)
    try:
        completion = Completion.find(marker)
    except CorruptDataError:
        return f"{marker} is damaged"
    if completion is None:
        return f"there is no finished model at {location}"
    for name in completion.sha256:
        if not ModelFolder(location, completion).is_whole(name):
            return f"{storage.join(location, name)} is missing or differs from what training wrote"
    return ""


def is_complete(location: str) -> bool:
    return storage.exists(storage.join(location, MARKER))


def write_model_folder(location: str, files: dict[str, bytes], training: TrainingSummary) -> None:
    """Writes the files, then the marker. It never replaces a file, so of two racing runs the first one wins.

    The parts of a sharded model must be in place already, and `files` then holds their index.
    """
    checksums = {}
    for name, data in files.items():
        try:
            storage.write_bytes(storage.join(location, name), data, storage.ABSENT)
        except storage.Conflict:
            data = storage.read_bytes(storage.join(location, name))
        checksums[name] = hashlib.sha256(data).hexdigest()
        if name == INDEX and WEIGHTS not in files:
            checksums |= _part_checksums(TensorIndex.from_bytes(data, storage.join(location, name)))
    if WEIGHTS not in files:  # an export that was killed, or lost the race, may have left other parts
        for entry in list(storage.list_files(storage.join(location, PARTS))):
            if entry.path.endswith(".safetensors") and f"{PARTS}/{entry.path}" not in checksums:
                storage.delete(storage.join(location, PARTS, entry.path))
    Completion(sha256=checksums, training=training).save_once(storage.join(location, MARKER))


def _part_checksums(index: TensorIndex) -> dict[str, str]:
    return {f"{PARTS}/{part}": checksum for part, checksum in index.parts.items()}
