"""What the commands share."""

import json
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import click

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


def finish(as_json: bool, result: Mapping[str, Any], text: str) -> None:
    click.echo(json.dumps(result, allow_nan=False) if as_json else text)


def registry_options(command: Callable[..., None]) -> Callable[..., None]:
    """Gives the command `out`, `config_file`, `assignments` and `as_json`."""
    out_option = click.option(
        "--out", metavar="DIR", help="The folder given to `run`. Without it: shardline.toml's project."
    )
    return out_option(config_option(set_option(json_option(command))))


def table(header: Sequence[str], rows: Iterable[Sequence[object]]) -> str:
    lines = [list(map(str, row)) for row in (header, *rows)]
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    return "\n".join("  ".join(map(str.ljust, line, widths)).rstrip() for line in lines)
