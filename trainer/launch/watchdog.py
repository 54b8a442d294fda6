"""Finds a stalled machine. Each worker touches a file named after its process id whenever it makes progress."""

import contextlib
import faulthandler
import os
import signal
import time
from pathlib import Path

import psutil

from trainer import progress
from trainer.launch import processes

STOP = "stop"


class Heartbeat:
    """The worker's side."""

    def __init__(self, folder: str) -> None:
        faulthandler.enable()
        faulthandler.register(signal.SIGUSR1)
        self._file = Path(folder, str(os.getpid()))
        self._file.touch()

    def __call__(self) -> bool:
        """Whether the launcher has asked the workers to stop."""
        os.utime(self._file)
        return self._file.with_name(STOP).exists()


class Watchdog:
    """The launcher's side."""

    def __init__(self, folder: str, stall_seconds: float) -> None:
        self.folder = folder
        self._stall_seconds = stall_seconds
        os.makedirs(folder)

    @property
    def starts(self) -> int:
        return len(os.listdir(self.folder))

    def ask_to_stop(self) -> None:
        """By a file, because XLA runs the loop in a thread, where no signal arrives."""
        Path(self.folder, STOP).touch()

    def workers(self) -> list[psutil.Process]:
        names = set(os.listdir(self.folder))
        family = processes.descendants(psutil.Process())
        return [member for member in family if str(member.pid) in names and processes.is_alive(member)]

    def kill_if_stalled(self) -> None:
        """One stuck rank soon blocks all the others in a collective, so the newest beat speaks for the machine."""
        workers = self.workers()
        beats = [os.path.getmtime(os.path.join(self.folder, str(worker.pid))) for worker in workers]
        if not beats or time.time() - max(beats) < self._stall_seconds:
            return
        progress.warn(
            f"No progress for {self._stall_seconds:g} s (stall_seconds). "
            "Writing the workers' stacks to the log and restarting them."
        )
        for worker in workers:
            processes.send([worker], signal.SIGUSR1)
            time.sleep(0.1)  # one at a time, so that the stacks do not interleave
        with contextlib.suppress(psutil.NoSuchProcess):
            processes.kill_trees(workers)
