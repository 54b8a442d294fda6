"""Labelled images in, a registered PyTorch model out. See docs/python.md."""

import typing

from pipelines.api.cloud import (
    apply_schedule,
    delete_schedule,
    doctor,
    init,
    list_schedules,
    pause_schedule,
    publish,
    resume_schedule,
    submit,
)
from pipelines.api.local import compile, demo, plan, prepare, run, train
from pipelines.api.results import (
    AppliedSchedule,
    ClassMetrics,
    Cleaned,
    Compiled,
    Diagnosis,
    Epoch,
    Evaluation,
    Finding,
    Metrics,
    ModelVersion,
    ModelVersions,
    Plan,
    Prediction,
    Predictions,
    Prepared,
    Promotion,
    Published,
    Removal,
    Result,
    Run,
    Schedule,
    Schedules,
    ScheduleState,
    SetAside,
    SetUp,
    Submitted,
    Trained,
    Training,
)
from pipelines.api.runs import RunDetails, RunList, RunSummary, list_runs, show_run
from pipelines.api.trained import (
    clean,
    evaluate,
    list_models,
    predict,
    predict_each,
    promote_model,
    show_model,
)
from trainer.errors import (
    BudgetError,
    CorruptDataError,
    DiskFullError,
    DivergedError,
    InputError,
    OutOfMemoryError,
    PermanentError,
)

if typing.TYPE_CHECKING:
    from pipelines.composing import components
else:

    def __getattr__(name: str) -> typing.Any:
        if name != "components":
            raise AttributeError(f"module 'shardline' has no attribute {name!r}")
        from pipelines.composing import components  # only now, since it imports KFP

        return components


__all__ = [
    "AppliedSchedule",
    "BudgetError",
    "ClassMetrics",
    "Cleaned",
    "Compiled",
    "CorruptDataError",
    "Diagnosis",
    "DiskFullError",
    "DivergedError",
    "Epoch",
    "Evaluation",
    "Finding",
    "InputError",
    "Metrics",
    "ModelVersion",
    "ModelVersions",
    "OutOfMemoryError",
    "PermanentError",
    "Plan",
    "Prediction",
    "Predictions",
    "Prepared",
    "Promotion",
    "Published",
    "Removal",
    "Result",
    "Run",
    "RunDetails",
    "RunList",
    "RunSummary",
    "Schedule",
    "ScheduleState",
    "Schedules",
    "SetAside",
    "SetUp",
    "Submitted",
    "Trained",
    "Training",
    "apply_schedule",
    "clean",
    "compile",
    "components",
    "delete_schedule",
    "demo",
    "doctor",
    "evaluate",
    "init",
    "list_models",
    "list_runs",
    "list_schedules",
    "pause_schedule",
    "plan",
    "predict",
    "predict_each",
    "prepare",
    "promote_model",
    "publish",
    "resume_schedule",
    "run",
    "show_model",
    "show_run",
    "submit",
    "train",
]
