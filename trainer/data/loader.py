"""Batches of uint8 images from a prepared dataset, made by worker processes in reused shared memory."""

import contextlib
import dataclasses
import itertools
import math
import os
import pickle
import subprocess
import sys
import weakref
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, Literal, NamedTuple

import numpy as np
import torch

from trainer.data import decoded_cache, transforms
from trainer.data.augmentation import PHOTO_CROP_AREA, Augmentation
from trainer.data.block_cache import BlockCache, Need
from trainer.data.dataset import Dataset, local_copies, storage_order
from trainer.data.loader_worker import LoaderWorker, Setup, squares
from trainer.data.memory_budget import LENT_SLOTS, Budget, budget_for
from trainer.data.order import SampleOrder, Samples
from trainer.data.streaming import refuse_small_cache, window_for
from trainer.data.unlabelled import unlabelled_rows
from trainer.data.window import Blocks, Window, WindowOrder
from trainer.errors import InputError
from trainer.host import machine, progress
from trainer.settings import CENTRE_CROP_FRACTION
from trainer.workspace.model_folder import Preprocessing

Batch = tuple[torch.Tensor, torch.Tensor]


class Request(NamedTuple):
    """Describes one batch for the loader to make."""

    rows: np.ndarray  # of Loader.index
    crops: np.ndarray
    size: int = 0  # the side of the images, at most the loader's image_size; 0 means that size
    rules: Preprocessing | None = None  # if given, the model's own preprocessing replaces the crops
    blocks: Blocks | None = None  # where a window's order has the rows; otherwise they are fetched alone
    gives_rows: bool = False  # the batch has each image's row in place of its label


def batches(
    dataset: "str | os.PathLike[str] | Dataset",
    split: str,
    *,
    batch_size: int,
    image_size: int,
    workers: int,
    epochs: int = 1,
    cache: bool = False,
    seed: int = 0,
    min_crop_area: float = PHOTO_CROP_AREA,
    flip: bool = False,
    crop_fraction: float = CENTRE_CROP_FRACTION,
    fit: str = "crop",
    disk_cache_gb: float | Literal["auto"] = "auto",
) -> Iterator[Batch]:
    """Yields (uint8 images N x 3 x H x W, int64 labels): every image once an epoch, so a last batch may be short.

    `train` is shuffled and augmented; the other splits come in index order, centre-cropped. With several labels, a
    label is a position in the dataset's `label_sets`. A dataset in a bucket that is larger than `disk_cache_gb` is
    streamed, and shuffled within a window.
    """
    if batch_size < 1 or image_size < 1 or workers < 0:
        raise InputError("batch_size and image_size must be at least 1, and workers at least 0.")
    if disk_cache_gb != "auto" and not (
        isinstance(disk_cache_gb, int | float) and 0 < disk_cache_gb < math.inf
    ):
        raise InputError("disk_cache_gb must be a number above 0, or auto.")
    if not isinstance(dataset, Dataset):
        dataset = Dataset.open(dataset)
    if disk_cache_gb != "auto":
        dataset = dataclasses.replace(dataset, disk_cache_gb=disk_cache_gb)
    window = None
    if dataset.is_streamed:
        window = window_for(dataset, batch_size, dataset.cache_bytes)
        refuse_small_cache(dataset, window, batch_size, dataset.cache_bytes)
    with Loader(dataset, [split], batch_size, image_size, workers, cache) as loader:
        if split == "train":
            order = SampleOrder(dataset.count(split), batch_size, seed, drop_last=False)
            steps, how = range(epochs * order.steps_per_epoch), Augmentation(min_crop_area, flip)
            yield from loader.read(loader.shuffled(order, window, steps, how, fit))
        else:
            rows = loader.rows(split)
            passes = (loader.centred(rows, crop_fraction, fit) for _ in range(epochs))
            yield from loader.read(itertools.chain.from_iterable(passes))


class Loader(contextlib.ExitStack):
    """Reads any rows of the given splits. `cache` may be the path of a cache that other ranks share.

    With `only_rows`, it downloads only the shards that hold those rows. A dataset that is larger than its disk
    cache is streamed: only the records that are asked for are fetched, shortly before their use. That is quickest
    for rows `in_storage_order`. `on_wait` is called each second while a fetch is awaited.
    """

    def __init__(
        self,
        dataset: Dataset,
        splits: Sequence[str],
        batch_size: int,
        image_size: int,
        workers: int,
        cache: bool | str,
        only_rows: np.ndarray | None = None,
        on_wait: Callable[[], object] = lambda: None,
    ) -> None:
        super().__init__()
        self._batch_size, self._image_size = batch_size, image_size
        self._dataset = dataset
        ends = itertools.accumulate(map(dataset.count, splits))
        self._spans = {
            split: range(end - dataset.count(split), end) for split, end in zip(splits, ends, strict=True)
        }
        locations = [location for split in splits for location in dataset.shard_locations(split)]
        self.index = dataset.shared(f"joined index of {splits}", self._joined_index)
        if only_rows is not None and not dataset.is_streamed:
            used, self.index["shard"][only_rows] = np.unique(
                self.index["shard"][only_rows], return_inverse=True
            )
            locations = [locations[shard] for shard in used]

        with contextlib.ExitStack() as cleanup:
            files: list[str] = []
            self._blocks: BlockCache[Request] | None = None
            if dataset.is_streamed:
                limit = dataset.cache_bytes // machine.ranks_in_replica()
                self._blocks = BlockCache(self.index, locations, limit, dataset.downloads, on_wait)
                cleanup.enter_context(self._blocks)
            else:
                files = cleanup.enter_context(local_copies(locations, on_wait, dataset.downloads))
            budget = budget_for(batch_size * image_size * image_size * 3, workers)
            if budget.workers < workers:
                progress.warn(
                    f"Memory allows {budget.workers} of {workers} loader workers for batches of {batch_size} "
                    f"images of {image_size} px. If training waits for data, use a machine with more memory."
                )
            self._depth = budget.depth
            shape = (self._depth + LENT_SLOTS, batch_size, image_size, image_size, 3)
            descriptors = [decoded_cache.shared_memory(math.prod(shape))]
            self._cache_flags: np.ndarray | None = None
            self._cache_offsets: np.ndarray | None = None
            if cache and len(self.index):
                descriptors.append(self._open_cache(cache, budget))
            for descriptor in descriptors:
                cleanup.callback(os.close, descriptor)
            decoded, blocks = descriptors[1] if descriptors[1:] else None, self._blocks
            setup = Setup(files, locations, descriptors[0], shape, decoded, blocks.folder if blocks else "")
            self._slots = setup.map_slots()
            self._workers: Sequence[_Process | _Inline] = [
                cleanup.enter_context(_worker_process(descriptors)) for _ in range(budget.workers)
            ] or [_Inline()]
            for worker in self._workers:
                worker.start(setup)
            self.push(cleanup.pop_all())

    def rows(self, split: str) -> np.ndarray:
        return np.arange(self._spans[split].start, self._spans[split].stop)

    def in_storage_order(self, rows: np.ndarray) -> np.ndarray:
        return rows[storage_order(self.index[rows])]

    def shuffled(
        self,
        order: SampleOrder,
        window: Window | None,
        steps: range,
        how: Augmentation,
        fit: str,
        rank: int = 0,
        world_size: int = 1,
    ) -> Iterator[Request]:
        """Yields a rank's requests for these training steps. Without a window, each epoch is a full shuffle."""
        if window is None:
            for samples in order.steps(steps.start, steps.stop, rank, world_size):
                yield self.augmented(samples, how, fit)
            return
        self._stored = self._dataset.storage_order("train")
        within = WindowOrder(order, window, self._stored)
        for samples, blocks in within.steps(steps.start, steps.stop, rank, world_size):
            yield self.augmented(samples, how, fit)._replace(blocks=blocks)

    def augmented(self, samples: Samples, how: Augmentation, fit: str = "crop") -> Request:
        rows = samples.indices + self._spans["train"].start
        heights, widths = self.index["height"][rows], self.index["width"][rows]
        crops = transforms.random_crops(
            heights, widths, samples.keys, how.min_crop_area, how.flip, fit, how.turn
        )
        if how.margins and how.min_crop_area == 1 and fit != "crop":
            crops[:, :4] = transforms.random_margins(heights, widths, samples.keys)
        crops[:, -1] |= transforms.TRAINING
        return Request(rows, crops)

    def centred(
        self, rows: np.ndarray, fraction: float = CENTRE_CROP_FRACTION, fit: str = "crop"
    ) -> Iterator[Request]:
        for start in range(0, len(rows), self._batch_size):
            batch = rows[start : start + self._batch_size]
            images = self.index[batch]
            yield Request(batch, transforms.centre_crops(images["height"], images["width"], fraction, fit))

    def shown(self, rows: np.ndarray, rules: Preprocessing) -> Iterator[Request]:
        """Yields requests for these rows, preprocessed exactly as a finished model's inputs are."""
        for request in self.centred(rows, rules.crop_fraction, rules.fit):
            yield request._replace(rules=rules) if rules.resize == "pillow" else request

    def read(self, requests: Iterable[Request]) -> Iterator[Batch]:
        """Yields one batch for each request, in order. Call it only once for each loader."""
        free = deque(range(len(self._slots)))
        pending: deque[tuple[_Process | _Inline, int, int, Request]] = deque()
        lent: set[int] = set()
        workers, requests = itertools.cycle(self._workers), iter(requests)
        if self._blocks:
            self._blocks.follow((request, self._need(request)) for request in requests)

        def give_back(slot: int) -> None:
            free.append(slot)
            lent.remove(slot)

        def send_more(waits: bool) -> None:
            while len(pending) < self._depth and (ready := self._next_ready(requests, waits and not pending)):
                (request, places), worker = ready, next(workers)
                if not 0 <= request.size <= self._image_size:
                    raise ValueError(f"A loader of {self._image_size} px cannot give {request.size} px.")
                slot, size = free.popleft(), request.size or self._image_size
                worker.send((slot, size, self._samples(request, places), request.rules))
                pending.append((worker, slot, size, request))

        def receive() -> Batch:
            worker, slot, size, request = pending.popleft()
            rows = request.rows
            worker.wait()
            if self._blocks:
                self._blocks.release()
            pixels = squares(self._slots[slot], len(rows), size)
            if len(lent) < LENT_SLOTS:
                lent.add(slot)
                weakref.finalize(pixels, give_back, slot)
            else:
                pixels = pixels.copy()
                free.append(slot)
            send_more(waits=False)
            labels = (rows if request.gives_rows else self.index["label"][rows]).astype(np.int64)
            return torch.from_numpy(pixels).permute(0, 3, 1, 2), torch.from_numpy(labels)

        send_more(waits=True)
        while pending:
            yield receive()
            send_more(waits=True)

    def _joined_index(self) -> np.ndarray:
        index, shards = np.concatenate([self._dataset.index(split) for split in self._spans]), 0
        for split, span in self._spans.items():
            index["shard"][span.start : span.stop] += shards
            shards += len(self._dataset.manifest.splits[split].shards)
        return index

    def _next_ready(self, requests: Iterator[Request], waits: bool) -> tuple[Request, np.ndarray] | None:
        """The next request whose records are on this machine, and the file and offset of each."""
        if self._blocks:
            batch = self._blocks.take(waits)
            return (batch.request, batch.places()) if batch else None
        if (request := next(requests, None)) is None:
            return None
        images = self.index[request.rows]
        return request, np.column_stack([images[name].astype(np.int64) for name in ("shard", "offset")])

    def _need(self, request: Request) -> Need:
        if request.blocks is None:  # the batch is a block of its own
            name, count = object(), len(request.rows)
            return Need([(name, row, row == count - 1) for row in range(count)], lambda _: request.rows)
        firsts, lengths, offsets, is_last = (column.tolist() for column in request.blocks)
        return Need(
            zip(zip(firsts, lengths, strict=True), offsets, is_last, strict=True), self._rows_of_block
        )

    def _rows_of_block(self, name: tuple[int, int]) -> np.ndarray:
        positions = np.arange(name[0], sum(name)) % len(self._stored)
        return self._stored[positions] + self._spans["train"].start

    def _samples(self, request: Request, places: np.ndarray) -> np.ndarray:
        images = self.index[request.rows]
        columns = [images[name].astype(np.int64) for name in ("shard", "offset", "length", "height", "width")]
        if self._cache_offsets is None:
            starts = np.full(len(images), decoded_cache.UNCACHED)
        else:
            starts = self._cache_offsets[request.rows]
        flags = request.rows if self._cache_flags is None else self._cache_flags[request.rows]
        return np.column_stack([*columns[:2], places, *columns[2:], flags, starts, request.crops])

    def _open_cache(self, cache: bool | str, budget: Budget) -> int:
        if isinstance(cache, str):
            descriptor = os.open(cache, os.O_RDWR)
            # Pages that no rank touches cost nothing, and an image has the same place whatever the capacity.
            capacity = os.fstat(descriptor).st_size - budget.overdraft
        else:
            capacity = min(decoded_cache.needed_bytes(self.index), budget.own_cache)
            descriptor = decoded_cache.shared_memory(max(1, capacity))  # an empty file cannot be mapped
        added = self._spans.get("train", range(0))[unlabelled_rows(self._dataset).start :]
        self._cache_flags, self._cache_offsets = decoded_cache.places(self.index, capacity, added)
        return descriptor


class _Process:
    def __init__(self, process: Any) -> None:
        self._process = process

    def send(self, message: object) -> None:
        with contextlib.suppress(BrokenPipeError):  # `wait` reports it
            pickle.dump(message, self._process.stdin)
            self._process.stdin.flush()

    start = send

    def wait(self) -> None:
        try:
            error = pickle.load(self._process.stdout)
        except EOFError:
            raise RuntimeError(f"A loader process died with status {self._process.wait()}.") from None
        if error:
            raise error


class _Inline:
    """Does a worker's job in this process, for workers=0, so that a debugger sees it."""

    def start(self, setup: Setup) -> None:
        self._worker = LoaderWorker(setup)

    def send(self, message: tuple[int, int, np.ndarray, Preprocessing | None]) -> None:
        self._message = message

    def wait(self) -> None:
        self._worker.fill(*self._message)


@contextlib.contextmanager
def _worker_process(descriptors: list[int]) -> Iterator[_Process]:
    # A fresh interpreter: it imports neither torch nor the caller's script, and forks no CUDA state.
    process = subprocess.Popen(
        [
            sys.executable,
            "-c",
            "import sys; sys.path[:] = sys.argv[1:]; from trainer.data.loader_worker import main; main()",
            *sys.path,
        ],
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        pass_fds=descriptors,
        env=os.environ | {"OMP_NUM_THREADS": "1", "OPENBLAS_NUM_THREADS": "1"},
    )
    try:
        yield _Process(process)
    finally:
        process.kill()
        with contextlib.suppress(BrokenPipeError):
            process.communicate()
