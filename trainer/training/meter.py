"""How fast training goes, and what holds it back."""

import contextlib
import os
import resource
import statistics
import sys
import time
from collections.abc import Iterator
from typing import Any, TypeVar

import torch

from trainer import storage
from trainer.host.temporary import TemporaryFolder
from trainer.session import Session

T = TypeVar("T")
# The first steps pay for tuning kernels and for the loader's start.
SETTLING_STEPS = 2
STARVED_FRACTION = 0.1
PROFILED_STEPS = range(5, 10)


class Meter:
    """Measures the training steps since this process started. It leaves out validation and earlier attempts."""

    def __init__(self, session: Session, batch_size: int) -> None:
        self._session = session
        self._batch_size = batch_size
        self._steps = 0
        self._utilisation: list[float] = []
        self._profiler: torch.profiler.profile | None = None
        session.callback(self._stop_profiling)
        self._reset()

    def next_batch(self, batches: Iterator[T]) -> T:
        if self._steps == SETTLING_STEPS:
            self._session.accelerator.finish_work()
            self._reset()
        if self._session.settings.profile and self._session.rank == 0:
            if self._steps == PROFILED_STEPS.start:
                self._profiler = torch.profiler.profile(record_shapes=True)
                self._profiler.start()
            elif self._steps == PROFILED_STEPS.stop:
                self._stop_profiling()
        self._steps += 1
        self._images += self._batch_size
        asked = time.perf_counter()
        batch = next(batches)
        self._waited += time.perf_counter() - asked
        return batch

    def sample_utilisation(self) -> None:
        if (busy := self._session.accelerator.utilisation()) is not None:
            self._utilisation.append(busy)

    @contextlib.contextmanager
    def paused(self) -> Iterator[None]:
        self._session.accelerator.finish_work()
        paused_at = time.perf_counter()
        yield
        self._started += time.perf_counter() - paused_at

    @property
    def images_per_second(self) -> float:
        return self._images / (time.perf_counter() - self._started)

    def summary(self) -> dict[str, Any]:
        """The figures over all ranks, which must all call this.

        The wait is the worst rank's, since all go at its pace.
        """
        session = self._session
        rate = self.images_per_second
        wait = max(session.gather(self._waited / (time.perf_counter() - self._started)))
        utilisation = statistics.fmean(self._utilisation) if self._utilisation else None
        return {
            "images_per_second": rate,
            "data_wait_fraction": wait,
            "bottleneck": bottleneck(wait, utilisation),
            "gpu_utilisation": utilisation,
            **peak_memory(session),
        }

    def _reset(self) -> None:
        self._started, self._waited, self._images = time.perf_counter(), 0.0, 0

    def _stop_profiling(self) -> None:
        profiler, self._profiler = self._profiler, None
        if profiler:
            profiler.stop()
            location = storage.join(self._session.logs, "trace.json")
            with TemporaryFolder() as scratch:
                profiler.export_chrome_trace(os.path.join(scratch, "trace.json"))
                storage.upload(os.path.join(scratch, "trace.json"), location)
            self._session.say(f"Wrote a profiler trace to {location}")


def peak_memory(session: Session) -> dict[str, Any]:
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
    return {
        "peak_memory_bytes": int(max(session.gather(peak))),
        "peak_gpu_memory_bytes": session.accelerator.peak_memory(),
    }


def bottleneck(wait: float, utilisation: float | None) -> str:
    if wait > STARVED_FRACTION:
        return (
            f"Loading is the bottleneck: {wait:.0%} of the time went to waiting for data. "
            "Use a machine with more CPUs, or with the memory to cache the images."
        )
    if utilisation is not None and utilisation < 0.8:
        return (
            f"The host is the bottleneck: data is ready, yet the GPU is only {utilisation:.0%} busy. "
            "Try a larger batch_size or compile=true."
        )
    return f"The model is the bottleneck, as it should be: {wait:.1%} of the time went to waiting for data."
