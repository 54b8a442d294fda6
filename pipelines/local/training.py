"""`shardline train`: the training job alone, with the retries that the pipeline would give it."""

import contextlib
import json
import sys
import threading
from pathlib import Path
from typing import Any

from components.audit.vectors import known_leaks
from components.datasets.listing import scan_unlabelled
from components.datasets.originals import Originals
from components.datasets.unlabelled import prepare_unlabelled
from components.evaluation import calibrating
from components.evaluation.outputs import Outputs
from components.jobs import training_job
from components.jobs.own_data import OwnData
from components.jobs.training_version import training_version
from components.platforms.platform import TRAINING_RETRIES
from components.platforms.vertex import job_spec
from components.sources.cost_table import read_costs
from components.template_config import TemplateConfig
from pipelines.local import custom_job
from pipelines.local.runner import new_run_id, run_module
from trainer import storage
from trainer.data.dataset import Dataset
from trainer.data.groups import Sample
from trainer.data.sampling import sample_of
from trainer.errors import InputError
from trainer.host import processes, progress
from trainer.networks import user_code
from trainer.prediction.model_code import remember_workspace
from trainer.settings import Settings
from trainer.tasks.metric import ACCURACY
from trainer.tasks.metric_choice import chosen_metric
from trainer.tasks.metrics import under_own_name
from trainer.trainers.trainer import trainer_for
from trainer.workspace import JOB, Workspace, model_folder
from trainer.workspace.failure import find_failure
from trainer.workspace.job import Job


def train(data: str, out: str, settings: Settings, in_process: bool = False) -> dict[str, Any]:
    if in_process:
        if threading.current_thread() is not threading.main_thread():
            raise InputError("in_process works only in the main thread. Leave it out to train from this one.")
        settings = settings.model_copy(update={"replicas": 1, "workers": 0})
    run_id = new_run_id()
    job = job_for(data, out, settings, run_id)
    _record(job)
    finished_before = model_folder.is_complete(job.model)
    if finished_before:
        progress.say("This training has already finished. Set force=true to train again.")
    elif in_process:
        _train_here(job)
    else:
        request = {"run": job.run, "custom_job": job_spec.custom_job(job, TemplateConfig(), 0, run_id)}
        run_module(__name__, request, job.run)
    folder = model_folder.ModelFolder.open(job.model)
    measure = ACCURACY.name
    if trainer_for(settings).uses_dataset:
        _calibrate(job, folder)
        measure = Dataset.open(job.data).metric(settings, job.cost_table).name
    summary = folder.completion.training
    if finished_before:
        summary.resumed_from_step = summary.steps
    return {
        "model": job.model,
        "checkpoints": job.checkpoints,
        "logs": job.logs,
        **under_own_name(summary.model_dump(exclude={"lineup", "frozen_accuracy", "int8_fault"}), measure),
    }


def write_job(data: str, out: str, settings: Settings) -> dict[str, Any]:
    """Writes the job for replicas that something else starts, such as a TrainJob."""
    job = job_for(data, out, settings, new_run_id(), rented=True)
    file = _record(job)
    return {
        "job": file,
        "command": ["python", "-m", job_spec.TRAINER_MODULE, "--job", file],
        "model": job.model,
    }


def _record(job: Job) -> str:
    """Saves the job. The file also shows later that this workspace trained the model, whose code may then run."""
    file = storage.join(job.run, JOB)
    job.save(file)
    remember_workspace(job.output)
    return file


def _calibrate(job: Job, folder: model_folder.ModelFolder) -> None:
    """Calibrates the trained model, as the evaluate step does in a run."""
    dataset = sample_of(Dataset.open(job.data, disk_cache_gb=job.settings.disk_cache_gb))
    workspace = Workspace(job.output)
    sample = Sample.of(dataset, "validation", known_leaks(folder, dataset, workspace))
    metric = dataset.metric(job.settings, job.cost_table)
    calibration = calibrating.calibrate(Outputs(folder, Originals(dataset), workspace), sample, metric)
    if calibration and calibration.has_scores:
        threshold = calibrating.set_threshold(job.model, calibration, job.settings.target_precision)
        if shortfall := calibrating.shortfall(calibration, threshold):
            progress.say(shortfall)


def _train_here(job: Job) -> None:
    """Trains in this process, and then restores the caller's seeds, threads and imports."""
    import torch

    from trainer.launch import rank
    from trainer.prediction.own_modules import OwnModules

    settings, threads = job.settings, torch.get_num_threads()
    reference = settings.entry_point if trainer_for(settings).is_users_loop else settings.model
    gpus = range(torch.cuda.device_count() if job.accelerator == "gpu" else 0)
    try:
        with torch.random.fork_rng(gpus), OwnModules(reference) if job.code else contextlib.nullcontext():
            rank.train(job)
    except rank.Terminated:
        sys.exit(rank.TERMINATED)
    finally:
        torch.set_num_threads(threads)


def job_for(data: str, out: str, settings: Settings, run_id: str, rented: bool = False) -> Job:
    if settings.warm_start:
        raise InputError("warm_start needs a champion, so use `shardline run`; or set initial_weights=FILE.")
    workspace = Workspace(storage.absolute(out))
    storage.require_utf8("--out", workspace.location)
    storage.require_utf8("The data", storage.absolute(data))
    code = training_job.store_code(
        None if settings.code == "none" else user_code.pack(settings.code), workspace
    )
    job = training_job.new_job(settings, storage.absolute(data), workspace, run_id, code=code)
    version = training_version()
    if dataset := Dataset.open(data) if trainer_for(settings).uses_dataset else None:
        trainer_for(settings).check(settings)
        chosen_metric(dataset.task, settings, dataset.classes)
        job.costs = training_job.store_costs(read_costs(settings, dataset.classes), workspace)
        if listing := scan_unlabelled(job.data, settings, storage.parent(dataset.location)):
            job.unlabelled = prepare_unlabelled(listing, settings, dataset).location
    else:
        own = OwnData.scan(job.data, workspace.location)
        job.data_fingerprint = own.records_fingerprint or own.fingerprint

    def keyed(token: str) -> Job:
        if dataset:
            return training_job.with_starting_weights(job, dataset, None, version, token, rented=rented)
        key = training_job.training_key(settings, own.fingerprint, version, token, code=job.code)
        return job.model_copy(update={"key": key})

    if not settings.force:
        return keyed("")
    return keyed(training_job.unused_force_token(workspace, lambda token: keyed(token).key))


def main() -> None:
    request = json.loads(Path("request.json").read_text())
    for _ in range(1 + TRAINING_RETRIES):
        if custom_job.run_job(request["custom_job"]):
            return
        if find_failure(request["run"]) or processes.owner_has_gone():
            break
    sys.exit(1)


if __name__ == "__main__":
    main()
