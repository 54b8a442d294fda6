"""The regression task. A label name is a number, and a network has one output, which goes by the class "value"."""

from collections.abc import Iterable

import numpy as np

from trainer.tasks.label_errors import EmbeddedImages, LabelErrors
from trainer.tasks.label_numbers import MOST_GRADES, number_in, numbers_of
from trainer.tasks.label_sets import Targets
from trainer.tasks.regression.label_errors import find_label_errors

VALUE = "value"
STRATA = 10


class Regression:
    name = "regression"
    lists_labels = False
    is_numeric = True

    def labels_in(self, name: str) -> list[str]:
        """A name that is no number, as in a correction from before the task changed, is a class that no data has."""
        return [name if number_in(name) is None else VALUE]

    def name_of(self, labels: Iterable[str]) -> str:
        return "".join(labels)

    def merged(self, names: Iterable[str]) -> str | None:
        distinct = set(names)
        return distinct.pop() if len(distinct) == 1 else None

    def strata(self, targets: Targets, repeats: np.ndarray | None = None) -> np.ndarray:
        """Each grade is a stratum. Many distinct numbers go by their tenth of the images."""
        distinct, places = np.unique(numbers_of(targets.names)[targets.stored], return_inverse=True)
        if len(distinct) <= MOST_GRADES:
            return places
        counts = np.bincount(places, repeats)
        return (STRATA * (np.cumsum(counts) - counts / 2) / counts.sum()).astype(np.int64)[places]

    def label_errors(self, targets: Targets, images: EmbeddedImages) -> LabelErrors:
        return find_label_errors(targets, images)
