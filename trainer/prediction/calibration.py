"""A model's calibration and its threshold for unsure predictions.

Both are fitted after training, and kept in its folder.
"""

import contextlib
from dataclasses import dataclass

import numpy as np

from trainer import storage
from trainer.errors import CorruptDataError
from trainer.prediction.out_of_distribution import OutOfDistribution
from trainer.storage.arrays import pack, unpack
from trainer.storage.documents import Document
from trainer.tasks.decision import Decision, Decoding
from trainer.tasks.task import task_named
from trainer.workspace.model_folder import ModelConfig

CALIBRATION, THRESHOLD = "calibration.npz", "threshold.json"
_ARRAYS = ("confidence", "correct", "class_shares")


class Header(Document, Decision):
    FORMAT = "shardline.calibration"
    FORMAT_VERSION = 2  # adds costs and `scale`

    dataset: str  # where it was fitted
    on_originals: bool = False  # or else on the stored copies of its images


@dataclass(frozen=True)
class Calibration:
    """The decision, the out-of-distribution detector and the validation results. It never changes once stored."""

    header: Header
    detector: OutOfDistribution
    # For each validation image that it was fitted on.
    confidence: np.ndarray
    correct: np.ndarray
    class_shares: np.ndarray  # of those images' predictions

    @property
    def has_scores(self) -> bool:
        """A model that predicts a number has an interval in their place, and so no threshold."""
        return self.header.scale is None

    def save_once(self, model: str) -> None:
        arrays = {name: getattr(self, name) for name in _ARRAYS}
        packed = pack(self.header, **arrays, **self.detector._asdict())
        with contextlib.suppress(storage.Conflict):  # a racing run of the same training has fitted it too
            storage.write_bytes(storage.join(model, CALIBRATION), packed, storage.ABSENT)

    @classmethod
    def of(cls, model: str) -> "Calibration | None":
        location = storage.join(model, CALIBRATION)
        try:
            header, stored = unpack(Header, storage.read_bytes(location), location)
            detector = OutOfDistribution(*(stored[name] for name in OutOfDistribution._fields))
            return cls(header, detector, *(stored[name] for name in _ARRAYS))
        except FileNotFoundError:
            return None
        except (KeyError, CorruptDataError):
            raise CorruptDataError(
                f"{location} is damaged. Restore it, or remove it to get uncalibrated scores."
            ) from None


def decision_of(config: ModelConfig, calibration: Calibration | None) -> Decision:
    if calibration:
        return calibration.header
    return (
        task_named(config.task)
        .default_decision(config.num_classes)
        .model_copy(update={"scale": config.scale})
    )


def decoding_for(config: ModelConfig, calibration: Calibration | None) -> Decoding:
    return Decoding(config.classes, config.untrained_classes, decision_of(config, calibration))


def temperature_of(model: str) -> float:
    calibration = Calibration.of(model)
    return calibration.header.temperature if calibration else 1.0


class Threshold(Document):
    """The score below which a prediction is unsure. A later run may replace it, since that needs no training."""

    FORMAT = "shardline.threshold"

    target_precision: float
    score: float | None  # below it a prediction is unsure; None when every prediction is
    promised: bool  # validation shows the target with 95% confidence

    @classmethod
    def of(cls, model: str) -> "Threshold | None":
        """A model's stored threshold. If it was not shown to reach its target, every prediction is unsure."""
        stored = cls.find(storage.join(model, THRESHOLD))
        return stored.model_copy(update={"score": None}) if stored and not stored.promised else stored

    def is_unsure(self, scores: np.ndarray) -> np.ndarray:
        return scores < (np.inf if self.score is None else self.score)
