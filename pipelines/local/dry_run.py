"""`shardline plan`: what a run would do and could cost. Nothing is kept."""

from typing import Any

from components.data.corrections import corrections_for
from components.deployment import Deployment
from components.history.champion import inspect_champion
from components.jobs.auto_job import resolved
from components.jobs.lineup_rule import candidates_for
from components.jobs.own_records import OwnRecords
from components.jobs.training_job import new_job
from components.platforms.vertex import hardware, job_spec
from components.platforms.vertex.datasets import data_location
from components.registry import Registry
from components.run import plan
from components.run.prepare_step import device_count, spare_hardware
from components.serving.record import billing, deploys
from components.verdict import gate
from pipelines.local.settings import for_this_machine
from trainer import storage
from trainer.host import machine as host
from trainer.host import progress
from trainer.settings import Settings, parse_settings
from trainer.training import recipe
from trainer.workspace import Workspace, model_folder
from trainer.workspace.lineup import Candidate

UNKNOWN = "known-at-run-time"


def dry_run(
    data: str, settings: Settings, deployment: Deployment, registry: Registry | None = None, root: str = ""
) -> tuple[dict[str, Any], str]:
    data, settings = data_location(data), resolved(settings, _warm_start(settings, registry))
    found = plan.survey(data, settings, deployment, root, registry=lambda: registry)
    machine = hardware.machine_for(settings)
    devices = device_count(settings)
    workspace = Workspace.of(deployment.root or "gs://your-bucket/shardline", settings.model_name)
    trained_on = data if isinstance(found, OwnRecords) else storage.join(workspace.datasets, UNKNOWN)
    job = new_job(settings, trained_on, workspace, UNKNOWN, key=UNKNOWN)
    gpus = machine.devices * settings.replicas if machine.accelerator == "gpu" else 0
    result: dict[str, Any] = {
        "custom_job": job_spec.custom_job(job, deployment, found.total_bytes, UNKNOWN),
        "settings": settings.model_dump(),
        "bytes": found.total_bytes,
        "gpus": gpus,
        "max_gpu_hours": gpus * settings.max_hours,
        "max_cost": settings.price_per_hour * settings.replicas * settings.max_hours or None,
        "warnings": [],
    }

    if isinstance(found, OwnRecords):
        result["source"] = (
            f"Read {data} as {found.count:,} TFRecord files, which the custom loop gets as they are."
        )
        lines = [f"Data      {found.count:,} TFRecord files", f"Training  {settings.entry_point}"]
    else:
        corrections_for(settings, found)
        training = max(1, round(found.count * (1 - settings.validation_fraction - settings.test_fraction)))
        batch_size = recipe.batch_size_for(settings, training, devices, machine.accelerator)
        recipe.refuse_idle_devices(batch_size, devices)
        steps = settings.epochs * (training // batch_size)
        warnings = inspect_champion(registry, found.class_counts(), settings) if registry else []
        warnings.append(gate.small_test_split(found.expected_test_count(settings.test_fraction), settings))
        warnings.append(spare_hardware(settings, training))
        result |= {
            "warnings": [*found.warnings, *filter(None, warnings)],
            "source": found.source,
            "images": found.count,
            "class_count": found.class_count,
            "batch_size": batch_size,
            "steps": steps,
        }
        lines = [
            f"Data      {found.count:,} images in {found.class_count:,} classes, {found.total_bytes / 1e6:,.1f} MB",
            f"          {found.source}",
            f"Training  {settings.model} at {settings.image_size} px, {settings.epochs} epochs: "
            f"about {steps:,} steps of {batch_size} images",
        ]
        if settings.model == "auto":
            candidates = _candidates(settings, training, on_laptop=bool(root))
            result["candidates"] = [item.model_dump(exclude={"weights", "licence"}) for item in candidates]
            result["steps"] = sum(item.epochs for item in candidates) * (training // batch_size)
            lines[-1:] = [
                "Training  The best of these on validation:",
                *(f"          {item}" for item in candidates),
            ]
    for warning in result["warnings"]:
        progress.warn(warning)
    lines.append(
        f"Hardware  {settings.replicas} x {settings.hardware} ({machine.machine_type}), {settings.strategy}"
        + (f", {gpus} GPU{'s' * (gpus > 1)} in all" if gpus else "")
    )
    limit = f"Limit     {settings.max_hours:g} hours over all attempts"
    if gpus:
        limit += f": at most {result['max_gpu_hours']:,g} GPU-hours"
    if result["max_cost"]:
        limit += f", or {result['max_cost']:,.2f} at your price_per_hour"
    lines.append(limit)
    if deploys(settings):
        result["endpoint"] = billing(settings)
        lines.append(f"Endpoint  {result['endpoint']}")
    return result, "\n".join(lines)


def _warm_start(settings: Settings, registry: Registry | None) -> str | None:
    champion = registry.champion() if registry and settings.warm_start else None
    return champion.model if champion and model_folder.is_complete(champion.model) else None


def _candidates(settings: Settings, images: int, on_laptop: bool) -> list[Candidate]:
    if not on_laptop:
        return candidates_for(settings, images)
    here = parse_settings(for_this_machine(settings.model_dump(exclude_unset=True)))
    return candidates_for(here, images, host.cpu_count())
