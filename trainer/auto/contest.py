"""Trains the lineup's candidates in turn, and exports the best.

Each has checkpoints and a model folder of its own under the job's checkpoints, so a resume skips the finished ones.
"""

import functools

import safetensors.torch

from trainer import storage
from trainer.auto import choice, frozen, near_copies
from trainer.data.dataset import Dataset
from trainer.session import Session
from trainer.training import loop
from trainer.workspace import Workspace, model_folder
from trainer.workspace.embeddings import SPACE
from trainer.workspace.job import Job
from trainer.workspace.lineup import Candidate
from trainer.workspace.model_folder import ModelFolder, TrainingSummary, Tried

# These describe the whole job, and not the candidate that won.
OF_THE_JOB = {"device", "world_size", "restarts", "hours", "gpu_hours"}


def train(session: Session) -> None:
    job = session.job
    measure = Dataset.open(job.data).task.measure
    tried: list[Tried] = []
    finished: dict[str, ModelFolder] = {}
    leader, count = None, 0
    for candidate in job.lineup:
        if leader and choice.is_unbeatable(leader, count):
            note = f"Not tried: {leader.name} makes too few mistakes for validation to show a better model."
            tried.append(_skipped(candidate, note))
            continue
        own = job_of(job, candidate)
        # Rank 0 decides, so that no rank trains alone.
        if not session.sum(session.rank == 0 and model_folder.is_complete(own.model))[0]:
            session.say(f"Trying {candidate}")
            try:
                _train_one(session, own, candidate, leader)
            except loop.LossDiverged:
                if leader is None:
                    raise
                tried.append(_skipped(candidate, "Dropped: its training diverged."))
                continue
        finished[candidate.name] = ModelFolder.open(own.model)
        tried.append(_result(candidate, finished[candidate.name].completion.training))
        count = finished[candidate.name].completion.training.epochs[0].validation_count
        session.say(f"Finished {candidate.name}{_figures(tried[-1], measure)}")
        leader = choice.leader_of([item for item in tried if item.name in finished], count)
    assert leader is not None
    leader.chosen = True
    session.say(f"Chose {leader.name}")
    _export(session, finished, leader, tried)


def job_of(job: Job, candidate: Candidate) -> Job:
    """An ordinary job for one candidate, whose workspace is the contest's checkpoints."""
    changes: dict[str, object] = {"model": candidate.model, "image_size": candidate.image_size}
    changes |= {"epochs": candidate.epochs or 1}
    weights = storage.join(Workspace(job.output).inputs, candidate.weights)
    if candidate.kind == "backbone":
        weights = storage.join(job_of(job, job.lineup[0]).model, model_folder.WEIGHTS)
    return job.model_copy(
        update={
            "settings": job.settings.model_copy(update=changes),
            "output": job.checkpoints,
            "key": candidate.kind,
            "weights": weights,
            "licence": candidate.licence,
            "from_linear_head": candidate.kind == "backbone",
            "champion": "",
            "lineup": [],
            "backbone": None,
        }
    )


def _train_one(session: Session, own: Job, candidate: Candidate, leader: Tried | None) -> None:
    with session.part(own, logs=storage.join(session.logs, candidate.kind)) as part:
        if candidate.kind == "linear":
            frozen.train(part, session.job)
        else:
            give_up = (
                functools.partial(choice.is_hopeless, planned=candidate.epochs, leader=leader)
                if leader
                else None
            )
            loop.train(part, give_up, near_copies.stored(session.job))


def _result(candidate: Candidate, summary: TrainingSummary) -> Tried:
    stopped = 0 < len(summary.epochs) < candidate.epochs
    return Tried(
        name=candidate.name,
        model=candidate.model,
        image_size=candidate.image_size,
        epochs=len(summary.epochs) if candidate.epochs else 0,
        validation_accuracy=summary.epochs[summary.best_epoch - 1].validation_accuracy,
        cross_validated_accuracy=summary.cross_validated_accuracy,
        note=f"Stopped after epoch {len(summary.epochs)} of {candidate.epochs}." if stopped else "",
    )


def _skipped(candidate: Candidate, note: str) -> Tried:
    return Tried(name=candidate.name, model=candidate.model, image_size=candidate.image_size, note=note)


def _figures(tried: Tried, measure: str) -> str:
    figures = {
        f"validation {measure}": tried.validation_accuracy,
        "cross-validated": tried.cross_validated_accuracy,
    }
    return "".join(f", {name} {figure:.3f}" for name, figure in figures.items() if figure is not None)


def _export(session: Session, finished: dict[str, ModelFolder], winner: Tried, tried: list[Tried]) -> None:
    folder = finished[winner.name]
    summary = {name: value for name, value in folder.completion.training if name not in OF_THE_JOB}
    cheapest = next(iter(finished.values()))
    first = cheapest.completion.training
    summary |= {
        "candidates": tried,
        "lineup": session.job.lineup,
        "embedded": first.embedded,
        "learning_curve": first.learning_curve,
    }
    files = {name: folder.read(name) for name in folder.completion.sha256} if session.rank == 0 else {}
    # The evaluate step audits the data with those embeddings.
    if files and SPACE in cheapest.completion.sha256:
        files[SPACE] = cheapest.read(SPACE)
    weights = safetensors.torch.load(files.pop(model_folder.WEIGHTS)) if files else {}
    session.export(weights, files, **summary)
