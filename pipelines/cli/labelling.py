"""The command that chooses new images to label."""

from collections.abc import Sequence
from typing import Any

import click

from pipelines.api import labelling as api
from pipelines.cli import printing
from pipelines.cli.options import (
    config_option,
    finish,
    json_option,
    model_keywords,
    runs_option,
    set_option,
    stdout_kept_for,
    trust_code_option,
)

SHOWN = 5


@click.command()
@click.argument("model")
@click.argument("paths", metavar="PATH...", nargs=-1, required=True)
@click.option("--count", required=True, type=int, metavar="N", help="How many images to choose.")
@click.option(
    "--out", required=True, metavar="DIR", help="The folder given to `run`, or another for the page."
)
@runs_option
@trust_code_option
@config_option
@set_option
@json_option
def select(config_file: str | None, assignments: Sequence[str], as_json: bool, **given: Any) -> None:
    """Choose the images whose labels would teach MODEL most, and write a page to label them on.

    MODEL is a model folder, `default` or a version.
    """
    with stdout_kept_for(as_json):
        result = api.select(**given, **model_keywords(config_file, assignments))
    lines = [result.summary]
    if result.unreadable:
        lines.append(
            f"{len(result.unreadable):,} file(s) could not be read. {result.unreadable_list} lists them all."
        )
        lines += [f"  {item.path}: {item.reason}" for item in result.unreadable[:SHOWN]]
    lines += printing.places(page=result.page)
    if result.images:
        lines.append("Label them there, download the file, and run again with --set new_labels=FILE.")
    finish(as_json, result, "\n".join(lines))
