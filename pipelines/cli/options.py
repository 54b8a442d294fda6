"""What the commands share."""

import contextlib
import json
import sys
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Any

import click

from trainer.errors import InputError

if TYPE_CHECKING:
    from pipelines.api.results import Result

json_option = click.option("--json", "as_json", is_flag=True, help="Print the result as one JSON object.")
set_option = click.option(
    "--set",
    "assignments",
    multiple=True,
    metavar="NAME=VALUE",
    help="A setting; may repeat. `shardline settings` lists them.",
)
config_option = click.option(
    "--config", "config_file", metavar="FILE", help="The configuration, if not ./shardline.toml."
)
registry_out_option = click.option(
    "--out", metavar="DIR", help="The folder given to `run`. Without it: shardline.toml's project."
)
runs_option = click.option(
    "--runs",
    metavar="DIR",
    help="For a version: the folder given to `run`, if --out is another. Else shardline.toml's project is used.",
)
platform_option = click.option(
    "--platform",
    type=click.Choice(["vertex", "kubeflow"], case_sensitive=False),
    help="Where it runs.  [default: vertex, unless shardline.toml has [kubeflow] and no project]",
)
pipeline_option = click.option(
    "--pipeline", metavar="FILE.py:NAME", help="A KFP pipeline of your own, in place of Shardline's."
)
parameter_option = click.option(
    "--parameter",
    "parameters",
    multiple=True,
    metavar="NAME=VALUE",
    help="A parameter of your own pipeline; may repeat.",
)
trust_code_option = click.option(
    "--trust-code", is_flag=True, help="Run the model's own code, although your workspace did not train it."
)
dry_run_option = click.option(
    "--dry-run", is_flag=True, help="Print what would be made or changed, and change nothing."
)
trial_option = click.option(
    "--trial", is_flag=True, help="Score on validation only, and leave the test split and the registry alone."
)


def finish(as_json: bool, result: "Result | Mapping[str, Any]", text: str) -> None:
    if as_json:
        text = json.dumps(result if isinstance(result, Mapping) else result.to_dict(), allow_nan=False)
    click.echo(text)


def stdout_kept_for(as_json: bool) -> contextlib.AbstractContextManager[object]:
    """Redirects the prints of a user's own code, so that they do not land beside the JSON."""
    return contextlib.redirect_stdout(sys.stderr if as_json else sys.stdout)


def keywords(config_file: str | None, assignments: Sequence[str], trial: bool = False) -> dict[str, Any]:
    """--config and --set as the API takes them. Checked here, or `--set wait=1` would pass for an argument."""
    from trainer.settings import parse_settings
    from trainer.typed_text import parse_assignment

    settings: dict[str, Any] = dict(map(parse_assignment, assignments))
    parse_settings(settings)
    return settings | ({"trial": True} if trial else {}) | {"config": config_file}


def model_keywords(config_file: str | None, assignments: Sequence[str]) -> dict[str, Any]:
    """Those of `keywords` that say where a model is."""
    given = keywords(config_file, assignments)
    return {name: value for name, value in given.items() if name in ("config", "model_name")}


def parsed_parameters(assignments: Sequence[str]) -> dict[str, str]:
    """Parses NAME=VALUE pairs. Unlike a setting's, a parameter's name and value are taken exactly as given."""
    parameters = {}
    for assignment in assignments:
        name, equals, value = assignment.partition("=")
        if not (name and equals):
            raise InputError(f"Cannot read the parameter {assignment!r}. Write it as NAME=VALUE.")
        parameters[name] = value
    return parameters


def registry_options(command: Callable[..., None]) -> Callable[..., None]:
    """Gives the command `out`, `config_file`, `assignments` and `as_json`."""
    return registry_out_option(config_option(set_option(json_option(command))))


def table(header: Sequence[str], rows: Iterable[Sequence[object]]) -> str:
    lines = [list(map(str, row)) for row in (header, *rows)]
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    return "\n".join("  ".join(map(str.ljust, line, widths)).rstrip() for line in lines)
