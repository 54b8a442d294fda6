"""Stores starting weights in the workspace as safetensors, and loads them into a new network."""

import contextlib
import hashlib
import io
import pickle
import sys
from collections.abc import Container

import safetensors.torch
import timm
import torch
from torch import nn

from trainer import storage
from trainer.errors import InputError
from trainer.host import progress
from trainer.networks import hub, models
from trainer.session import host_copy
from trainer.workspace import model_folder
from trainer.workspace.job import Job
from trainer.workspace.model_folder import ModelConfig, ModelFolder

Weights = dict[str, torch.Tensor]


def published_location(config: ModelConfig, folder: str) -> str:
    name = "-".join([config.architecture, *map(str, config.model_args.values())])
    return storage.join(folder, f"{name}.safetensors")


def store_published(config: ModelConfig, folder: str) -> str:
    """Copies a model's published weights into `folder` once, so that no rank, retry or later run needs the hub."""
    location = published_location(config, folder)
    if storage.exists(location):
        return location
    if not timm.is_model_pretrained(config.architecture) and "." not in config.architecture:
        raise InputError(f"model={config.architecture} has no published weights. Set pretrained=false.")
    progress.say(f"Fetching the published weights of {config.architecture}")
    network = hub.fetch_with_retries(
        lambda: timm.create_model(config.architecture, pretrained=True, **config.model_args),
        f"the weights of {config.architecture} from huggingface.co",
        "Check the network, or set initial_weights=FILE or pretrained=false.",
    )
    weights = host_copy(network.state_dict())
    head = models.head_parameters(network, network.num_classes)  # type: ignore[arg-type]
    return _store(location, {name: tensor for name, tensor in weights.items() if name not in head})


def store_file(source: str, folder: str) -> str:
    try:
        data = storage.read_bytes(source)
    except (FileNotFoundError, IsADirectoryError):
        raise InputError(
            f"initial_weights={source} is not a file. Name a safetensors or state-dict file."
        ) from None
    location = storage.join(folder, f"{hashlib.sha256(data).hexdigest()[:16]}.safetensors")
    return location if storage.exists(location) else _store(location, host_copy(_parse(data, source)))


def load_starting_weights(network: nn.Module, config: ModelConfig, job: Job) -> None:
    """Loads the job's starting weights, all of which must fit except the head's.

    A champion's head keeps its row for each class that the dataset still has.
    """
    if not (job.champion or job.weights):
        return
    if config.parts:
        load_parts(network, config, storage.parent(job.weights))
        return
    head = models.head_parameters(network, config.num_classes)
    # A random head would send noise into the trained layers. A user's own may not survive zeros.
    if not models.is_custom(config.architecture):
        for parameter in head.values():
            nn.init.zeros_(parameter)
    fresh = network.state_dict()
    if job.champion:
        champion = ModelFolder.open(job.champion)
        weights = safetensors.torch.load(champion.read(model_folder.WEIGHTS))
        is_same_task = champion.config().task == config.task
        old_ids = {name: position for position, name in enumerate(champion.config().classes)}
        kept = [position for position, name in enumerate(config.classes) if name in old_ids and is_same_task]
        for name in head.keys() & weights.keys():
            if weights[name].shape[1:] == fresh[name].shape[1:]:
                rows = fresh[name].clone()
                rows[kept] = weights[name][[old_ids[config.classes[position]] for position in kept]]
                weights[name] = rows
    else:
        weights = resampled(safetensors.torch.load(storage.read_bytes(job.weights)), network, head)
    fitting = {
        name: tensor
        for name, tensor in weights.items()
        if name in fresh and tensor.shape == fresh[name].shape
    }
    missing = [
        name
        for name, parameter in network.named_parameters()
        if name not in fitting and name not in head and parameter.shape[:1] != (config.num_classes,)
    ]
    # A deeper model of the same family has every tensor, and more. One spare layer may be a head of another name.
    spare = sorted(weights.keys() - fresh.keys())
    if len({name.rpartition(".")[0] for name in spare if not name.endswith("num_batches_tracked")}) > 1:
        missing += spare
    if missing or not fitting:
        remedy = (
            "Set warm_start=false for one run."
            if job.champion
            else "Give initial_weights of that very model, and the image_size that they were made for."
        )
        raise InputError(
            f"The starting weights do not fit model={config.architecture}: {len(missing)} tensors are missing, "
            f"spare or of another shape, such as {', '.join(missing[:3])}. {remedy}"
        )
    network.load_state_dict(fitting, strict=False)


def load_parts(probe: nn.Module, config: ModelConfig, inputs: str) -> None:
    for number, part in enumerate(config.parts):
        network, file = probe.get_submodule(f"parts.{number}.network"), storage.join(inputs, part.weights)
        stored = resampled(safetensors.torch.load(storage.read_bytes(file)), network, head=())
        # A part that is cut short needs only some of them.
        if missing := network.load_state_dict(stored, strict=False).missing_keys:
            raise InputError(
                f"The weights in {file} do not fit {part.model}: {len(missing)} tensors are missing, such as "
                f"{', '.join(missing[:3])}. Check embedding_model."
            )


def finished_network(model: ModelFolder) -> nn.Module:
    """The network of a model that has no code of its own, with its weights, ready to answer."""
    network = models.build(model.config())
    network.load_state_dict(safetensors.torch.load(model.read(model_folder.WEIGHTS)))
    return network.eval()


def resampled(weights: Weights, network: nn.Module, head: Container[str]) -> Weights:
    """Resizes position embeddings that were learnt at another image size, with the function that timm uses."""
    fresh = network.state_dict()
    fit = getattr(sys.modules.get(type(network).__module__), "checkpoint_filter_fn", None)
    if fit and any(
        name in fresh and name not in head and fresh[name].shape != weights[name].shape for name in weights
    ):
        # Weights of another model fail here, and are refused as they are loaded.
        with contextlib.suppress(RuntimeError, ValueError, KeyError, AssertionError):
            return dict(fit(dict(weights), network))
    return weights


def _parse(data: bytes, source: str) -> Weights:
    with contextlib.suppress(safetensors.SafetensorError):
        return safetensors.torch.load(data)
    try:
        loaded = torch.load(io.BytesIO(data), map_location="cpu", weights_only=True)
        for wrapper in ("state_dict", "model_state_dict", "model"):
            if isinstance(loaded.get(wrapper), dict):
                loaded = loaded[wrapper]
        return {
            name.removeprefix("module.").removeprefix("_orig_mod."): value
            for name, value in loaded.items()
            if isinstance(value, torch.Tensor)
        }
    except (pickle.UnpicklingError, RuntimeError, AttributeError, EOFError, KeyError, IndexError, ValueError):
        raise InputError(
            f"initial_weights={source} is neither safetensors nor a plain state dict. "
            "Save it with torch.save(model.state_dict(), FILE)."
        ) from None


def _store(location: str, weights: Weights) -> str:
    with contextlib.suppress(storage.Conflict):
        storage.write_bytes(location, safetensors.torch.save(weights), storage.ABSENT)
    return location
