"""`submit --wait` on Kubeflow: a run's steps as they happen, then its result or its error."""

import contextlib
import time
from collections.abc import Mapping
from typing import Any

from components.platforms.kubeflow.pods import OUT_OF_MEMORY
from components.records.workers import CONVERT, find_any_crash
from components.run.result import run_result
from pipelines.kubeflow.run_pods import MORE_FOR_A_STEP, RunPods, viewer_for
from pipelines.kubeflow.runs import ENDED, Start
from pipelines.kubeflow.server import Server, Unreachable
from pipelines.remote.step_states import StepStates
from trainer import storage
from trainer.errors import InputError, OutOfMemoryError, PermanentError
from trainer.host import polling, progress
from trainer.workspace import PLAN, Workspace
from trainer.workspace.failure import find_failure

STEPS = ("plan", CONVERT, "prepare", "train", "weigh", "evaluate", "register", "result")
LOOK_SECONDS = 30  # every pod is pending for a moment, so only a wait that spans two looks is told


def wait_for_result(server: Server, start: Start, started: Mapping[str, Any]) -> dict[str, Any]:
    """Follows the run to its end. The server keeps no outputs, so the result needs a root that can be read here."""
    run_id, console = started["run_id"], started["console"]
    folder = Workspace.of(start.root, start.model_name).run(run_id)
    pods = RunPods(viewer_for(server.namespace), run_id, folder)
    run = _follow(server, run_id, _Waits(pods))
    if run.state == "SUCCEEDED":
        with contextlib.suppress(InputError, OSError):  # a bucket may be open to the pods alone
            if storage.exists(storage.join(folder, PLAN)):
                return run_result(folder)
        where = folder if storage.is_bucket(folder) else f"{folder} on the volume"
        return {"reasons": [f"The run succeeded. Its outcome is at {console}, and its files are in {where}."]}
    if {"CANCELING", "CANCELED"} & {status.state for status in [run, *(run.state_history or [])]}:
        raise PermanentError(f"The run {run_id} was cancelled. Submit it again to go on from its checkpoint.")
    failure, crash = None, None
    with contextlib.suppress(InputError, OSError):  # which may be the very fault of the run
        failure, crash = find_failure(folder), find_any_crash(folder)
    if fault := failure.as_error() if failure else pods.fault():
        raise fault
    failed = next((f" in {step.display_name}" for step in _steps(run) if step.state == "FAILED"), "")
    said = crash or (run.error and run.error.message) or ""
    if OUT_OF_MEMORY in said:
        raise OutOfMemoryError(f"The run {run_id} ran out of memory{failed}. {MORE_FOR_A_STEP}")
    raise PermanentError(
        f"The run {run_id} failed{failed}. Its log says why: {console}\nIf the log just stops, look for "
        f"{OUT_OF_MEMORY} in `{pods.command}`. That calls for more step_memory under [kubeflow].\n{said}".rstrip()
    )


class _Waits:
    """Says once why a pod waits."""

    def __init__(self, pods: RunPods) -> None:
        self._pods, self._looked_at = pods, time.monotonic()
        self._last: list[str] = []
        self._said: set[str] = set()

    def review(self, run: Any) -> None:
        if time.monotonic() - self._looked_at < LOOK_SECONDS:
            return
        found = self._pods.troubles() or self._waits_from_server(run)
        for text in found:
            if text in self._last and text not in self._said:
                self._said.add(text)
                progress.say(text)
        self._last, self._looked_at = found, time.monotonic()

    def _waits_from_server(self, run: Any) -> list[str]:
        """The waiting steps as the server shows them, without a reason.

        It calls a step running while its pod is pending.
        """
        if all(task.state != "PENDING" for task in _tasks(run)):
            return []
        steps = [step.display_name for step in _steps(run) if step.state in ("PENDING", "RUNNING")]
        who = f"The step {steps[-1]}" if steps else "The run"
        return [f"{who} has a pod that is still pending. To see why, run `{self._pods.command}`."]


def _follow(server: Server, run_id: str, waits: _Waits) -> Any:
    states = StepStates()
    for _ in polling.polls():
        try:
            run = server.call(server.client.runs.run_service_get_run, run_id)
        except Unreachable:
            progress.warn("Kubeflow cannot be reached. The run goes on, and so does this wait.")
            continue
        if run is None:
            raise PermanentError(
                f"The run {run_id} was deleted. Submit it again to go on from its checkpoint."
            )
        states.show((step.task_id, step.display_name, step.state) for step in _steps(run) if step.state)
        if run.state in ENDED:
            break
        waits.review(run)
    return run


def _tasks(run: Any) -> list[Any]:
    return (run.run_details and run.run_details.task_details) or []


def _steps(run: Any) -> list[Any]:
    """The run's steps, without the groups and drivers that the server lists too."""
    return sorted(
        (task for task in _tasks(run) if task.display_name in STEPS),
        key=lambda task: STEPS.index(task.display_name),
    )
