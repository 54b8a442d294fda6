"""What starts a run on Kubeflow, now or on a schedule, and the wait for its end."""

import secrets
from collections.abc import Mapping
from datetime import datetime, timezone
from typing import Any, NamedTuple

from components.kubeflow_cluster import KubeflowCluster
from components.platforms import platform_of
from components.platforms.polling import pauses
from components.run.plan import files_named_by
from components.run.run_result import run_result
from pipelines.cloud.uploads import with_files_uploaded
from pipelines.config import Config
from pipelines.kubeflow.server import Server, Unreachable, named
from pipelines.template import ENTRY_POINT_RULE, Template
from trainer import storage
from trainer.errors import InputError, PermanentError
from trainer.host import progress
from trainer.settings import parse_settings
from trainer.workspace import PLAN, Workspace
from trainer.workspace.failure import find_crash, find_failure

ENDED = ("SUCCEEDED", "FAILED", "CANCELED", "SKIPPED")
STEPS = ("plan", "prepare", "train", "evaluate", "register", "result")


class Start(NamedTuple):
    model_name: str
    root: str
    fields: dict[str, Any]  # those that a run and a recurring run share
    template: Template


def reachable_files(config: Config, typed: Mapping[str, Any]) -> dict[str, Any]:
    """The settings, with this machine's files copied to the root if that is a bucket. A volume's stay as they are."""
    table, root = config.kubeflow, config.kubeflow_root
    mount = f"{table.mount}/" if table and table.volume else None
    here = {name: value for name, value in typed.items() if not (mount and str(value).startswith(mount))}
    return dict(typed) | (with_files_uploaded(root, here) if storage.is_bucket(root) else {})


def start_for(
    server: Server,
    config: Config,
    template: Template,
    data: str,
    typed: Mapping[str, Any],
    parameters: Mapping[str, Any] | None,
) -> Start:
    """Refuses here what the plan step would."""
    deployment = template.deployment
    if deployment.kubeflow is None:
        raise InputError("That template is for Vertex AI. Compile or publish one with --platform kubeflow.")
    _refuse_stale(config, deployment.kubeflow)
    typed = {name: value for name, value in typed.items() if str(value).strip()}  # blank: the template's
    typed = reachable_files(config, template.overrides | typed)
    settings, platform = parse_settings(template.settings | typed), platform_of(deployment)
    root = config.kubeflow_root or deployment.root
    platform.check_settings(settings)
    platform.check_locations(root=root, data=data, **files_named_by(settings))
    if template.is_custom_loop != (settings.entry_point != "none"):
        raise InputError(ENTRY_POINT_RULE)
    values = template.start(data, root, typed, parameters)
    model_name = template.plan_value("model_name", values) or settings.model_name
    fields: dict[str, Any] = {
        "experiment_id": server.experiment(model_name),
        "runtime_config": {"parameters": values},
        "service_account": server.service_account,
    }
    if template.uri:
        fields["pipeline_version_reference"] = dict(
            zip(("pipeline_id", "pipeline_version_id"), template.uri.split("/"), strict=True)
        )
    else:
        fields["pipeline_spec"] = {"pipeline_spec": template.spec, "platform_spec": template.platform_spec}
    return Start(model_name, root, fields, template)


def start_run(server: Server, start: Start) -> dict[str, Any]:
    service = server.client.runs
    name = f"{start.model_name}-{datetime.now(timezone.utc):%Y%m%d-%H%M%S}-{secrets.token_hex(2)}"

    def find() -> Any:
        listed = server.every(
            service.run_service_list_runs,
            "runs",
            experiment_id=start.fields["experiment_id"],
            filter=named(name),
        )
        return next(listed, None)

    run = server.ensure(
        find,
        service.run_service_create_run,
        server.client.api_models.V2beta1Run(display_name=name, **start.fields),
    )
    return {"run_id": run.run_id, "name": name, "console": server.link(f"runs/details/{run.run_id}")}


def wait_for_result(server: Server, start: Start, started: Mapping[str, Any]) -> dict[str, Any]:
    """The server keeps no outputs, so the result is known only where the root can be read."""
    run_id, console = started["run_id"], started["console"]
    run = _follow(server, run_id)
    folder = Workspace.of(start.root, start.model_name).run(run_id)
    if run.state == "SUCCEEDED":
        if storage.exists(storage.join(folder, PLAN)):
            return run_result(folder)
        return {
            "reasons": [
                f"The run succeeded. Its outcome is at {console}, and its files are in {folder} on the volume."
            ]
        }
    if {"CANCELING", "CANCELED"} & {status.state for status in [run, *(run.state_history or [])]}:
        raise PermanentError(f"The run {run_id} was cancelled. Submit it again to go on from its checkpoint.")
    if failure := find_failure(folder):
        raise failure.as_error()
    failed = next((f" in {step.display_name}" for step in _steps(run) if step.state == "FAILED"), "")
    said = find_crash(folder) or (run.error.message if run.error else "")
    raise PermanentError(f"The run {run_id} failed{failed}. Its log says why: {console}\n{said}".rstrip())


def _follow(server: Server, run_id: str) -> Any:
    shown: dict[str, str] = {}
    for _ in pauses():
        try:
            run = server.call(server.client.runs.run_service_get_run, run_id)
        except Unreachable:
            progress.warn("Kubeflow cannot be reached. The run goes on, and so does this wait.")
            continue
        if run is None:
            raise PermanentError(
                f"The run {run_id} was deleted. Submit it again to go on from its checkpoint."
            )
        for step in _steps(run):
            if step.state and shown.get(step.task_id) != step.state:
                shown[step.task_id] = step.state
                progress.say(f"{step.display_name}: {step.state.lower()}")
        if run.state in ENDED:
            break
    return run


def _steps(run: Any) -> list[Any]:
    """Without the groups and drivers that the server lists too."""
    tasks = (run.run_details and run.run_details.task_details) or []
    return sorted(
        (task for task in tasks if task.display_name in STEPS),
        key=lambda task: STEPS.index(task.display_name),
    )


def _refuse_stale(config: Config, compiled_in: KubeflowCluster) -> None:
    given = config.kubeflow.model_fields_set & set(KubeflowCluster.model_fields) if config.kubeflow else set()
    if changed := sorted(
        name for name in given if getattr(config.kubeflow, name) != getattr(compiled_in, name)
    ):
        raise InputError(
            f"The template was made with another {' and '.join(changed)} than [kubeflow] has now. Publish "
            "again (or compile again, for a file)."
        )
