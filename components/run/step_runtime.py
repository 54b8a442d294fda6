"""Between KFP's executor and the steps' work: arguments in, artifacts out, and faults as one message."""

import contextlib
import re
import sys
from collections.abc import Iterator
from typing import Any

from components.deployment import Deployment
from components.form import filled_in
from components.history.run_plan import RunPlan
from components.platforms import platform_of
from components.registry import workspace_lock
from components.run.file_uri import from_parameter
from trainer import storage
from trainer.errors import InputError, PermanentError
from trainer.host import collector, progress
from trainer.settings import parse_overrides, parse_settings
from trainer.workspace import Workspace
from trainer.workspace.failure import recording_crashes, stopping_retries


@contextlib.contextmanager
def running(run: str) -> Iterator[RunPlan]:
    with one_message(), stopping_retries(run), recording_crashes(run):
        yield RunPlan.of_run(run)


@contextlib.contextmanager
def using_workspace(run: str) -> Iterator[RunPlan]:
    """`running`, for a step that takes up datasets, models or embeddings which `clean` might remove."""
    with running(run) as plan, workspace_lock.shared(plan.workspace, f"run {plan.run_id}"):
        yield plan


def start_run(
    data: str,
    root: str,
    overrides: str,
    deployment: str,
    custom_loop: bool,
    run_id: str,
    pipeline_root: str,
    project: str,
    region: str,
    **fields: Any,
) -> tuple[bool, str, str, str]:
    """Whether there is work, the run's folder, and the CPU and memory limits of the steps that read the data."""
    from components.run import plan

    with one_message():
        root = pipeline_root if root.strip().lower() in ("", "auto") else root
        if re.search(r"\{\{\$", root + run_id + project + region):
            raise InputError(
                "The runner left a placeholder unresolved. Run this template on Vertex AI, and set root. "
                "For Kubeflow, compile one with `--platform kubeflow`."
            )
        if not root:
            raise InputError(
                "This runner has no folder of its own. Set root to one on the shared volume, or at gs://."
            )
        typed = filled_in(fields) | parse_overrides(overrides)
        # The name alone first, so that a fault in any other setting is recorded in the run's folder.
        workspace = Workspace.of(root, parse_settings({"model_name": typed.get("model_name")}).model_name)
        run = workspace.run(run_id)
        with stopping_retries(run), recording_crashes(run):
            compiled_in = Deployment.model_validate_json(deployment)
            platform_of(compiled_in, project, region).check_locations(root=root.strip())
            settings = parse_settings(typed)
            if custom_loop != (settings.entry_point != "none"):
                raise InputError("entry_point must be set in the custom-loop template, and in no other.")
            planned, changed = plan.plan_run(
                from_parameter(data), storage.absolute(root), settings, compiled_in, run_id, project, region
            )
    return changed, planned.folder, *planned.platform.step_resources(planned.data_count, planned.data_bytes)


@contextlib.contextmanager
def one_message() -> Iterator[None]:
    collector.hold_back()
    progress.hide_pillow_warnings()
    try:
        yield
    except PermanentError as error:
        print(f"Error: {error}", file=sys.stderr)
        sys.exit(error.exit_status)
