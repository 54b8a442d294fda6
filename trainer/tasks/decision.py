"""How a model's outputs become predictions."""

from typing import NamedTuple

from pydantic import BaseModel

from trainer.tasks.costs import Entry


class Decision(BaseModel):
    """What a task fits on the validation split. The model's calibration and its export both store these fields."""

    temperature: float = 1.0
    thresholds: list[float] = []  # with several labels: the score from which an image has each
    # With a cost table: its rows, and the factor on each class's probability.
    costs: list[Entry] = []
    label_weights: list[float] = []

    @property
    def decision_fields(self) -> dict:
        return self.model_dump(include=set(Decision.model_fields))


class Decoding(NamedTuple):
    """All that it takes to turn one model's logits into predictions."""

    classes: list[str]
    untrained: list[int]  # ids that had no training image, and are never predicted
    decision: Decision

    @property
    def known(self) -> frozenset[str]:
        """The classes that the model can predict."""
        return frozenset(self.classes) - {self.classes[id_] for id_ in self.untrained}
