"""Maps over threads or processes that never run far ahead, so that memory stays flat."""

import multiprocessing
import os
import signal
import threading
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ProcessPoolExecutor, ThreadPoolExecutor
from typing import Any, TypeVar

from trainer.host import progress

Item = TypeVar("Item")
Result = TypeVar("Result")

# Reading small files from a bucket is bound by latency, not by bandwidth.
BUCKET_REQUESTS = 48

_work: Callable[[Any], Any]  # in a worker process


def bounded_map(
    work: Callable[[Item], Result], items: Iterable[Item], threads: int, ahead: int = 0
) -> Iterator[Result]:
    """Results in the items' order, with at most `threads + ahead` of them under way."""
    pool = ThreadPoolExecutor(threads)
    pending: deque[Future[Result]] = deque()
    try:
        for item in items:
            pending.append(pool.submit(work, item))
            # One out for one in, so that the threads have work while the caller is busy.
            if len(pending) >= threads + ahead or pending[0].done():
                yield pending.popleft().result()
        while pending:
            yield pending.popleft().result()
    finally:
        pool.shutdown(cancel_futures=True)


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
