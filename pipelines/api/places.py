"""Finds the registry and the model that a caller means."""

import re
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from pipelines.api import calls
from pipelines.api.calls import Location
from pipelines.platform import client_for
from trainer.errors import InputError

if TYPE_CHECKING:
    from components.records.registry import Registry, Version
    from trainer.workspace.model_folder import ModelFolder

VERSION = re.compile(r"default|[0-9]{1,18}", re.IGNORECASE)


def find_registry(out: str | None, config_file: str | None, settings: Mapping[str, Any]) -> "Registry":
    """The registry in `out`, else the configured project's. `settings` go over the configuration's."""
    from components.records.registry import FolderRegistry
    from trainer import storage
    from trainer.settings import parse_settings
    from trainer.workspace import Workspace

    config = calls.configuration(config_file)
    raw_settings = calls.raw_settings(config, settings)
    name = parse_settings(raw_settings).model_name
    if out is None:
        client = client_for(config)
        if registry := client.registry(name):
            return registry
        out = client.root
    out = storage.absolute(out)
    names = model_names_in(out)
    if name not in names:
        if not names:
            raise InputError(
                f"{out} holds no runs. Pass the folder that you gave to `shardline run` as --out."
            )
        if "model_name" in raw_settings or len(names) > 1:
            raise InputError(
                f"{out} has no model '{name}'. Add --set model_name= with one of: {', '.join(names)}."
            )
        name = names[0]
    return FolderRegistry(Workspace.of(out, name))


def model_names_in(root: str) -> list[str]:
    from trainer import storage

    return [
        folder
        for folder in storage.list_folders(root)
        if {"runs", "datasets"} & set(storage.list_folders(storage.join(root, folder)))
    ]


def find_version(registry: "Registry", version: int | str) -> "Version":
    if not VERSION.fullmatch(str(version)):
        raise InputError(f"There is no version {version!r}. Give a number, or default.")
    found = registry.get(int(version)) if str(version).isdecimal() else registry.champion()
    if found is None:
        raise InputError("There is no default version: no run has been promoted yet.")
    return found


def find_model(
    model: Location | int,
    out: Location | None,
    config: Location | None,
    settings: Mapping[str, Any],
    *,
    trust_code: bool,
    may_use_export: bool,
    only_images: str = "",
) -> tuple[str, int | None]:
    """A model that the caller may load, and its version if it was named by one.

    A registry vouches for the code of its versions. `may_use_export` says that the caller needs no PyTorch.
    `only_images` names a command that cannot take a custom loop's model.
    """
    from trainer.own_model import require_image_model
    from trainer.prediction.model_code import has_own_code, refuse_foreign_code

    folder, version = locate_model(model, out, config, settings)
    if only_images:
        require_image_model(folder, only_images)
    if version is None and not trust_code and has_own_code(folder):
        refuse_foreign_code(
            folder,
            may_use_export=may_use_export,
            out=calls.optional_text(out) or "",
            project_root=client_for(calls.configuration(config)).root,
        )
    return folder, version


def find_model_for_output(
    model: Location | int,
    out: Location,
    runs: Location | None,
    config: Location | None,
    model_name: str | None,
    *,
    trust_code: bool,
    may_use_export: bool,
    command: str,
) -> tuple["ModelFolder", int | None, str]:
    """For a command whose `out` says where to write: an image model, and its version.

    If `out` is the folder of the model's runs, the third value is the model's workspace, and else it is blank.
    """
    from trainer import storage
    from trainer.own_model import require_image_model
    from trainer.workspace.model_folder import ModelFolder

    calls.use_configured_store(config)
    target = storage.absolute(calls.text(out))
    holds_runs = bool(model_names_in(target))
    location, version = locate_model(
        model, runs or (out if holds_runs else None), config, {"model_name": model_name}
    )
    require_image_model(location, command)
    if version is None:  # only `runs` can vouch for a folder's code
        find_model(location, runs, config, {}, trust_code=trust_code, may_use_export=may_use_export)
    folder = ModelFolder.open(location)
    is_inside = holds_runs and folder.location.startswith(f"{target}/")
    return folder, version, storage.parent(storage.parent(folder.location)) if is_inside else ""


def locate_model(
    model: Location | int, out: Location | None, config: Location | None, settings: Mapping[str, Any]
) -> tuple[str, int | None]:
    """A model's folder, and its version if it was named by one.

    Without `out`, a model folder that is named like a version wins.
    """
    from trainer import storage
    from trainer.workspace import model_folder

    calls.use_configured_store(config)
    is_version = isinstance(model, int) or (isinstance(model, str) and VERSION.fullmatch(model))
    location = str(model) if isinstance(model, int) else calls.text(model)
    if is_version and (out is not None or isinstance(model, int) or not model_folder.is_complete(location)):
        registry = find_registry(calls.optional_text(out), calls.optional_text(config), settings)
        version = find_version(registry, location)
        return storage.absolute(version.model), version.version
    return storage.absolute(location), None
