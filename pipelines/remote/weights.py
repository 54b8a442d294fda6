"""Puts a run's pretrained weights into its workspace from this machine, so that the run needs no model hub."""

import functools
from collections.abc import Callable

from components.jobs import auto_job
from components.jobs.search_budget import backbones_for, published_for
from pipelines.remote.reporting import Changes
from trainer import storage
from trainer.errors import InputError
from trainer.host import progress
from trainer.settings import Settings
from trainer.trainers.trainer import trainer_for
from trainer.workspace import Workspace


def needs_hub(settings: Settings) -> bool:
    return trainer_for(settings).uses_dataset and auto_job.wants_backbone(settings)


def prefetch_weights(settings: Settings, workspace: Workspace, changes: Changes) -> None:
    """Copies missing pretrained weights.

    Those that cannot be fetched here are left to the run, which may reach them.
    """
    if not needs_hub(settings):
        return
    try:
        missing = _missing(auto_job.resolved(settings), workspace.inputs)
    except (InputError, OSError) as fault:  # a caller may start runs without the right to read their root
        progress.warn(f"The run will have to fetch any pretrained weights that it lacks. {fault}")
        return
    for name, store in missing.items():
        if changes.allows(copying := f"Copy the published weights of {name} to {workspace.inputs}."):
            try:
                store()
            except (InputError, OSError) as fault:
                changes.sentences.remove(copying)
                progress.warn(f"The run will have to fetch the weights of {name} itself. {fault}")


def _missing(settings: Settings, inputs: str) -> dict[str, Callable[[], object]]:
    from components.jobs.lineup import headless
    from trainer.networks import backbones, weights

    missing: dict[str, Callable[[], object]] = {}
    searches = trainer_for(settings).searches
    if auto_job.starts_from_published(settings):
        for name in published_for(settings) if searches else [settings.model]:
            config = headless(name, settings)
            if not storage.exists(weights.published_location(config, inputs)):
                missing[name] = functools.partial(weights.store_published, config, inputs)
    for name in backbones_for(settings) if searches else [settings.embedding_model]:
        if not backbones.is_available_offline(name, inputs):
            described = name if name not in missing else f"{name} for embeddings"
            missing[described] = functools.partial(backbones.store_backbone, name, inputs)
    return missing
