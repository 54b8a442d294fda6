"""Finds the registry and the model that a caller means."""

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from trainer.errors import InputError

if TYPE_CHECKING:
    from components.registry import Registry


def find_registry(out: str | None, config_file: str | None, settings: Mapping[str, Any]) -> "Registry":
    """The registry in `out`, else the configured project's. `settings` go over the configuration's."""
    from components.registry import open_registry
    from pipelines.config import load_config
    from trainer import storage
    from trainer.settings import parse_settings
    from trainer.workspace import Workspace

    config = load_config(config_file)
    typed = {**config.settings, **settings}
    name = parse_settings(typed).model_name
    if out is None:
        if not (config.project and config.region and config.root):
            raise InputError(
                "Pass --out DIR, the folder that you gave to `shardline run`; or, for Vertex, set project, "
                "region and bucket in shardline.toml (`shardline init` writes one)."
            )
        return config.registry(name)
    out = storage.absolute(out)
    names = [
        folder
        for folder in storage.list_folders(out)
        if {"runs", "datasets"} & set(storage.list_folders(storage.join(out, folder)))
    ]
    if name not in names:
        if not names:
            raise InputError(
                f"{out} holds no runs. Pass the folder that you gave to `shardline run` as --out."
            )
        if "model_name" in typed or len(names) > 1:
            raise InputError(
                f"{out} has no model '{name}'. Add --set model_name= with one of: {', '.join(names)}."
            )
        name = names[0]
    return open_registry(Workspace.of(out, name), "", "")
