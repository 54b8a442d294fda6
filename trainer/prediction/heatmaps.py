"""Heat maps: the parts of an image that raise one output of a network.

One method serves every network: activation times gradient, as in HiResCAM, averaged over many layers.
"""

import contextlib
import functools
import math
from collections import Counter
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import cv2
import numpy as np
import torch
from timm.models import Beit, Eva, VisionTransformer
from torch import nn

from trainer.errors import InputError
from trainer.networks import models
from trainer.prediction.classifier import Classifier
from trainer.workspace.model_folder import Preprocessing

STRONGEST_TINT = 0.7  # the image still shows under the hottest point
UNSEEN_BRIGHTNESS = 0.4  # of the margins that a crop cuts off
BLUR = 1 / 56  # of the square's side; it evens out the noise of single pixels


def overlays(classifier: Classifier, squares: np.ndarray, outputs: Sequence[int]) -> list[np.ndarray]:
    """Each uint8 H x W x 3 square under the map of its output. Raises InputError if the network has no gradient."""
    return [
        _tinted(square, heat_of(classifier, square, output))
        for square, output in zip(squares, outputs, strict=True)
    ]


def overlay_on(image: np.ndarray, heat: np.ndarray, rules: Preprocessing) -> np.ndarray:
    """A whole, upright image under the map of the square that `rules` make of it."""
    seen = _seen_part(image.shape, rules)
    shown = (image * UNSEEN_BRIGHTNESS).astype(np.uint8)
    shown[seen] = _tinted(image, placed(heat, image.shape, rules))[seen]
    return shown


def placed(heat: np.ndarray, shape: Sequence[int], rules: Preprocessing) -> np.ndarray:
    """Moves a square's map to the pixels of the image that it came from. What the model did not see is 0."""
    if rules.fit == "pad":
        height, width = (max(1, round(side * len(heat) / max(shape[:2]))) for side in shape[:2])
        heat = heat[_centred(height, len(heat)), _centred(width, len(heat))]
    whole = np.zeros(shape[:2], np.float32)
    seen = whole[_seen_part(shape, rules)]
    seen[...] = cv2.resize(heat, seen.shape[::-1])
    return whole


def heat_of(classifier: Classifier, square: np.ndarray, output: int) -> np.ndarray:
    """The map of a uint8 H x W x 3 square, as H x W values from 0 to 1."""
    layers = _contributions(classifier, square, output)
    counts = Counter(is_transformer for is_transformer, _ in layers)
    heat = np.zeros(square.shape[:2], np.float32)
    for is_transformer, grid in layers:
        # Each kind of layer is averaged, so that a probe's many convolutions do not drown its transformer.
        heat += cv2.resize(grid, heat.shape[::-1]) * (grid.size / counts[is_transformer])
    heat = cv2.GaussianBlur(np.nan_to_num(heat, posinf=0, neginf=0), (0, 0), BLUR * len(heat)).clip(min=0)
    return heat / (heat.max() or 1)


class _Layer(NamedTuple):
    values: torch.Tensor
    patches: tuple[int, int] | None = None  # rows and columns, where the values are a transformer's tokens

    def contributions(self, gradient: torch.Tensor) -> np.ndarray:
        """Rows x columns: to first order, what the output would lose if a position became like the average one."""
        values, gradient = self._on_grid(self.values.detach()), self._on_grid(gradient)
        return ((values - values.mean(dim=(1, 2), keepdim=True)) * gradient).sum(dim=0).float().cpu().numpy()

    def _on_grid(self, values: torch.Tensor) -> torch.Tensor:
        if self.patches is None:
            return values[0]
        return values[0, -math.prod(self.patches) :].T.unflatten(1, self.patches)


def _contributions(classifier: Classifier, square: np.ndarray, output: int) -> list[tuple[bool, np.ndarray]]:
    """For each layer that the gradient reaches: whether it is a transformer's, and its contributions."""
    config, network = classifier.config, classifier.network
    device = next(network.parameters()).device
    with classifier.imports, torch.inference_mode(False), torch.enable_grad(), _watching(network) as watched:
        normalise = models.Normalise(config.preprocessing, torch.contiguous_format).to(device)
        pixels = normalise(torch.tensor(square.copy(), device=device).permute(2, 0, 1)[None]).requires_grad_()
        try:
            # A user's network may change its input in place.
            score = models.main_and_auxiliary(network(pixels.clone()))[0][0, output]
            layers = [layer for layer in watched if layer.values.requires_grad] or [_Layer(pixels)]
            gradients = torch.autograd.grad(score, [layer.values for layer in layers], allow_unused=True)
        except RuntimeError as error:
            raise InputError(
                f"{config.architecture} has no heat maps, since its gradient failed: {error}"
            ) from None
    found = [
        (layer.patches is not None, layer.contributions(gradient))
        for layer, gradient in zip(layers, gradients, strict=True)
        if gradient is not None
    ]
    if not found:
        raise InputError(
            f"{config.architecture} has no heat maps, since no gradient reaches the image. Take detach() and "
            "no_grad() out of its forward pass, or leave out --heatmaps."
        )
    return found


@contextlib.contextmanager
def _watching(network: nn.Module) -> Iterator[list[_Layer]]:
    """Yields a list that collects the inputs of the layers that are read, in a pass over one image."""
    watched: list[_Layer] = []

    def keep(patches: tuple[int, int] | None, _: nn.Module, inputs: tuple[torch.Tensor, ...]) -> None:
        # A batch of windows does not lie as the image does, and a pooled vector has no positions.
        if not inputs or len(values := inputs[0]) != 1:
            return
        if patches or min(values.shape[2:]) > 1:
            watched.append(_Layer(values, patches))

    with contextlib.ExitStack() as hooks:
        for module, patches in _layers_to_read(network):
            hooks.enter_context(module.register_forward_pre_hook(functools.partial(keep, patches)))
        yield watched


def _layers_to_read(module: Any) -> list[tuple[nn.Module, tuple[int, int] | None]]:
    """Every convolution, but of a vision transformer only the later blocks: the earlier ones' gradients are noisy."""
    if isinstance(module, VisionTransformer | Beit | Eva):
        embedding: Any = module.patch_embed
        return [(block, embedding.grid_size) for block in module.blocks[len(module.blocks) // 2 :]]
    if isinstance(module, nn.Conv2d):
        return [(module, None)]
    return [layer for child in module.children() for layer in _layers_to_read(child)]


def _seen_part(shape: Sequence[int], rules: Preprocessing) -> tuple[slice, slice]:
    if rules.fit != "crop":
        return slice(None), slice(None)
    side = max(1, round(min(shape[:2]) * rules.crop_fraction))
    return _centred(side, shape[0]), _centred(side, shape[1])


def _centred(length: int, within: int) -> slice:
    start = (within - length) // 2
    return slice(start, start + length)


def _tinted(image: np.ndarray, heat: np.ndarray) -> np.ndarray:
    colours = cv2.applyColorMap(np.rint(255 * heat).astype(np.uint8), cv2.COLORMAP_TURBO)[..., ::-1]
    share = STRONGEST_TINT * np.sqrt(heat)[..., None]
    return np.rint((1 - share) * image + share * colours).astype(np.uint8)
