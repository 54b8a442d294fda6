"""The Objective protocol: a task's loss, and the validation metric that training goes by."""

from typing import Protocol

import numpy as np
import torch

from trainer.settings import Settings

IMBALANCE = 5  # the ratio of the largest class to the smallest from which class_weights=auto weights them


class Loss(Protocol):
    def targets(self, labels: torch.Tensor) -> torch.Tensor:
        """Turns a batch of stored labels into the targets of the loss, on the same device."""

    def losses(self, logits: torch.Tensor, targets: torch.Tensor, smoothing: float = 0.0) -> torch.Tensor:
        """Each image's loss, with the class weights applied."""


class Objective(Loss, Protocol):
    prior: torch.Tensor  # each class's logit before anything is known of an image

    def ideal_outputs(self, targets: torch.Tensor) -> torch.Tensor:
        """What a perfect model answers, as images x classes: for example 1 for the right class and 0 for the others."""

    def distillation_losses(self, logits: torch.Tensor, teacher: torch.Tensor) -> torch.Tensor:
        """Each image's loss against a teacher's logits."""

    def blank_tally(self) -> torch.Tensor: ...

    def tally(self, logits: torch.Tensor, targets: torch.Tensor) -> torch.Tensor:
        """A batch's validation counts. The tallies of batches and of ranks can be added up."""

    def figures(self, tally: torch.Tensor, count: int) -> tuple[float, float]:
        """The task's metric and the unweighted mean loss, from the tally of `count` images."""


def class_weights_for(settings: Settings, class_counts: np.ndarray) -> np.ndarray:
    """Each class's weight in the loss. The weights average one over the images.

    `auto` takes the square root of the balancing weights, and only where the classes' sizes differ widely.
    """
    present = class_counts[class_counts > 0]
    is_imbalanced = present.max() >= IMBALANCE * present.min()
    power = {"none": 0.0, "balanced": 1.0, "auto": 0.5 * is_imbalanced}[settings.class_weights]
    weights = np.maximum(class_counts, 1) ** -float(power)
    return weights * class_counts.sum() / (weights * class_counts).sum()
