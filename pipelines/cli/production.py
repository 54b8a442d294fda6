"""The commands for a model in use: export and drift."""

from collections.abc import Sequence
from typing import Any

import click

from pipelines.api import production as api
from pipelines.cli import printing
from pipelines.cli.options import (
    config_option,
    finish,
    json_option,
    model_keywords,
    registry_options,
    runs_option,
    set_option,
    stdout_kept_for,
    table,
    trust_code_option,
)

SHOWN = 10


@click.command()
@click.argument("model")
@click.option("--out", required=True, metavar="DIR", help="The folder to write.")
@runs_option
@click.option("--dataset", metavar="DIR", help="A prepared dataset to check on.  [default: the model's own]")
@click.option("--int8", is_flag=True, help="Quantise, and fail unless accuracy holds.")
@trust_code_option
@config_option
@set_option
@json_option
def export(config_file: str | None, assignments: Sequence[str], as_json: bool, **given: Any) -> None:
    """Write MODEL as ONNX, with an example that needs no PyTorch.

    MODEL is a model folder, `default` or a version.
    """
    with stdout_kept_for(as_json):
        result = api.export(**given, **model_keywords(config_file, assignments))
    agreement = f"{result.agreement:.1%} of {result.checked_images:,} images get PyTorch's label"
    lines = printing.places(onnx=result.onnx, example=result.example, check=agreement)
    finish(as_json, result, "\n".join(lines + printing.size(result)))


@click.command()
@click.argument("model")
@click.argument("paths", metavar="PATH...", nargs=-1, required=True)
@click.option(
    "--report", default="shardline-drift.html", show_default=True, metavar="FILE", help="The page to write."
)
@trust_code_option
@registry_options
def drift(config_file: str | None, assignments: Sequence[str], as_json: bool, **given: Any) -> None:
    """Say whether unlabelled images still look like MODEL's training data.

    MODEL is a model folder, `default` or a version.
    """
    with stdout_kept_for(as_json):
        result = api.drift(**given, **model_keywords(config_file, assignments))
    shares = [
        (item.label, f"{item.share:.0%}", f"{item.usual_share:.0%}") for item in result.class_shares[:SHOWN]
    ]
    lines = [result.summary, table(("predicted", "now", "in validation"), shares), "Most worth labelling:"]
    lines += [f"  {item.path}" for item in result.to_label[:SHOWN]]
    finish(
        as_json, result, "\n".join(lines + printing.places(report=result.report, label=result.labelling_page))
    )
