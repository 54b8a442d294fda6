"""The `shardline` command. Commands import their work when they run, so that --help answers at once."""

import importlib
import io
import json
import shlex
import sys
from collections.abc import Sequence

import click

from trainer.errors import PermanentError, Remedy
from trainer.host import collector, progress

# Each command, and the module of this package that defines it under the same name.
COMMANDS = {
    "demo": "local",
    "run": "local",
    "plan": "local",
    "prepare": "local",
    "audit": "local",
    "train": "local",
    "job": "local",
    "compile": "local",
    "settings": "local",
    "evaluate": "trained",
    "predict": "trained",
    "serve": "trained",
    "export": "production",
    "drift": "production",
    "select": "labelling",
    "models": "trained",
    "runs": "runs",
    "clean": "trained",
    "init": "cloud",
    "doctor": "cloud",
    "publish": "cloud",
    "submit": "cloud",
    "schedule": "cloud",
    "deploy": "deploying",
    "undeploy": "deploying",
    "batch": "deploying",
}


class Commands(click.Group):
    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(COMMANDS)

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        if cmd_name not in COMMANDS:
            return None
        return getattr(importlib.import_module(f"{__package__}.{COMMANDS[cmd_name]}"), cmd_name)


@click.group(cls=Commands, context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 100})
@click.version_option(package_name="shardline")
def shardline() -> None:
    """Labelled images in, a registered PyTorch model out: on this machine, on Vertex AI or on Kubeflow."""


def main() -> None:
    collector.defer_collection()
    progress.hide_pillow_warnings()
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="surrogateescape")  # a file's name is printed as its own bytes
    try:
        sys.exit(shardline.main(prog_name="shardline", standalone_mode=False))
    except click.ClickException as misuse:
        misuse.show()
        _exit(misuse.format_message(), misuse.exit_code)
    except click.Abort:
        click.echo("Stopped. The same command continues where this one left off.", err=True)
        _exit("interrupted", 130)
    except (PermanentError, OSError) as caught:
        from pipelines.api.calls import to_user_error

        error = to_user_error(caught) if isinstance(caught, OSError) else caught
        click.echo(f"Error: {error}", err=True)
        for remedy in (remedies := getattr(error, "remedies", ())):
            click.echo(f"\n{remedy['says']}\n  {command_with(remedy, sys.argv[1:])}", err=True)
        _exit(str(error), getattr(error, "exit_status", 1), remedies)


def command_with(remedy: Remedy, arguments: list[str]) -> str:
    """The command that was typed, with the remedy applied, ready to paste into a shell."""
    from trainer.typed_text import canonical

    words: list[str] = []
    for word in arguments:
        is_joined = word.startswith("--set=")
        name = canonical(word.removeprefix("--set=").partition("=")[0])
        if (is_joined or words[-1:] == ["--set"]) and name in remedy["settings"]:
            words = words if is_joined else words[:-1]
        else:
            words.append(word)
    if "data" in remedy and (place := _place_of_data(words)) is not None:
        words[place] = remedy["data"]
    added = [word for item in remedy["settings"].items() for word in ("--set", "=".join(item))]
    end = words.index("--") if "--" in words else len(words)
    return shlex.join(["shardline", *words[:end], *added, *words[end:]])


def _place_of_data(words: list[str]) -> int | None:
    """Parses the words with each replaced by its position, since an option's value may equal the data's path."""
    command: click.Command | None = shardline
    start = 0
    while isinstance(command, click.Group):
        command, start = command.get_command(click.Context(command), words[start]), start + 1
    assert command
    places = [word if word.startswith("-") else str(at) for at, word in enumerate(words)][start:]
    place = command.make_context("", places, resilient_parsing=True).params.get("data") or ""
    return int(place) if place.isdecimal() else None


def _exit(message: str, status: int, remedies: Sequence[Remedy] = ()) -> None:
    if "--json" in sys.argv[1:]:
        click.echo(json.dumps({"error": message} | ({"remedies": remedies} if remedies else {})))
    sys.exit(status)
