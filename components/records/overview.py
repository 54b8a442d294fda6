"""Summarises each run of a workspace from the files in its folder, however far it got."""

import contextlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from datetime import datetime, timezone

from components.records import liveness
from components.records.run_plan import RunPlan
from components.records.run_record import Evaluation, find_record
from components.records.workers import find_any_crash
from trainer import storage
from trainer.errors import InputError, PermanentError, did_you_mean
from trainer.export.footprint import Footprint
from trainer.host.parallel import bounded_map
from trainer.settings import digest
from trainer.tasks.metrics import Metrics
from trainer.trainers.trainer import trainer_for
from trainer.workspace import EVALUATION, JOB, PLAN, Workspace
from trainer.workspace.failure import find_crash, find_failure
from trainer.workspace.job import Job
from trainer.workspace.model_folder import MARKER, Completion, TrainingSummary
from trainer.workspace.usage import read_usage

LAST = "last"
WITHOUT_RESULT = ("unfinished", "stopped")


@dataclass
class Overview:
    run_id: str
    outcome: str = "unfinished"  # or a record's, or trained (without a gate), failed, stopped or unreadable
    started: str | None = None
    finished: str | None = None
    training_seconds: float = 0.0
    plan: RunPlan | None = None
    key: str = ""  # the training key of a run that has a job and no record
    version: int | None = None
    dataset: str | None = None
    model: str | None = None
    report: str | None = None
    metrics: Metrics | None = None
    validation: Metrics | None = None
    training: TrainingSummary | None = None
    footprint: Footprint | None = None
    reasons: list[str] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)


def overviews(workspace: Workspace) -> list[Overview]:
    """Returns them all, oldest first."""
    run_ids = storage.list_folders(storage.join(workspace.location, "runs"))
    found = bounded_map(lambda run_id: _overview(workspace, run_id), run_ids, threads=16)
    runs = sorted(found, key=lambda run: (run.started or "", run.run_id))
    _settle_unjudged(runs, workspace)
    return runs


def named(name: str, runs: Sequence[Overview], workspace: Workspace) -> Overview:
    """Finds a run by its id, by an ending that no other id has, or by "last"."""
    found = [run for run in runs if run.run_id == name] or (
        runs[-1:] if name == LAST else [run for run in runs if name and run.run_id.endswith(name)]
    )
    if len(found) > 1:
        raise InputError(f"{len(found)} runs end in {name!r}. Give a whole id, such as {found[-1].run_id}.")
    if not found:
        hint = did_you_mean(name, [run.run_id for run in runs])
        raise InputError(f"{workspace.location} has no run {name!r}.{hint} `shardline runs list` lists them.")
    return found[0]


def _overview(workspace: Workspace, run_id: str) -> Overview:
    run, folder = Overview(run_id), workspace.run(run_id)
    with _isolating_errors(run):
        if plan := RunPlan.find(storage.join(folder, PLAN)):
            run.plan, run.started, run.warnings = plan, plan.started, plan.warnings
        run.training_seconds = read_usage(folder).seconds
        if record := find_record(workspace, run_id):
            for name in vars(run).keys() & type(record).model_fields.keys():
                setattr(run, name, getattr(record, name))
            run.footprint = record.footprint
            if plan and plan.settings.endpoint != "none":
                if failure := find_failure(folder):
                    run.warnings = [*run.warnings, f"Deploying failed: {failure.message}"]
                elif crash := find_crash(folder):
                    run.warnings = [*run.warnings, f"Deploying has not finished: {_last_line(crash)}"]
        else:
            _without_record(run, workspace)
    was_cut_short = run.outcome in ("failed", "stopped")
    if run.started is None or was_cut_short:
        times = sorted(_moment(entry.modified) for entry in storage.list_files(folder))
        run.started = run.started or next(iter(times), None)
        if was_cut_short:
            run.finished = next(reversed(times), None)
    return run


def _without_record(run: Overview, workspace: Workspace) -> None:
    folder = workspace.run(run.run_id)
    if evaluation := Evaluation.find(storage.join(folder, EVALUATION)):
        run.dataset, run.model, run.report = evaluation.dataset, evaluation.model, evaluation.report
        run.training, run.warnings, run.footprint = (
            evaluation.training,
            evaluation.warnings,
            evaluation.footprint,
        )
        setattr(run, "validation" if evaluation.is_trial else "metrics", evaluation.metrics)
    elif job := Job.find(storage.join(folder, JOB)):
        run.dataset, run.key = job.data, job.key
    if failure := find_failure(folder):
        run.outcome, run.reasons = "failed", [failure.message]
    elif crash := find_any_crash(folder):
        run.outcome = "failed" if liveness.has_ended(folder) else "unfinished"  # a retry may be left
        run.reasons = [_last_line(crash)]
    elif liveness.has_ended(folder):
        run.outcome = "stopped"
        run.reasons = ["It was stopped. The same command continues from the last checkpoint."]


def _settle_unjudged(runs: list[Overview], workspace: Workspace) -> None:
    """Sets the outcomes of `shardline train` and of custom loops without a scorer, which leave no record.

    The last run to start on a model is the one that finished it.
    """
    loops = [(run, run.plan) for run in runs if run.plan and not trainer_for(run.plan.settings).uses_dataset]
    unjudged = {run.run_id for run, plan in loops if not trainer_for(plan.settings).is_judged}
    trainings = (run for run in runs if run.key and (run.plan is None or run.run_id in unjudged))
    for key, run in {run.key: run for run in trainings}.items():
        location = storage.join(workspace.model(key), MARKER)
        if run.outcome in WITHOUT_RESULT and (marker := storage.stat(location)):
            with _isolating_errors(run):
                run.training = Completion.load(location).training
                run.outcome, run.finished, run.reasons = "trained", _moment(marker.modified), []
                run.model = workspace.model(key)
    trained: dict[str, Overview] = {}
    for run, plan in loops:
        code = plan.training_code or plan.code_version, storage.name(plan.code)
        work = digest(plan.data_fingerprint, plan.settings.of_groups("training"), code, plan.force_token)
        if run.outcome in ("trained", "promoted", "rejected"):
            trained[work] = run
        elif (
            run.run_id in unjudged
            and run.outcome in WITHOUT_RESULT
            and not run.key
            and (earlier := trained.get(work))
        ):
            run.outcome, run.finished = "unchanged", run.started
            run.model, run.training = earlier.model, earlier.training
            run.reasons = [f"Data, settings and code are those of run {earlier.run_id}."]


@contextlib.contextmanager
def _isolating_errors(run: Overview) -> Iterator[None]:
    """Marks a run as unreadable if one of its files is damaged or too new, so that the other runs are still listed."""
    try:
        yield
    except PermanentError as error:
        run.outcome, run.reasons = "unreadable", [str(error)]


def _last_line(text: str) -> str:
    return text.strip().rpartition("\n")[2]


def _moment(seconds: float) -> str:
    return datetime.fromtimestamp(seconds, timezone.utc).isoformat(timespec="microseconds")
