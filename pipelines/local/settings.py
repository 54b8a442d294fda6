"""Fits raw settings to a run on this machine."""

import importlib.util
import os
from collections.abc import Mapping
from typing import Any

from components import hardware
from trainer import storage
from trainer.errors import InputError
from trainer.host import machine, progress
from trainer.settings import parse_settings


def for_this_machine(raw_settings: Mapping[str, Any]) -> dict[str, Any]:
    """Hardware becomes what is here, and files get absolute paths, since the steps run in another folder."""
    settings = parse_settings(raw_settings)
    local = {name: getattr(settings, name) for name in settings.model_fields_set - {"strategy"}}
    asked = hardware.machine_for(settings).accelerator if "hardware" in local else None
    if asked != "cpu" and not (asked == "tpu" and importlib.util.find_spec("torch_xla")):
        cards = _usable_gpus()
        gpus = len(cards)
        if 0 < gpus < settings.replicas:
            raise InputError(
                f"replicas={settings.replicas} needs a GPU for each, and this machine has {gpus}. "
                "Lower replicas, or set hardware=cpu."
            )
        if asked and not gpus:
            progress.say(f"This machine has no {asked.upper()}, so hardware={settings.hardware} becomes cpu.")
        # Replicas divide the GPUs, and each uses all of its share, whatever preset was asked for.
        card = cards[0] if len(set(cards)) == 1 else "mixed"
        local["hardware"] = hardware.workstation(card, gpus // settings.replicas) if gpus else "cpu"
    for name in ("initial_weights", "corrections", "new_labels", "unlabelled", "costs"):
        if getattr(settings, name) != "none":
            local[name] = storage.absolute(getattr(settings, name))
    if os.path.isdir(settings.embedding_model):
        local["embedding_model"] = storage.absolute(settings.embedding_model)
    if settings.code != "none":
        local["code"] = storage.absolute(settings.code)
    elif code := _package_in_working_folder(
        settings.entry_point if ":" in settings.entry_point else settings.model
    ):
        local["code"] = code
    return local


def _usable_gpus() -> list[str]:
    """The name of each GPU that PyTorch can use."""
    if not machine.visible_gpus():
        return []
    import torch

    if not torch.cuda.is_available():
        progress.warn("This machine has a GPU that this build of PyTorch cannot use. Training on the CPU.")
        return []
    return [torch.cuda.get_device_name(number) for number in range(torch.cuda.device_count())]


def _package_in_working_folder(reference: str) -> str | None:
    if ":" not in reference:
        return None
    package = reference.partition(":")[0].partition(".")[0]
    return next((os.path.abspath(path) for path in (package, f"{package}.py") if os.path.exists(path)), None)
