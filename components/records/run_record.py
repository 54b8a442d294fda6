"""What a run found (evaluation.json), how it ended (record.json), and which run finished last."""

from collections.abc import Iterator
from datetime import datetime, timezone
from typing import Any, Literal

from pydantic import BaseModel

from components.records.gate_result import GateResult
from components.records.registry import Registry
from components.records.run_plan import RunPlan
from components.records.sample_sizes import SampleSizes
from trainer import storage
from trainer.export.footprint import WithFootprint
from trainer.host.parallel import bounded_map
from trainer.storage.documents import Document
from trainer.tasks.metrics import under_own_name
from trainer.tasks.task import AnyMetrics
from trainer.workspace import LAST_FINISHED, RECORD, Workspace
from trainer.workspace.layout import LastFinished
from trainer.workspace.model_folder import TrainingSummary

Outcome = Literal["promoted", "rejected", "unchanged", "trial"]


class Leaks(BaseModel):
    """How many scored images have a near copy in the training data, and the score without them."""

    count: int  # images with a near copy in train, which count in no figure
    accuracy_without: float | None  # None when no other image is left


class Trust(BaseModel):
    """The model's calibration, and how it held on the split that was scored."""

    summary: str
    temperature: float
    calibration_error: float
    target_precision: float
    threshold: float | None  # None when every prediction is unsure
    promised: bool
    answered: float  # the share that is not unsure
    precision: float | None  # of those


class Appendix(WithFootprint):
    """What a run found beside the verdict, and where."""

    new_labels: int = 0  # training images that come from that setting
    data_report: str = ""
    predictions: str = ""
    review: str = ""  # this and `audit` are blank when the audit failed
    audit: str = ""  # the findings, in a line
    sample: SampleSizes | None = None  # of a large dataset; every figure comes from it
    leaks: Leaks | None = None
    calibration: Trust | None = None
    drift: str = ""  # of the images added since the champion, in a line
    export: str = ""
    incomplete: bool = False  # a passing fault cost it some of these, so the next run judges the model again
    lacks_backbone: bool = False  # it could not be fetched, so the audit had no embeddings

    def appendix(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in Appendix.model_fields}


class _Findings(Document, Appendix):
    FORMAT_VERSION = 2  # adds trials


class Evaluation(_Findings):
    """What the evaluate step hands to the register step."""

    FORMAT = "shardline.evaluation"

    dataset: str
    dataset_fingerprint: str
    model: str
    weights_sha256: str
    origin: str = ""  # where the pipeline took the model from, unless the run trained it
    report: str
    metrics: AnyMetrics  # on `split`
    split: str = "test"  # validation, in a trial
    training: TrainingSummary
    champion_version: int | None  # the default version when the model was judged
    is_champion: bool  # the model is that very version, so there was nothing to compare
    verdict: GateResult
    best_version: int | None = None  # the version that stays the best so far if the model is promoted
    class_counts: dict[str, int] = {}
    warnings: list[str] = []  # of every step so far

    @property
    def is_trial(self) -> bool:
        return self.split != "test"


class RunRecord(_Findings):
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
    metrics: AnyMetrics | None  # on the test split; None for a trial
    validation: AnyMetrics | None = None  # of a trial
    training: TrainingSummary
    champion_model: str | None = None  # the folder of `version`, where `model` is the one that the run judged
    warnings: list[str] = []
    source: str = ""  # how the data was read
    objection: str = ""  # of a user's own check; also the first reason

    @property
    def is_trial(self) -> bool:
        return self.outcome == "trial"

    @property
    def default_model(self) -> str | None:
        """The default version's folder.

        A record without `champion_model` knows it only if it is the run's own model.
        """
        return self.champion_model or (self.model if self.outcome == "promoted" else None)

    def moved_to(self, workspace: Workspace) -> "RunRecord":
        """The record with its paths under `workspace`, which may have been moved or copied since the run."""
        moved = {
            name: location.replace(self.workspace, workspace.location, 1)
            for name in (
                "dataset",
                "model",
                "champion_model",
                "report",
                "workspace",
                "data_report",
                "predictions",
                "review",
                "export",
            )
            if (location := getattr(self, name))
        }
        return self.model_copy(update=moved)

    def result(self) -> dict[str, Any]:
        """What `run --json` prints. With many classes it is far too large for a step's output."""
        left_out = {
            "signature": True,
            "workspace": True,
            "settled": True,
            "lacks_backbone": True,
            "training": {"epochs", "lineup"},
        }
        result = self.model_dump(mode="json", exclude=left_out)  # type: ignore[arg-type]
        if metrics := self.metrics or self.validation:
            result |= {
                name: under_own_name(result[name], metrics.headline.name) for name in ("training", "leaks")
            }
        return result | {"candidates": result["training"]["candidates"]}


def now() -> str:
    return datetime.now(timezone.utc).isoformat(timespec="microseconds")


def last_finished(workspace: Workspace) -> RunRecord | None:
    """The last run whose model was judged against the champion of its day."""
    pointer = LastFinished.find(storage.join(workspace.location, LAST_FINISHED))
    return find_record(workspace, pointer.run_id) if pointer else None


def find_record(workspace: Workspace, run_id: str) -> RunRecord | None:
    record = RunRecord.find(storage.join(workspace.run(run_id), RECORD))
    return record.moved_to(workspace) if record else None


def records(workspace: Workspace) -> Iterator[RunRecord]:
    """Yields the record of every run that has ended."""
    run_ids = storage.list_folders(storage.join(workspace.location, "runs"))
    return filter(None, bounded_map(lambda run_id: find_record(workspace, run_id), run_ids, threads=16))


def mark_finished(workspace: Workspace, record: RunRecord) -> None:
    this = LastFinished(run_id=record.run_id, finished=record.finished)
    LastFinished.update(
        storage.join(workspace.location, LAST_FINISHED),
        lambda last: last if last and last.finished > this.finished else this,
    )


def record_unchanged(plan: RunPlan, last: RunRecord, registry: Registry) -> RunRecord:
    champion = registry.champion()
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
        "champion_model": champion.model if champion else None,
        "warnings": plan.warnings,
        "source": plan.source,
        "reasons": [f"{reason}. Set force=true to train again."],
    }
    return last.model_copy(update=changes).save_once(plan.file(RECORD))
