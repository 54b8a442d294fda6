"""A registered version at work on Vertex AI: deploy and batch. `version` is a number or "default"."""

import re
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from pipelines.api import calls
from pipelines.api.calls import Location, public
from pipelines.api.cloud import connected
from pipelines.api.places import find_version
from pipelines.api.results import Deployed, Result
from trainer.errors import InputError

if TYPE_CHECKING:
    from trainer.settings import Settings


class Batch(Result):
    predictions: str  # the CSV
    version: int
    count: int
    failed: int
    batch_size: int
    job: str


@public()
def deploy(version: int | str = "default", *, config: Location | None = None, **settings: Any) -> Deployed:
    """Tries a version, gives it the traffic of the setting `endpoint`, and removes versions that have none."""
    chosen = deploy_settings(config, settings)
    with connected(config) as project:
        from components.serving.rollout import roll_out

        registry = project.registry(chosen.model_name)
        found = find_version(registry, version)
        number = found.version if str(version).isdecimal() else None
        deployed = roll_out(registry, project.parent, chosen, project.deployment(), version=number)
    return Deployed(**deployed.model_dump())


def deploy_settings(config: Location | None, settings: Mapping[str, Any]) -> "Settings":
    from trainer.settings import parse_settings

    chosen = parse_settings(calls.typed(calls.configuration(config).require_cloud(), settings))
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
    from components.serving.record import DEFAULT_MACHINE
    from trainer import storage
    from trainer.settings import MACHINE_TYPE, parse_settings

    source, table = storage.absolute(calls.text(folder)), storage.absolute(calls.text(out))
    machine = (machine or DEFAULT_MACHINE).lower()
    if not storage.is_bucket(source):
        raise InputError(
            f"Vertex cannot read {source}, which is on this machine. Copy it to a bucket, or use "
            "`shardline predict`."
        )
    if not table.lower().endswith(".csv"):
        raise InputError(f"The predictions go into one file. Give a name that ends in .csv, not {table}.")
    if not re.fullmatch(MACHINE_TYPE, machine):
        raise InputError(f"machine cannot be {machine!r}. Give a machine type, such as {DEFAULT_MACHINE}.")
    if replicas < 1:
        raise InputError(f"replicas cannot be {replicas}. Give 1 or more.")
    with connected(config) as project:
        from components.serving.batch_job import predict_folder

        registry = project.registry(
            parse_settings(calls.typed(project, {"model_name": model_name})).model_name
        )
        found = find_version(registry, version)
        return Batch(
            **predict_folder(
                registry.workspace,
                project.parent,
                found,
                source,
                table,
                machine,
                replicas,
                project.deployment(),
            )
        )
