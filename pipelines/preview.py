"""`shardline plan`: what a run would do and could cost. Nothing is kept."""

from typing import Any

from components import hardware
from components.datasets.corrections import corrections_for
from components.datasets.listing import Listing, scan_unlabelled
from components.datasets.work_units import workers_for
from components.evaluation import gate
from components.jobs.auto_job import Machines, resolved
from components.jobs.duration import Duration, likely_duration
from components.jobs.own_data import OwnData
from components.jobs.search_budget import Budget, wants_student
from components.jobs.training_job import machines_of, new_job
from components.platforms.locations import data_location
from components.platforms.platform import Platform, platform_of
from components.records.champion import inspect_champion
from components.records.deployed import billing, deploys
from components.records.registry import Registry
from components.records.run_plan import RunPlan
from components.records.run_record import last_finished
from components.run import plan
from components.run.prepare import device_count, spare_hardware
from components.sources.cost_table import read_costs
from components.template_config import TemplateConfig
from pipelines.local.settings import for_this_machine
from trainer import storage
from trainer.export.footprint import has_limits
from trainer.host import progress
from trainer.settings import Settings, parse_settings
from trainer.trainers.trainer import trainer_for
from trainer.training import recipe
from trainer.workspace import PLAN, Workspace, model_folder
from trainer.workspace.job import Job

UNKNOWN = "known-at-run-time"
RATE_SETTINGS = ("model", "image_size", "hardware", "replicas", "batch_size")
SHOWN_OF_A_CANDIDATE = {"name", "kind", "model", "image_size", "epochs", "seconds"}
Described = tuple[dict[str, Any], list[str]]  # fields of the result, and lines of its summary


def preview(
    data: str,
    settings: Settings,
    template_config: TemplateConfig,
    registry: Registry | None = None,
    root: str = "",
    region: str = "",
) -> tuple[dict[str, Any], str]:
    """The fields and the summary of `shardline plan`. With a `root`, it describes a run on this machine."""
    data, settings = data_location(data), resolved(settings, _warm_start(settings, registry))
    platform = platform_of(template_config)
    found = plan.survey(
        data, settings, platform, root, registry.workspace if registry else None, lambda: registry
    )
    workspace = Workspace.of(template_config.root or "gs://your-bucket/shardline", settings.model_name)
    data_bytes = found.total_bytes
    if not isinstance(found, Listing):
        trained_on, duration = data, Duration(None, "Only you know how long your loop takes.")
        parts = [_own_data(data, found, settings, registry)]
    else:
        machines = machines_of(not root, platform.replica_cpus)
        actual = (
            parse_settings(for_this_machine(settings.model_dump(exclude_unset=True))) if root else settings
        )
        training = max(1, round(found.count * (1 - settings.validation_fraction - settings.test_fraction)))
        trained_on = storage.join(workspace.datasets, UNKNOWN)
        if has_limits(settings):
            _check_limits(actual, found.class_count, Budget(actual, training, *machines))
        duration = likely_duration(actual, training, found.count, machines, _measured_rate(actual, registry))
        parts = [
            _images(found, settings, training, registry),
            ({}, _workers(found, settings, rented=not root)),
            _training(settings, actual, training, machines),
        ]
        if unlabelled := scan_unlabelled(data, settings):
            parts.insert(1, _unlabelled(unlabelled))
            data_bytes += unlabelled.total_bytes
    job = new_job(settings, trained_on, workspace, UNKNOWN, key=UNKNOWN)
    parts += [_hardware(job, platform, data_bytes), _hours(settings, duration)]
    if deploys(settings):
        billed = billing(settings, region)
        parts.append(({"endpoint": billed}, [f"Endpoint  {billed}"]))
    result = {"settings": settings.model_dump(), "bytes": found.total_bytes}
    for fields, _ in parts:
        result |= fields
    return result, "\n".join(line for _, lines in parts for line in lines)


def _check_limits(settings: Settings, class_count: int, budget: Budget) -> None:
    """Refuses what can be refused with no weights at hand: a timm model that is named, or any student."""
    from components.jobs import limits, lineup
    from trainer.networks import models

    measuring, size = limits.Limits(settings, class_count), settings.image_size
    if trainer_for(settings).searches:
        if settings.allows("student") and not measuring.first_fitting(lineup.students(budget)):
            measuring.refuse()
    elif not models.is_custom(settings.model):
        classes = list(map(str, range(class_count)))
        measuring.check_named(models.describe(settings.model, classes, size, size, "#ffffff"), None)


def _own_data(data: str, found: OwnData, settings: Settings, registry: Registry | None) -> Described:
    source = f"Read {data} as {found.files}, which the custom loop gets unchanged."
    lines, warnings = [f"Data      {found.files}", f"Training  {settings.entry_point}"], []
    if trainer_for(settings).is_judged:
        lines.append(f"Gate      {settings.scorer}")
        warnings = inspect_champion(registry, {}, settings) if registry else []
    for warning in warnings:
        progress.warn(warning)
    return {"source": source, "warnings": warnings}, lines


def _images(found: Listing, settings: Settings, training: int, registry: Registry | None) -> Described:
    corrections_for(settings, found)
    read_costs(settings, found.class_names)
    warnings = [
        *found.warnings,
        *(inspect_champion(registry, found.class_counts(), settings) if registry else []),
        gate.small_test_split(found.expected_test_count(settings.test_fraction), settings),
        spare_hardware(settings, training),
    ]
    warnings = list(filter(None, warnings))
    for warning in warnings:
        progress.warn(warning)
    labelled = "with a number each" if found.task.is_numeric else f"in {found.class_count:,} classes"
    fields = {
        "warnings": warnings,
        "source": found.source,
        "images": found.count,
        "class_count": found.class_count,
    }
    return fields, [
        f"Data      {found.count:,} images {labelled}, {found.total_bytes / 1e6:,.1f} MB",
        f"          {found.source}",
        *(
            [f"          {added:,} of the images come from new labels"]
            if (added := found.header.new_labels)
            else []
        ),
    ]


def _unlabelled(found: Listing) -> Described:
    size = f"{found.total_bytes / 1e6:,.1f} MB"
    return {"unlabelled_images": found.count}, [
        f"          {found.count:,} unlabelled images, {size}, in {found.data}"
    ]


def _workers(found: Listing, settings: Settings, rented: bool) -> list[str]:
    """Says if workers may convert the images. Only a run knows how many are new, and what its platform allows."""
    if (count := workers_for(settings, found.count, found.total_bytes, most=2 if rented else 0)) < 2:
        return []
    many = "Several" if settings.prepare_workers == "auto" else f"Up to {count}"
    who = "machines" if rented else "processes"
    return [f"Workers   {many} {who} may convert new images. The hours and cost below leave them out."]


def _training(settings: Settings, actual: Settings, images: int, machines: Machines) -> Described:
    """Describes the training. `actual` are the settings with the hardware that would really train."""
    devices = device_count(settings)
    batch_size = recipe.batch_size_for(settings, images, devices, hardware.machine_for(settings).accelerator)
    recipe.refuse_idle_devices(batch_size, devices)
    if not (candidates := machines.planned(actual, images)):
        steps = settings.epochs * (images // batch_size)
        return {"batch_size": batch_size, "steps": steps}, [
            f"Training  {settings.model} at {settings.image_size} px, {settings.epochs} epochs: "
            f"about {steps:,} steps of {batch_size} images"
        ]
    fields = {
        "batch_size": batch_size,
        "steps": sum(item.epochs for item in candidates) * (images // batch_size),
        "candidates": [item.model_dump(include=SHOWN_OF_A_CANDIDATE) for item in candidates],
    }
    return fields, [
        "Training  The best of these on validation:",
        *(f"          {item}" for item in candidates),
        *(
            ["          A small student of the best of these, if one is needed"]
            if wants_student(settings)
            else []
        ),
    ]


def _hardware(job: Job, platform: Platform, data_bytes: int) -> Described:
    settings, gpus = job.settings, _gpus(job.settings)
    fields, each = platform.describe_job(job, data_bytes, UNKNOWN)
    in_all = f", {gpus} GPU{'s' if gpus > 1 else ''} in all" if gpus else ""
    return fields | {"gpus": gpus}, [f"Hardware  {settings.replicas} x {each}{in_all}"]


def _hours(settings: Settings, duration: Duration) -> Described:
    price, most, hours = settings.price_per_hour * settings.replicas, settings.max_hours, duration.hours
    likely = "Not known"
    if hours is not None:
        likely = f"{hours:,.1f} hours" if hours >= 1 else f"{max(1, round(hours * 60))} min"
        likely += f", or {price * hours:,.2f} at your price_per_hour" if price else ""
        likely += ", which is over max_hours: the run would stop unfinished" if hours > most else ""
    limit = f"{most:g} hours over all attempts"
    limit += f": at most {_gpus(settings) * most:,g} GPU-hours" if _gpus(settings) else ""
    limit += f", or {price * most:,.2f} at your price_per_hour" if price else ""
    fields = {
        "likely_hours": hours,
        "likely_basis": duration.basis,
        "likely_cost": price * hours if price and hours else None,
        "max_hours": most,
        "max_gpu_hours": _gpus(settings) * most,
        "max_cost": price * most or None,
    }
    return fields, [f"Likely    {likely}. {duration.basis}", f"Limit     {limit}"]


def _gpus(settings: Settings) -> int:
    return hardware.gpus_of(settings) * settings.replicas


def _warm_start(settings: Settings, registry: Registry | None) -> str | None:
    champion = registry.champion() if registry and settings.warm_start else None
    return champion.model if champion and model_folder.is_complete(champion.model) else None


def _measured_rate(settings: Settings, registry: Registry | None) -> float:
    """The last run's images a second, if it trained the same network on the same hardware."""
    if registry is None or (last := last_finished(registry.workspace)) is None:
        return 0.0
    earlier = RunPlan.find(storage.join(storage.parent(last.report), PLAN))
    if earlier and all(getattr(earlier.settings, name) == getattr(settings, name) for name in RATE_SETTINGS):
        return last.training.images_per_second
    return 0.0
