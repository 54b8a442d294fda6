"""A network whose one linear head reads several layers of one or more timm networks."""

import contextlib
import functools
from collections.abc import Sequence
from typing import Any

import timm
import torch
from timm.models import MobileNetV3, VisionTransformer
from torch import nn

from trainer.workspace.candidates import Part
from trainer.workspace.model_folder import Preprocessing

ARCHITECTURE = "layer_probe"
LAST = "last"  # stands for the features that a network's own head would read
DEPTHS = (1, 5 / 6, 2 / 3, 1 / 2)  # of a vision transformer's blocks
AFTER_THE_BLOCKS = ("conv_head", "bn2", "norm_head")  # in EfficientNets and MobileNets

Block = tuple[str, str, str]  # a run of features: the network, the layer, and how its positions are pooled


def layers_of(architecture: str) -> list[str]:
    """Names the layers of a network that are worth reading, the deepest first. Some networks have none."""
    with torch.device("meta"):
        network: Any = timm.create_model(architecture)
    if isinstance(network, VisionTransformer):
        ends = dict.fromkeys(max(1, round(depth * len(network.blocks))) for depth in DEPTHS)
        return [f"blocks.{end - 1}" for end in ends]
    if isinstance(network, MobileNetV3):
        return [f"blocks.{place}" for place in range(len(network.blocks))][:-4:-1]
    if getattr(network, "output_fmt", "NCHW") != "NCHW" or hasattr(network, "num_prefix_tokens"):
        return []
    modules = dict(network.named_modules())
    stages = [stage["module"] for stage in getattr(network, "feature_info", [])]
    return [name for name in stages[:-3:-1] if name in modules]


def can_be_cut(part: Part) -> bool:
    """Whether the network can end at any of its `layers`."""
    return all(layer.startswith("blocks.") and layer.count(".") == 1 for layer in part.layers)


class LayerProbe(nn.Module):
    def __init__(self, parts: Sequence[Part], rules: Preprocessing, class_count: int) -> None:
        super().__init__()
        self.parts = nn.ModuleList(_Reader(part, rules) for part in parts)
        self.blocks_of_parts: list[dict[Block, slice]] = []  # the head's columns
        width = 0
        for part, reader in zip(parts, self.parts, strict=True):
            with torch.no_grad():
                pooled = reader.eval()(torch.zeros(1, 3, rules.image_size, rules.image_size))
            self.blocks_of_parts.append({})
            for (layer, pooling), features in pooled.items():
                columns = slice(width, width := width + features.shape[1])
                self.blocks_of_parts[-1][part.model, layer, pooling] = columns
        # The first block is the deepest. It stands for the image where whole images are compared.
        self.embedding_width = next(iter(self.blocks_of_parts[0].values())).stop
        self.head = nn.Linear(width, class_count)

    def forward_features(self, images: torch.Tensor) -> torch.Tensor:
        return torch.cat([features for reader in self.parts for features in reader(images).values()], dim=1)

    def forward_head(self, features: torch.Tensor, pre_logits: bool = False) -> torch.Tensor:
        if pre_logits:
            return features
        # Its large terms cancel, which half precision would get wrong.
        with torch.autocast(features.device.type, enabled=False):
            return self.head(features.float())

    def forward(self, images: torch.Tensor) -> torch.Tensor:
        return self.forward_head(self.forward_features(images))


class _Reader(nn.Module):
    """Runs one network, and pools the positions of each of its chosen layers."""

    scale: torch.Tensor
    shift: torch.Tensor

    def __init__(self, part: Part, rules: Preprocessing) -> None:
        super().__init__()
        self._part = part
        network: Any = timm.create_model(part.model, num_classes=0, **part.model_args)
        self.network = network
        if not part.is_whole:
            network.blocks = network.blocks[: int(part.layers[0].partition(".")[2]) + 1]
            for name in AFTER_THE_BLOCKS:
                if hasattr(self.network, name):
                    setattr(self.network, name, nn.Identity())
        # The images come normalised for the first network.
        mean, std, own_mean, own_std = (
            torch.tensor(values).view(1, 3, 1, 1) for values in (rules.mean, rules.std, part.mean, part.std)
        )
        self.register_buffer("scale", std / own_std, persistent=False)
        self.register_buffer("shift", (mean - own_mean) / own_std, persistent=False)

    def forward(self, images: torch.Tensor) -> dict[tuple[str, str], torch.Tensor]:
        pooled: dict[str, dict[str, torch.Tensor]] = {LAST: {}} | {name: {} for name in self._part.layers}
        with contextlib.ExitStack() as hooks:
            for name in self._part.layers:
                layer = self.network.get_submodule(name)
                hooks.enter_context(layer.register_forward_hook(functools.partial(self._pool, pooled[name])))
                if hidden := getattr(getattr(layer, "mlp", None), "fc2", None):
                    hooks.enter_context(
                        hidden.register_forward_pre_hook(functools.partial(self._pool_hidden, pooled[name]))
                    )
            features = self.network.forward_features(images * self.scale + self.shift)
        if self._part.is_whole:
            pooled[LAST][""] = self.network.forward_head(features, pre_logits=True).flatten(1)
        return {(name, how): found[how] for name, found in pooled.items() for how in sorted(found)}

    def _pool(self, found: dict[str, torch.Tensor], _: nn.Module, __: object, output: torch.Tensor) -> None:
        if not isinstance(self.network, VisionTransformer):
            found |= {"mean": output.flatten(2).mean(dim=2), "peak": output.flatten(2).amax(dim=2)}
            return
        tokens, prefix = self.network.norm(output), self.network.num_prefix_tokens
        found["mean"] = tokens[:, prefix:].mean(dim=1)
        if prefix:
            found["class token"] = tokens[:, 0]

    def _pool_hidden(self, found: dict[str, torch.Tensor], _: nn.Module, inputs: tuple[torch.Tensor]) -> None:
        """A hidden unit fires on few patches, so its peak shows a small detail that a mean would drown."""
        if isinstance(self.network, VisionTransformer):
            found["peak"] = inputs[0][:, self.network.num_prefix_tokens :].amax(dim=1)
