"""What starts a run on Kubeflow, now or on a schedule."""

import contextlib
import os
import secrets
import stat
from collections.abc import Mapping
from datetime import datetime, timezone
from typing import Any, NamedTuple

from components.platforms.platform import platform_of
from components.run.plan import files_named_by
from components.template_config import KubeflowCluster
from pipelines.config import Config
from pipelines.kubeflow.server import Server, named
from pipelines.remote.new_labels import refuse_local_images
from pipelines.remote.reporting import Changes
from pipelines.remote.uploads import with_files_uploaded
from pipelines.remote.weights import needs_hub, prefetch_weights
from pipelines.template import ENTRY_POINT_RULE, Template
from trainer import storage
from trainer.errors import InputError
from trainer.host import progress
from trainer.settings import parse_settings
from trainer.trainers.trainer import trainer_for
from trainer.workspace import Workspace

ENDED = ("SUCCEEDED", "FAILED", "CANCELED", "SKIPPED")


class Start(NamedTuple):
    model_name: str
    root: str
    fields: dict[str, Any]  # those that a run and a recurring run share
    template: Template

    @property
    def description(self) -> str:
        return self.template.describe_run(self.fields["runtime_config"]["parameters"])


def reachable_files(config: Config, raw_settings: Mapping[str, Any], changes: Changes) -> dict[str, Any]:
    """The settings, with this machine's files copied to the root if that is a bucket. A volume's stay as they are."""
    table, root = config.kubeflow, config.kubeflow_root
    mount = f"{table.mount}/" if table and table.volume else ""
    here = {
        name: value for name, value in raw_settings.items() if not (mount and str(value).startswith(mount))
    }
    if "new_labels" in raw_settings.keys() - here.keys():
        refuse_local_images(parse_settings(raw_settings), mount)
    return dict(raw_settings) | (
        with_files_uploaded(root, here, changes, mount) if storage.is_bucket(root) else {}
    )


def start_for(
    server: Server,
    config: Config,
    template: Template,
    data: str,
    raw_settings: Mapping[str, Any],
    parameters: Mapping[str, Any] | None,
    changes: Changes,
) -> Start:
    """Builds the request for a run, and refuses here what the plan step would refuse later."""
    template_config = template.template_config
    if template_config.kubeflow is None:
        raise InputError("That template is for Vertex AI. Compile or publish one with --platform kubeflow.")
    refuse_stale(config, template_config.kubeflow)
    raw_settings = {
        name: value for name, value in raw_settings.items() if str(value).strip()
    }  # blank: the template's
    raw_settings = reachable_files(config, template.overrides | raw_settings, changes)
    settings, platform = parse_settings(template.settings | raw_settings), platform_of(template_config)
    root = config.kubeflow_root or template_config.root
    platform.check_settings(settings)
    platform.check_locations(root=root, data=data, **files_named_by(settings))
    if template.is_custom_loop != trainer_for(settings).is_users_loop:
        raise InputError(ENTRY_POINT_RULE)
    if template.is_custom_loop:  # now, or a schedule would fail at every run
        trainer_for(settings).check(settings)
    values = template.start(data, root, raw_settings, parameters)
    settings = template.plan_settings(values)
    model_name = settings.model_name
    workspace = Workspace.of(root, model_name)
    if storage.is_bucket(root):
        prefetch_weights(settings, workspace, changes)
    elif os.path.exists(
        root if storage.is_bucket(data) else data
    ):  # a workstation may have a /data of its own
        prefetch_weights(settings, workspace, changes)
        if not changes.dry_run:
            _open_to_group(root, workspace.location, workspace.inputs)
    elif needs_hub(settings):
        progress.say(
            f"The volume is not mounted here, so the run fetches any weights that {root} lacks. For a cluster "
            "that cannot reach huggingface.co, run this command where the volume is mounted and the hub answers."
        )
    fields: dict[str, Any] = {
        "experiment_id": server.experiment(model_name, changes),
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


def _open_to_group(*folders: str) -> None:
    """Lets pods with another uid write in folders that this command may have made."""
    for folder in folders:
        with contextlib.suppress(OSError):  # it is absent, or was made by the pods
            os.chmod(folder, os.stat(folder).st_mode | stat.S_IWGRP)


def start_run(server: Server, start: Start, changes: Changes) -> dict[str, Any]:
    if not changes.allows(f"Start a run: {start.description}."):
        return {"run_id": "", "name": "", "console": ""}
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


def refuse_stale(config: Config, compiled_in: KubeflowCluster) -> None:
    """Refuses a template whose cluster differs from [kubeflow]. A table that names only the server is not compared."""
    table, keys = config.kubeflow, set(KubeflowCluster.model_fields)
    if table is None or not (config.cpu_image or table.model_fields_set & keys):
        return
    if changed := sorted(name for name in keys if getattr(table, name) != getattr(compiled_in, name)):
        raise InputError(
            f"The template was made with another {' and '.join(changed)} than [kubeflow] has now. Publish "
            "again (or compile again, for a file)."
        )
