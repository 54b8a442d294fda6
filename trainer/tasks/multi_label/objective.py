"""The multi-label objective: binary cross-entropy as the loss, and mean average precision as the metric."""

import numpy as np
import torch
import torch.nn.functional as F

from trainer.tasks.label_sets import LabelSets
from trainer.tasks.metric import MEAN_AVERAGE_PRECISION

# Validation counts logits in bins, so that it keeps nothing for each image and ranks can add theirs up.
BINS, LARGEST_LOGIT = 512, 16.0
RAREST = 1e-6


class BinaryCrossEntropy:
    metric = MEAN_AVERAGE_PRECISION
    usual_logits = (-4.0, 4.0)

    def __init__(
        self, sets: LabelSets, shares: np.ndarray, weights: np.ndarray, device: torch.device
    ) -> None:
        """`shares` holds each label's share of the training images. `weights` apply where an image has the label."""
        self._sets = sets
        self.prior = torch.tensor(shares, dtype=torch.float32).logit(RAREST)
        self._shares, self._weights = (
            torch.tensor(values, dtype=torch.float32).to(device) for values in (shares, weights)
        )

    def targets(self, labels: torch.Tensor) -> torch.Tensor:
        return torch.from_numpy(self._sets.take(labels.cpu().numpy()).marks(len(self.prior))).to(
            labels.device
        )

    def losses(self, logits: torch.Tensor, targets: torch.Tensor, smoothing: float = 0.0) -> torch.Tensor:
        # Towards each label's own share: towards a half, smoothing would drown a rare label.
        soft = targets.float().lerp(self._shares, smoothing)
        return F.binary_cross_entropy_with_logits(
            logits, soft, reduction="none", pos_weight=self._weights
        ).sum(dim=1)

    def ideal_outputs(self, targets: torch.Tensor) -> torch.Tensor:
        return targets.float()

    def distillation_losses(self, logits: torch.Tensor, teacher: torch.Tensor) -> torch.Tensor:
        return F.binary_cross_entropy_with_logits(logits, teacher.sigmoid(), reduction="none").sum(dim=1)

    def blank_tally(self) -> torch.Tensor:
        """A tally counts the images without and with each label in each bin. Its last entry is the summed loss."""
        return torch.zeros(len(self.prior) * BINS * 2 + 1, device=self._shares.device)

    def tally(self, logits: torch.Tensor, targets: torch.Tensor) -> torch.Tensor:
        # The likeliest come first.
        bins = ((1 - logits.nan_to_num() / LARGEST_LOGIT) * (BINS / 2)).clamp(0, BINS - 1).long()
        cells = (
            2 * (torch.arange(len(self.prior), device=bins.device) * BINS + bins) + targets.long()
        ).flatten()
        tally = self.blank_tally().index_add_(0, cells, torch.ones(len(cells), device=cells.device))
        tally[-1] = F.binary_cross_entropy_with_logits(logits, targets.float(), reduction="sum")
        return tally

    def figures(self, tally: torch.Tensor, count: int) -> tuple[float, float]:
        tally = tally.cpu().double()
        counts = tally[:-1].view(len(self.prior), BINS, 2)
        counts = counts[counts[..., 1].sum(dim=1) > 0]
        found = counts[..., 1]
        precisions = found.cumsum(dim=1) / counts.sum(dim=2).cumsum(dim=1).clamp(min=1)
        averages = (found * precisions).sum(dim=1) / found.sum(dim=1)
        return float(averages.mean()) if len(averages) else 0.0, float(tally[-1]) / count
