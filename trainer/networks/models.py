"""Builds networks: any timm model, or the user's own."""

import contextlib
import inspect
import re
from collections.abc import Iterator
from typing import Any

import timm
import torch
from timm.data import IMAGENET_DEFAULT_MEAN, IMAGENET_DEFAULT_STD
from torch import nn

from trainer.data.dataset import Dataset
from trainer.errors import InputError, did_you_mean
from trainer.host import gpu_faults
from trainer.networks import layer_probe, user_code
from trainer.pixel_mapping import NO_MAPPING, PixelMapping
from trainer.settings import CENTRE_CROP_FRACTION, Settings
from trainer.workspace.candidates import Part
from trainer.workspace.model_folder import ModelConfig, Preprocessing

UNKNOWN_LICENCE = "unknown"
TIMM_CROP_MODES = {"crop": "center", "pad": "border", "squash": "squash"}


def is_custom(architecture: str) -> bool:
    return ":" in architecture


def check_name(architecture: str) -> None:
    if not timm.is_model(architecture):
        hint = did_you_mean(architecture, timm.list_models())
        raise InputError(f"Unknown model '{architecture}'.{hint} Use a timm name or package.module:function.")
    name, _, tag = architecture.partition(".")
    tagged = timm.list_models(f"{name}.*", pretrained=True)
    if tag and architecture not in tagged:
        raise InputError(f"Unknown model '{architecture}'. Use one of: {', '.join([name, *tagged])}.")


def describe(
    architecture: str,
    classes: list[str],
    image_size: int,
    shorter_side: int,
    background: str,
    fit: Any = "crop",
    restart_markers: bool = False,
    mapping: PixelMapping = NO_MAPPING,
) -> ModelConfig:
    """Returns the ModelConfig for an architecture, with the normalisation that timm publishes for it."""
    published: dict[str, Any] = {}
    model_args: dict[str, Any] = {}
    if not is_custom(architecture):
        check_name(architecture)
        if found := timm.get_pretrained_cfg(architecture):
            published = found.to_dict()
        if published.get("fixed_input_size") or "img_size" in _parameters(architecture):
            model_args["img_size"] = image_size
    preprocessing = Preprocessing(
        shorter_side=shorter_side,
        background=background,
        restart_markers=restart_markers,
        value_range=mapping.value_range,
        ignores_alpha=mapping.ignores_alpha,
        usual_values=mapping.usual_values,
        image_size=image_size,
        crop_fraction=CENTRE_CROP_FRACTION if fit == "crop" else 1.0,
        fit=fit,
        resize="pillow",
        mean=published.get("mean") or IMAGENET_DEFAULT_MEAN,
        std=published.get("std") or IMAGENET_DEFAULT_STD,
    )
    return ModelConfig(
        architecture=architecture,
        classes=classes,
        preprocessing=preprocessing,
        num_classes=len(classes),
        label_names=classes,
        model_args=model_args,
        pretrained_cfg={
            "num_classes": len(classes),
            "input_size": (3, image_size, image_size),
            "interpolation": "bilinear",
            "crop_pct": preprocessing.crop_fraction,
            "crop_mode": TIMM_CROP_MODES[fit],
            "mean": preprocessing.mean,
            "std": preprocessing.std,
            **{name: published[name] for name in ("first_conv", "classifier") if published.get(name)},
        },
    )


def describe_for(settings: Settings, dataset: Dataset) -> ModelConfig:
    manifest = dataset.manifest
    fit = "squash" if settings.fit == "auto" else settings.fit
    config = describe(
        settings.model,
        manifest.classes,
        settings.image_size,
        manifest.shorter_side,
        manifest.background,
        fit,
        manifest.restart_markers,
        manifest,
    )
    return config.model_copy(update={"task": dataset.task.name})


def part_of(architecture: str, weights: str, image_size: int, layers: list[str]) -> Part:
    own = describe(architecture, [], image_size, image_size, "#ffffff")
    mean, std = own.preprocessing.mean, own.preprocessing.std
    return Part(
        model=architecture, weights=weights, layers=layers, model_args=own.model_args, mean=mean, std=std
    )


def with_parts(config: ModelConfig, parts: list[Part]) -> ModelConfig:
    """Turns the description of a timm network into that of a layer probe, if there are any parts."""
    changes = {"architecture": layer_probe.ARCHITECTURE, "parts": parts, "model_args": {}}
    return config.model_copy(update=changes) if parts else config


def licence_of(architecture: str) -> str:
    """Returns the licence of a model's published weights, as timm states it."""
    published = timm.get_pretrained_cfg(architecture)
    return (published and published.license) or UNKNOWN_LICENCE


def bars_commercial_use(licence: str) -> bool:
    return bool(re.search(r"\bnc\b|non-?commercial|research|amlr", licence.lower()))


def features_of(network: nn.Module, inputs: torch.Tensor) -> torch.Tensor:
    """Returns the input of a timm network's last layer, as images x features."""
    return network.forward_head(network.forward_features(inputs), pre_logits=True).flatten(1)  # type: ignore[operator]


def main_and_auxiliary(outputs: Any) -> list[torch.Tensor]:
    """Lists a network's scores, the main ones first. Some, such as Inception, return more while they train."""
    return [item for item in outputs if item is not None] if isinstance(outputs, tuple | list) else [outputs]


def build(config: ModelConfig, code: bytes | None = None) -> nn.Module:
    """Builds the network with new, random weights."""
    if config.parts:
        return layer_probe.LayerProbe(config.parts, config.preprocessing, config.num_classes)
    if not is_custom(config.architecture):
        return timm.create_model(config.architecture, num_classes=config.num_classes, **config.model_args)
    factory = user_code.load_function(config.architecture, code)
    try:
        network = factory(config.num_classes)
    except (TypeError, ValueError, NameError, AttributeError) as error:
        raise InputError(
            f"{config.architecture}({config.num_classes}) raised {error!r}. It must take the number of classes "
            "and return a torch.nn.Module."
        ) from None
    if not isinstance(network, nn.Module):
        raise InputError(
            f"{config.architecture} must return a torch.nn.Module, not {type(network).__name__}."
        )
    return network


def takes_any_size(config: ModelConfig) -> bool:
    """Whether the network is known to accept any image size. A user's own network is not."""
    return not is_custom(config.architecture) and "img_size" not in config.model_args


def layout_for(config: ModelConfig, fastest: torch.memory_format) -> torch.memory_format:
    """Returns `fastest`, except for a user's own network: the common `x.view(len(x), -1)` fails on channels-last."""
    return torch.contiguous_format if is_custom(config.architecture) else fastest


@contextlib.contextmanager
def reporting_model_errors(config: ModelConfig, images: int) -> Iterator[None]:
    """Turns an error in a trial pass on blank images into an InputError about the model or its settings."""
    try:
        yield
    except (RuntimeError, ValueError, AssertionError, AttributeError, TypeError) as error:
        if gpu_faults.is_out_of_memory(error) or re.search(
            "CUDA|cuDNN|CUBLAS|NCCL|gloo/transport", str(error)
        ):
            raise
        raise InputError(
            f"model={config.architecture} fails on a batch of {images} at {config.preprocessing.image_size} pixels: "
            f"{str(error).rstrip('.') or type(error).__name__}. {_remedy(config, images)}"
        ) from None


def _remedy(config: ModelConfig, images: int) -> str:
    if images == 1:
        return "Raise batch_size or device_batch_size, so that no pass has a single image."
    published = None if is_custom(config.architecture) else timm.get_pretrained_cfg(config.architecture)
    if published and published.input_size[-1] != config.preprocessing.image_size:
        return f"Try image_size={published.input_size[-1]}, which it was published for."
    return "Check model, image_size and batch_size."


def head_parameters(network: nn.Module, class_count: int) -> dict[str, nn.Parameter]:
    """Returns the parameters of the classifier: the one or two layers that timm names, or else the last layer."""
    layers = {
        name: layer
        for name, layer in network.named_modules()
        if isinstance(layer, nn.Linear | nn.Conv2d) and len(layer.weight) == class_count
    }
    named = getattr(network, "pretrained_cfg", {}).get("classifier") or ()
    heads = layers.keys() & ([named] if isinstance(named, str) else named) or list(layers)[-1:]
    return {name: parameter for head in heads for name, parameter in layers[head].named_parameters(head)}


@contextlib.contextmanager
def head_inputs(network: nn.Module, class_count: int) -> Iterator[list[torch.Tensor]]:
    """Yields a list that collects the classifier's input in each forward pass, as images x features.

    Of a layer probe's, it keeps only the deepest features.
    """
    given: list[torch.Tensor] = []

    def keep(_: nn.Module, inputs: tuple[torch.Tensor, ...]) -> None:
        features = inputs[0] if inputs[0].dim() <= 2 else inputs[0].flatten(2).mean(dim=2)
        is_probe = isinstance(network, layer_probe.LayerProbe)
        given.append(features[:, : network.embedding_width] if is_probe else features)

    with contextlib.ExitStack() as hooks:
        for name in sorted(head_parameters(network, class_count))[:1]:
            hooks.enter_context(
                network.get_submodule(name.rpartition(".")[0]).register_forward_pre_hook(keep)
            )
        yield given


@torch.no_grad()
def set_head(network: nn.Module, weight: torch.Tensor, bias: torch.Tensor) -> None:
    for parameter in head_parameters(network, len(bias)).values():
        parameter.copy_((weight if parameter.dim() > 1 else bias).view_as(parameter))


@torch.no_grad()
def add_prior(network: nn.Module, prior: torch.Tensor, is_new: bool) -> None:
    """Adds the prior to the bias of each untrained class: all of them in a new network, else those at zero."""
    for parameter in head_parameters(network, len(prior)).values():
        if parameter.dim() == 1:
            parameter.add_(prior * ((parameter == 0) | is_new))


class Normalise(nn.Module):
    """Converts uint8 images to a network's normalised input, on the device that they are on."""

    scale: torch.Tensor
    shift: torch.Tensor

    def __init__(self, preprocessing: Preprocessing, layout: torch.memory_format) -> None:
        super().__init__()
        self._layout = layout
        mean, std = (
            torch.tensor(values).view(1, 3, 1, 1) for values in (preprocessing.mean, preprocessing.std)
        )
        self.register_buffer("scale", 1 / (255 * std))
        self.register_buffer("shift", -mean / std)

    def forward(self, images: torch.Tensor) -> torch.Tensor:
        return images.contiguous(memory_format=self._layout).float().mul_(self.scale).add_(self.shift)


def _parameters(architecture: str) -> list[str]:
    return list(inspect.signature(timm.models.model_entrypoint(architecture.partition(".")[0])).parameters)
