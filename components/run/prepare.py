"""The prepare step: the dataset, then the training job that goes with it."""

import itertools
from typing import Any

from components import hardware
from components.datasets.convert import PASSING_FAULTS
from components.datasets.listing import Listing
from components.datasets.prepare import prepare
from components.datasets.unlabelled import prepare_unlabelled
from components.evaluation import gate
from components.jobs import auto_job
from components.jobs.training_job import machines_of, new_job, training_key, try_on_cpu, with_starting_weights
from components.platforms.platform import platform_of_run
from components.records import trials
from components.records.champion import shares_recipe
from components.records.registry import Version
from components.records.run_plan import Preparation, RunPlan
from components.records.run_record import last_finished
from trainer import storage
from trainer.data.dataset import Dataset
from trainer.host import progress
from trainer.networks import user_code
from trainer.settings import Settings, digest
from trainer.trainers.trainer import trainer_for
from trainer.workspace import JOB, LISTING, PREPARATION, UNITS, UNLABELLED_LISTING, model_folder
from trainer.workspace.job import Job

# An epoch needs some 25 steps to learn in, and with under 32 images a step a device mostly waits for the others.
IMAGES_FOR_A_DEVICE = 25 * 32
MOST_UNREAD = 100


def draft_job(plan: RunPlan, data: str) -> Job:
    """The training job before it has a dataset version or starting weights. For a custom loop it is complete."""
    code, fingerprint = plan.training_code, plan.data_fingerprint
    key = training_key(plan.settings, fingerprint, code, plan.force_token, code=plan.code)
    checked = plan.records_fingerprint or fingerprint
    return new_job(
        plan.settings, data, plan.workspace, plan.run_id, fingerprint=checked, code=plan.code, key=key
    )


def prepare_run(plan: RunPlan) -> tuple[dict[str, Any], bytes]:
    """The inputs of the training task, and the data report."""
    settings = plan.settings
    if not trainer_for(settings).uses_dataset:
        # A mistyped name or a missing import shows here, before the machines are rented.
        for function in (settings.entry_point, settings.scorer, settings.predictor):
            if function != "none":
                user_code.load_function(function, storage.read_bytes(plan.code) if plan.code else None)
        report = f"<p>The loop reads its files as they are: {plan.data_count:,} of them."
        return _settle(plan, draft_job(plan, plan.data), plan.data_bytes, Preparation()), report.encode()
    prepared = prepare(Listing.load(plan.file(LISTING)), settings, plan.workspace, plan.corrections())
    if plan.workers:
        storage.delete_folder(plan.file(UNITS))
    dataset = prepared.dataset
    trials.refuse_unscorable(dataset, settings)
    warnings = list(prepared.warnings)

    unlabelled, rejected, size = "", prepared.rejected, dataset.size
    if settings.unlabelled != "none":
        added = prepare_unlabelled(Listing.load(plan.file(UNLABELLED_LISTING)), settings, dataset)
        unlabelled, rejected, size = added.location, rejected + added.rejected, size + added.size
        warnings += added.warnings

    def warn(text: str) -> None:
        progress.warn(text)
        warnings.append(text)

    if too_small := gate.small_test_split(dataset.count("test"), settings):
        warn(too_small)
    if spare := spare_hardware(settings, dataset.count("train")):
        warn(spare)

    platform = platform_of_run(plan)
    champion = platform.open_registry(plan.workspace).champion()
    job = draft_job(plan, dataset.location)
    job.unlabelled, job.costs = unlabelled, plan.costs
    if finished := _finished_model(plan, dataset, unlabelled, champion):
        job.key = storage.name(finished)
    else:
        # The plan step has warned of a damaged champion, which only force=true gets past.
        start = champion.model if settings.warm_start and champion else None
        start = None if start and model_folder.damage(start) else start
        job = with_starting_weights(
            job,
            dataset,
            start,
            plan.training_code,
            plan.force_token,
            rented=platform.rents,
            replica_cpus=platform.replica_cpus,
            warn=warn,
        )
        while model_folder.is_complete(job.model) and (fault := model_folder.damage(job.model)):
            progress.warn(f"Training again, because {fault}.")
            job.key = digest(job.key, "again")
        try_on_cpu(job, dataset, device_count(settings))
    unread = [reject.path for reject in rejected if reject.reason in PASSING_FAULTS]
    preparation = Preparation(
        warnings=warnings,
        unread=unread[:MOST_UNREAD],
        new_labels=prepared.new_labels.images,
        untested_classes=list(prepared.new_labels.classes),
    )
    return _settle(plan, job, size, preparation), storage.read_bytes(prepared.report)


def _finished_model(plan: RunPlan, dataset: Dataset, unlabelled: str, champion: Version | None) -> str | None:
    """A finished model with this run's images and recipe: the last run's, the champion's or a trial's.

    Its key cannot be computed again, because it depends on the champion or the force token of that time.
    """
    if plan.settings.force:
        return None
    judged = (last_finished(plan.workspace), champion.lineage if champion else None)
    for earlier in filter(None, itertools.chain(judged, trials.reusable(plan))):
        # The job says what the run trained. Its record may be about a model that the pipeline gave it.
        job = Job.find(storage.join(plan.workspace.run(earlier.run_id), JOB))
        if (
            job
            and storage.name(job.data) == dataset.manifest.fingerprint
            and storage.name(job.unlabelled) == storage.name(unlabelled)
            and shares_recipe(plan, earlier.run_id)
            and not model_folder.damage(model := plan.workspace.model(job.key))
            and has_searched_enough(plan, model_folder.ModelFolder.open(model).completion.training, dataset)
        ):
            return model
    return None


def has_searched_enough(plan: RunPlan, training: model_folder.TrainingSummary, dataset: Dataset) -> bool:
    platform = platform_of_run(plan)
    machines = machines_of(platform.rents, platform.replica_cpus)
    return auto_job.has_searched_enough(training.lineup, plan.settings, dataset, plan.workspace, machines)


def device_count(settings: Settings) -> int:
    processes = settings.processes_per_replica
    return settings.replicas * (hardware.machine_for(settings).devices if processes == "auto" else processes)


def spare_hardware(settings: Settings, images: int) -> str:
    """A warning if there are over twice the accelerators that `images` training images can keep busy, or ""."""
    machine, devices = hardware.machine_for(settings), device_count(settings)
    enough = max(1, images // IMAGES_FOR_A_DEVICE)
    if machine.accelerator == "cpu" or devices <= 2 * enough:
        return ""
    remedy = "fewer replicas" if settings.replicas > 1 else "smaller hardware"
    if settings.replicas > 1 and devices > enough * settings.replicas:
        remedy += " and smaller hardware"
    if machine.is_workstation:
        remedy = "CUDA_VISIBLE_DEVICES to name fewer"
    return (
        f"{devices} {machine.accelerator.upper()}s are far more than {images:,} training images can use: "
        f"{enough} would be about as fast. Use {remedy}."
    )


def _idle_if_finished(job: Job) -> Job:
    """A loop's job still starts when its model is only judged again. It ends at once, so it gets one small machine."""
    if not trainer_for(job.settings).is_users_loop or not model_folder.is_complete(job.model):
        return job
    small = {"hardware": "cpu", "replicas": 1, "strategy": "standard", "processes_per_replica": "auto"}
    return job.model_copy(update={"settings": job.settings.model_copy(update=small), "accelerator": "cpu"})


def _settle(plan: RunPlan, job: Job, data_bytes: int, preparation: Preparation) -> dict[str, Any]:
    inputs, faults = platform_of_run(plan).job_inputs(_idle_if_finished(job), data_bytes, plan.run_id)
    for fault in faults:
        progress.warn(fault)
    preparation.warnings += faults
    preparation.save(plan.file(PREPARATION))
    job.save(plan.file(JOB))
    return inputs
