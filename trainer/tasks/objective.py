"""The Objective protocol: a task's loss, and the validation metric that training goes by."""

from typing import Protocol

import numpy as np
import torch

from trainer.settings import Settings
from trainer.tasks.metric import Metric
from trainer.tasks.tallies import Tally

IMBALANCE = 5  # the ratio of the largest class to the smallest from which class_weights=auto weights them


class Loss(Protocol):
    def targets(self, labels: torch.Tensor) -> torch.Tensor:
        """Turns a batch of stored labels into the targets of the loss, on the same device."""

    def losses(self, logits: torch.Tensor, targets: torch.Tensor, smoothing: float = 0.0) -> torch.Tensor:
        """Each image's loss, with the class weights applied."""


class Objective(Loss, Protocol):
    usual_logits: tuple[
        float, float
    ]  # for an ideal output of 0 and of 1, where too few images are there to fit them
    prior: torch.Tensor  # each class's logit before anything is known of an image
    metric: Metric

    def ideal_outputs(self, targets: torch.Tensor) -> torch.Tensor:
        """What a perfect model answers, as images x classes: for example 1 for the right class and 0 for the others."""

    def distillation_losses(self, logits: torch.Tensor, teacher: torch.Tensor) -> torch.Tensor:
        """Each image's loss against a teacher's logits."""

    def blank_tally(self) -> torch.Tensor: ...

    def tally(self, logits: torch.Tensor, targets: torch.Tensor) -> torch.Tensor:
        """A batch's validation counts. The tallies of batches and of ranks can be added up."""

    def figures(self, tally: torch.Tensor, count: int) -> tuple[float, float]:
        """The value of `metric` and the unweighted mean loss, from the tally of `count` images."""


class WithMetric:
    """An objective that is validated by another metric than its own."""

    def __init__(self, usual: Objective, metric: Metric, tally: Tally) -> None:
        self.metric, self._usual, self._tally = metric, usual, tally
        self.prior, self.targets, self.losses = usual.prior, usual.targets, usual.losses
        self.usual_logits = usual.usual_logits
        self.ideal_outputs, self.distillation_losses = usual.ideal_outputs, usual.distillation_losses

    def blank_tally(self) -> torch.Tensor:
        usual = self._usual.blank_tally()
        return usual.new_zeros(self._tally.size + len(usual))

    def tally(self, logits: torch.Tensor, targets: torch.Tensor) -> torch.Tensor:
        usual = self._usual.tally(logits, targets)
        own = self._tally.of(
            *(part.detach().float().cpu().numpy() for part in (logits, self.ideal_outputs(targets)))
        )
        return torch.cat([usual.new_tensor(own), usual])

    def figures(self, tally: torch.Tensor, count: int) -> tuple[float, float]:
        value = self._tally.value(tally[: self._tally.size].cpu().double().numpy(), count)
        return float(np.nan_to_num(value)), self._usual.figures(tally[self._tally.size :], count)[1]


def class_weights_for(settings: Settings, class_counts: np.ndarray) -> np.ndarray:
    """Each class's weight in the loss. The weights average one over the images.

    `auto` takes the square root of the balancing weights, and only where the classes' sizes differ widely.
    """
    present = class_counts[class_counts > 0]
    is_imbalanced = present.max() >= IMBALANCE * present.min()
    power = {"none": 0.0, "balanced": 1.0, "auto": 0.5 * is_imbalanced}[settings.class_weights]
    weights = np.maximum(class_counts, 1) ** -float(power)
    return weights * class_counts.sum() / (weights * class_counts).sum()
