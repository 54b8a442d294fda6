"""The prepare step: the dataset, then the training job that goes with it."""

from typing import Any

from components import hardware, job_spec
from components.data.listing import Listing
from components.data.prepare import prepare
from components.plan import LISTING
from components.registry import open_registry
from components.run_plan import RunPlan
from components.training_job import training_key, try_on_cpu, with_starting_weights
from trainer import storage, user_code
from trainer.job import Job
from trainer.settings import Settings


def draft_job(plan: RunPlan, data: str) -> Job:
    """With the key of a job that has no dataset version and no starting weights, as a custom loop's."""
    return Job(
        settings=plan.settings,
        data=data,
        data_fingerprint=plan.data_fingerprint,
        output=plan.workspace.location,
        run=plan.folder,
        key=training_key(
            plan.settings, plan.data_fingerprint, plan.code_version, plan.force_token, code=plan.code
        ),
        accelerator=hardware.machine_for(plan.settings).accelerator,
        code=plan.code,
    )


def prepare_run(plan: RunPlan) -> tuple[dict[str, Any], bytes]:
    """The inputs of CustomTrainingJobOp, and the data report."""
    settings = plan.settings
    if settings.entry_point != "none":
        return _prepare_custom_loop(
            plan
        ), f"<p>{plan.data_count:,} TFRecord files, read as they are.".encode()
    prepared = prepare(Listing.load(plan.file(LISTING)), settings, plan.workspace)
    dataset = prepared.dataset
    champion = (
        open_registry(plan.workspace, plan.project, plan.region).champion() if settings.warm_start else None
    )
    job = with_starting_weights(
        draft_job(plan, dataset.location),
        dataset,
        champion.model if champion else None,
        plan.code_version,
        plan.force_token,
    )
    try_on_cpu(job, dataset, device_count(job.settings))
    return _settle(plan, job, dataset.size), storage.read_bytes(prepared.report)


def _prepare_custom_loop(plan: RunPlan) -> dict[str, Any]:
    # A mistyped name or a missing import shows here, before the machines are rented.
    user_code.load_function(plan.settings.entry_point, storage.read_bytes(plan.code) if plan.code else None)
    return _settle(plan, draft_job(plan, plan.data), plan.data_bytes)


def device_count(settings: Settings) -> int:
    processes = settings.processes_per_replica
    return settings.replicas * (hardware.machine_for(settings).devices if processes == "auto" else processes)


def _settle(plan: RunPlan, job: Job, data_bytes: int) -> dict[str, Any]:
    storage.write_bytes(plan.file("job.json"), job.model_dump_json(indent=1).encode())
    return job_spec.job_inputs(job, plan.deployment, data_bytes, plan.run_id)
