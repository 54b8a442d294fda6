"""Past and present runs, side by side."""

from collections.abc import Sequence
from datetime import datetime
from typing import TYPE_CHECKING, Any

from pipelines.api.calls import Location, optional_text, public
from pipelines.api.places import find_registry
from pipelines.api.results import Result
from trainer.errors import InputError
from trainer.export.footprint import WithFootprint, fields_of

if TYPE_CHECKING:
    from components.records.overview import Overview

MEASURES = ("accuracy", "mean_average_precision")


class RunSummary(Result, WithFootprint):
    run_id: str
    outcome: str  # promoted, rejected, unchanged, trial, trained, failed, stopped, unfinished or unreadable
    version: int | None  # the default version once the run had ended
    started: str | None  # ISO 8601, UTC
    finished: str | None
    seconds: float | None  # from start to finish
    training_seconds: float  # of this run alone, so next to none when it reused a model
    validation_accuracy: float | None
    test_accuracy: float | None
    validation_mean_average_precision: float | None  # these two only with several labels
    test_mean_average_precision: float | None
    metric: str | None = None  # what the run went by, whose values follow
    validation_value: float | None = None
    test_value: float | None = None
    validation_interval: list[float] | None = None  # 95%; only a trial has one
    test_interval: list[float] | None = None
    data: str | None
    dataset: str | None
    model: str | None
    report: str | None
    reasons: list[str]
    settings: dict[str, Any]  # those that differ among the runs beside it; empty when it left no plan


class RunList(Result):
    runs: list[RunSummary]  # the oldest first
    differing: list[str]  # the names of the settings that differ


class RunDetails(RunSummary):
    """One run with all of its settings. `runs` sets it beside the others that were named."""

    folder: str
    metrics: dict[str, Any] | None
    validation: dict[str, Any] | None
    training: dict[str, Any] | None
    warnings: list[str]
    runs: list[RunSummary]
    differing: list[str]


@public()
def list_runs(
    out: Location | None = None, *, last: int | None = None, config: Location | None = None, **settings: Any
) -> RunList:
    """The runs in `out`, or else in the configured bucket; with `last`, only so many of the newest."""
    from components.records.overview import overviews

    if last is not None and last < 1:
        raise InputError(f"last cannot be {last}. Give 1 or more, or leave it out for every run.")
    runs = overviews(find_registry(optional_text(out), optional_text(config), settings).workspace)
    return _side_by_side(runs[-last:] if last else runs)


@public()
def show_run(
    run: str, *others: str, out: Location | None = None, config: Location | None = None, **settings: Any
) -> RunDetails:
    """A run goes by its id, by an ending that no other id has, or by "last"."""
    from components.records.overview import named, overviews
    from trainer.tasks.metrics import under_own_name

    workspace = find_registry(optional_text(out), optional_text(config), settings).workspace
    every = overviews(workspace)
    chosen = [named(name, every, workspace) for name in (run, *others)]
    first, compared = chosen[0], _side_by_side(chosen)
    parts = {name: getattr(first, name) for name in ("metrics", "validation", "training")}
    whole = {name: part and part.model_dump(mode="json") for name, part in parts.items()}
    if scored := first.metrics or first.validation:
        whole["training"] = under_own_name(whole["training"], scored.headline.name)
    return RunDetails(
        **dict(compared.runs[0]) | {"settings": _settings(first)},
        **whole,
        **dict(compared),
        folder=workspace.run(first.run_id),
        warnings=first.warnings,
    )


def _side_by_side(runs: Sequence["Overview"]) -> RunList:
    each = [_settings(run) for run in runs]
    known = list(filter(None, each))
    differing = [
        name
        for name in (known[0] if known else ())
        if name != "trial" and any(other[name] != known[0][name] for other in known)  # the outcome shows it
    ]
    summaries = [
        _summary(run, {name: settings[name] for name in differing if settings})
        for run, settings in zip(runs, each, strict=True)
    ]
    return RunList(runs=summaries, differing=differing)


def _settings(run: "Overview") -> dict[str, Any]:
    return run.plan.settings.model_dump(mode="json") if run.plan else {}


def _summary(run: "Overview", settings: dict[str, Any]) -> RunSummary:
    from trainer.tasks.metric import key_of

    seconds = None
    if run.started and run.finished:
        taken = datetime.fromisoformat(run.finished) - datetime.fromisoformat(run.started)
        seconds = max(0.0, taken.total_seconds())
    figures: dict[str, Any] = {
        f"{split}_{name}": None for split in ("validation", "test") for name in MEASURES
    }
    if (scored := run.metrics or run.validation) and run.training:
        figures["metric"] = key = key_of(scored.headline.name)
        figures[f"validation_{key}"] = figures["validation_value"] = run.training.validation_accuracy
    for split, metrics in (("validation", run.validation), ("test", run.metrics)):
        if metrics and metrics.count:
            figures |= {f"{split}_{name}": getattr(metrics, name, None) for name in MEASURES}
            figures[f"{split}_{key_of(metrics.headline.name)}"] = figures[f"{split}_value"] = (
                metrics.headline.value
            )
            figures[f"{split}_interval"] = metrics.headline.interval and list(metrics.headline.interval)
    return RunSummary(
        **{name: value for name, value in vars(run).items() if name in RunSummary.model_fields},
        seconds=seconds,
        **figures,
        **fields_of(run.footprint),
        data=run.plan.data if run.plan else None,
        settings=settings,
    )
