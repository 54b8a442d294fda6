"""Heat maps: the parts of an image that raise one output of a network."""

import contextlib
import functools
import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import cv2
import numpy as np
import torch
from timm.models import VisionTransformer
from torch import nn

from trainer.errors import InputError
from trainer.networks import models
from trainer.prediction.classifier import Classifier
from trainer.workspace.model_folder import Preprocessing

STRONGEST_TINT = 0.7  # the image still shows under the hottest point
UNSEEN_BRIGHTNESS = 0.4  # of the margins that a crop cuts off
BLUR = 1 / 56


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
    rules, network = classifier.config.preprocessing, classifier.network
    device = next(network.parameters()).device
    with classifier.imports, torch.inference_mode(False), torch.enable_grad(), _watching(network) as watched:
        normalise = models.Normalise(rules, torch.contiguous_format).to(device)
        pixels = normalise(torch.tensor(square.copy(), device=device).permute(2, 0, 1)[None]).requires_grad_()
        try:
            score = models.main_and_auxiliary(network(pixels.clone()))[0][0, output]
            layers = [layer for layer in watched if layer.values.requires_grad] or [_Layer(pixels)]
            gradients = torch.autograd.grad(score, [layer.values for layer in layers], allow_unused=True)
        except RuntimeError as error:
            raise InputError(
                f"{classifier.config.architecture} has no heat maps, since its gradient cannot be taken: {error}"
            ) from None
    used = [pair for pair in zip(layers, gradients, strict=True) if pair[1] is not None]
    if not used:
        raise InputError(
            f"{classifier.config.architecture} has no heat maps, since no gradient reaches the image"
        )
    heat = np.zeros(square.shape[:2], np.float32)
    for layer, gradient in used:
        grid = layer.on_grid(layer.values.detach() * gradient).sum(dim=0).float().cpu().numpy()
        heat += grid.size * cv2.resize(grid, heat.shape[::-1])
    heat = cv2.GaussianBlur(np.nan_to_num(heat), (0, 0), BLUR * len(heat)).clip(min=0)
    return heat / (heat.max() or 1)


class _Layer(NamedTuple):
    values: torch.Tensor
    patches: tuple[int, int] | None = None  # rows and columns, where the values are a transformer's tokens

    def on_grid(self, values: torch.Tensor) -> torch.Tensor:
        """As channels x rows x columns."""
        if self.patches is None:
            return values[0]
        return values[0, -math.prod(self.patches) :].T.unflatten(1, self.patches)


@contextlib.contextmanager
def _watching(network: nn.Module) -> Iterator[list[_Layer]]:
    watched: list[_Layer] = []

    def keep(patches: tuple[int, int] | None, _: nn.Module, inputs: tuple[torch.Tensor, ...]) -> None:
        if patches or (len(inputs[0]) == 1 and inputs[0].shape[-1] > 1):
            watched.append(_Layer(inputs[0], patches))

    with contextlib.ExitStack() as hooks:
        for module in network.modules():
            if isinstance(module, nn.Conv2d):
                hooks.enter_context(module.register_forward_pre_hook(functools.partial(keep, None)))
            elif isinstance(module, VisionTransformer):
                for block in module.blocks:
                    hooks.enter_context(
                        block.register_forward_pre_hook(functools.partial(keep, module.patch_embed.grid_size))
                    )
        yield watched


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
