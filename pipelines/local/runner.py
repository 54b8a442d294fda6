"""Runs the compiled template, or the training job alone, on this machine, and shows progress in place of logs."""

import contextlib
import json
import secrets
import time
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import yaml

from components.platforms.locations import data_location, is_managed
from components.records import liveness
from components.records.workers import find_any_crash
from components.run.result import run_result
from components.template_config import TemplateConfig
from pipelines.compiler import compile_template
from pipelines.local.following import follow
from pipelines.local.settings import for_this_machine
from pipelines.template import Template
from trainer import storage
from trainer.errors import PermanentError
from trainer.host.temporary import TemporaryFolder
from trainer.prediction.model_code import remember_workspace
from trainer.settings import parse_settings
from trainer.storage import space
from trainer.storage.backend import Outage
from trainer.trainers.trainer import trainer_for
from trainer.workspace import LOG, Workspace
from trainer.workspace.failure import find_failure

LOG_TAIL_LINES = 15


def new_run_id() -> str:
    return f"local-{time.strftime('%Y%m%d-%H%M%S', time.gmtime())}-{secrets.token_hex(2)}"


def run_pipeline(
    data: str,
    out: str,
    raw_settings: Mapping[str, Any],
    pipeline: Any = None,
    parameters: Mapping[str, Any] | None = None,
    cloud_root: str = "",
) -> dict[str, Any]:
    """Compiles our pipeline or the user's, and runs it on the hardware that is here.

    A managed dataset's export passes through `cloud_root` when `out` is not in a bucket.
    """
    data = data_location(data)
    template_config = TemplateConfig(root=cloud_root) if is_managed(data) else TemplateConfig()
    custom_loop = trainer_for(parse_settings(raw_settings)).is_users_loop
    template = Template(
        next(yaml.safe_load_all(compile_template(template_config, None, custom_loop, pipeline)))
    )
    # The settings in a user's pipeline must fit this machine too.
    own = parse_settings(template.settings).model_dump(exclude_defaults=True)
    local = for_this_machine(own | dict(raw_settings))
    if "strategy" in own:
        local["strategy"] = "standard"
    values = template.start(data, storage.absolute(out), local, parameters)
    return run_template(yaml.safe_dump(template.spec), values)


def run_template(
    template: str, parameters: Mapping[str, Any], project: str = "", region: str = ""
) -> dict[str, Any]:
    """The run's result. With a project, the steps use Vertex's Model Registry."""
    loaded = Template(next(yaml.safe_load_all(template)))
    model_name = parse_settings({"model_name": loaded.plan_value("model_name", parameters)}).model_name
    run_id = new_run_id()
    workspace = Workspace.of(loaded.plan_value("root", parameters), model_name)
    storage.require_conditional_writes(workspace.location)
    remember_workspace(workspace.location)
    run = workspace.run(run_id)
    request = {
        "template": template,
        "parameters": parameters,
        "run_id": run_id,
        "project": project,
        "region": region,
    }
    run_module("pipelines.local.kfp_process", request, run)
    return run_result(run)


def run_module(module: str, request: Mapping[str, Any], run: str) -> None:
    """Runs a module beside a request.json, with its output in the run's log. Raises the run's first real error.

    Its working folder is a new one, so that a user's own trainer.py or components/ is not imported for ours.
    """
    with liveness.running(run), (temporary := TemporaryFolder()) as scratch:
        Path(scratch, "request.json").write_text(json.dumps(request))
        log = Path(scratch if storage.is_bucket(run) else run, LOG)
        status = follow(module, temporary, log)
        if storage.is_bucket(run):
            with contextlib.suppress(OSError):
                storage.upload(str(log), storage.join(run, LOG))
        if status == 0:
            return
        if failure := find_failure(run):
            raise failure.as_error()
        lines = (find_any_crash(run) or log.read_text(errors="replace")).strip().splitlines()
        if outage := Outage.ending("\n".join(lines)):
            raise Outage(f"{outage}\nThe same command continues where this one stopped.")
        # A full disk takes neither the failure's record nor the log.
        if full := next((folder for folder in (str(log.parent), scratch) if space.is_full(folder)), None):
            raise space.full_disk(f"in {full}")
        if space.mentions_full_disk("\n".join(lines[-LOG_TAIL_LINES:])):
            raise space.full_disk("")
        note = [line for line in lines[:-LOG_TAIL_LINES][:1] if "memory" in line]  # it precedes the traceback
        raise PermanentError(
            "The run failed, and so did its retries:\n\n" + "\n".join(note + lines[-LOG_TAIL_LINES:]) + "\n\n"
            f"The whole log is {storage.join(run, LOG)}. The same command continues from the last checkpoint."
        )
