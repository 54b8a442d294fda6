"""How a model's outputs become predictions."""

from typing import NamedTuple

import numpy as np
from pydantic import BaseModel

from trainer.tasks.costs import Entry


class Scale(BaseModel):
    """How a network's one output becomes a number: `centre + spread * output`, kept from `least` to `most`."""

    centre: float
    spread: float
    least: float
    most: float
    is_whole: bool = False  # every training label is a whole number
    grades: list[float] = []  # those labels, if they are few
    # Calibration fits these.
    cuts: list[float] = []  # between the grades; without them a value may be a fraction
    margin: float | None = None  # half of the interval's width


class Estimates(NamedTuple):
    """Each image's value and the ends of its interval. NaN stands for none."""

    value: np.ndarray
    low: np.ndarray
    high: np.ndarray

    def of_image(self, image: int) -> dict[str, float | None]:
        return {
            name: None if np.isnan(of[image]) else float(of[image]) for name, of in self._asdict().items()
        }


class Decision(BaseModel):
    """What a task fits on the validation split. The model's calibration and its export both store these fields."""

    temperature: float = 1.0
    thresholds: list[float] = []  # with several labels: the score from which an image has each
    # With a cost table: its rows, and the factor on each class's probability.
    costs: list[Entry] = []
    label_weights: list[float] = []
    scale: Scale | None = None  # where a prediction is a number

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
