"""What each KFP declaration calls. Compiled templates hold this module's name as text.

Artifacts point at folders that the workspace already has. KFP reads a named tuple's outputs by name.
"""

import contextlib
from collections import namedtuple
from typing import TYPE_CHECKING, Any

from kfp import dsl

from components.parameters import STEPS_VERSION
from components.platforms.platform import platform_of_run
from components.records import lease
from components.records.deployed import deploys
from components.records.run_plan import RunPlan
from components.records.run_record import Evaluation, RunRecord
from components.records.workers import CONVERT, record_end
from components.run.runtime import one_message, running, start_run, using_workspace
from trainer import storage
from trainer.data.dataset import SPLITS, Dataset
from trainer.data.unlabelled import with_unlabelled
from trainer.errors import InputError
from trainer.host import progress
from trainer.trainers.trainer import trainer_for
from trainer.workspace import EVALUATION, RECORD, UNITS

if TYPE_CHECKING:
    from components.run.artifacts import Subject


def plan(steps_version: int, **arguments: Any) -> Any:
    with one_message():
        if steps_version != STEPS_VERSION:
            age = "older" if steps_version > STEPS_VERSION else "newer"
            raise InputError(f"The image is {age} than this template. Run `shardline publish`.")
    changed, run, cpu, memory, count = start_run(**arguments)
    # Text, since numbers in a list arrive as 1.0. Never empty, since Vertex may take that for no value.
    workers = [str(worker) for worker in range(count or 1)]
    return _outputs(Output=changed, run=run, cpu=cpu, memory=memory, has_workers=count > 0, workers=workers)


def convert(run: str, worker: str) -> None:
    from components.datasets.work_units import convert_units

    with using_workspace(run, CONVERT, int(worker)) as run_plan:
        progress.report_as_part("Converting images", int(worker), run_plan.workers)
        settings = platform_of_run(run_plan).worker_settings(run_plan)
        record_end(run, int(worker), convert_units(run_plan.file(UNITS), int(worker), settings))


def prepare(run: str, data_report: dsl.HTML, dataset: dsl.Dataset) -> Any:
    from components.run.prepare import prepare_run

    with using_workspace(run, "prepare") as run_plan:
        job_inputs, report = prepare_run(run_plan)
        platform_of_run(run_plan).give_page(data_report, report)
        job = run_plan.job()
        dataset.metadata["fingerprint"] = job.data_fingerprint
        if trainer_for(job.settings).uses_dataset:
            prepared = Dataset.open(job.data)
            dataset.metadata |= {f"{split}_images": prepared.count(split) for split in SPLITS}
            dataset.metadata |= {
                "container_format": "TFRecord",
                "fingerprint": prepared.manifest.fingerprint,
                "classes": len(prepared.classes),
            }
        platform_of_run(run_plan).give_folder(dataset, job.data)
    return _outputs(**job_inputs)


def train(run: str) -> str:
    with running(run, "train") as run_plan:
        job = run_plan.job()
        size = run_plan.data_bytes
        if trainer_for(job.settings).uses_dataset:
            size = with_unlabelled(Dataset.open(job.data), job.unlabelled).size
        return platform_of_run(run_plan).train(job, size)


def weigh(run: str) -> Any:
    from components.run.evaluate_own import memory_needed

    with running(run, "weigh") as run_plan:
        is_judged = trainer_for(run_plan.settings).is_judged
        needed = memory_needed(run_plan) if is_judged else 0
        cpu, memory = platform_of_run(run_plan).step_resources(0, 0, needed)
    return _outputs(Output=is_judged, run=run, cpu=cpu, memory=memory)


def evaluate(
    run: str,
    dataset: dsl.Dataset | None,
    model: dsl.Model,
    metrics: dsl.Metrics,
    confusion: dsl.ClassificationMetrics,
    report: dsl.HTML,
    given_model: dsl.Model | None = None,
) -> None:
    from components.run import artifacts

    with using_workspace(run, "evaluate") as run_plan:
        subject = artifacts.subject_of(run_plan, given_model, dataset)
        with _turn_for(run_plan, subject):
            record = RunRecord.find(run_plan.file(RECORD))
            if record and not subject.is_of(record):
                raise InputError(
                    "This run has already registered another model, and a run has one result. Let register "
                    "follow every evaluate step, with .after(...)."
                )
            page = _evaluate(run_plan, subject, metrics, confusion)
            platform_of_run(run_plan).give_page(report, storage.read_bytes(page))
        model.metadata |= {"dataset": storage.name(subject.dataset), "origin": subject.origin}
        _point_at(model, subject.model, run_plan)


def register(run: str, model: dsl.Model | None, objection: str) -> str:
    """No model is registered without the gate, so one that the run's last evaluation is not about gets its own."""
    from components.run import artifacts
    from components.run.register import register_run

    with contextlib.ExitStack() as turn:
        with using_workspace(run, "evaluate") as run_plan:
            if model is not None and not storage.exists(run_plan.file(RECORD)):
                subject = artifacts.subject_to_register(run_plan, model)
                turn.enter_context(_turn_for(run_plan, subject))
                last = Evaluation.find(run_plan.file(EVALUATION))
                if last is None or not subject.is_of(last):
                    _evaluate(run_plan, subject, dsl.Metrics(), dsl.ClassificationMetrics())
        with running(run, "register") as run_plan:
            return register_run(run_plan, objection).outcome


def _evaluate(run_plan: RunPlan, subject: "Subject", metrics: Any, confusion: Any) -> str:
    if trainer_for(run_plan.settings).uses_dataset:
        from components.run.evaluate import evaluate_run

        return evaluate_run(run_plan, metrics, confusion, *subject)
    from components.run.evaluate_own import evaluate_own

    return evaluate_own(run_plan, metrics)


def _turn_for(run_plan: RunPlan, subject: "Subject") -> contextlib.AbstractContextManager[object]:
    """A run keeps one evaluation, so steps that a pipeline starts side by side take turns."""
    holder = f"the evaluation of {storage.name(subject.model)} on {storage.name(subject.dataset)}"
    return lease.held_at(run_plan.file("lease.json"), holder, "run")


def result(run: str, model: dsl.Model) -> Any:
    from components.run.result import run_result

    with running(run, "result") as run_plan:
        platform, ending = platform_of_run(run_plan), run_result(run)
        version = ending.get("version") or 0
        model.metadata["version"] = version
        if version:
            model.metadata |= platform.version_metadata(run_plan.settings.model_name, version)
        if folder := ending.get("champion_model", ending["model"]):  # a loop with no scorer has no champion
            _point_at(model, folder, run_plan)
    will_deploy = bool(version) and platform.can_deploy and deploys(run_plan.settings)
    return _outputs(outcome=ending["outcome"], version=version, Output=will_deploy)


def deploy(run: str) -> str:
    with running(run, "deploy") as run_plan:
        return platform_of_run(run_plan).deploy(run_plan) if deploys(run_plan.settings) else ""


def _point_at(model: dsl.Model, folder: str, run_plan: RunPlan) -> None:
    model.metadata |= {"framework": "PyTorch", "payload_format": "safetensors", "key": storage.name(folder)}
    platform_of_run(run_plan).give_folder(model, folder)


def _outputs(**values: Any) -> Any:
    return namedtuple("Outputs", values)(**values)
