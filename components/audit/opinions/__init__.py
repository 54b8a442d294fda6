"""What the other images say of each image's labels. The audit's only part that depends on the task."""

import functools
from collections.abc import Callable
from typing import Protocol

import numpy as np

from components.audit.opinions import multi, single
from components.audit.opinions.single import Confusion
from trainer.data.dataset import Dataset


class Opinions(Protocol):
    @property
    def judged(self) -> np.ndarray:
        """For each class, whether the embeddings show it. No suggestion adds or removes a class that they do not."""

    @property
    def of_label(self) -> np.ndarray:
        """For each image, the probability that it is labelled rightly."""

    @property
    def as_example(self) -> np.ndarray:
        """For each label of each image, in the order of `LabelSets.ids`: the higher, the better it shows that label."""

    def suspects(self) -> np.ndarray:
        """The likeliest first."""

    def suggested(self, suspect: int) -> list[int]:
        """The class ids that it should have."""

    def reason(self, suspect: int, classes: list[str]) -> str: ...

    def confused(self, labels: np.ndarray) -> list[Confusion]: ...


# Takes the vectors of length one, and each image's stored label, group of copies and nearest neighbours.
Judge = Callable[[np.ndarray, np.ndarray, np.ndarray, np.ndarray], Opinions]


def judge_for(dataset: Dataset) -> Judge:
    if dataset.task.lists_labels:
        return functools.partial(multi.opinions_on, dataset.label_sets)
    return single.opinions_on
