"""Runs a module in a process of its own, shows its progress, and ends it with all of its children."""

import contextlib
import json
import os
import signal
import subprocess
import sys
import threading
import time
from collections.abc import Iterator
from pathlib import Path

import psutil

from pipelines.local.custom_job import GRACE_SECONDS
from trainer.host import processes, progress, temporary

EXIT_SECONDS = 5.0  # for killed processes to let go of their folders


def follow(module: str, scratch: temporary.TemporaryFolder, log: Path) -> int:
    """Runs the module in the folder `scratch`, with its output in `log`. Returns its exit status."""
    events = Path(scratch.path, "events")
    events.touch()
    environment = os.environ | {
        progress.EVENTS_VARIABLE: str(events),
        processes.OWNER_VARIABLE: str(os.getpid()),
        "PYTHONUNBUFFERED": "1",
        "TMPDIR": scratch.path,  # so that whatever its processes leave goes with the folder
    }
    if search_path := os.environ.get("PYTHONPATH"):
        environment["PYTHONPATH"] = os.pathsep.join(map(os.path.abspath, search_path.split(os.pathsep)))
    with _passing_on_sigterm(), log.open("ab") as output, events.open() as stream:
        child = subprocess.Popen(
            [sys.executable, "-m", module],
            cwd=scratch.path,
            pass_fds=[scratch.lock],
            env=environment,
            stdin=subprocess.DEVNULL,
            stdout=output,
            stderr=output,
        )
        family = [psutil.Process(child.pid)]
        try:
            unread = ""
            while True:
                status = child.poll()
                *lines, unread = (unread + stream.read()).split("\n")
                for line in lines:
                    with contextlib.suppress(json.JSONDecodeError):  # cut short by a full disk
                        progress.display.show(json.loads(line))
                if status is not None:
                    return status
                time.sleep(0.1)
        finally:
            progress.display.close()
            killed = processes.kill_trees(family)
            child.wait()
            _wait_for(killed, EXIT_SECONDS)
            temporary.remove_abandoned(temporary.SHORT_PARENT)  # the replicas' sockets


def _wait_for(ending: list[psutil.Process], seconds: float) -> None:
    deadline = time.monotonic() + seconds
    while any(map(processes.is_alive, ending)) and time.monotonic() < deadline:
        time.sleep(0.05)


@contextlib.contextmanager
def _passing_on_sigterm() -> Iterator[None]:
    """Passes SIGTERM on to the run. Only the main thread can, so a run in another gets no last checkpoint."""
    if threading.current_thread() is not threading.main_thread():
        yield
        return
    previous = signal.signal(signal.SIGTERM, _pass_on_sigterm)
    try:
        yield
    finally:
        signal.signal(signal.SIGTERM, previous)


def _pass_on_sigterm(number: int, frame: object) -> None:
    """Gives the replicas their chance of a last checkpoint, then ends as Ctrl-C would."""
    replicas = []
    for process in processes.descendants(psutil.Process()):
        with contextlib.suppress(psutil.Error):
            if process.cmdline()[1:3] == ["-m", "trainer.task"]:
                replicas.append(process)
    processes.send(replicas, signal.SIGTERM)
    _wait_for(replicas, GRACE_SECONDS)
    raise KeyboardInterrupt
