"""Loops that go wrong, or only seem to, before their first step. `script.txt` says what each start does."""

import ctypes
import os
import signal
import sys
import time
from pathlib import Path

from torch import nn

ACTS = {
    "fine": lambda: None,
    "raise": lambda: {}[f"no such key in process {os.getpid()}"],
    "divide": lambda: 1 / 0,
    "exit": lambda: sys.exit(3),
    "segfault": lambda: ctypes.string_at(0),
    "killed": lambda: os.kill(os.getpid(), signal.SIGKILL),
    "hang": lambda: time.sleep(600),
}


def scripted(session):
    """Only the last rank acts, so the others see an echo. An act that ends in ! comes after a step."""
    act = "fine"
    if session.rank == session.world_size - 1:
        act, *rest = Path("script.txt").read_text().split()
        Path("script.txt").write_text(" ".join(rest))
    if not act.endswith("!"):
        ACTS[act]()
    session.barrier()
    for step in session.steps(2):
        if step == 1 and act.endswith("!"):
            ACTS[act[:-1]]()
    session.export(nn.Linear(1, 1).state_dict() if session.rank == 0 else {})
