"""A registered version at work on Vertex AI: deploy, undeploy and batch. `version` is a number or "default"."""

import contextlib
import re
from collections.abc import Iterator, Mapping
from typing import TYPE_CHECKING, Any, Literal, overload

from pipelines.api import calls
from pipelines.api.calls import Location, public
from pipelines.api.places import find_version
from pipelines.api.results import Changing, Deployed, Result
from pipelines.remote.reporting import Changes
from trainer.errors import InputError

if TYPE_CHECKING:
    from components.records.registry import Registry
    from pipelines.vertex.platform import VertexClient
    from trainer.settings import Settings


class Batch(Result):
    predictions: str  # the CSV
    version: int
    count: int
    failed: int
    batch_size: int
    job: str


class DeployPreview(Changing):
    """What `deploy` would do."""


class Undeployed(Result):
    endpoint: str | None  # its resource name; None when no endpoint is set
    changed: bool
    removed: list[int]
    try_outs: list[str]  # the temporary endpoints that were removed
    summary: str
    warnings: list[str]


@overload
def deploy(
    version: int | str = ..., *, dry_run: Literal[False] = ..., config: Location | None = ..., **settings: Any
) -> Deployed: ...
@overload
def deploy(
    version: int | str = ..., *, dry_run: Literal[True], config: Location | None = ..., **settings: Any
) -> DeployPreview: ...
@overload
def deploy(
    version: int | str = ..., *, dry_run: bool, config: Location | None = ..., **settings: Any
) -> Deployed | DeployPreview: ...
@public()
def deploy(
    version: int | str = "default", *, dry_run: bool = False, config: Location | None = None, **settings: Any
) -> Deployed | DeployPreview:
    """Tries a version, gives it the traffic of the setting `endpoint`, and removes versions that have none."""
    chosen = deploy_settings(config, settings)
    with _on_vertex(config) as vertex:
        from components.platforms.vertex.rollout import changes_of, roll_out

        registry = vertex.registry(chosen.model_name)
        found = find_version(registry, version)
        _require_images(found.model, "deploy")
        if dry_run:
            changes = changes_of(registry.workspace, vertex.config.parent, chosen, found)
            return DeployPreview(dry_run=True, changes=changes)
        number = found.version if str(version).isdecimal() else None
        deployed = roll_out(
            registry, vertex.config.parent, chosen, vertex.config.template_config(), version=number
        )
    return Deployed(**deployed.model_dump())


@public()
def undeploy(*, config: Location | None = None, **settings: Any) -> Undeployed:
    """Takes the model's versions off the endpoint of the setting `endpoint`, which ends their bill."""
    from trainer.settings import parse_settings

    with _on_vertex(config) as vertex:
        from components.platforms.vertex.undeploy import undeploy_model

        chosen = parse_settings(calls.raw_settings(vertex.config, settings))
        workspace = vertex.registry(chosen.model_name).workspace
        return Undeployed(**undeploy_model(workspace, vertex.config.parent, chosen))


def refuse_own_model(registry: "Registry", version: int | None, run: str | None) -> None:
    """Refuses to deploy a version or a run's model that a custom loop wrote."""
    from components.records.run_record import find_record

    if version is not None:
        _require_images(registry.get(version).model, "--deploy")
    elif run and (record := find_record(registry.workspace, run)):
        _require_images(record.model, "--deploy")


def _require_images(model: str, command: str) -> None:
    from trainer.own_model import require_image_model
    from trainer.workspace.model_folder import is_complete

    if is_complete(model):  # Vertex serves its own copy, so the folder need not be there
        require_image_model(model, command)


def deploy_settings(config: Location | None, settings: Mapping[str, Any]) -> "Settings":
    from trainer.settings import parse_settings

    chosen = parse_settings(calls.raw_settings(calls.configuration(config).require_cloud(), settings))
    if chosen.endpoint == "none":
        raise InputError(
            "No endpoint is set. Add --set endpoint=NAME, or put it under [settings] in shardline.toml. "
            "An endpoint is billed all day."
        )
    return chosen


@public()
def batch(
    version: int | str,
    folder: Location,
    out: Location = "predictions.csv",
    *,
    machine: str | None = None,
    replicas: int = 1,
    config: Location | None = None,
    model_name: str | None = None,
) -> Batch:
    """Classifies a bucket's folder in a batch prediction job, and writes the CSV `out`. The same call resumes."""
    from components.platforms.vertex.datasets import is_gcs, refuse_other_store
    from components.records.deployed import default_machine
    from trainer import storage
    from trainer.settings import MACHINE_TYPE, parse_settings

    source, table = storage.absolute(calls.text(folder)), storage.absolute(calls.text(out))
    machine = (machine or default_machine(calls.configuration(config).region)).lower()
    refuse_other_store(source)
    if not is_gcs(source):
        raise InputError(
            f"Vertex cannot read {source}, which is on this machine. Copy it to a bucket, or use "
            "`shardline predict`."
        )
    if not table.lower().endswith(".csv"):
        raise InputError(f"The predictions go into one file. Give a name that ends in .csv, not {table}.")
    if not re.fullmatch(MACHINE_TYPE, machine):
        raise InputError(f"machine cannot be {machine!r}. Give a machine type, such as n2-standard-4.")
    if replicas < 1:
        raise InputError(f"replicas cannot be {replicas}. Give 1 or more.")
    storage.require_writable(table, "--out", is_file=True)
    with _on_vertex(config) as vertex:
        from components.platforms.vertex.batch_job import predict_folder

        registry = vertex.registry(
            parse_settings(calls.raw_settings(vertex.config, {"model_name": model_name})).model_name
        )
        found = find_version(registry, version)
        _require_images(found.model, "batch")
        return Batch(
            **predict_folder(
                registry.workspace,
                vertex.config.parent,
                found,
                source,
                table,
                machine,
                replicas,
                vertex.config.template_config(),
            )
        )


@contextlib.contextmanager
def _on_vertex(config_file: Location | None) -> Iterator["VertexClient"]:
    from pipelines.vertex.platform import VertexClient

    client = VertexClient(calls.configuration(config_file), Changes())
    with client.connected():
        yield client
