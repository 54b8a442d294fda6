"""Progress for a person: a bar on a terminal, plain lines elsewhere.

Steps and replicas run under a runner that swallows their output, so they also append their events to the
file that SHARDLINE_EVENTS names, and the command line shows them.
"""

import contextlib
import json
import os
import sys
import time
import warnings
from collections.abc import Callable, Iterator
from typing import Any

EVENTS_VARIABLE = "SHARDLINE_EVENTS"
SECONDS_BETWEEN_EVENTS = 0.2
SECONDS_BETWEEN_LINES = 15


class Display:
    """Shows events on standard error."""

    def __init__(self) -> None:
        self._bar: Any = None
        self._last_line = time.monotonic()

    def show(self, event: dict[str, Any]) -> None:
        if "total" not in event:
            self.close()
            if event["text"]:
                self._print(event["text"])
        elif sys.stderr.isatty():
            self._draw(event)
        elif time.monotonic() - self._last_line >= SECONDS_BETWEEN_LINES:
            self._print(f"{event['text']}: {event['done']:,}/{event['total']:,} {event['note']}".rstrip())

    def close(self) -> None:
        if self._bar is not None:
            self._bar.stop()
            self._bar = None

    def _print(self, text: str) -> None:
        print(text, file=sys.stderr, flush=True)
        self._last_line = time.monotonic()

    def _draw(self, event: dict[str, Any]) -> None:
        from rich import console, progress

        if self._bar is None:
            self._bar = progress.Progress(
                progress.TextColumn("{task.description}", markup=False),
                progress.BarColumn(),
                progress.MofNCompleteColumn(),
                progress.TimeRemainingColumn(),
                progress.TextColumn("{task.fields[note]}", markup=False),
                console=console.Console(stderr=True),
                transient=True,
                redirect_stdout=False,
                redirect_stderr=False,
            )
            self._bar.add_task(event["text"], note="")
            self._bar.start()
        self._bar.update(
            0, description=event["text"], completed=event["done"], total=event["total"], note=event["note"]
        )


display = Display()


def hide_pillow_warnings() -> None:
    """For a program's start. Pillow remarks on odd files without naming them; what matters is reported."""
    warnings.filterwarnings("ignore", module=r"PIL\.")


def say(text: str) -> None:
    _emit({"text": text})


def warn(text: str) -> None:
    say(f"Warning: {text}")


@contextlib.contextmanager
def bar(text: str, total: int, done: int = 0, shown: bool = True) -> Iterator[Callable[..., None]]:
    """Yields `advance(count=1, note="")`."""
    last_event = 0.0

    def advance(count: int = 1, note: str = "") -> None:
        nonlocal done, last_event
        done += count
        if shown and time.monotonic() - last_event >= SECONDS_BETWEEN_EVENTS:
            last_event = time.monotonic()
            _emit({"text": text, "done": done, "total": total, "note": note})

    try:
        yield advance
    finally:
        if shown:
            say("")


def _emit(event: dict[str, Any]) -> None:
    display.show(event)
    if path := os.environ.get(EVENTS_VARIABLE):
        with contextlib.suppress(OSError), open(path, "a") as file:
            file.write(json.dumps(event) + "\n")
