"""Runs a compiled template with KFP's own local runner, in a process whose output is the run's log."""

import contextlib
import json
import shlex
import sys
from pathlib import Path
from typing import Any

import yaml
from kfp import components, dsl, local
from kfp.dsl import constants
from kfp.local import logging_utils, subprocess_task_handler
from kfp.local.orchestrator import enhanced_dag_orchestrator

from components.platforms.local import workers_at_once
from components.platforms.vertex import job_spec
from trainer.host import processes

JOB_LAUNCHER = "google_cloud_pipeline_components.container.v1.custom_job.launcher"


def localise(template: str, run_id: str, project: str, region: str) -> str:
    """Exchanges the training job's executor for the stand-in, and fills in what only Vertex would."""
    values = {
        dsl.PIPELINE_JOB_NAME_PLACEHOLDER: run_id,
        job_spec.PROJECT_PLACEHOLDER: project,
        job_spec.REGION_PLACEHOLDER: region,
        job_spec.SERVICE_ACCOUNT_PLACEHOLDER: "",
        job_spec.PERSISTENT_RESOURCE_PLACEHOLDER: "",
    }
    text = json.dumps(yaml.safe_load(template))
    for placeholder, value in values.items():
        text = text.replace(placeholder, value)
    spec = json.loads(text)
    for executor in spec["deploymentSpec"]["executors"].values():
        container = executor.get("container")
        if container is None:  # an importer
            continue
        container["image"] = "python"  # unused; any other name draws a warning
        if JOB_LAUNCHER in container["command"]:
            # The runner accepts only a command that mentions its executor.
            container["command"] = [
                sys.executable,
                "-m",
                "pipelines.local.job_launcher",
                "--for=kfp.dsl.executor_main",
            ]
        else:
            python = f"{shlex.quote(sys.executable)} -m"
            container["command"] = [part.replace("python3 -m", python) for part in container["command"]]
    _retry_at_once(spec)
    return yaml.safe_dump(spec)


def _retry_at_once(spec: dict[str, Any]) -> None:
    for component in (spec["root"], *spec["components"].values()):
        for task in component.get("dag", {}).get("tasks", {}).values():
            if "retryPolicy" in task:
                task["retryPolicy"]["backoffDuration"] = "0s"


class _Loops(enhanced_dag_orchestrator.ParallelExecutor):
    """Lets a loop that states its parallelism have more than the two turns at once that KFP allows."""

    def __init__(self) -> None:
        super().__init__()
        self.conservative_max = workers_at_once()


def main() -> None:
    processes.end_with_owner()
    request = json.loads(Path("request.json").read_text())
    # The runner rewrites `python3` and its workspace's path in every argument, a user's own path included.
    subprocess_task_handler.replace_python_executable = lambda command, executable: command
    constants.WORKSPACE_MOUNT_PATH = dsl.WORKSPACE_PATH_PLACEHOLDER
    enhanced_dag_orchestrator.ParallelExecutor = _Loops
    # It replaces `print`, and tasks that run side by side would pile their replacements up.
    logging_utils.indented_print = contextlib.nullcontext
    local.init(local.SubprocessRunner(use_venv=False), pipeline_root=str(Path("artifacts").absolute()))
    template = localise(request["template"], request["run_id"], request["project"], request["region"])
    try:
        components.load_component_from_text(template)(**request["parameters"])
    except RuntimeError as error:  # a failed step, whose own output is above
        sys.exit(str(error))


if __name__ == "__main__":
    main()
