"""What the loop remembers between epochs, and so what it adds to a checkpoint."""

from typing import Any

import torch
from torch import nn

from trainer.session import host_copy
from trainer.workspace.model_folder import Epoch


class History:
    def __init__(self, device: torch.device) -> None:
        self.loss_sum = torch.zeros((), device=device)  # of the epoch under way
        self.epochs: list[Epoch] = []
        self.best_weights: dict[str, torch.Tensor] = {}

    @property
    def best(self) -> Epoch:
        """By validation accuracy, then loss. With no validation images, the latest."""

        def merit(epoch: Epoch) -> tuple[float, float, int]:
            loss = torch.inf if epoch.validation_loss is None else epoch.validation_loss
            return epoch.validation_accuracy or 0.0, -loss, epoch.epoch

        return max(self.epochs, key=merit)

    def end_epoch(self, epoch: Epoch, network: nn.Module | None) -> None:
        """Only the rank that exports passes its network."""
        self.epochs.append(epoch)
        self.loss_sum.zero_()
        if network is not None and self.best is epoch:
            self.best_weights = host_copy(network.state_dict())

    def state_dict(self) -> dict[str, Any]:
        epochs = [epoch.model_dump() for epoch in self.epochs]
        return {"loss_sum": self.loss_sum, "epochs": epochs, "best_weights": self.best_weights}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.loss_sum.copy_(state["loss_sum"])
        self.epochs = [Epoch(**epoch) for epoch in state["epochs"]]
        self.best_weights = state["best_weights"]
