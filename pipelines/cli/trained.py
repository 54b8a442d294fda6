"""The commands for a model that has been trained: evaluate, predict, serve, models and clean."""

import contextlib
import json
import sys
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, TextIO

import click

from components.reports.prediction_table import NumberTable, PredictionTable
from pipelines.api import trained as api
from pipelines.api.calls import to_user_error
from pipelines.api.places import find_model
from pipelines.api.results import ModelVersion, Prediction
from pipelines.cli.options import (
    config_option,
    finish,
    keywords,
    registry_options,
    registry_out_option,
    set_option,
    stdout_kept_for,
    table,
    trust_code_option,
)
from pipelines.cli.printing import costs_and_slices
from trainer.errors import InputError, PermanentError

CLASSES_SHOWN = 20
MOST_RANKS = 25_000
OTHER_DATA = "(other data)"


@click.command()
@click.argument("model")
@click.argument("data")
@trust_code_option
@registry_options
def evaluate(
    model: str,
    data: str,
    trust_code: bool,
    out: str | None,
    config_file: str | None,
    assignments: Sequence[str],
    as_json: bool,
) -> None:
    """Score MODEL on every labelled image of DATA.

    MODEL is a model folder, `default` or a version. DATA is whatever `run` reads, with its splits ignored.
    Of a prepared dataset, the test split is scored.
    """
    settings = keywords(config_file, assignments)
    if "model" in settings:
        raise click.UsageError("The model is the first argument. Leave out --set model=.")
    with stdout_kept_for(as_json):
        metrics = api.evaluate(model, data, out=out, trust_code=trust_code, **settings)
    top5 = "" if metrics.top5_accuracy is None else f", top-5 {metrics.top5_accuracy:.2%}"
    measure, value, interval = metrics.headline
    if value is None or interval is None:
        figure = "undefined"
    elif metrics.metric and not metrics.metric.is_share:
        figure = f"{value:.4g} (95%: {interval[0]:.3g} to {interval[1]:.3g})"
    else:
        figure = f"{value:.2%} (95%: {interval[0]:.1%} to {interval[1]:.1%})"
    others = {
        "macro F1": metrics.macro_f1,
        "RMSE": metrics.rmse,
        "rank correlation": metrics.rank_correlation,
    }
    beside = "".join(f", {name} {other:.3f}" for name, other in others.items() if other is not None)
    lines = [
        metrics.source,
        f"{measure} {figure} on {metrics.count:,} images{top5}{beside}",
        *costs_and_slices(metrics),
    ]
    if metrics.footprint:
        lines.append(metrics.footprint.summary)
    classes = list(metrics.per_class.items())
    if len(classes) > CLASSES_SHOWN:
        lines.append(f"The weakest {CLASSES_SHOWN} of {len(classes):,} classes (--json has them all):")
        classes = sorted(classes, key=lambda item: (not item[1].count, item[1].f1))[:CLASSES_SHOWN]
    rows = [
        (name, f"{of.precision:.3f}", f"{of.recall:.3f}", f"{of.f1:.3f}", of.count) for name, of in classes
    ]
    if rows:
        lines.append(table(("class", "precision", "recall", "F1", "images"), rows))
    finish(as_json, metrics, "\n".join(lines))


@click.command()
@click.argument("model")
@click.argument("paths", metavar="PATH...", nargs=-1, required=True)
@click.option(
    "--top-k", type=click.IntRange(1, MOST_RANKS), metavar="K", help="Also the K likeliest classes."
)
@click.option(
    "--heatmaps", metavar="DIR", help="Write a PNG for each image that shows where the model looked."
)
@trust_code_option
@registry_options
def predict(
    model: str,
    paths: tuple[str, ...],
    top_k: int | None,
    heatmaps: str | None,
    trust_code: bool,
    out: str | None,
    config_file: str | None,
    assignments: Sequence[str],
    as_json: bool,
) -> None:
    """Classify files and folders, local or in a bucket. Prints CSV: path, label, score, error, unsure, unfamiliar.

    A model with task=regression gives a value and its interval in place of a label and its score.

    For a custom loop's model, each PATH holds instances as JSON lines or CSV, and the output is JSON lines.

    MODEL is a model folder, `default` or a version. The command fails when no file gets a prediction.
    """
    from trainer.own_model import is_own
    from trainer.workspace.model_folder import ModelFolder

    folder, version = _model(model, out, config_file, assignments, trust_code, heatmaps is None)
    output, takes_instances = sys.stdout, is_own(ModelFolder.open(folder))
    with contextlib.redirect_stdout(sys.stderr):  # a model's own code may print
        # Rows that scroll past on a terminal are progress enough, and would tear a bar.
        rows = (_failing_if_no_instance_answered if takes_instances else _failing_if_none_answered)(
            api.predict_each(
                folder,
                paths,
                show_progress=not output.isatty(),
                top_k=top_k,
                heatmaps=heatmaps,
                trust_code=True,
            )
        )
        click.echo(f"Predicting with {f'version {version}: ' if version else ''}{folder}", err=True)
        if as_json:
            _write_json(output, rows, folder, version)
        elif takes_instances:
            output.writelines(f"{json.dumps(row.to_dict())}\n" for row in rows)
        else:
            _write_csv(output, rows, folder, top_k or 1, heatmaps is not None)


def _failing_if_none_answered(rows: Iterable[Prediction]) -> Iterator[Prediction]:
    """Passes every row on, and raises after the last."""
    from trainer.prediction.predictor import is_input_fault

    answered, input_fault, other_fault = False, "", ""
    for row in rows:
        if row.error is None:
            answered = True
        elif is_input_fault(row.error):
            input_fault = input_fault or f"{row.path}: {row.error}"
        else:
            other_fault = other_fault or f"{row.path}: {row.error}"
        yield row
    if answered:
        return
    if other_fault:
        raise PermanentError(f"No file got a prediction ({other_fault}). Each row says why.")
    raise InputError(f"No file got a prediction ({input_fault}). Name image files, or folders of them.")


def _failing_if_no_instance_answered(rows: Iterable[Prediction]) -> Iterator[Prediction]:
    answered, fault = False, ""
    for row in rows:
        answered = answered or row.error is None
        fault = fault or f"{row.path}, line {row.line}: {row.error}"
        yield row
    if not answered:
        raise InputError(
            f"No instance got a prediction ({fault or 'there is none'}). Give JSON lines, or a .csv file with a "
            "header and a row for each instance."
        )


def _write_json(output: TextIO, rows: Iterable[Prediction], folder: str, version: int | None) -> None:
    """Row by row, so that memory does not grow with the number of files."""
    output.write('{"predictions": [')
    ending, status = {"model": folder, "version": version}, 0
    try:
        for position, row in enumerate(rows):
            output.write((", " if position else "") + json.dumps(row.to_dict()))
    # The object has begun, so an error goes into it and not into a second one.
    except (PermanentError, OSError) as caught:
        error = to_user_error(caught) if isinstance(caught, OSError) else caught
        ending["error"], status = str(error), getattr(error, "exit_status", 1)
    except KeyboardInterrupt:
        ending["error"], status = "interrupted", 130
    output.write(f"], {json.dumps(ending).removeprefix('{')}\n")
    if status:
        click.echo(f"Error: {ending['error']}", err=True)
        click.get_current_context().exit(status)


def _write_csv(
    output: TextIO, rows: Iterable[Prediction], folder: str, top_k: int, has_heatmaps: bool
) -> None:
    from trainer.tasks.task import task_named
    from trainer.workspace.model_folder import ModelFolder

    output.reconfigure(encoding="utf-8", errors="surrogateescape", newline="")  # type: ignore[attr-defined]
    task = task_named(ModelFolder.open(folder).config().task)
    written = (
        NumberTable(output, has_heatmaps)
        if task.is_numeric
        else PredictionTable(output, task.lists_labels, top_k, has_heatmaps)
    )
    for row in rows:
        written.add(row.path, row.to_dict())


@click.command()
@click.argument("model")
@click.option(
    "--host", default="127.0.0.1", show_default=True, help="The address to listen on; 0.0.0.0 for all."
)
@click.option(
    "--port", type=click.IntRange(0, 65535), help="0 picks a free one.  [default: $AIP_HTTP_PORT, or 8080]"
)
@trust_code_option
@registry_out_option
@config_option
@set_option
def serve(model: str, host: str, port: int | None, **where: Any) -> None:
    """Answer prediction requests over HTTP, as on Vertex AI.

    MODEL is a model folder, `default` or a version. It is looked up once, at the start.
    """
    from trainer.host import collector
    from trainer.serve import run_server

    collector.settle()
    run_server(_model(model, **where)[0], host, port)


@click.group()
def models() -> None:
    """List, show and promote a model's versions. The default version is the champion."""


@models.command("list")
@registry_options
def list_versions(
    out: str | None, config_file: str | None, assignments: Sequence[str], as_json: bool
) -> None:
    """List the versions, oldest first. Scores stand side by side only where they can be compared."""
    result = api.list_models(out, **keywords(config_file, assignments))
    registered = [version for version in result.versions if version.run_id]
    newest_or_default = max(registered, key=lambda version: (version.default, version.version), default=None)
    rows = []
    for version in result.versions:
        origin = ("", "", "", "(not registered by a run)", "")
        if version.run_id and newest_or_default:
            created, dataset = version.created[:16].replace("T", " "), version.dataset_fingerprint
            score = _score(version) if dataset == newest_or_default.dataset_fingerprint else OTHER_DATA
            origin = (created, score, dataset, version.run_id, _compared(version))
        rows.append((f"{version.version}{' (default)' if version.default else ''}", *origin))
    text = table(("version", "created (UTC)", "test", "dataset", "run", "on the same test data"), rows)
    if any(OTHER_DATA in row for row in rows):
        text += (
            "\nA score on other data cannot be compared with these. `shardline models show VERSION` gives it."
        )
    finish(as_json, result, text if rows else "No run has been promoted yet.")


def _compared(version: ModelVersion) -> str:
    if not (found := version.comparison):
        return ""
    own, other = (
        format(value, ".2%" if found.is_share else ".4g") for value in (found.value, found.version_value)
    )
    return f"{found.metric} {own} against {other} for version {found.version}"


def _score(version: ModelVersion) -> str:
    if version.mean_average_precision is not None:
        return f"mAP {version.mean_average_precision:.2%}"
    if version.accuracy is None and version.metric:
        value = version.metric.value
        return f"{version.metric.title} {'undefined' if value is None else format(value, '.4g')}"
    return f"{version.accuracy:.2%}"


@models.command()
@click.argument("version", default="default")
@registry_options
def show(
    version: str, out: str | None, config_file: str | None, assignments: Sequence[str], as_json: bool
) -> None:
    """Show where a version came from; without VERSION, the default one."""
    from trainer.settings import Settings
    from trainer.typed_text import format_overrides

    result = api.show_model(version, out=out, **keywords(config_file, assignments))
    shown = result.to_dict()
    if result.run_id:
        defaults = Settings().model_dump(mode="json")
        changed = {name: value for name, value in result.settings.items() if value != defaults.get(name)}
        shown |= {"settings": format_overrides(changed), "reasons": " ".join(result.reasons)}
    shown["comparison"] = _compared(result) or None
    finish(as_json, result, "\n".join(f"{name:<21}{value}" for name, value in shown.items()))


@models.command()
@click.argument("version", type=int, required=False)
@click.option(
    "--run",
    "run_id",
    metavar="RUN",
    help="In place of VERSION: this run's model, even if rejected. An id, its end, or `last`.",
)
@click.option("--deploy", is_flag=True, help="Also move the endpoint to it, as `shardline deploy` does.")
@registry_options
def promote(
    version: int | None,
    run_id: str | None,
    deploy: bool,
    out: str | None,
    config_file: str | None,
    assignments: Sequence[str],
    as_json: bool,
) -> None:
    """Make VERSION the default, without the gate: a rollback. The next run must beat it."""
    if (version is None) == (run_id is None):
        raise click.UsageError("Give either VERSION or --run RUN.")
    with stdout_kept_for(as_json):  # a run's model is exported first
        result = api.promote_model(
            version, run=run_id, deploy=deploy, out=out, **keywords(config_file, assignments)
        )
    text = f"Version {result.version} is the default."
    if result.previous not in (None, result.version):
        text += f" It replaces version {result.previous}."
        text += "" if deploy else " An endpoint follows with `shardline deploy`."
    if result.deployed:
        text += f" {result.deployed.summary}"
    finish(as_json, result, text)


@click.command()
@click.option("--dry-run", is_flag=True, help="Only list what would be removed.")
@click.option(
    "--keep",
    type=click.IntRange(min=0),
    metavar="N",
    help="Keep the datasets of only the default version and the N newest.  [default: of every version]",
)
@click.option(
    "--abandoned-after",
    type=click.FloatRange(0, 36500),
    default=14,
    show_default=True,
    metavar="DAYS",
    help="An unfinished run that has written nothing for this long is taken to be over.",
)
@click.option(
    "--versions-deleted", is_flag=True, help="Go on although the registry lacks versions that runs made."
)
@registry_options
def clean(config_file: str | None, assignments: Sequence[str], as_json: bool, **given: Any) -> None:
    """Remove old checkpoints, datasets and rejected models. A version's model always stays."""
    from rich.filesize import decimal

    result = api.clean(**given, **keywords(config_file, assignments))
    text = "There is nothing to remove."
    if result.removed:
        rows = [(item.kind, decimal(item.bytes), item.location) for item in result.removed]
        verb = "Would free" if result.dry_run else "Freed"
        text = f"{table(('what', 'size', 'location'), rows)}\n{verb} {decimal(result.bytes)}."
    finish(as_json, result, text)


def _model(
    model: str,
    out: str | None,
    config_file: str | None,
    assignments: Sequence[str],
    trust_code: bool,
    may_use_export: bool = True,
) -> tuple[str, int | None]:
    settings = keywords(config_file, assignments)
    return find_model(
        model, out, settings.pop("config"), settings, trust_code=trust_code, may_use_export=may_use_export
    )
