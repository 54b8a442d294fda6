"""usage.json: the time that a run's training has taken over all its attempts, for max_hours and the report."""

import contextlib
import time

from trainer import storage
from trainer.storage.documents import Document


class Usage(Document):
    FORMAT = "shardline.usage"

    seconds: float = 0.0
    updated: float = 0.0  # when `seconds` was written, in seconds since 1970
    starts: int = 0  # of the workers, so one more than the restarts


def read_usage(run: str) -> Usage:
    return Usage.find(_location(run)) or Usage()


def record_seconds(run: str, seconds: float) -> None:
    def change(usage: Usage | None) -> Usage:
        usage = usage or Usage()
        return Usage(seconds=max(seconds, usage.seconds), updated=time.time(), starts=usage.starts)

    with contextlib.suppress(OSError):  # the next write makes up for it
        Usage.update(_location(run), change)


def record_start(run: str) -> Usage:
    def change(usage: Usage | None) -> Usage:
        usage = usage or Usage(updated=time.time())
        return usage.model_copy(update={"starts": usage.starts + 1})

    return Usage.update(_location(run), change)


def _location(run: str) -> str:
    return storage.join(run, "usage.json")
