"""The plan step: refuses what it can, freezes the listing, and says whether there is anything to do."""

import functools
import hashlib
from collections.abc import Callable
from pathlib import Path

import components
import trainer
from components.datasets.convert import conversion_key
from components.datasets.corrections import Corrections
from components.datasets.decisions import Decisions
from components.datasets.listing import Listing, scan, scan_unlabelled
from components.datasets.mapping import is_stored_wrongly
from components.datasets.new_labels import with_new_labels
from components.datasets.work_units import plan_units
from components.evaluation import slice_columns
from components.jobs.auto_job import can_fetch_backbone
from components.jobs.own_data import OwnData
from components.jobs.training_job import store_code, store_costs, training_key, unused_force_token
from components.jobs.training_version import library_versions, training_version
from components.platforms.locations import data_location, is_managed
from components.platforms.platform import Platform, platform_of, registry_of_run
from components.records import trials
from components.records.champion import inspect_champion, with_champions_task
from components.records.deployed import custom_loop_warnings
from components.records.registry import Registry
from components.records.run_plan import Preparation, RunPlan
from components.records.run_record import RunRecord, last_finished, now, record_unchanged
from components.run.prepare import has_searched_enough
from components.sources.cost_table import read_costs
from components.template_config import TemplateConfig
from trainer import storage
from trainer.data.dataset import MANIFEST, Dataset
from trainer.errors import InputError
from trainer.host import progress
from trainer.networks import user_code
from trainer.settings import Settings, digest
from trainer.storage import backend
from trainer.tasks.metric_choice import chosen_metric
from trainer.trainers.trainer import trainer_for
from trainer.workspace import (
    CORRECTIONS,
    JOB,
    LISTING,
    PLAN,
    PREPARATION,
    UNITS,
    UNLABELLED_LISTING,
    Workspace,
    model_folder,
)
from trainer.workspace.job import Job

MOST_REPEATS = 3  # a fault that outlasts these is not a passing one, and each starts the training machines


def code_version(template_config: TemplateConfig | None = None) -> str:
    """A hash of the steps, the trainer and the package that may replace it. It is recorded in the lineage."""
    checksum = hashlib.sha256(template_config.package_uri.encode() if template_config else b"")
    for package in (components, trainer):
        folder = Path(package.__path__[0])
        for file in sorted(folder.rglob("*.py")):
            checksum.update(file.relative_to(folder).as_posix().encode() + file.read_bytes())
    return checksum.hexdigest()[:16]


def survey(
    data: str,
    settings: Settings,
    platform: Platform,
    root: str = "",
    workspace: Workspace | None = None,
    registry: Callable[[], Registry | None] = lambda: None,
    is_run: bool = False,
) -> Listing | OwnData:
    """Lists the data, and makes every check that needs no pixels, the cheap ones first.

    Only a run stores anything in the `workspace`: the member lists of tars, and new labels.
    """
    platform.check_settings(settings)
    user_code.check(settings)
    trainer_for(settings).check(settings)
    if not trainer_for(settings).uses_dataset:
        refuse_managed(data)
        return OwnData.scan(data, root)
    settings = with_champions_task(settings, registry())
    datasets = workspace.datasets if workspace and is_run else ""
    listing = platform.list_images(data, settings, root, functools.partial(scan, datasets=datasets))
    listing = with_new_labels(
        listing, settings, workspace, is_run, platform.check_locations if is_run else None
    )
    listing.task.check(chosen_metric(listing.task, settings, listing.class_names), listing.header.classes)
    slice_columns.named(settings, listing)
    return listing


def refuse_managed(data: str) -> None:
    if is_managed(data):
        raise InputError(f"A custom loop reads files, and {data} is a managed dataset. Pass their folder.")


def files_named_by(settings: Settings) -> dict[str, str]:
    files = {
        name: getattr(settings, name)
        for name in ("code", "initial_weights", "corrections", "new_labels", "unlabelled", "costs")
    }
    if storage.is_absolute(settings.embedding_model):  # or else it is on the hub
        files["embedding_model"] = settings.embedding_model
    return {name: location for name, location in files.items() if location != "none"}


def plan_run(
    data: str,
    root: str,
    settings: Settings,
    template_config: TemplateConfig,
    run_id: str,
    project: str,
    region: str,
    judges_given: bool = False,
) -> tuple[RunPlan, bool]:
    """The stored plan, and whether the run has work to do. It always has if it judges what a user's task gives."""
    data = data_location(data)
    platform = platform_of(template_config, project, region)
    workspace = Workspace.of(root, settings.model_name)
    backend.someone_waits = not platform.rents
    platform.sweep(workspace, run_id)  # first, so that a run which is refused does it too
    platform.check_locations(data=data, **files_named_by(settings))
    if platform.rents:  # on this machine, the command has done it
        storage.require_conditional_writes(workspace.location)
    registry = functools.partial(platform.open_registry, workspace)
    found = survey(data, settings, platform, root, workspace, registry, is_run=True)
    listing = found if isinstance(found, Listing) else None
    unlabelled = None if listing is None else scan_unlabelled(data, settings, workspace.datasets)
    added = [] if unlabelled is None else [unlabelled]
    decisions = None if listing is None else Decisions(workspace, settings, listing)
    corrections = decisions.corrections if decisions else Corrections()
    decided = [corrections.model_dump(include={"decisions"})] if corrections.decisions else []
    packed = None if settings.code == "none" else user_code.pack(settings.code)
    costs = store_costs(read_costs(settings, listing.class_names), workspace) if listing else ""
    sliced = slice_columns.stamps(settings, listing) if listing else []
    version = training_version(template_config)
    inputs = (
        version,
        packed and hashlib.sha256(packed).hexdigest(),
        _weights_stamp(settings),
        conversion_key(settings),
        storage.name(costs),
    )
    plan = RunPlan(
        run_id=run_id,
        started=now(),
        data=data,
        source=found.source,
        root=root,
        settings=settings,
        deployment=template_config,
        project=project,
        region=region,
        code_version=code_version(template_config),
        training_code=version,
        libraries=library_versions(),
        costs=costs,
        data_fingerprint=found.fingerprint,
        data_count=found.count + sum(images.count for images in added),
        data_bytes=found.total_bytes + sum(images.total_bytes for images in added),
        signature=digest(
            found.fingerprint,
            # The decisions count, and not the file that they came from.
            settings.of_groups("data", "training", "gate") | {"corrections": "none"},
            *inputs,
            *decided,
            *sliced,
            *(images.fingerprint for images in added),
        ),
        recipe=digest(settings.of_groups("training"), *inputs),
    )
    plan.warnings = platform.announce(settings, run_id) + custom_loop_warnings(settings)
    plan.warnings += decisions.remember() if decisions else []
    plan.code = store_code(packed, plan.workspace)

    if isinstance(found, OwnData):
        changed = _plan_loop(plan, found, judges_given)
    elif changed := _plan_images(plan, found, judges_given):
        found.save(plan.file(LISTING))
        if corrections != Corrections():
            corrections.save(plan.file(CORRECTIONS))
        progress.say(found.source)
        if unlabelled is not None:
            unlabelled.save(plan.file(UNLABELLED_LISTING))
            progress.say(unlabelled.source)
    for warning in plan.warnings:
        progress.warn(warning)
    if changed:
        platform.check_admission(plan)
    if changed and listing is not None:
        most = platform.most_workers(plan.data_count, plan.data_bytes)
        plan.workers = plan_units(listing, settings, workspace.datasets, plan.file(UNITS), most)
        if plan.workers:
            progress.say(f"Converting images with {plan.workers} workers.")
    plan.save(plan.file(PLAN))
    return plan, changed


def _plan_loop(plan: RunPlan, found: OwnData, judges_given: bool) -> bool:
    """As `_plan_images`, for a custom loop."""
    settings, workspace = plan.settings, plan.workspace
    if judges_given:
        raise InputError(
            "A scorer judges only the model that its loop trains. Give evaluate the train task alone."
        )
    plan.records_fingerprint = found.records_fingerprint
    key_for = functools.partial(training_key, settings, found.fingerprint, plan.training_code, code=plan.code)
    if not trainer_for(settings).is_judged:
        plan.force_token = unused_force_token(workspace, key_for) if settings.force else ""
        return not model_folder.is_complete(workspace.model(key_for(plan.force_token)))
    registry, last = registry_of_run(plan), last_finished(workspace)
    plan.warnings += inspect_champion(registry, {}, settings)
    if settings.force:
        plan.force_token = unused_force_token(workspace, key_for)
        return True
    if last and last.signature == plan.signature:
        record_unchanged(plan, last, registry)
        return False
    # Other gate settings judge the last model again, even one that was forced.
    earlier = RunPlan.find(storage.join(workspace.run(last.run_id), PLAN)) if last else None
    if last and earlier and key_for(earlier.force_token) == storage.name(last.model):
        plan.force_token = earlier.force_token
    return True


def _plan_images(plan: RunPlan, found: Listing, judges_given: bool) -> bool:
    """Completes the plan, and says whether there is work. A run with none ends here."""
    settings = plan.settings
    if settings.trial:
        plan.force_token = trials.force_token(plan)
        return True
    registry = registry_of_run(plan)
    plan.warnings += inspect_champion(registry, found.class_counts(), settings)
    last = last_finished(plan.workspace)
    # Not this run's id: a forced run that is cut short and started again should continue.
    plan.force_token = f"after {last.run_id if last else 'nothing'}" if settings.force else ""
    if settings.force or judges_given or last is None or last.signature != plan.signature:
        return True
    if last.incomplete and (repeats := _repeats_of(plan.workspace, last)) < MOST_REPEATS:
        plan.repeats = repeats + 1
        return True
    if not _is_final(plan, last) or is_stored_wrongly(found, settings, plan.workspace.datasets):
        return True
    plan.warnings += found.warnings  # otherwise the prepare step gives them
    record_unchanged(plan, last, registry)
    return False


def _repeats_of(workspace: Workspace, record: RunRecord) -> int:
    plan = RunPlan.find(storage.join(workspace.run(record.run_id), PLAN))
    return plan.repeats if plan else 0


def _is_final(plan: RunPlan, last: RunRecord) -> bool:
    """Whether the last run's result stands. It does not if it had a smaller budget, or met a fault that has passed."""
    job = Job.find(storage.join(plan.workspace.run(last.run_id), JOB))
    # It judged a model or a dataset that a user's task gave it, and not the one that this run would judge.
    if job and (job.key, storage.name(job.data)) != (storage.name(last.model), storage.name(last.dataset)):
        return False
    if last.lacks_backbone and can_fetch_backbone(plan.settings, plan.workspace):
        return False
    preparation = Preparation.find(storage.join(storage.parent(last.report), PREPARATION))
    if preparation and any(map(_can_open, preparation.unread)):
        return False
    if not last.training.lineup:
        return True
    is_there = storage.exists(storage.join(last.dataset, MANIFEST))
    return is_there and has_searched_enough(plan, last.training, Dataset.open(last.dataset))


def _can_open(location: str) -> bool:
    try:
        return bool(storage.read_start(location, 1))
    except (OSError, InputError):
        return False


def _weights_stamp(settings: Settings) -> str:
    if settings.initial_weights == "none":
        is_folder = storage.is_absolute(settings.embedding_model)
        return (
            digest([file[:3] for file in storage.list_files(settings.embedding_model)]) if is_folder else ""
        )
    entry = storage.stat(storage.absolute(settings.initial_weights))
    if entry is None:
        raise InputError(f"initial_weights={settings.initial_weights} is not a file. Check the location.")
    return entry.stamp
