"""Tells whether a run that left no result has ended, as a killed one has.

The command that started it holds a file lock on a disk, or a lease in a bucket. A run on a service has neither.
"""

import contextlib
import time

from components.records import lease
from trainer import storage
from trainer.workspace import run_lock

LEASE = "running.json"  # the evaluate step takes its turn by another, lease.json
SILENT_SECONDS = 14 * 86_400  # a run on a service may wait days for its machines, and write nothing meanwhile


def running(run: str) -> contextlib.AbstractContextManager[object]:
    """Shows, during the block, that the run in this folder is under way."""
    if storage.is_bucket(run):
        return lease.held_at(storage.join(run, LEASE), storage.name(run), "run")
    return run_lock.holding(run)


def has_ended(run: str) -> bool:
    if run_lock.has_ended(run):
        return True
    if run_lock.is_running(run):
        return False
    if held := lease.Lease.find(storage.join(run, LEASE)):
        return held.expires < time.time()
    last_write = max((entry.modified for entry in storage.list_files(run)), default=time.time())
    return time.time() - last_write > SILENT_SECONDS
