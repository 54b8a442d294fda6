"""Parallel maps that never run far ahead, so that memory stays flat."""

import multiprocessing
import os
import signal
import threading
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ProcessPoolExecutor
from typing import Any

from trainer import progress
from trainer.parallel import Item, Result, bounded_map

# Reading small files from a bucket is bound by latency, not by bandwidth.
BUCKET_REQUESTS = 48

_work: Callable[[Any], Any]  # in a worker process


def process_map(work: Callable[[Item], Result], items: Iterable[Item], processes: int) -> Iterator[Result]:
    """`bounded_map` over new processes, each of which is sent `work` once."""
    with ProcessPoolExecutor(processes, multiprocessing.get_context("spawn"), _begin, (work,)) as pool:
        yield from bounded_map(lambda item: pool.submit(_do, item).result(), items, processes, processes)


def _begin(work: Callable[[Any], Any]) -> None:
    global _work
    _work = work
    progress.hide_pillow_warnings()
    signal.signal(signal.SIGINT, signal.SIG_DFL)  # Ctrl-C ends a worker without a traceback
    threading.Thread(target=_end_with_parent, daemon=True).start()


def _end_with_parent() -> None:
    parent = multiprocessing.parent_process()
    assert parent is not None
    parent.join()
    os._exit(1)


def _do(item: Any) -> Any:
    return _work(item)
