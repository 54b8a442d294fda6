"""Frees space in a workspace. Whatever cannot be shown to be needless stays."""

import time
from concurrent.futures import ThreadPoolExecutor
from datetime import datetime
from typing import NamedTuple

from components.datasets.deletion import delete_datasets
from components.evaluation.prediction_cache import cache_folder
from components.records import workspace_lock
from components.records.registry import Registry, Version
from components.records.run_record import Evaluation, RunRecord, last_finished
from trainer import storage
from trainer.embeddings import EmbeddingSpec, features_folder
from trainer.errors import CorruptDataError, InputError
from trainer.host import progress
from trainer.trainers.trainer import trainer_for
from trainer.workspace import (
    EVALUATION,
    FRAMES,
    JOB,
    LISTING_PARTS,
    RECORD,
    UNITS,
    Workspace,
    model_folder,
    run_lock,
)
from trainer.workspace.failure import find_failure
from trainer.workspace.job import Job

DAY = 86_400
# A run on another machine may be between two steps for this long, so it is never called abandoned sooner.
QUIET_SECONDS = 3600
PARALLEL_READS = 16


class Removal(NamedTuple):
    kind: str
    location: str
    bytes: int


class _Run(NamedTuple):
    """What one run refers to. Keys and datasets are held by name, which stays true when the workspace is moved."""

    id: str
    key: str = ""  # blank until the prepare step has settled it, as is the dataset
    dataset: str = ""
    open: bool = False  # under way, or stopped so lately that it may be continued
    outcome: str = ""
    awaited: bool = False  # a later run may yet take its model, as it does a recent trial's
    version: int | None = None  # the default version once it had ended
    keeps_checkpoints: bool = False  # a user's loop may hold more in them than in its model
    unprepared: bool = False  # it ended, or was abandoned, before its prepare step had finished
    unlabelled: str = ""  # the version of the unlabelled images that it trains on


def clean_workspace(
    registry: Registry,
    keep: int | None,
    abandoned_after_days: float,
    dry_run: bool,
    versions_deleted: bool = False,
) -> list[Removal]:
    """Removes what is not needed. Datasets stay for the default version and the `keep` newest, or for all with None."""
    cutoff = time.time() - abandoned_after_days * DAY
    if dry_run:
        return _clean(registry, keep, cutoff, versions_deleted, dry_run, lambda: None)
    try:
        with workspace_lock.exclusive(registry.workspace) as confirm:
            return _clean(registry, keep, cutoff, versions_deleted, dry_run, confirm)
    except workspace_lock.InUse as user:
        progress.warn(
            f"{user} is using {registry.workspace.location}, so nothing was removed. Clean again when it has ended."
        )
        return []


def _clean(
    registry: Registry,
    keep: int | None,
    cutoff: float,
    versions_deleted: bool,
    dry_run: bool,
    confirm: workspace_lock.Confirm,
) -> list[Removal]:
    workspace, started = registry.workspace, time.time()

    def remove(kind: str, folder: str, marker: str = "") -> Removal:
        size = sum(entry.size for entry in storage.list_files(folder))
        if not dry_run:
            confirm()
            if marker:  # first, so that a half-removed folder is not taken for a finished one
                storage.delete(storage.join(folder, marker))
            storage.delete_folder(folder)
        return Removal(kind, folder, size)

    # Runs before versions: one that ends in between is then seen as open, or by its version.
    with ThreadPoolExecutor(PARALLEL_READS) as pool:
        run_ids = storage.list_folders(storage.join(workspace.location, "runs"))
        runs = list(pool.map(lambda run_id: _inspect(workspace, run_id, cutoff), run_ids))
        versions, last = registry.versions(), last_finished(workspace)
        runs += filter(None, list(pool.map(lambda run: _other_model(workspace, run, last), runs)))
    if not versions_deleted:
        _refuse_missing_versions(workspace, runs, versions)
    open_keys = {run.key for run in runs if run.open}

    removals = [
        remove("checkpoints", workspace.checkpoints(key))
        for key in storage.list_folders(storage.join(workspace.location, "checkpoints"))
        if key not in open_keys | {run.key for run in runs if run.keeps_checkpoints}
        and (model_folder.is_complete(workspace.model(key)) or _written(workspace.checkpoints(key)) < cutoff)
    ]
    # A large listing is read only to prepare its run. A run that failed lately may be tried again.
    for run_id in sorted({run.id for run in runs} - {run.id for run in runs if run.open}):
        parts = storage.join(workspace.run(run_id), LISTING_PARTS)
        if any(run.id == run_id and run.outcome for run in runs) or _written(parts) < cutoff:
            removals.append(remove("listing", parts))
    # The prepare step deletes a run's work units, unless the run ends before it.
    units = (storage.join(workspace.run(run.id), UNITS) for run in runs if run.unprepared)
    removals += [remove("work units", folder) for folder in units]
    if undecided := [run.id for run in runs if run.open and not run.key]:
        progress.warn(
            f"run {undecided[0]} has not chosen its dataset yet, so datasets and models stay. "
            "Clean again when it has, or an hour after it was stopped."
        )
        return [removal for removal in removals if removal.bytes]

    needed_keys = open_keys | {storage.name(item.model) for item in (*versions, last) if item}
    needed_keys |= {run.key for run in runs if run.outcome == "promoted" or run.awaited}
    unregistered = {run.key: run.outcome for run in runs if run.outcome in ("rejected", "trial", "replaced")}
    for key in sorted(unregistered.keys() - needed_keys):
        kind = f"{unregistered[key]} model"
        removals.append(remove(kind, workspace.model(key), model_folder.MARKER))

    first_kept = 0 if keep is None else len(versions) - keep
    kept = [version for place, version in enumerate(versions) if version.default or place >= first_kept]
    kept_keys = {storage.name(version.model) for version in kept}
    datasets = {run.dataset for run in runs if run.open or run.awaited or run.key in kept_keys}
    datasets |= {
        storage.name(item.dataset) for item in (*(version.lineage for version in kept), last) if item
    }
    datasets |= {run.unlabelled for run in runs if run.open}  # only a training reads them
    locations = {storage.join(workspace.datasets, name) for name in datasets if name}
    answered = set(storage.list_folders(cache_folder(workspace)))
    for location, size in delete_datasets(workspace, locations, dry_run, started, confirm):
        removals.append(Removal("dataset", location, size))
        answers = storage.join(cache_folder(workspace), storage.name(location))
        if storage.name(location) in answered:
            removals.append(remove("answers", answers))
    current_keys = kept_keys | open_keys | {run.key for run in runs if run.awaited}
    current_keys |= {storage.name(last.model)} if last else set()
    for folder in _idle_embeddings(workspace, current_keys, cutoff):
        removals.append(remove("embeddings", folder))
    # A call that lacks its data frame writes it again. Recent ones stay, since other models share them.
    frames = storage.join(storage.parent(workspace.location), FRAMES)
    for entry in [] if open_keys else list(storage.list_files(frames)):
        if entry.modified < cutoff:
            removals.append(Removal("data frame", storage.join(frames, entry.path), entry.size))
            if not dry_run:
                confirm()
                storage.delete(removals[-1].location)
    return [removal for removal in removals if removal.bytes]


def _idle_embeddings(workspace: Workspace, keys: set[str], cutoff: float) -> list[str]:
    """The embeddings that none of these models uses. Recent ones stay too, since `shardline audit` leaves no model."""
    try:
        models = [model_folder.ModelFolder.open(workspace.model(key)) for key in keys]
        used = {space.folder(workspace.embeddings) for space in map(EmbeddingSpec.of_model, models) if space}
        used |= {features_folder(model, workspace.embeddings) for model in models}
    except InputError:  # an unfinished or damaged model may use any
        return []
    stored = (storage.join(workspace.embeddings, name) for name in storage.list_folders(workspace.embeddings))
    return [folder for folder in stored if folder not in used and _written(folder) < cutoff]


def _refuse_missing_versions(workspace: Workspace, runs: list[_Run], versions: list[Version]) -> None:
    """Refuses a registry that lacks the runs' versions. With it, all that those versions need would look unused."""
    keys = {version.version: storage.name(version.model) for version in versions}
    missing = {
        run.version
        for run in runs
        if run.version
        and (run.version not in keys or (run.outcome == "promoted" and keys[run.version] != run.key))
    }
    if missing:
        raise InputError(
            f"Nothing was removed: the runs in {workspace.location} name versions that this registry lacks "
            f"({', '.join(map(str, sorted(missing)))}). For runs on Vertex AI, leave out --out and configure "
            "the project and region that they ran in. If you deleted those versions, add --versions-deleted: "
            "their datasets may then go, and their models stay."
        )


def _inspect(workspace: Workspace, run_id: str, cutoff: float) -> _Run:
    folder = workspace.run(run_id)
    if record := RunRecord.find(storage.join(folder, RECORD)):
        recent = datetime.fromisoformat(record.finished).timestamp() >= cutoff
        return _Run(
            run_id,
            storage.name(record.model),
            storage.name(record.dataset),
            open=recent and not record.settled,  # it awaits its comparison
            outcome=record.outcome,
            awaited=recent and record.is_trial,
            version=record.version,
        )
    running, lately = run_lock.is_running(folder), time.time() - QUIET_SECONDS
    ended = run_lock.has_ended(folder) or find_failure(folder) is not None
    try:
        job = Job.load(storage.join(folder, JOB))
    except FileNotFoundError:
        # Its prepare step takes the lock and makes again whatever is missing, so it is not waited for long.
        last_write = _written(folder)
        is_open = not ended and (running or last_write >= lately)
        return _Run(run_id, open=is_open, unprepared=not is_open and (ended or last_write < cutoff))
    written = max(map(_written, (folder, workspace.checkpoints(job.key), workspace.model(job.key))))
    is_open = running or written >= (cutoff if ended else min(cutoff, lately))
    keeps = trainer_for(job.settings).is_users_loop
    return _Run(
        run_id,
        job.key,
        storage.name(job.data),
        open=is_open,
        keeps_checkpoints=keeps,
        unlabelled=storage.name(job.unlabelled),
    )


def _other_model(workspace: Workspace, run: _Run, last: RunRecord | None) -> _Run | None:
    """What else a run refers to, if its pipeline had it judge a model or a dataset other than its job's."""
    folder = workspace.run(run.id)
    try:
        job = Job.find(storage.join(folder, JOB)) if run.outcome else None
    except CorruptDataError:  # a model that no run is known to have made is never removed
        return None
    if job:
        # The next run takes the last one's trained model in place of training again.
        awaited = run.awaited or (last is not None and last.run_id == run.id)
        outcome = "promoted" if run.outcome == "promoted" else "replaced"  # a version's source stays with it
        other = _Run(run.id, job.key, storage.name(job.data), run.open, outcome, awaited)
    elif run.open and (judged := Evaluation.find(storage.join(folder, EVALUATION))):
        other = _Run(run.id, storage.name(judged.model), storage.name(judged.dataset), open=True)
    else:
        return None
    if other.key == run.key:
        return None if other.dataset == run.dataset else other._replace(outcome="")
    return other


def _written(folder: str) -> float:
    return max((entry.modified for entry in storage.list_files(folder)), default=0.0)
