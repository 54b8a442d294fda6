"""What needs no cloud: demo, run, plan, prepare, audit, train, job and compile."""

import contextlib
import dataclasses
import functools
import os
from collections.abc import Iterable, Iterator, Mapping
from typing import TYPE_CHECKING, Any

from pipelines.api import calls, results
from pipelines.api.calls import Data, Location, Pipeline, public
from pipelines.platform import client_for
from trainer.errors import InputError

if TYPE_CHECKING:
    from components.datasets.listing import Listing
    from components.datasets.prepare import Prepared
    from trainer.settings import Settings
    from trainer.workspace import Workspace


@public()
def demo(out: Location = "shardline-demo", **settings: Any) -> results.Run:
    """Draws a small image set into `out`, and runs the pipeline on it. It needs no network."""
    from pipelines.config import Config
    from pipelines.local import demo as shapes
    from pipelines.local.runner import run_pipeline
    from trainer import storage

    root = storage.absolute(calls.text(out))
    if storage.is_bucket(root):
        raise InputError("The demo needs a local --out. To try a bucket, use `shardline run`.")
    raw_settings = calls.raw_settings(Config(settings=shapes.SETTINGS), settings)
    storage.require_writable(root, "--out")
    images = os.path.join(root, "images")
    shapes.refuse_foreign_images(images)
    shapes.draw_images(images, shapes.IMAGES_PER_CLASS)
    return results.Run(**run_pipeline(images, root, raw_settings))


@public()
def run(
    data: Data,
    out: Location,
    *,
    pipeline: Pipeline = None,
    parameters: Mapping[str, Any] | None = None,
    config: Location | None = None,
    **settings: Any,
) -> results.Run:
    """Runs the compiled pipeline on this machine: prepares `data`, trains, evaluates and registers.

    `pipeline` is a KFP pipeline of your own, or FILE.py:NAME; `parameters` are its own parameters.
    """
    from pipelines.local.runner import run_pipeline
    from trainer.settings import parse_settings

    project = calls.configuration(config)
    raw_settings, own = calls.raw_settings(project, settings), calls.plain(parameters) or None
    _require_workspace(out, parse_settings(raw_settings))
    with calls.data_text(data, out) as source:
        found = run_pipeline(source, calls.text(out), raw_settings, pipeline, own, project.root)
    return calls.reworded(results.Run(**found), data, source)


@public()
def plan(
    data: Data,
    out: Location | None = None,
    *,
    platform: str | None = None,
    config: Location | None = None,
    **settings: Any,
) -> results.Plan:
    """What a run would train, the hours that it is likely to take, and the most that it may use."""
    from components.platforms.locations import data_location
    from components.records.registry import FolderRegistry
    from pipelines.preview import preview
    from trainer.settings import parse_settings
    from trainer.workspace import Workspace

    project = calls.configuration(config)
    chosen = parse_settings(calls.raw_settings(project, settings))
    client = client_for(project, platform)
    template_config = project.template_config(platform=client.name)
    with calls.data_text(data, out) as given:
        source = data_location(given)
        registry = (
            FolderRegistry(Workspace.of(calls.text(out), chosen.model_name))
            if out
            else client.registry_for_plan(source, chosen.model_name)
        )
        found, summary = preview(
            source, chosen, template_config, registry, calls.optional_text(out) or "", project.region
        )
    return calls.reworded(results.Plan(summary=summary, **found), data, source)


@public()
def prepare(
    data: Data, out: Location, *, config: Location | None = None, **settings: Any
) -> results.Prepared:
    """Converts `data` to TFRecord shards. `run` with the same `out` reuses them."""
    from components.datasets.listing import scan_unlabelled
    from components.datasets.unlabelled import prepare_unlabelled
    from components.records import workspace_lock
    from trainer.data.dataset import SPLITS
    from trainer.settings import parse_settings

    project = calls.configuration(config)
    chosen = parse_settings(calls.raw_settings(project, settings))
    _require_workspace(out, chosen)
    with calls.data_text(data, out) as source:
        listing, workspace = _listed(source, out, chosen, project.root)
        unlabelled = scan_unlabelled(source, chosen, workspace.datasets)
        with workspace_lock.shared(workspace, "`shardline prepare`"):
            prepared = _prepared(listing, chosen, workspace)
            if unlabelled:
                prepared.warnings.extend(prepare_unlabelled(unlabelled, chosen, prepared.dataset).warnings)
    dataset = prepared.dataset
    result = results.Prepared(
        source=listing.source,
        dataset=dataset.location,
        fingerprint=dataset.manifest.fingerprint,
        classes=dataset.classes,
        counts={split: dataset.count(split) for split in SPLITS},
        shards={split: dataset.shard_locations(split) for split in SPLITS},
        converted=prepared.converted,
        new_labels=prepared.new_labels.images,
        rejected=[results.RejectedFile(path=item.path, reason=item.reason) for item in prepared.rejected],
        warnings=prepared.warnings,
        report=prepared.report,
    )
    return calls.reworded(result, data, source)


@public()
def audit(data: Data, out: Location, *, config: Location | None = None, **settings: Any) -> results.Audit:
    """Finds wrong labels, near copies and strays, and trains nothing. `run` with the same `out` reuses the work."""
    from components.audit import auditing, vectors
    from components.datasets.browsing import Images
    from components.records import workspace_lock
    from pipelines.local.settings import for_this_machine
    from trainer.data.sampling import sample_of
    from trainer.settings import parse_settings

    project = calls.configuration(config)
    chosen = parse_settings(for_this_machine(calls.raw_settings(project, settings) | {"replicas": 1}))
    _require_workspace(out, chosen)
    with calls.data_text(data, out) as source:
        listing, workspace = _listed(source, out, chosen, project.root)
        with workspace_lock.shared(workspace, "`shardline audit`"):
            prepared = _prepared(listing, chosen, workspace)
            dataset = dataclasses.replace(prepared.dataset, disk_cache_gb=chosen.disk_cache_gb)
            images = Images(sample_of(dataset))
            space = vectors.space_for(chosen, prepared.dataset, workspace)
            vectors.embed_for_the_search(images, space, workspace, chosen)
            embedded = vectors.vectors_of(images, space, workspace, chosen)
            audited = auditing.audit(images, embedded, prepared.corrections, workspace.audit)
    result = results.Audit(
        **audited.findings.model_dump(),
        summary=audited.findings.summary,
        report=audited.review,
        data_report=prepared.report,
        dataset=prepared.dataset.location,
        source=listing.source,
        warnings=prepared.warnings,
    )
    return calls.reworded(result, data, source)


def _require_workspace(out: Location, settings: "Settings") -> None:
    """Checks the model's own folder, since an account may have the right to write only there."""
    from trainer import storage
    from trainer.workspace import Workspace

    storage.require_writable(Workspace.of(calls.text(out), settings.model_name).location, "--out")


def _prepared(listing: "Listing", settings: "Settings", workspace: "Workspace") -> "Prepared":
    from components.datasets.prepare import prepare as prepare_dataset

    staged = 0
    if settings.prepare_workers not in ("auto", 1):
        from pipelines.local.workers import convert_in_processes

        staged = convert_in_processes(listing, settings, workspace.datasets)
    prepared = prepare_dataset(listing, settings, workspace)
    return dataclasses.replace(prepared, converted=prepared.converted + staged)


def _listed(data: str, out: Location, settings: "Settings", cloud_root: str) -> "tuple[Listing, Workspace]":
    from components.datasets.listing import scan
    from components.datasets.new_labels import with_new_labels
    from components.platforms.vertex.managed_listing import scan_any
    from components.records.champion import with_champions_task
    from components.records.registry import FolderRegistry
    from trainer import storage
    from trainer.workspace import Workspace

    workspace = Workspace.of(calls.text(out), settings.model_name)
    storage.require_conditional_writes(workspace.location)
    settings = with_champions_task(settings, FolderRegistry(workspace))
    keeping = functools.partial(scan, datasets=workspace.datasets)
    listing = scan_any(data, settings, (calls.text(out), cloud_root), keeping)
    return with_new_labels(listing, settings, workspace), workspace


@public()
def train(
    dataset: Location,
    out: Location,
    *,
    in_process: bool = False,
    config: Location | None = None,
    **settings: Any,
) -> results.Trained:
    """Trains on a prepared dataset. The same call resumes. `in_process` lets breakpoint() work."""
    from pipelines.local import training
    from pipelines.local.settings import for_this_machine
    from trainer.settings import parse_settings

    chosen = parse_settings(for_this_machine(calls.raw_settings(calls.configuration(config), settings)))
    with _training_lock(dataset, out):
        return results.Trained(**training.train(calls.text(dataset), calls.text(out), chosen, in_process))


@public()
def job(
    dataset: Location, out: Location, *, config: Location | None = None, **settings: Any
) -> results.WrittenJob:
    """Writes what `python -m trainer.task` needs to train on a prepared dataset, and starts nothing."""
    from pipelines.local import training
    from trainer.settings import parse_settings

    chosen = parse_settings(calls.raw_settings(calls.configuration(config), settings))
    with _training_lock(dataset, out):
        return results.WrittenJob(**training.write_job(calls.text(dataset), calls.text(out), chosen))


@contextlib.contextmanager
def _training_lock(dataset: Location, out: Location) -> Iterator[None]:
    """Checks `out`. Keeps `clean` from the workspace that holds the dataset, and from `out` if that is one."""
    from components.records import workspace_lock
    from trainer import storage
    from trainer.data.dataset import MANIFEST
    from trainer.workspace import Workspace

    storage.require_writable(calls.text(out), "--out")
    version = storage.absolute(calls.text(dataset)).removesuffix(f"/{MANIFEST}")
    owner, output = Workspace(storage.parent(storage.parent(version))), storage.absolute(calls.text(out))
    used = {output} if {"runs", "datasets"} & set(storage.list_folders(output)) else set()
    if owner.datasets == storage.parent(version) and storage.exists(storage.join(version, MANIFEST)):
        used.add(owner.location)
    with contextlib.ExitStack() as stack:
        for location in sorted(used):
            stack.enter_context(workspace_lock.shared(Workspace(location), "`shardline train`"))
        yield


@public()
def compile(
    out: Location = "dist/pipeline.yaml",
    *,
    pipeline: Pipeline = None,
    custom_loop: bool = False,
    cpu_image: str | None = None,
    gpu_image: str | None = None,
    tpu_image: str | None = None,
    serving_image: str | None = None,
    package_uri: str | None = None,
    prebuilt_image: str | None = None,
    email: str | Iterable[str] = (),
    platform: str | None = None,
    config: Location | None = None,
    **settings: Any,
) -> results.Compiled:
    """Writes the pipeline as one YAML file. Settings become its defaults."""
    from pipelines.compiler import compile_template
    from pipelines.template import is_template
    from trainer import storage
    from trainer.host import progress
    from trainer.storage import overwriting

    project, file = calls.configuration(config), storage.absolute(calls.text(out))
    storage.require_writable(file, "--out", is_file=True)
    overwriting.refuse_overwrite(file, lambda found: overwriting.is_unedited(found, is_template), "--out")
    client = client_for(project, platform)
    template_config = project.template_config(
        calls.several(email),
        client.name,
        cpu_image=cpu_image,
        gpu_image=gpu_image,
        tpu_image=tpu_image,
        serving_image=serving_image,
        package_uri=package_uri,
        prebuilt_image=prebuilt_image,
    )
    template = compile_template(
        template_config, calls.raw_settings(project, settings), custom_loop, pipeline=pipeline
    )
    storage.write_bytes(file, overwriting.with_checksum(template.encode(), "# {}"))
    if not template_config.published:
        progress.say(client.no_images_note)
    return results.Compiled(template=file, has_images=template_config.published)
