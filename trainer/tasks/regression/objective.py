"""The regression objective: Huber's loss on the standardised number, and any of the task's metrics."""

import numpy as np
import torch
import torch.nn.functional as F

from trainer.tasks.label_numbers import numbers_of
from trainer.tasks.label_sets import Targets
from trainer.tasks.metric import Metric
from trainer.tasks.regression import decoding
from trainer.tasks.regression.formulas import MEAN_ERROR, RMSE, ROUNDED_ACCURACY, measured

BEND = 0.5  # in spreads; beyond it the loss grows only linearly, so that a wrong label sways it little
BINS = 128


class Huber:
    """A tally counts the pairs of label and estimate in bins, and ends with four exact sums."""

    usual_logits = (0.0, 1.0)

    def __init__(self, train: Targets, metric: Metric, device: torch.device) -> None:
        self.metric, self._device, self._scale = metric, device, decoding.scale_of(train)
        numbers = numbers_of(train.names)
        self._standardised = torch.tensor((numbers - self._scale.centre) / self._scale.spread).float()
        values = numbers[train.stored]
        self.prior = torch.tensor([(np.median(values) - self._scale.centre) / self._scale.spread]).float()
        # Each bin goes by the level that its numbers are nearest to.
        if self._scale.grades:
            self._levels = (
                np.array(self._scale.grades),
                np.linspace(self._scale.least, self._scale.most, 4 * BINS),
            )
        else:
            distinct = np.unique(values)
            levels = np.unique(np.quantile(distinct, np.linspace(0, 1, BINS), method="nearest"))
            self._levels = levels, np.unique(np.quantile(distinct, np.linspace(0, 1, BINS)))
        self._cells = len(self._levels[0]) * len(self._levels[1])

    def targets(self, labels: torch.Tensor) -> torch.Tensor:
        return self._standardised[labels.cpu()].to(labels.device)

    def losses(self, logits: torch.Tensor, targets: torch.Tensor, smoothing: float = 0.0) -> torch.Tensor:
        return F.smooth_l1_loss(logits[:, 0].float(), targets, reduction="none", beta=BEND)

    def ideal_outputs(self, targets: torch.Tensor) -> torch.Tensor:
        return targets[:, None]

    def distillation_losses(self, logits: torch.Tensor, teacher: torch.Tensor) -> torch.Tensor:
        return self.losses(logits, teacher[:, 0])

    def blank_tally(self) -> torch.Tensor:
        return torch.zeros(self._cells + 4, device=self._device)

    def tally(self, logits: torch.Tensor, targets: torch.Tensor) -> torch.Tensor:
        scale, outputs = self._scale, logits[:, 0].detach().float().cpu().numpy()
        labels = scale.centre + scale.spread * targets.cpu().numpy().astype(float)
        estimates = decoding.estimates_of(np.nan_to_num(outputs), scale)
        rows, columns = map(_nearest, self._levels, (labels, estimates))
        cells = np.bincount(rows * len(self._levels[1]) + columns, minlength=self._cells)
        errors, is_right = np.abs(estimates - labels) / scale.spread, np.rint(estimates) == np.rint(labels)
        sums = errors.sum(), (errors**2).sum(), is_right.sum(), float(self.losses(logits, targets).sum())
        return torch.tensor(np.r_[cells, sums], dtype=torch.float32, device=self._device)

    def figures(self, tally: torch.Tensor, count: int) -> tuple[float, float]:
        """Grades are judged with the cuts that calibration would fit, since those help some models more than others."""
        totals, scale = tally.cpu().double().numpy(), self._scale
        error, square, right, loss = (totals[self._cells :] / count).tolist()
        exact = {
            MEAN_ERROR.name: error * scale.spread,
            RMSE.name: square**0.5 * scale.spread,
            ROUNDED_ACCURACY.name: right,
        }
        if self.metric.name in exact and not scale.grades:
            return exact[self.metric.name], loss
        cells = np.flatnonzero(totals[: self._cells])
        rows, columns = np.divmod(cells, len(self._levels[1]))
        labels, estimates, counts = self._levels[0][rows], self._levels[1][columns], totals[cells]
        values = decoding.values_of(
            estimates, decoding.with_best_cuts(estimates, labels, counts, scale, self.metric)
        )
        return float(np.nan_to_num(measured(self.metric, labels, values, counts))), loss


def _nearest(levels: np.ndarray, numbers: np.ndarray) -> np.ndarray:
    return np.searchsorted((levels[1:] + levels[:-1]) / 2, numbers)
