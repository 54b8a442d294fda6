"""Converts a network to an ONNX graph."""

import inspect
import io
import threading
import warnings

import torch
from torch import nn

from trainer.export.onnx_folder import INPUT, OUTPUTS
from trainer.networks import models
from trainer.tasks.task import task_named
from trainer.workspace.model_folder import ModelConfig

OPSET = 17
MOST_FEATURES = 4096  # their covariance is stored

_exporting = threading.Lock()  # the exporter keeps its state in globals


class EndToEnd(nn.Module):
    """A network with all that surrounds it, from uint8 N x H x W x 3 to probabilities and features."""

    untrained: torch.Tensor

    def __init__(self, network: nn.Module, config: ModelConfig, temperature: float) -> None:
        super().__init__()
        self.network = network
        self.normalise = models.Normalise(config.preprocessing, torch.contiguous_format)
        self.register_buffer("untrained", torch.zeros(config.num_classes, dtype=torch.bool))
        self.untrained[config.untrained_classes] = True
        self._temperature = temperature
        self.activation = task_named(config.task).output_layer()

    def forward(self, squares: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        with models.head_inputs(self.network, len(self.untrained)) as given:
            logits = models.main_and_auxiliary(self.network(self.normalise(squares.permute(0, 3, 1, 2))))[0]
        scaled = (logits / self._temperature).masked_fill(self.untrained, -torch.inf)
        return self.activation(scaled), features_among(given, logits)


def features_among(head_inputs: list[torch.Tensor], logits: torch.Tensor) -> torch.Tensor:
    """The input of the network's last layer. The logits stand in where it has no plain last layer."""
    for given in head_inputs[-1:]:
        if given.dim() == 2 and given.shape[0] == logits.shape[0] and given.shape[1] <= MOST_FEATURES:
            return given
    return logits[:, :MOST_FEATURES]


def graph_of(network: nn.Module, size: int) -> bytes:
    """Traces a network that takes uint8 N x size x size x 3."""
    file = io.BytesIO()
    # Tracing takes a second where the newer exporter takes many. What it gets wrong, the check then shows.
    tracing = {"dynamo": False} if "dynamo" in inspect.signature(torch.onnx.export).parameters else {}
    with _exporting, warnings.catch_warnings(), torch.no_grad():
        warnings.simplefilter("ignore")
        torch.onnx.export(
            network.eval(),
            (torch.zeros(2, size, size, 3, dtype=torch.uint8),),
            file,  # type: ignore[arg-type]
            input_names=[INPUT],
            output_names=OUTPUTS,
            dynamic_axes={name: {0: "batch"} for name in (INPUT, *OUTPUTS)},
            opset_version=OPSET,
            **tracing,  # type: ignore[arg-type]
        )
    return file.getvalue()
