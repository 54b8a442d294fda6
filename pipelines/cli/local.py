"""The commands that need no cloud."""

import shlex
from collections.abc import Callable, Sequence
from typing import Any

import click

from pipelines.api import local as api
from pipelines.cli import printing
from pipelines.cli.cloud import image_options
from pipelines.cli.options import (
    config_option,
    finish,
    json_option,
    keywords,
    parameter_option,
    parsed_parameters,
    pipeline_option,
    platform_option,
    set_option,
    stdout_kept_for,
    trial_option,
)
from trainer.host import collector

MOST_REJECTS_SHOWN, MOST_SUSPECTS_SHOWN = 10, 5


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
    settings = keywords(None, assignments)
    del settings["config"]  # the demo has settings of its own
    result = api.demo(out, **settings)
    finish(as_json, result, printing.run_summary(result))


@click.command()
@click.argument("data")
@out_option("The root for datasets, checkpoints, models, reports and the registry.")
@trial_option
@pipeline_option
@parameter_option
@settings_options
def run(
    trial: bool,
    parameters: Sequence[str],
    assignments: Sequence[str],
    config_file: str | None,
    as_json: bool,
    **given: Any,
) -> None:
    """Run the compiled pipeline here. It prepares DATA, trains, evaluates and registers."""
    settings = keywords(config_file, assignments, trial)
    with stdout_kept_for(as_json):
        result = api.run(parameters=parsed_parameters(parameters), **given, **settings)
    finish(as_json, result, printing.run_summary(result))


@click.command()
@click.argument("data")
@out_option("The folder given to `run`, to plan a run on this machine against its champion.", default=None)
@platform_option
@settings_options
def plan(assignments: Sequence[str], config_file: str | None, as_json: bool, **given: Any) -> None:
    """Show what a run would train, its likely hours, and the most that it may use."""
    result = api.plan(**given, **keywords(config_file, assignments))
    finish(as_json, result, f"{result.summary}\nAdd --json to see the job request.")


@click.command()
@click.argument("data")
@out_option("The root; `shardline run` with the same one reuses the dataset.")
@settings_options
def prepare(data: str, out: str, assignments: Sequence[str], config_file: str | None, as_json: bool) -> None:
    """Convert DATA to TFRecord shards, and nothing more."""
    result = api.prepare(data, out, **keywords(config_file, assignments))
    lines = [f"Set aside {reject.path}: {reject.reason}" for reject in result.rejected[:MOST_REJECTS_SHOWN]]
    if len(result.rejected) > len(lines):
        lines.append(f"... and {len(result.rejected) - len(lines):,} more, listed in the report.")
    lines += [result.source, *printing.new_labels(result.new_labels)]
    lines += printing.places(dataset=result.dataset, report=result.report)
    finish(as_json, result, "\n".join(lines))


@click.command()
@click.argument("data")
@out_option("The root; `shardline run` with the same one reuses the dataset and the embeddings.")
@settings_options
def audit(data: str, out: str, assignments: Sequence[str], config_file: str | None, as_json: bool) -> None:
    """Find wrong labels and near copies in DATA, without training."""
    with stdout_kept_for(as_json):
        result = api.audit(data, out, **keywords(config_file, assignments))
    lines = [
        f"{suspect.path}: labelled {suspect.label}, and looks like {suspect.suggested}"
        for suspect in result.suspect_labels[:MOST_SUSPECTS_SHOWN]
    ]
    lines += printing.places(data=result.source, findings=result.summary, review=result.report)
    finish(as_json, result, "\n".join(lines))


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
    if in_process:
        collector.settle()
    with stdout_kept_for(as_json):
        result = api.train(dataset, out, in_process=in_process, **keywords(config_file, assignments))
    lines = [*printing.speed(result), *printing.places(model=result.model, logs=result.logs)]
    finish(as_json, result, "\n".join(lines))


@click.command()
@click.argument("dataset")
@out_option("Where the job, checkpoints and the model go. Every replica must see it.")
@settings_options
def job(dataset: str, out: str, assignments: Sequence[str], config_file: str | None, as_json: bool) -> None:
    """Write a job for replicas that you start, and print their command."""
    with stdout_kept_for(as_json):
        result = api.job(dataset, out, **keywords(config_file, assignments))
    finish(
        as_json, result, "\n".join(printing.places(command=shlex.join(result.command), model=result.model))
    )


@click.command()
@click.option("--out", metavar="FILE", default="dist/pipeline.yaml", show_default=True, help="The template.")
@platform_option
@image_options
@pipeline_option
@settings_options
def compile(
    out: str, assignments: Sequence[str], config_file: str | None, as_json: bool, **given: Any
) -> None:
    """Compile the pipeline to one YAML. Settings become its defaults."""
    with stdout_kept_for(as_json):
        result = api.compile(out, **given, **keywords(config_file, assignments))
    finish(as_json, result, f"Wrote {out}")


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
