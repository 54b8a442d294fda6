"""The opinions of a run that has no embeddings: it judges no class."""

import numpy as np

from components.audit.opinions.single import Confusion
from trainer.labels.sets import LabelSets


class NoOpinions:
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
