"""A model's result for each image of a split, and what the gate and the report read from it, whatever the task."""

from typing import Any, NamedTuple, Protocol

import numpy as np
from pydantic import BaseModel

from trainer.settings import Settings
from trainer.tasks.metric import Metric
from trainer.tasks.metrics import Metrics
from trainer.tasks.resampling import Estimate, Resamples


class Standing(NamedTuple):
    """What the gate reads of one model's scores."""

    metric: Metric
    images: int
    unanswered: int  # images for which the model's output was not a number
    value: float
    interval: tuple[float, float]
    tested: set[str]  # the classes that have images
    never_right: dict[str, int]  # classes with no right prediction, and their sizes; the largest first
    weak: int  # from `weak_classes`


class Baseline(NamedTuple):
    """How a model compares with the best prediction that ignores the image."""

    answer: str  # that prediction, in words
    value: float
    beaten: bool  # whether the model is better, and clearly so at the set confidence
    finds_rare: bool = False  # whether it clearly tells the other classes from the commonest
    is_lead_tested: bool = (
        True  # or else the lead was only measured, and the test was that the model does not guess
    )
    remedy: str = (
        "Check the labels of both the training and the test images, then add images or raise epochs."
    )


class ClassChange(BaseModel):
    """One class under both models. The fields named for recall hold the figure that `Metric.of_class` names."""

    name: str
    count: int
    champion_recall: float
    recall: float
    dropped: bool  # by more than the limit, beyond doubt
    lost: int = 0  # the champion's right answers, when the class is lost outright


class Comparison(BaseModel):
    """Two models on the same test images. The fields named for accuracy hold the task's metric, named by `measure`."""

    measure: str = "accuracy"
    count: int
    left_out: int  # test images that a model has seen, itself or as a near copy
    wins: int  # images that only the new model got right
    losses: int
    accuracy: float
    champion_accuracy: float
    lower: float  # this and `upper` bound the gain over the champion, each one-sided at the set confidence
    upper: float
    confidence_ahead: float | None = None  # the confidence at which `lower` would be zero
    added: list[str]
    removed: list[str]
    per_class: list[ClassChange]
    old_classes: ClassChange | None = None  # the champion's classes as one, when the model adds others
    renamed: int = 0  # images that the champion gave a retired name, counted as right

    @classmethod
    def without_classes(
        cls,
        metric: Metric,
        ours: np.ndarray,
        theirs: np.ndarray,
        gain: Estimate,
        bounds: np.ndarray,
        seen: np.ndarray,
    ) -> "Comparison":
        """For a metric that is the mean of a value for each example. One is won when its value is the better."""
        gains, (lower, upper) = metric.gain(1, 0) * (ours - theirs), bounds.tolist()
        return cls(
            measure=metric.name,
            count=len(gains),
            left_out=int(seen.sum()),
            wins=int((gains > 0).sum()),
            losses=int((gains < 0).sum()),
            accuracy=np.nan_to_num(ours.mean()) if len(ours) else 0.0,
            champion_accuracy=np.nan_to_num(theirs.mean()) if len(theirs) else 0.0,
            lower=lower,
            upper=upper,
            confidence_ahead=gain.confidence_above(0),
            added=[],
            removed=[],
            per_class=[],
        )


class ReportSection(NamedTuple):
    """A task's part of the run report."""

    template: str  # a file in components/reports/templates
    values: dict[str, Any]  # plain data for it, in which an image is its position among the scores


class Scores(Protocol):
    """One model's result for each image of a split, in index order."""

    @property
    def known(self) -> frozenset[str]:
        """The classes that the model can predict."""

    @property
    def correct(self) -> np.ndarray:
        """Whether each image's whole prediction is right."""

    @property
    def details(self) -> dict[str, np.ndarray]:
        """Each image's further figures, by their columns in predictions.csv.

        Under "confidence", if there is any, stands the model's probability that its whole prediction is right.
        """

    @property
    def standing(self) -> Standing:
        """By the task's usual metric."""

    def named(self, image: int) -> tuple[str, str]:
        """An image's label and its prediction, as text."""

    def take(self, rows: np.ndarray, repeats: np.ndarray | None = None) -> "Scores":
        """The scores of these rows. `repeats` marks copies of an earlier row, which are no further evidence."""

    def values(self, metric: Metric, resamples: Resamples) -> np.ndarray:
        """One of the task's metrics in each resample, or NaN where it is undefined."""

    def mistake(self, metric: Metric) -> float:
        """How far one more mistake can move the metric. It is the least doubt that a figure has."""

    def metrics(self, metric: Metric | None = None) -> Metrics:
        """`metric` is the run's, here and below. None is the task's usual one."""

    def baseline(self, confidence: float, metric: Metric | None = None) -> Baseline | None:
        """None where no trivial model is known."""

    def paired(self, champion: Any, seen: np.ndarray, retired: frozenset[str]) -> tuple[np.ndarray, "Scores"]:
        """The rows that `compare` uses, and the champion's scores with credit for the new names of retired classes."""

    def compare(
        self, champion: Any, seen: np.ndarray, retired: frozenset[str], settings: Settings
    ) -> Comparison:
        """Compares by the usual metric with the champion's scores of the same images, leaving out the `seen` ones."""

    def report(
        self, metrics: Any, comparison: Comparison | None, metric: Metric | None = None
    ) -> ReportSection:
        """Shows where the model goes wrong. `metrics` is what `metrics()` gave."""


def distinct_among(count: int, repeats: np.ndarray | None) -> int:
    return count if repeats is None else count - int(repeats.sum())


def most_first(classes: list[str], counts: np.ndarray) -> dict[str, int]:
    return {classes[id_]: int(counts[id_]) for id_ in np.argsort(-counts, kind="stable") if counts[id_]}
