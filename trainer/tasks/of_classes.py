"""What the tasks that predict classes have in common."""

from abc import ABC, abstractmethod
from collections.abc import Sequence

import numpy as np

from trainer.tasks.decision import Decision, Decoding
from trainer.tasks.label_sets import LabelSets, Targets
from trainer.tasks.metric import Metric


class OfClasses(ABC):
    is_numeric = False

    @abstractmethod
    def decide(self, probabilities: np.ndarray, decision: Decision) -> tuple[LabelSets, np.ndarray]: ...

    def check(self, metric: Metric, names: Sequence[str]) -> None:
        return None

    def scale_of(self, train: Targets) -> None:
        return None

    def answers(self, model: Decoding) -> list[str]:
        return model.classes

    def estimates(self, probabilities: np.ndarray, decision: Decision) -> None:
        return None

    def agree(self, first: np.ndarray, second: np.ndarray, decision: Decision) -> np.ndarray:
        return self.decide(first, decision)[0].equals(self.decide(second, decision)[0])

    def mistakes(self, probabilities: np.ndarray, decision: Decision, truth: Targets) -> np.ndarray:
        return 1.0 - self.decide(probabilities, decision)[0].equals(truth.labels)
