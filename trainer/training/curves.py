"""TensorBoard scalars, written locally and copied to the logs folder, which may be in a bucket."""

import contextlib
import os
import threading
import time

from tensorboard.compat.proto.event_pb2 import Event
from tensorboard.compat.proto.summary_pb2 import Summary

from trainer import storage
from trainer.data import records

SECONDS_BETWEEN_COPIES = 30


class Curves:
    """With no folder, as on every rank but the first, it writes nothing."""

    def __init__(self, folder: str | None, first_step: int) -> None:
        self._location = folder and storage.join(
            folder, f"events.out.tfevents.{time.time():.0f}.{os.getpid()}"
        )
        self._events = bytearray()
        self._copied_at = time.monotonic()
        self._copy: threading.Thread | None = None
        self._append(Event(file_version="brain.Event:2"))
        # Makes TensorBoard drop what an earlier attempt logged past the checkpoint.
        self._append(Event(step=first_step + 1, session_log={"status": "START"}))

    def add(self, step: int, scalars: dict[str, float]) -> None:
        values = [Summary.Value(tag=tag, simple_value=value) for tag, value in scalars.items()]
        self._append(Event(step=step, summary=Summary(value=values)))
        if time.monotonic() - self._copied_at > SECONDS_BETWEEN_COPIES and not (
            self._copy and self._copy.is_alive()
        ):
            self._copied_at = time.monotonic()
            self._copy = threading.Thread(target=self._store, daemon=True)
            self._copy.start()

    def close(self) -> None:
        if self._copy:
            self._copy.join()
        self._store()

    def _append(self, event: Event) -> None:
        if self._location:
            event.wall_time = time.time()
            self._events += records.frame(event.SerializeToString())

    def _store(self) -> None:
        if self._location:
            with contextlib.suppress(OSError):  # curves are not worth a failed run
                storage.write_bytes(self._location, bytes(self._events))
