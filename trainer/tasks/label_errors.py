"""Label errors: labels that a classifier on embeddings contradicts. This is what the tasks share in finding them."""

from typing import NamedTuple, Protocol

import numpy as np

from trainer.tasks.label_sets import LabelSets
from trainer.tasks.statistics import accuracy_interval

SHRINKAGE = 0.35  # of the covariance, towards a sphere
ASSUMED_WRONG = 0.05  # the share of labels taken to be wrong, so that they do not flatten the probabilities
LEAST_RECALL = 0.5


class EmbeddedImages(NamedTuple):
    """The images whose labels are checked. Each array has a row for each image."""

    vectors: np.ndarray  # of length one
    units: np.ndarray  # near copies have the same number, and must not vouch for each other
    neighbours: np.ndarray  # the rows of the nearest images
    folds: np.ndarray  # for cross-validation; a unit lies in one fold
    fold_count: int


class Confusion(NamedTuple):
    first: int
    second: int
    share: float


class LabelErrors(Protocol):
    @property
    def judged(self) -> np.ndarray:
        """For each class, whether the embeddings tell it apart. Only such classes are suggested or doubted."""

    @property
    def of_label(self) -> np.ndarray:
        """For each image, the probability that it is labelled rightly."""

    @property
    def as_example(self) -> np.ndarray:
        """How well each image shows each of its labels, in the order of `LabelSets.ids`. Higher is better."""

    def suspects(self) -> np.ndarray:
        """The images whose label is probably wrong, the likeliest first."""

    def suggested(self, suspect: int) -> list[int]:
        """The class ids that a suspect image should have, or its stored label if labels are numbers."""

    def reason(self, suspect: int, classes: list[str]) -> str: ...

    def confused(self, labels: np.ndarray) -> list[Confusion]: ...


class NoLabelErrors:
    def __init__(self, given: LabelSets) -> None:
        self._given = given
        self.judged = np.zeros(0, bool)
        self.of_label, self.as_example = np.ones(len(given)), np.zeros(len(given.ids))

    def suspects(self) -> np.ndarray:
        return np.empty(0, np.int64)

    def suggested(self, suspect: int) -> list[int]:
        return self._given.of_image(suspect)

    def reason(self, suspect: int, classes: list[str]) -> str:
        return ""

    def confused(self, labels: np.ndarray) -> list[Confusion]:
        return []


def weights_of(units: np.ndarray) -> np.ndarray:
    """Each image's weight, such that a group of near copies weighs as much as one image."""
    _, unit_of, sizes = np.unique(units, return_inverse=True, return_counts=True)
    return 1 / sizes[unit_of]


def is_visible(recognised: float, total: float) -> bool:
    """Whether a classifier clearly recognises most of a class's images, of which it has seen none.

    Otherwise its disagreeing with a label says more about the classifier than about the label.
    """
    return total > 0 and accuracy_interval(min(1.0, recognised / total), round(total))[0] > LEAST_RECALL
