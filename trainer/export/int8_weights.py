"""Weights that are stored in 8 bits and computed with in float32.

The file is about a quarter as large. Unlike a graph with integer kernels, it gives the same answers on every CPU.
"""

import numpy as np
import torch
from torch import nn

from trainer.networks.layer_probe import LayerProbe

LEVELS = 127  # on each side of zero
FEWEST_WEIGHTS = 4096
FEWEST_WEIGHTS_OF_A_HEAD = 2**17  # half a megabyte
STEM_CHANNELS = 3
# Float rounding moves a weight by this part of a step at most. The weights of a dead channel underflow.
STEP_TOLERANCE, NEGLIGIBLE = 1e-3, 1e-30


@torch.no_grad()
def round_weights(network: nn.Module) -> None:
    """Rounds weights in place to a symmetric int8 grid, with one scale for each output channel.

    Small layers, depthwise convolutions, the stem and the head keep their precision: they save little and lose much.
    """
    # A layer probe's head has weights of very different sizes in each channel.
    rounded = network.parts if isinstance(network, LayerProbe) else network
    layers = [layer for layer in rounded.modules() if isinstance(layer, nn.Linear | nn.Conv2d)]
    for layer in layers:
        fewest = FEWEST_WEIGHTS_OF_A_HEAD if layer is layers[-1] and rounded is network else FEWEST_WEIGHTS
        if layer.weight.numel() >= fewest and layer.weight.shape[1] > STEM_CHANNELS:
            steps, scales = _on_grid(layer.weight.detach().float().cpu().numpy(), axis=0)
            layer.weight.copy_(torch.from_numpy(steps * scales))


def with_int8_weights(graph: bytes) -> bytes:
    """Stores each tensor that lies on an int8 grid as int8 and scales. Every other tensor stays as it is."""
    import onnx
    from onnx import helper, numpy_helper

    model = onnx.load_from_string(graph)
    stored, restoring = [], []
    for tensor in model.graph.initializer:
        is_float = tensor.data_type == onnx.TensorProto.FLOAT
        if not (is_float and (grid := _lossless_grid(numpy_helper.to_array(tensor)))):
            continue
        name = tensor.name
        steps, scales, floats = (f"{name}.{part}" for part in ("int8", "scales", "steps"))
        tensor.CopyFrom(numpy_helper.from_array(grid[0], steps))
        stored.append(numpy_helper.from_array(grid[1], scales))
        # The runtime folds these two when it loads the graph. It might fuse DequantizeLinear into integer kernels.
        restoring += [
            helper.make_node("Cast", [steps], [floats], to=onnx.TensorProto.FLOAT),
            helper.make_node("Mul", [floats, scales], [name]),
        ]
    model.graph.initializer.extend(stored)
    for node in reversed(restoring):
        model.graph.node.insert(0, node)
    return model.SerializeToString()


def _lossless_grid(weights: np.ndarray) -> tuple[np.ndarray, np.ndarray] | None:
    """A folded BatchNorm scales whole channels, so it keeps the grid. MatMul has its channels on the last axis."""
    if weights.ndim < 2 or weights.size < FEWEST_WEIGHTS or not np.isfinite(weights).all():
        return None
    for axis in (0, weights.ndim - 1):
        steps, scales = _on_grid(weights, axis)
        is_smaller = steps.nbytes + scales.nbytes < weights.nbytes
        if is_smaller and (np.abs(steps * scales - weights) <= STEP_TOLERANCE * scales + NEGLIGIBLE).all():
            return steps, scales
    return None


def _on_grid(weights: np.ndarray, axis: int) -> tuple[np.ndarray, np.ndarray]:
    """Returns the nearest int8 steps, and the float32 size of a step for each channel along `axis`."""
    others = tuple(other for other in range(weights.ndim) if other != axis)
    largest = np.abs(weights).max(axis=others, keepdims=True)
    scales = np.where(largest > NEGLIGIBLE, largest / LEVELS, 0).astype(np.float32)
    return np.rint(weights / np.where(scales > 0, scales, 1)).astype(np.int8), scales
