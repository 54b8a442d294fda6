"""Builds the training job: its starting weights, its key, and a trial on the CPU before any accelerator is rented."""

import contextlib
import hashlib
import itertools
from collections.abc import Callable

from components.hardware import machine_for
from components.jobs import auto_job
from trainer import storage
from trainer.data.dataset import Dataset
from trainer.data.streaming import refuse_small_cache, window_for
from trainer.data.unlabelled import with_unlabelled
from trainer.export.footprint import has_limits
from trainer.host import machine, progress
from trainer.settings import Settings, digest
from trainer.tasks.costs import CostTable
from trainer.trainers.trainer import trainer_for
from trainer.training import recipe
from trainer.workspace import Workspace, model_folder
from trainer.workspace.job import Job

# These name files, and the key takes those files' content in their place.
LOCATION_SETTINGS = ("code", "initial_weights", "warm_start", "embedding_model")


def new_job(
    settings: Settings,
    data: str,
    workspace: Workspace,
    run_id: str,
    *,
    fingerprint: str = "",
    code: str = "",
    key: str = "",
) -> Job:
    """Builds a Job. One that trains on images must then be completed by `with_starting_weights`."""
    # A custom loop runs no model search, but it may read the model's name.
    if not trainer_for(settings).searches and settings.model == "auto":
        settings = settings.model_copy(update={"model": auto_job.FALLBACK_MODEL})
    return Job(
        settings=settings,
        data=data,
        data_fingerprint=fingerprint,
        output=workspace.location,
        run=workspace.run(run_id),
        key=key,
        accelerator=machine_for(settings).accelerator,
        code=code,
    )


def training_key(
    settings: Settings, fingerprint: str, code_version: str, force_token: str, *, code: str, start: str = ""
) -> str:
    """Returns the key under which a training's checkpoints and model are stored. The same key resumes.

    The hardware changes the key only if it changes the candidates of a model search.
    """
    training = {
        name: value for name, value in settings.of_groups("training").items() if name not in LOCATION_SETTINGS
    }
    if trainer_for(settings).is_users_loop:  # there it only says which of the scorer's metrics is tested
        training["metric"] = "auto"
    return digest(fingerprint, training, code_version, force_token, storage.name(code), start)


def unused_force_token(workspace: Workspace, key_for: Callable[[str], str]) -> str:
    """Returns the first of "forced 1", "forced 2", ... whose training key has no finished model.

    So a forced run trains anew, but resumes if the previous forced run was interrupted.
    """
    tokens = (f"forced {number}" for number in itertools.count(1))
    return next(token for token in tokens if not model_folder.is_complete(workspace.model(key_for(token))))


def store_code(packed: bytes | None, workspace: Workspace) -> str:
    return "" if packed is None else _store_input(packed, "zip", workspace)


def store_costs(costs: CostTable | None, workspace: Workspace) -> str:
    return "" if costs is None else _store_input(costs.to_bytes(), "costs.json", workspace)


def _store_input(data: bytes, ending: str, workspace: Workspace) -> str:
    location = storage.join(workspace.inputs, f"{hashlib.sha256(data).hexdigest()[:16]}.{ending}")
    with contextlib.suppress(storage.Conflict):
        storage.write_bytes(location, data, storage.ABSENT)
    return location


def with_starting_weights(
    job: Job,
    dataset: Dataset,
    champion: str | None,
    code_version: str,
    force_token: str,
    *,
    rented: bool = False,
    replica_cpus: int = 0,
    warn: Callable[[str], None] = progress.warn,
) -> Job:
    """Completes an image job: stores its starting weights in the workspace, and works out its key."""
    from trainer.networks import models

    settings = auto_job.resolved(job.settings, champion)
    job = job.model_copy(update={"settings": settings})

    def key_for(start: str) -> str:
        return training_key(
            settings,
            dataset.manifest.fingerprint,
            code_version,
            force_token,
            code=job.code,
            start=start + storage.name(job.costs),
        )

    if trainer_for(settings).searches:
        if champion:
            warn(
                "No warm start: model=auto compares its candidates afresh. Name the champion's model to start from it."
            )
        job = auto_job.with_candidates(job, dataset, key_for, machines_of(rented, replica_cpus), warn)
    else:
        if has_limits(settings):
            from components.jobs.limits import Limits

            code = storage.read_bytes(job.code) if job.code else None
            Limits(settings, len(dataset.classes)).check_named(models.describe_for(settings, dataset), code)
        job.key = key_for(_store_start(job, dataset, champion, warn))
        job = auto_job.with_backbone(job, warn)
    _check_disk_cache(job, dataset)
    licences = {item.model: item.licence for item in job.lineup} or {settings.model: job.licence}
    for name, licence in licences.items():
        if models.bars_commercial_use(licence):
            warn(
                f"The weights of {name} are licensed {licence}, which bars commercial use. Choose others for that."
            )
    return job


def _check_disk_cache(job: Job, dataset: Dataset) -> None:
    """Refuses a disk_cache_gb that the training would refuse, before its machines are rented."""
    settings = job.settings
    if settings.disk_cache_gb == "auto" or model_folder.is_complete(job.model):
        return
    cache_bytes, processes = round(settings.disk_cache_gb * 1e9), settings.processes_per_replica
    devices = settings.replicas * (machine_for(settings).devices if processes == "auto" else processes)
    students = {item.key for item in job.lineup if item.kind == "student"}
    for part in [job.job_of(item) for item in job.lineup if item.epochs] if job.lineup else [job]:
        images = with_unlabelled(dataset, job.unlabelled if part.key in students else "")
        if model_folder.is_complete(part.model):
            continue
        if begun := recipe.Recipe.find(storage.join(part.checkpoints, recipe.RECIPE_FILE)):
            batch_size, window = begun.batch_size, begun.window
        else:
            batch_size = recipe.batch_size_for(settings, images.count("train"), devices, job.accelerator)
            window = window_for(images, batch_size, cache_bytes)
        refuse_small_cache(images, window, batch_size, cache_bytes, devices, settings.replicas)


def _store_start(job: Job, dataset: Dataset, champion: str | None, warn: Callable[[str], None]) -> str:
    """Sets the weights that a named model starts from, and returns what stands for them in the training key."""
    from trainer.networks import models, weights

    settings, inputs = job.settings, Workspace(job.output).inputs
    if champion and _can_start_from(champion, settings, dataset, warn):
        folder = model_folder.ModelFolder.open(champion)
        job.champion, job.licence = champion, folder.config().weights_licence or models.UNKNOWN_LICENCE
        return folder.weights_sha256
    if settings.initial_weights != "none":
        job.weights = weights.store_file(storage.absolute(settings.initial_weights), inputs)
        job.licence = models.UNKNOWN_LICENCE
    elif auto_job.starts_from_published(settings):
        job.weights = weights.store_published(models.describe_for(settings, dataset), inputs)
        job.licence = models.licence_of(settings.model)
    return storage.name(job.weights)


def machines_of(rented: bool, replica_cpus: int) -> auto_job.Machines:
    return auto_job.Machines(0 if rented else machine.thread_count(), replica_cpus)


def try_on_cpu(job: Job, dataset: Dataset, devices: int) -> None:
    """Builds the model, loads its weights and runs it once, to catch a bad model before hardware is rented."""
    import torch

    from trainer.networks import models, weights

    if job.backbone:
        try_on_cpu(job.job_of(job.backbone), dataset, devices)
    if job.lineup:
        # The others are made from these networks.
        for candidate in job.lineup:
            if not candidate.sources and candidate.kind != "backbone":
                try_on_cpu(job.job_of(candidate), dataset, devices)
        return
    settings = job.settings
    recipe.refuse_idle_devices(
        recipe.batch_size_for(settings, dataset.count("train"), devices, job.accelerator), devices
    )
    config = models.with_parts(models.describe_for(settings, dataset), job.parts)
    network = models.build(config, storage.read_bytes(job.code) if job.code else None)
    weights.load_starting_weights(network, config, job)
    with models.reporting_model_errors(config, images=2), torch.no_grad():
        scores = network.eval()(torch.zeros(2, 3, settings.image_size, settings.image_size))
        scores = models.main_and_auxiliary(scores)[0]
        if scores.shape != (2, config.num_classes):
            raise ValueError(f"it returns shape {tuple(scores.shape)}, not one score for each class")


def _can_start_from(champion: str, settings: Settings, dataset: Dataset, warn: Callable[[str], None]) -> bool:
    from trainer.networks import models

    old, new = model_folder.ModelFolder.open(champion).config(), models.describe_for(settings, dataset)
    if (old.architecture, old.model_args) == (new.architecture, new.model_args):
        progress.say("Starting from the champion's weights")
        return True
    warn(f"No warm start: the champion is a {old.architecture} of other shapes than this {new.architecture}.")
    return False
