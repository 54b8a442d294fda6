"""Decides whether a command may run the code of a model folder that was named by its path.

A sender controls every file in and around a folder, but not where it is put or who owns it there. So the evidence
is a job record that belongs to this user, and that names the place where the workspace now lies.
"""

import contextlib
import os
from collections.abc import Iterator
from pathlib import Path

from trainer import storage
from trainer.errors import InputError
from trainer.own_model import PREDICTOR, is_own, predictor_of
from trainer.settings import digest
from trainer.workspace import JOB, Workspace
from trainer.workspace.job import Job
from trainer.workspace.model_folder import CODE, CONFIG, ModelFolder


def has_own_code(model: str) -> bool:
    """Whether loading the model runs code from its folder. Any other architecture is one that timm builds."""
    return ":" in _loaded_by(ModelFolder.open(model))


def _loaded_by(folder: ModelFolder) -> str:
    return predictor_of(folder) if is_own(folder) else folder.config().architecture


def refuse_foreign_code(model: str, *, may_use_export: bool, out: str = "", project_root: str = "") -> None:
    """`out` is a folder that the user names as their own, so a workspace in it may have been moved there."""
    folder = ModelFolder.open(model)
    places = {folder.location, _real(folder.location)}
    if any(_was_trained_at(place, folder, out, project_root) for place in places):
        return
    from trainer.prediction.engine import serves_by_export  # only now, so that training does not import it

    if is_own(folder) or not (may_use_export and serves_by_export(folder)):
        source = (
            f"from its {CODE}"
            if CODE in folder.completion.sha256
            else f"which its {PREDICTOR if is_own(folder) else CONFIG} names"
        )
        raise InputError(
            f"Loading {folder.location} would run the Python code {_loaded_by(folder)}, {source}, and no workspace "
            "of yours shows that it trained this model. If you trust whoever made it, add --trust-code "
            "(in Python, trust_code=True)."
        )


def remember_workspace(workspace: str) -> None:
    """Notes on this machine that the user trains in this bucket, whose files show no owner."""
    if storage.is_bucket(workspace):
        with contextlib.suppress(OSError):  # the user is then asked
            storage.write_bytes(_note_of(workspace), workspace.encode())


def _was_trained_at(place: str, folder: ModelFolder, out: str, project_root: str) -> bool:
    workspace = storage.parent(storage.parent(place))
    if Workspace(workspace).model(storage.name(place)) != place:
        return False
    code_hash = folder.completion.sha256.get(CODE)
    code = f"{code_hash[:16]}.zip" if code_hash else ""
    is_named = _is_root_of(out, workspace)
    if is_named and code and storage.exists(storage.join(Workspace(workspace).inputs, code)):
        return True
    for file, job in _jobs(workspace):
        is_same_code = storage.name(job.code) == code and (
            code or _loaded_by(folder) in (job.settings.model, job.settings.predictor)
        )
        if job.key == storage.name(place) and is_same_code:
            # The record's own path is not resolved: one such as /proc/self/cwd would fit anywhere.
            is_in_place = job.output == workspace
            if is_named or (
                is_in_place and (_is_root_of(project_root, workspace) or _is_mine(file, workspace))
            ):
                return True
    return False


def _jobs(workspace: str) -> Iterator[tuple[str, Job]]:
    runs = storage.join(workspace, "runs")
    for run_id in reversed(storage.list_folders(runs)):
        file = storage.join(runs, run_id, JOB)
        with contextlib.suppress(InputError, FileNotFoundError, NotADirectoryError, PermissionError):
            yield file, Job.load(file)


def _is_root_of(root: str, workspace: str) -> bool:
    """`run` keeps a workspace for each model_name in its root, and `train` uses the root itself."""
    return bool(root) and _real(storage.absolute(root)) in map(_real, (workspace, storage.parent(workspace)))


def _is_mine(file: str, workspace: str) -> bool:
    if storage.is_bucket(workspace):
        return storage.exists(_note_of(workspace))
    return os.stat(file).st_uid in (os.getuid(), 0)  # containers write as root


def _note_of(workspace: str) -> str:
    state = os.environ.get("XDG_STATE_HOME") or os.path.expanduser("~/.local/state")
    return str(Path(state, "shardline", "workspaces", digest(workspace)))


def _real(location: str) -> str:
    return location if storage.is_bucket(location) else os.path.realpath(location)
