"""The single-label objective: cross-entropy as the loss, and accuracy as the metric."""

import numpy as np
import torch
import torch.nn.functional as F

from trainer.tasks.metric import ACCURACY

TEMPERATURE = 2.0  # softens a teacher's answers, so that its second choices count too


class CrossEntropy:
    metric = ACCURACY
    usual_logits = (-4.0, 4.0)

    def __init__(self, counts: np.ndarray, weights: np.ndarray, device: torch.device) -> None:
        self.prior = torch.zeros(len(counts))
        self._weights = torch.tensor(weights, dtype=torch.float32).to(device)
        self._untrained = torch.tensor(counts == 0).to(device)

    def targets(self, labels: torch.Tensor) -> torch.Tensor:
        return labels

    def losses(self, logits: torch.Tensor, targets: torch.Tensor, smoothing: float = 0.0) -> torch.Tensor:
        return self._weights[targets] * F.cross_entropy(
            logits, targets, reduction="none", label_smoothing=smoothing
        )

    def ideal_outputs(self, targets: torch.Tensor) -> torch.Tensor:
        return F.one_hot(targets, len(self.prior)).float()

    def distillation_losses(self, logits: torch.Tensor, teacher: torch.Tensor) -> torch.Tensor:
        wanted = (teacher / TEMPERATURE).masked_fill(self._untrained, -torch.inf).softmax(dim=1)
        gaps = F.kl_div((logits / TEMPERATURE).log_softmax(dim=1), wanted, reduction="none")
        return TEMPERATURE**2 * gaps.sum(dim=1)

    def blank_tally(self) -> torch.Tensor:
        return torch.zeros(2, device=self._weights.device)

    def tally(self, logits: torch.Tensor, targets: torch.Tensor) -> torch.Tensor:
        correct = (logits.masked_fill(self._untrained, -torch.inf).argmax(dim=1) == targets).sum()
        return torch.stack([correct.float(), F.cross_entropy(logits, targets, reduction="sum")])

    def figures(self, tally: torch.Tensor, count: int) -> tuple[float, float]:
        correct, loss = tally.tolist()
        return correct / count, loss / count
