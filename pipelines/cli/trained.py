"""The commands for a model that has been trained: evaluate, predict, serve, models and clean."""

import csv
import dataclasses
import json
import sys
from collections.abc import Callable, Iterable, Sequence
from typing import TYPE_CHECKING, Any

import click

from pipelines.cli.options import config_option, finish, json_option, set_option
from trainer.errors import InputError

if TYPE_CHECKING:
    from components.registry import Registry, Version

CLASSES_SHOWN = 20
FORMULA_STARTS = ("=", "+", "-", "@", "\t", "\r", "\n")


@click.command()
@click.argument("model")
@click.argument("dataset")
@json_option
def evaluate(model: str, dataset: str, as_json: bool) -> None:
    """Score a model folder on a prepared dataset's test split."""
    from trainer.data.dataset import Dataset
    from trainer.workspace.model_folder import ModelFolder

    ModelFolder.open(model)  # a wrong path is refused before torch loads
    Dataset.open(dataset)
    from components.evaluation.on_demand import evaluate_model

    metrics = evaluate_model(model, dataset)
    top5 = "" if metrics.top5_accuracy is None else f", top-5 {metrics.top5_accuracy:.2%}"
    interval = "{:.1%} to {:.1%}".format(*metrics.accuracy_interval)
    lines = [
        f"Accuracy {metrics.accuracy:.2%} (95%: {interval}) on {metrics.count:,} images{top5}, "
        f"macro F1 {metrics.macro_f1:.3f}"
    ]
    classes = list(metrics.per_class.items())
    if len(classes) > CLASSES_SHOWN:
        lines.append(f"The weakest {CLASSES_SHOWN} of {len(classes):,} classes (--json has them all):")
        classes = sorted(classes, key=lambda item: (not item[1].count, item[1].f1))[:CLASSES_SHOWN]
    rows = [
        (name, f"{of.precision:.3f}", f"{of.recall:.3f}", f"{of.f1:.3f}", of.count) for name, of in classes
    ]
    lines.append(_table(("class", "precision", "recall", "F1", "images"), rows))
    finish(as_json, metrics.model_dump(), "\n".join(lines))


@click.command()
@click.argument("model")
@click.argument("paths", metavar="PATH...", nargs=-1, required=True)
@json_option
def predict(model: str, paths: tuple[str, ...], as_json: bool) -> None:
    """Classify files and folders, local or gs://. Prints CSV: path, label, score, error."""
    from trainer.prediction.predictor import predict_paths

    rows = predict_paths(model, paths)
    if as_json:  # row by row, so that memory does not grow with the number of files
        sys.stdout.write('{"predictions": [')
        for position, row in enumerate(rows):
            sys.stdout.write((", " if position else "") + json.dumps(dataclasses.asdict(row)))
        sys.stdout.write("]}\n")
        return
    sys.stdout.reconfigure(encoding="utf-8", errors="surrogateescape", newline="")  # type: ignore[union-attr]
    writer = csv.writer(sys.stdout, lineterminator="\n")
    quoting_writer = csv.writer(sys.stdout, lineterminator="\n", quoting=csv.QUOTE_ALL)
    writer.writerow(("path", "label", "score", "error"))
    for row in rows:
        score = "" if row.score is None else f"{row.score:.6f}"
        cells = (_as_text(row.path), _as_text(row.label), score, _as_text(row.error))
        # Older Pythons leave a lone carriage return unquoted, which would start a new row.
        (quoting_writer if "\r" in "".join(cells) else writer).writerow(cells)


@click.command()
@click.argument("model")
@click.option(
    "--host", default="127.0.0.1", show_default=True, help="The address to listen on; 0.0.0.0 for all."
)
@click.option(
    "--port", type=click.IntRange(0, 65535), help="0 picks a free one.  [default: $AIP_HTTP_PORT, or 8080]"
)
def serve(model: str, host: str, port: int | None) -> None:
    """Answer prediction requests over HTTP, as on Vertex AI."""
    from trainer.serve import run_server

    run_server(model, host, port)


def _registry_options(command: Callable[..., None]) -> Callable[..., None]:
    out_option = click.option(
        "--out", metavar="DIR", help="The folder given to `run`. Without it: shardline.toml's project."
    )
    return out_option(config_option(set_option(json_option(command))))


@click.group()
def models() -> None:
    """List, show and promote a model's versions. The default version is the champion."""


@models.command("list")
@_registry_options
def list_versions(as_json: bool, **where: Any) -> None:
    """List the versions, oldest first."""
    versions = _open_registry(**where).versions()
    rows = []
    for version in versions:
        lineage = version.lineage
        origin = ("", "", "", "(not registered by a run)")
        if lineage:
            created = lineage.created[:16].replace("T", " ")
            origin = (created, f"{lineage.accuracy:.2%}", lineage.dataset_fingerprint, lineage.run_id)
        rows.append((f"{version.version}{' (default)' if version.default else ''}", *origin))
    table = _table(("version", "created (UTC)", "accuracy", "dataset", "run"), rows)
    result = {
        "default": next((version.version for version in versions if version.default), None),
        "versions": [_described(version) for version in versions],
    }
    finish(as_json, result, table if versions else "No run has been promoted yet.")


@models.command()
@click.argument("version", type=int, required=False)
@_registry_options
def show(version: int | None, as_json: bool, **where: Any) -> None:
    """Show where a version came from; without VERSION, the default one."""
    from trainer.settings import Settings, format_overrides

    registry = _open_registry(**where)
    found = registry.champion() if version is None else registry.get(version)
    if found is None:
        raise InputError("There is no version to show: no run has been promoted yet.")
    result = _described(found)
    shown = dict(result)
    if found.lineage:
        defaults = Settings().model_dump(mode="json")
        changed = {name: value for name, value in result["settings"].items() if value != defaults.get(name)}
        shown |= {"settings": format_overrides(changed), "reasons": " ".join(result["reasons"])}
    finish(as_json, result, "\n".join(f"{name:<21}{value}" for name, value in shown.items()))


@models.command()
@click.argument("version", type=int, required=False)
@click.option(
    "--run", "run_id", metavar="RUN", help="In place of VERSION: this run's model, even if rejected."
)
@_registry_options
def promote(version: int | None, run_id: str | None, as_json: bool, **where: Any) -> None:
    """Make VERSION the default, without the gate: a rollback. The next run must beat it."""
    from components.run import register

    if version is not None and run_id is None:
        previous = register.promote(_open_registry(**where), version)
    elif run_id is not None and version is None:
        promoted, previous = register.promote_run(_open_registry(**where), run_id)
        version = promoted.version
    else:
        raise click.UsageError("Give either VERSION or --run RUN.")
    text = f"Version {version} is the default."
    if previous and previous.version != version:
        text += f" It replaces version {previous.version}. An endpoint keeps serving what was deployed to it."
    finish(as_json, {"version": version, "previous": previous.version if previous else None}, text)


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
@_registry_options
def clean(
    dry_run: bool,
    keep: int | None,
    abandoned_after: float,
    versions_deleted: bool,
    as_json: bool,
    **where: Any,
) -> None:
    """Remove old checkpoints, datasets and rejected models. A version's model always stays."""
    from rich.filesize import decimal

    from pipelines.clean import clean_workspace

    removed = clean_workspace(_open_registry(**where), keep, abandoned_after, dry_run, versions_deleted)
    total = sum(item.bytes for item in removed)
    text = "There is nothing to remove."
    if removed:
        rows = [(item.kind, decimal(item.bytes), item.location) for item in removed]
        verb = "Would free" if dry_run else "Freed"
        text = f"{_table(('what', 'size', 'location'), rows)}\n{verb} {decimal(total)}."
    result = {"dry_run": dry_run, "bytes": total, "removed": [item._asdict() for item in removed]}
    finish(as_json, result, text)


def _open_registry(out: str | None, config_file: str | None, assignments: Sequence[str]) -> "Registry":
    from components.registry import open_registry
    from pipelines.config import load_config, typed_settings
    from trainer import storage
    from trainer.settings import parse_settings
    from trainer.workspace import Workspace

    config = load_config(config_file)
    typed = typed_settings(config, assignments)
    name = parse_settings(typed).model_name
    if out is None:
        if not (config.project and config.region and config.root):
            raise InputError(
                "Pass --out DIR, the folder that you gave to `shardline run`; or, for Vertex, set project, "
                "region and bucket in shardline.toml (`shardline init` writes one)."
            )
        return config.registry(name)
    out = storage.absolute(out)
    names = [
        folder
        for folder in storage.list_folders(out)
        if {"runs", "datasets"} & set(storage.list_folders(storage.join(out, folder)))
    ]
    if name not in names:
        if not names:
            raise InputError(
                f"{out} holds no runs. Pass the folder that you gave to `shardline run` as --out."
            )
        if "model_name" in typed or len(names) > 1:
            raise InputError(
                f"{out} has no model '{name}'. Add --set model_name= with one of: {', '.join(names)}."
            )
        name = names[0]
    return open_registry(Workspace.of(out, name), "", "")


def _described(version: "Version") -> dict[str, Any]:
    lineage = version.lineage.model_dump(exclude={"workspace"}) if version.lineage else {}
    return version.model_dump(exclude={"lineage"}) | lineage


def _as_text(cell: str | None) -> str:
    """A spreadsheet runs a cell that starts like a formula, unless an apostrophe comes first."""
    return f"'{cell}" if cell and cell.startswith(FORMULA_STARTS) else cell or ""


def _table(header: Sequence[str], rows: Iterable[Sequence[object]]) -> str:
    lines = [list(map(str, row)) for row in (header, *rows)]
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    return "\n".join("  ".join(map(str.ljust, line, widths)).rstrip() for line in lines)
