"""Fetches records from a bucket ahead of their use, and keeps them on a disk until their last use.

The cache is a private folder of copies, so evicting from it cannot lose anything.
"""

import contextlib
import itertools
import os
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor, wait
from dataclasses import dataclass, field
from typing import Generic, NamedTuple, TypeVar

import numpy as np

from trainer import storage
from trainer.data.dataset import PARALLEL_DOWNLOADS, missing_shard
from trainer.data.records import corrupt
from trainer.errors import DiskFullError
from trainer.host.temporary import TemporaryFolder
from trainer.storage import space

MOST_BATCHES_AHEAD = 1024
WAIT_SECONDS = 1.0  # between calls of `on_wait`
T = TypeVar("T")


class Need(NamedTuple):
    """What one batch reads. `rows_of` gives the index rows of a block by its name."""

    # For each record: its block's name, its position in the block, and whether it is the last to be read of it.
    uses: Iterable[tuple[object, int, bool]]
    rows_of: Callable[..., np.ndarray]


@dataclass(eq=False)
class _File:
    name: object
    number: int
    starts: list[int]  # of each record, and then the file's size
    fetches: list[Future[None]]
    readers: int = 0  # records of planned batches that are still to be read


@dataclass
class Planned(Generic[T]):
    request: T
    files: list[_File] = field(default_factory=list)  # one for each record
    offsets: list[int] = field(default_factory=list)
    fetches: list[Future[None]] = field(default_factory=list)

    def places(self) -> np.ndarray:
        """The number of each record's file in the cache's folder, and its offset there."""
        return np.array([[file.number for file in self.files], self.offsets], np.int64).T


class BlockCache(contextlib.ExitStack, Generic[T]):
    """Holds at most `limit` bytes, or the blocks of one batch if those alone are more.

    Call `follow` with the batches to come, and then `take` and `release` for each of them, in order.
    """

    def __init__(
        self,
        index: np.ndarray,
        shards: Sequence[str],
        limit: int,
        parent: str = "",
        on_wait: Callable[[], object] = lambda: None,
    ) -> None:
        super().__init__()
        self._index, self._shards, self._limit, self._on_wait = index, shards, limit, on_wait
        self.folder = self.enter_context(TemporaryFolder("blocks-", parent))
        self._pool = ThreadPoolExecutor(PARALLEL_DOWNLOADS)
        self.callback(self._pool.shutdown, wait=False, cancel_futures=True)
        self._open: dict[
            object, _File
        ] = {}  # blocks that a batch not yet planned will read, oldest use first
        self._planned: deque[Planned[T]] = deque()
        self._taken: deque[Planned[T]] = deque()
        self._numbers = itertools.count()
        self._held = self._released = 0

    def follow(self, batches: Iterable[tuple[T, Need]]) -> None:
        self._planner = self._plan(batches)

    def take(self, waits: bool) -> Planned[T] | None:
        """The next batch, once its records are on the disk. None at the end, or if it would have to wait and may not."""
        next(self._planner, None)
        if not self._planned:
            return None
        fetches = self._planned[0].fetches
        while waits and wait(fetches, timeout=WAIT_SECONDS).not_done:
            self._on_wait()
        if not all(fetch.done() for fetch in fetches):
            return None
        for fetch in fetches:
            fetch.result()
        self._taken.append(self._planned.popleft())
        return self._taken[-1]

    def release(self) -> None:
        """Ends the reading of the oldest batch that was taken."""
        self._released += 1
        for file in self._taken.popleft().files:
            file.readers -= 1
            if not file.readers and self._open.get(file.name) is not file:
                self._delete(file)

    def _plan(self, batches: Iterable[tuple[T, Need]]) -> Iterator[None]:
        """Starts fetches in the order of their use, and yields whenever it may go no further ahead."""
        for request, need in batches:
            batch = Planned(request)
            for name, position, is_last in need.uses:
                if (file := self._open.pop(name, None)) is None:
                    records = self._index[need.rows_of(name)]
                    yield from self._make_room(int(records["length"].sum()))
                    file = self._fetch(name, records)
                if not is_last:
                    self._open[name] = file
                if not file.readers:  # otherwise this batch or an earlier one already waits for them
                    batch.fetches += file.fetches
                file.readers += 1
                batch.files.append(file)
                batch.offsets.append(file.starts[position])
            self._planned.append(batch)
            # The lead starts short, so that the first batches do not share the network with later ones.
            while len(self._planned) + len(self._taken) >= min(max(1, self._released), MOST_BATCHES_AHEAD):
                yield

    def _make_room(self, size: int) -> Iterator[None]:
        while self._held + size > self._limit and (self._planned or self._taken):
            yield
        # A window's blocks take turns, so the one that was used last is the one that is needed last.
        while self._held + size > self._limit and (
            idle := next((file for file in reversed(self._open.values()) if not file.readers), None)
        ):
            self._delete(self._open.pop(idle.name))

    def _fetch(self, name: object, records: np.ndarray) -> _File:
        """Copies the records into one file, with a request for each run of neighbours."""
        file = _File(name, next(self._numbers), [0], [])
        runs: list[list[int]] = []  # the shard, the start and end in it, and the start in the file
        for shard, offset, length in records[["shard", "offset", "length"]].tolist():
            if not runs or (runs[-1][0], runs[-1][2]) != (shard, offset):
                runs.append([shard, offset, offset, file.starts[-1]])
            runs[-1][2] += length
            file.starts.append(file.starts[-1] + length)
        self._held += file.starts[-1]
        file.fetches = [self._pool.submit(self._copy, self._path(file), *run) for run in runs]
        return file

    def _copy(self, path: str, shard: int, start: int, end: int, place: int) -> None:
        location = self._shards[shard]
        try:
            data = storage.read_range(location, start, end - start)
        except FileNotFoundError:
            raise missing_shard(location) from None
        if len(data) != end - start:
            raise corrupt(location, start + len(data))
        try:
            with open(os.open(path, os.O_WRONLY | os.O_CREAT, 0o600), "wb") as stream:
                stream.seek(place)
                stream.write(data)
        except OSError as error:
            if space.as_full_disk(error):
                raise DiskFullError(
                    f"The disk is full: there is no room for the cache in {self.folder}. Free some space, lower "
                    "disk_cache_gb, or use a larger disk for temporary files (TMPDIR). The same command then "
                    "continues where this one stopped."
                ) from error
            raise

    def _delete(self, file: _File) -> None:
        os.unlink(self._path(file))
        self._held -= file.starts[-1]

    def _path(self, file: _File) -> str:
        return f"{self.folder}/{file.number}"
