"""`shardline runs`: past and present runs, side by side."""

from collections.abc import Sequence

import click

from pipelines.api.runs import MEASURES, RunDetails, RunSummary, list_runs, show_run
from pipelines.cli.options import finish, keywords, registry_options, table
from trainer import storage
from trainer.settings import Settings
from trainer.typed_text import format_overrides

ABSENT = "-"


@click.group()
def runs() -> None:
    """Compare runs: their settings, scores, time and outcome."""


@runs.command("list")
@click.option("--last", type=click.IntRange(min=1), metavar="N", help="Only the N newest.")
@registry_options
def list_command(
    last: int | None, out: str | None, config_file: str | None, assignments: tuple[str, ...], as_json: bool
) -> None:
    """Every run, with the settings that differ among them. A score's 95% interval is in brackets."""
    result = list_runs(out, last=last, **keywords(config_file, assignments))
    header, *rows = _grid(result.runs, result.differing)
    finish(as_json, result.model_dump(), table(header, rows) if rows else "There are no runs yet.")


@runs.command("show")
@click.argument("names", metavar="RUN...", nargs=-1, required=True)
@registry_options
def show_command(
    names: tuple[str, ...],
    out: str | None,
    config_file: str | None,
    assignments: tuple[str, ...],
    as_json: bool,
) -> None:
    """One run in full, or several side by side. RUN is an id, the end of one, or `last`."""
    result = show_run(*names, out=out, **keywords(config_file, assignments))
    header, *rows = zip(*_grid(result.runs, result.differing), strict=True)
    if len(names) == 1:
        text = "\n".join([table(header, [*rows, *_facts(result)]), "", *result.reasons, *_warnings(result)])
    else:
        text = table(header, rows)
    finish(as_json, result.model_dump(), text.rstrip())


def _grid(shown: Sequence[RunSummary], differing: list[str]) -> list[list[str]]:
    """A header, and a row for each run. Scores on different datasets are not comparable, so those show."""
    datasets = [storage.name(run.dataset) if run.dataset else ABSENT for run in shown]
    several = len(set(datasets) - {ABSENT}) > 1
    header = ["run", "started (UTC)", "outcome", "validation", "test", "size", "latency", "time"]
    grid = [[*header, *["dataset"] * several, *differing]]
    for run, dataset in zip(shown, datasets, strict=True):
        grid.append(
            [
                run.run_id,
                run.started[:16].replace("T", " ") if run.started else ABSENT,
                f"promoted, version {run.version}" if run.outcome == "promoted" else run.outcome,
                _score(run.metric, run.validation_value) + _interval(run.metric, run.validation_interval),
                _score(run.metric, run.test_value) + _interval(run.metric, run.test_interval),
                run.footprint.size if run.footprint else ABSENT,
                run.footprint.latency if run.footprint else ABSENT,
                _duration(run.seconds),
                *[dataset] * several,
                *(_typed(run.settings.get(name, ABSENT)) for name in differing),
            ]
        )
    return grid


def _facts(run: RunDetails) -> list[tuple[str, str]]:
    defaults = Settings().model_dump(mode="json")
    changed = {name: _typed(value) for name, value in run.settings.items() if value != defaults[name]}
    facts = {
        "training time": run.training_seconds and _duration(run.training_seconds),
        "latency measured on": run.latency_cpu,
        "settings": run.settings and (format_overrides(changed) if changed else "the defaults"),
        **{name: getattr(run, name) for name in ("data", "dataset", "model", "report", "folder")},
    }
    return [(name, str(value)) for name, value in facts.items() if value]


def _warnings(run: RunDetails) -> list[str]:
    """The gate's are among the reasons already."""
    return [line for warning in run.warnings if (line := f"Warning: {warning}") not in run.reasons]


def _typed(value: object) -> str:
    return str(value).lower() if isinstance(value, bool) else str(value)


def _score(metric: str | None, value: float | None) -> str:
    if value is None:
        return ABSENT
    usual = {"accuracy": f"{value:.2%}", "mean_average_precision": f"mAP {value:.2%}"}
    return usual.get(metric or "accuracy", f"{metric} {value:.4g}")


def _interval(metric: str | None, interval: list[float] | None) -> str:
    if interval is None:
        return ""
    style = ".1%" if (metric or "accuracy") in MEASURES else ".3g"
    return f" ({interval[0]:{style}} to {interval[1]:{style}})"


def _duration(seconds: float | None) -> str:
    if seconds is None:
        return ABSENT
    minutes, rest = divmod(round(seconds), 60)
    return f"{minutes // 60}:{minutes % 60:02}:{rest:02}"
