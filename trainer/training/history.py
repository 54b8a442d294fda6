"""What the loop remembers between epochs, and so what it adds to a checkpoint."""

import math
from typing import Any

import torch
import torch.distributed as dist
from torch import nn

from trainer.session import host_copy
from trainer.tasks.metric import ACCURACY, Metric
from trainer.workspace.model_folder import Epoch


class History:
    def __init__(
        self, device: torch.device, metric: Metric = ACCURACY, skips_overflows: bool = False
    ) -> None:
        """With `skips_overflows`, a step whose loss is not finite is one that the loss scaler has left out."""
        self._metric, self._skips_overflows = metric, skips_overflows
        # Of the epoch under way.
        self.loss_sum = torch.zeros((), device=device)
        self._skipped = torch.zeros((), device=device)
        self._pending: tuple[torch.Tensor, Any] | None = None
        self.epochs: list[Epoch] = []
        self.best_weights: dict[str, torch.Tensor] = {}

    @property
    def best(self) -> Epoch:
        """The epoch with the best validation metric, then the lowest loss.

        With no validation images, it is the latest.
        """

        def merit(epoch: Epoch) -> tuple[float, float, int]:
            loss = torch.inf if epoch.validation_loss is None else epoch.validation_loss
            return self._metric.gain(epoch.validation_accuracy or 0.0, 0), -loss, epoch.epoch

        return max(self.epochs, key=merit)

    def add(self, own_loss: torch.Tensor) -> None:
        """Adds this rank's loss for a step.

        The sum over ranks runs beside the next step, so that no device waits for it.
        """
        self._settle()
        adding = dist.all_reduce(own_loss, async_op=True) if dist.get_world_size() > 1 else None
        self._pending = own_loss, adding

    def mean_loss(self, steps: int) -> float:
        """The mean loss of the epoch's first `steps`.

        It is not finite when training diverged or most steps overflowed.
        """
        self._settle()
        total, skipped = torch.stack([self.loss_sum, self._skipped]).tolist()
        return total / (steps - skipped) if skipped <= steps / 2 else math.nan

    def _settle(self) -> None:
        if self._pending:
            (loss, adding), self._pending = self._pending, None
            if adding:
                adding.wait()
            if self._skips_overflows:
                self._skipped += ~loss.isfinite()
                loss = loss.nan_to_num(0, 0, 0)
            self.loss_sum += loss

    def end_epoch(self, epoch: Epoch, network: nn.Module | None) -> None:
        """Records the epoch, and copies the weights if it is the best. Only the rank that exports passes its network."""
        self.epochs.append(epoch)
        self.loss_sum.zero_()
        self._skipped.zero_()
        if network is not None and self.best is epoch:
            self.best_weights = host_copy(network.state_dict())

    def state_dict(self) -> dict[str, Any]:
        self._settle()
        epochs = [epoch.model_dump() for epoch in self.epochs]
        return {
            "loss_sum": self.loss_sum,
            "skipped": self._skipped,
            "epochs": epochs,
            "best_weights": self.best_weights,
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.loss_sum.copy_(state["loss_sum"])
        self._skipped.copy_(state.get("skipped", torch.zeros(())))
        self.epochs = [Epoch(**epoch) for epoch in state["epochs"]]
        self.best_weights = state["best_weights"]
