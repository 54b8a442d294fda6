"""What a run found (evaluation.json), how it ended (record.json), and which run finished last."""

from datetime import datetime, timezone
from typing import Any, Literal

from components.gate import Verdict
from components.metrics import Metrics
from components.registry import open_registry
from components.run_plan import RunPlan
from trainer import storage
from trainer.documents import Document
from trainer.model_folder import TrainingSummary
from trainer.workspace import Workspace

EVALUATION = "evaluation.json"
RECORD = "record.json"
LAST_FINISHED = "last_finished.json"

Outcome = Literal["promoted", "rejected", "unchanged"]


class Evaluation(Document):
    """What the evaluate step hands to the register step."""

    FORMAT = "shardline.evaluation"

    dataset: str
    dataset_fingerprint: str
    model: str
    weights_sha256: str
    report: str
    metrics: Metrics
    training: TrainingSummary
    champion_version: int | None  # the default version when the model was judged
    is_champion: bool  # the model is that very version, so there was nothing to compare
    verdict: Verdict


class RunRecord(Document):
    FORMAT = "shardline.run"

    run_id: str
    signature: str
    finished: str  # ISO 8601, UTC
    workspace: str
    outcome: Outcome
    settled: bool = True  # False when the champion changed under the run, so that the next run tries again
    version: int | None  # the default version once the run had ended
    champion_version: int | None  # the version that the model was compared with
    reasons: list[str]
    dataset: str
    model: str
    report: str
    metrics: Metrics
    training: TrainingSummary

    def result(self) -> dict[str, Any]:
        """What `run --json` prints. With many classes it is far too large for a step's output."""
        left_out = {"signature": True, "workspace": True, "settled": True, "training": {"epochs"}}
        return self.model_dump(mode="json", exclude=left_out)  # type: ignore[arg-type]


class LastFinished(Document):
    FORMAT = "shardline.last_finished"

    run_id: str
    finished: str


def now() -> str:
    return datetime.now(timezone.utc).isoformat(timespec="microseconds")


def last_finished(workspace: Workspace) -> RunRecord | None:
    """The last run whose model was judged against the champion of its day."""
    pointer = LastFinished.find(storage.join(workspace.location, LAST_FINISHED))
    record = RunRecord.find(storage.join(workspace.run(pointer.run_id), RECORD)) if pointer else None
    if record is None:
        return None
    # The folder may have been moved or copied since.
    moved = {
        name: getattr(record, name).replace(record.workspace, workspace.location, 1)
        for name in ("dataset", "model", "report", "workspace")
    }
    return record.model_copy(update=moved)


def mark_finished(workspace: Workspace, record: RunRecord) -> None:
    this = LastFinished(run_id=record.run_id, finished=record.finished)
    LastFinished.update(
        storage.join(workspace.location, LAST_FINISHED),
        lambda last: last if last and last.finished > this.finished else this,
    )


def record_unchanged(plan: RunPlan, last: RunRecord) -> RunRecord:
    champion = open_registry(plan.workspace, plan.project, plan.region).champion()
    reason = f"Data, settings and code are those of run {last.run_id}"
    if last.outcome == "rejected":
        reason += ", whose model was rejected"
    changes = {
        "run_id": plan.run_id,
        "signature": plan.signature,
        "finished": now(),
        "outcome": "unchanged",
        "version": champion.version if champion else None,
        "champion_version": None,
        "reasons": [f"{reason}. Set force=true to train again."],
    }
    return last.model_copy(update=changes).save_once(plan.file(RECORD))
