"""What the commands share."""

import json
from collections.abc import Mapping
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
