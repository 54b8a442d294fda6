"""The commands that need no cloud."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import click

from pipelines.cli.cloud import image_options
from pipelines.cli.options import config_option, finish, json_option, set_option

MOST_REJECTS_SHOWN = 10


def settings_options(command: Callable[..., None]) -> Callable[..., None]:
    return set_option(config_option(json_option(command)))


def out_option(help_text: str, **options: Any) -> Callable[..., Any]:
    return click.option("--out", metavar="DIR", help=help_text, required=not options, **options)


@click.command()
@out_option("Where the images and the results go.", default="shardline-demo", show_default=True)
@set_option
@json_option
def demo(out: str, assignments: Sequence[str], as_json: bool) -> None:
    """Train on a small drawn image set. It takes two replicas and no network."""
    import os

    from pipelines.config import Config, typed_settings
    from pipelines.local import demo as shapes
    from trainer import storage
    from trainer.errors import InputError

    if storage.is_bucket(out):
        raise InputError("The demo needs a local --out. To try a bucket, use `shardline run`.")
    typed = typed_settings(Config(settings=shapes.SETTINGS), assignments)
    images = os.path.join(storage.absolute(out), "images")
    shapes.draw_images(images, shapes.IMAGES_PER_CLASS)
    _run(images, out, typed, as_json)


@click.command()
@click.argument("data")
@out_option("The root for datasets, checkpoints, models, reports and the registry.")
@settings_options
def run(data: str, out: str, assignments: Sequence[str], config_file: str | None, as_json: bool) -> None:
    """Run the compiled pipeline here. It prepares DATA, trains, evaluates and registers."""
    _run(data, out, _typed(config_file, assignments), as_json)


@click.command()
@click.argument("data")
@out_option("The folder given to `run`, to check the data against its champion.", default=None)
@settings_options
def plan(
    data: str, out: str | None, assignments: Sequence[str], config_file: str | None, as_json: bool
) -> None:
    """Show what a Vertex AI run would train, and may use at most."""
    from components.registry import open_registry
    from pipelines.config import load_config
    from pipelines.local.dry_run import dry_run
    from trainer import storage
    from trainer.settings import parse_settings
    from trainer.workspace import Workspace

    config, chosen = load_config(config_file), parse_settings(_typed(config_file, assignments))
    registry = None
    if out:
        registry = open_registry(Workspace.of(out, chosen.model_name), "", "")
    elif config.project and config.region and config.root and storage.is_bucket(storage.absolute(data)):
        registry = config.registry(chosen.model_name)
    finish(as_json, *dry_run(data, chosen, config.deployment(), registry))


@click.command()
@click.argument("data")
@out_option("The root; `shardline run` with the same one reuses the dataset.")
@settings_options
def prepare(data: str, out: str, assignments: Sequence[str], config_file: str | None, as_json: bool) -> None:
    """Convert DATA to TFRecord shards, and nothing more."""
    from components.data.listing import scan
    from components.data.prepare import prepare as prepare_dataset
    from trainer import storage
    from trainer.data.dataset import SPLITS
    from trainer.settings import parse_settings
    from trainer.workspace import Workspace

    chosen = parse_settings(_typed(config_file, assignments))
    prepared = prepare_dataset(
        scan(storage.absolute(data), chosen), chosen, Workspace.of(out, chosen.model_name)
    )
    dataset = prepared.dataset
    counts = {split: dataset.count(split) for split in SPLITS}
    result = {
        "dataset": dataset.location,
        "fingerprint": dataset.manifest.fingerprint,
        "classes": dataset.classes,
        "counts": counts,
        "shards": {split: dataset.shard_locations(split) for split in SPLITS},
        "converted": prepared.converted,
        "rejected": [{"path": reject.path, "reason": reject.reason} for reject in prepared.rejected],
        "report": prepared.report,
    }
    lines = [f"Set aside {reject.path}: {reject.reason}" for reject in prepared.rejected[:MOST_REJECTS_SHOWN]]
    if len(prepared.rejected) > len(lines):
        lines.append(f"... and {len(prepared.rejected) - len(lines):,} more, listed in the report.")
    finish(as_json, result, "\n".join([*lines, *_places(result, "dataset", "report")]))


@click.command()
@click.argument("dataset")
@out_option("Where checkpoints, logs and the model go.")
@click.option("--in-process", is_flag=True, help="One process and no loader workers, so breakpoint() works.")
@settings_options
def train(
    dataset: str,
    out: str,
    in_process: bool,
    assignments: Sequence[str],
    config_file: str | None,
    as_json: bool,
) -> None:
    """Train on a prepared DATASET. The same command resumes."""
    import contextlib
    import sys

    from pipelines.local import training
    from pipelines.local.settings import for_this_machine
    from trainer.settings import parse_settings

    chosen = parse_settings(for_this_machine(_typed(config_file, assignments)))
    with contextlib.redirect_stdout(sys.stderr if as_json else sys.stdout):
        result = training.train(dataset, out, chosen, in_process)
    finish(as_json, result, "\n".join([*_speed(result), *_places(result, "model", "logs")]))


@click.command()
@click.option("--out", metavar="FILE", default="dist/pipeline.yaml", show_default=True, help="The template.")
@image_options
@settings_options
def compile(
    out: str,
    custom_loop: bool,
    assignments: Sequence[str],
    config_file: str | None,
    as_json: bool,
    **images: Any,
) -> None:
    """Compile the pipeline to one YAML. Settings become its defaults."""
    from pipelines.compiler import compile_template
    from pipelines.config import load_config
    from trainer import storage
    from trainer.host import progress

    deployment = load_config(config_file).deployment(**images)
    template = compile_template(deployment, _typed(config_file, assignments), custom_loop)
    storage.write_bytes(storage.absolute(out), template.encode())
    if not deployment.published:
        progress.say(
            "This template names no images, so Vertex AI cannot run it. `shardline publish` builds them."
        )
    finish(as_json, {"template": storage.absolute(out), "has_images": deployment.published}, f"Wrote {out}")


@click.command()
@json_option
def settings(as_json: bool) -> None:
    """List every setting, with its default."""
    from trainer.settings import Settings, group_of

    fields = {
        name: {"default": field.default, "group": group_of(name), "description": field.description}
        for name, field in Settings.model_fields.items()
    }
    entries = (
        f"{name}={str(field['default']).lower()}\n{click.wrap_text(field['description'], 100, '    ', '    ')}"
        for name, field in fields.items()
    )
    finish(as_json, fields, "\n".join(entries))


def _typed(config_file: str | None, assignments: Sequence[str]) -> dict[str, Any]:
    from pipelines.config import load_config, typed_settings

    return typed_settings(load_config(config_file), assignments)


def _run(data: str, out: str, typed: Mapping[str, Any], as_json: bool) -> None:
    from components.deployment import Deployment
    from pipelines import compiler
    from pipelines.local import runner
    from pipelines.local.settings import for_this_machine
    from trainer import storage

    parameters = compiler.parameters(storage.absolute(data), storage.absolute(out), for_this_machine(typed))
    template = compiler.compile_template(Deployment(), custom_loop="entry_point" in parameters)
    result = runner.run_template(template, parameters)
    headline = result["outcome"].capitalize()
    if result.get("version"):
        headline += f": version {result['version']} {'is' if result['outcome'] == 'promoted' else 'stays'} the default"
    lines = [f"\n{headline}.", *result.get("reasons", [])]
    if metrics := result.get("metrics"):
        interval = "{:.3f} to {:.3f}".format(*metrics["accuracy_interval"])
        lines.append(
            f"Accuracy  {metrics['accuracy']:.3f} on {metrics['count']:,} test images (95%: {interval})"
        )
    if result["outcome"] != "unchanged":
        lines += _speed(result["training"])
    lines += _places(result, "model", "report")
    if result.get("champion_model") not in (None, result["model"]):
        lines.append(f"Champion  {result['champion_model']}")
    if "run_id" in result:
        lines.append(f"Run       {result['run_id']}")
    finish(as_json, result, "\n".join(lines))


def _speed(training: Mapping[str, Any]) -> list[str]:
    if not training["images_per_second"]:
        return []
    line = f"Speed     {training['images_per_second']:,.0f} images/s"
    line += f", peak memory {training['peak_memory_bytes'] / 2**30:.1f} GiB a process"
    if training["gpu_utilisation"] is not None:
        line += f", GPU {training['gpu_utilisation']:.0%} busy"
    return [line, f"          {training['bottleneck']}"]


def _places(result: Mapping[str, Any], *names: str) -> list[str]:
    return [f"{name.capitalize():<10}{result[name]}" for name in names if name in result]
