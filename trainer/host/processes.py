"""Ends processes, and notices when the command that started this one has ended."""

import contextlib
import os
import signal
import threading
import time
from collections.abc import Iterable

import psutil

# In a local run, the process id of the user's command. Its children end with it, even if it is killed outright.
OWNER_VARIABLE = "SHARDLINE_OWNER"
OWNER_POLL_SECONDS = 0.5


def send(processes: Iterable[psutil.Process], number: int) -> None:
    for process in processes:
        with contextlib.suppress(psutil.NoSuchProcess):
            process.send_signal(number)


def descendants(process: psutil.Process) -> list[psutil.Process]:
    try:
        return process.children(recursive=True)
    except psutil.NoSuchProcess:
        return []


def kill_trees(roots: Iterable[psutil.Process]) -> list[psutil.Process]:
    """Returns the processes that were sent the signal, which may take a moment to end."""
    members = [member for root in roots for member in (root, *descendants(root))]
    send(members, signal.SIGKILL)
    return members


def is_alive(process: psutil.Process) -> bool:
    try:
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


def owner_has_gone() -> bool:
    owner = os.environ.get(OWNER_VARIABLE)
    try:
        return owner is not None and not is_alive(psutil.Process(int(owner)))
    except psutil.NoSuchProcess:
        return True


def end_with_owner() -> None:
    """Ends this process and all below it if the user's command is killed, so that a stopped run does no more."""

    def watch() -> None:
        while not owner_has_gone():
            time.sleep(OWNER_POLL_SECONDS)
        kill_trees(psutil.Process().children())
        os._exit(1)

    threading.Thread(target=watch, daemon=True).start()
