"""Reads and converts source images on all cores, into staged chunks."""

import base64
import contextlib
import errno
import functools
import hashlib
import itertools
import threading
import time
from collections.abc import Callable, Generator, Iterable, Iterator
from typing import NamedTuple

import cv2
import numpy as np

from components.datasets.listing import Listing
from components.datasets.perceptual_hash import miniature
from components.datasets.staging import Chunk, Outcome, stage
from components.sources import tfrecords
from components.sources.containers import Container, container_of
from components.sources.packed_formats import read_images
from components.sources.rows import file_key
from trainer import storage
from trainer.data.images import StoredImage, UnreadableImage, for_training, to_pixels
from trainer.data.pixel_values import Signal
from trainer.errors import OutOfMemoryError
from trainer.host import machine
from trainer.host.parallel import BUCKET_REQUESTS, bounded_map, process_map
from trainer.pixel_mapping import NO_MAPPING, PixelMapping, ValueRange, is_far_outside
from trainer.settings import Settings, digest
from trainer.storage.columns import hash64

# Raise this when `to_stored_jpeg` starts to give other pixels, so that stored ones are made again.
CONVERTER_VERSION = 1
# An interruption loses the chunk that is being filled and the few that are being written.
CHUNK_IMAGES, CHUNK_BYTES, CHUNK_SECONDS = 256, 32 << 20, 20
READ_BYTES = 512 << 20
IMAGES_PER_PROCESS, TASK_IMAGES, LARGE_FILE = 2500, 2 * CHUNK_IMAGES, 2 << 20
CHANGED = "changed after the run began; the next run takes it"
DAMAGED = "damaged inside its archive; copy, download or make that again"
SELF_LINK = "a link that leads back to itself"

MISSING, FORBIDDEN = "missing", "no permission to read it"
PASSING_FAULTS = (MISSING, FORBIDDEN, CHANGED)  # not remembered, since the next run may find the file again

UNSETTLED = "needs a pixel mapping that is not settled"
OUT_OF_RANGE = "values far outside value_range"
INVISIBLE = "invisible: its shapes have the colour of the background"

NO_IDS = np.empty(0, np.uint64)

Render = Callable[[bytes], StoredImage]  # in place of the usual conversion


class Source(NamedTuple):
    """One listed image that is to be converted."""

    key: int
    size: int
    location: str
    data: bytes | None = None  # of an image inside another file, which cannot be read by its location
    row: int = -1  # of the listing
    fault: str = ""  # why there is no data
    path: str = ""  # of a loose file, as it went into the key


class PixelRules(NamedTuple):
    """The mapping to convert with, and what to hold back from it."""

    mapping: PixelMapping = NO_MAPPING
    usual_values: ValueRange | None = None
    seeks_band: bool = False  # it is still open whether a fourth band is transparency

    def fault(self, signal: Signal) -> str:
        if (signal.levels and not self.usual_values) or (signal.alpha == "band" and self.seeks_band):
            return UNSETTLED
        if signal.levels and self.usual_values and is_far_outside(signal.levels.bulk, self.usual_values):
            return OUT_OF_RANGE
        return INVISIBLE if signal.is_invisible and not self.mapping.ignores_alpha else ""


def conversion_key(
    settings: Settings, restart_markers: bool = False, mapping: PixelMapping | None = None
) -> str:
    """Identifies the rules by which images are converted. Stored images are reused only under the same key.

    Before the `mapping` is settled, a typed `value_range` stands for it.
    """
    mapped = (mapping or PixelMapping(value_range=settings.typed_range)).model_dump()
    encoder = ["restart markers"] if restart_markers else []
    return digest(
        CONVERTER_VERSION, settings.shorter_side, settings.background.lower(), *encoder, *mapped.items()
    )


class Conversion(NamedTuple):
    """All that decides what is staged, and where."""

    datasets: str
    key: str
    restart_markers: bool
    rules: PixelRules


def convert(
    listing: Listing,
    conversion: Conversion,
    settings: Settings,
    advance: Callable[..., None],
    known_ids: np.ndarray = NO_IDS,
    unit: str = "",
) -> Iterable[Chunk]:
    """Stages every image of a listing that is in memory, but for those with one of the sorted `known_ids`."""
    every = np.arange(len(listing.rows))
    # Small files, and above all a bucket's client, spend enough time in Python for threads to queue up.
    are_large = listing.rows["size"].mean() > LARGE_FILE
    processes = 1 if are_large else min(_cores(settings), len(every) // IMAGES_PER_PROCESS) or 1
    converter = _Converter(
        listing, every, settings, processes, known_ids, conversion.restart_markers, conversion.rules
    )
    run = functools.partial(
        converter.run, functools.partial(stage, conversion.datasets, conversion.key, unit)
    )
    sources = sources_of(listing, every)
    if processes == 1:
        return run(sources, advance)
    return _counted(process_map(run, _in_tasks(sources), processes), advance)


def converted(
    listing: Listing, settings: Settings, restart_markers: bool = False, render: Render | None = None
) -> Generator[tuple[int, Outcome], None, None]:
    """Converts every image of the listing without storing any. Yields (row, outcome) in no set order."""
    every = np.arange(len(listing.rows))
    converter = _Converter(listing, every, settings, 1, NO_IDS, restart_markers, PixelRules(), render)
    return converter.outcomes(sources_of(listing, every))


def sources_of(listing: Listing, wanted: np.ndarray) -> Iterator[Source]:
    """Yields a Source for each wanted row, in no set order. Loose files are not read yet: `loaded` does that."""
    if listing.header.record_image:
        wanted = yield from _record_sources(listing, wanted)
    elif listing.containers:
        wanted = yield from _archived_sources(listing, wanted)
    keys, sizes = listing.rows["key"], listing.rows["size"]
    # In the order of a hash, so that each chunk, and so each shard, mixes the classes.
    for row in wanted[np.argsort(listing.rows["name"][wanted])]:
        yield Source(
            int(keys[row]), int(sizes[row]), listing.location(row), row=int(row), path=listing.paths[row]
        )


def loaded(source: Source) -> Source:
    """Reads the source's file into `data`. Sets `fault` instead if it is unreadable or has changed since listing."""
    if source.fault or source.data is not None:
        return source
    try:
        data = storage.read_bytes(source.location)
        return source._replace(data=data) if _is_as_listed(source, data) else source._replace(fault=CHANGED)
    except (FileNotFoundError, NotADirectoryError, IsADirectoryError):
        return source._replace(fault=MISSING)
    except PermissionError:
        return source._replace(fault=FORBIDDEN)
    except OSError as error:
        if error.errno != errno.ELOOP:
            raise
        return source._replace(fault=SELF_LINK)


def _is_as_listed(source: Source, data: bytes) -> bool:
    def fits(stamp: str) -> bool:
        return file_key(source.path, len(data), stamp) == source.key

    # Most objects are stamped with their MD5, which saves a second request.
    if storage.is_bucket(source.location) and fits(
        base64.b64encode(hashlib.md5(data, usedforsecurity=False).digest()).decode()
    ):
        return True
    file = storage.stat(source.location)
    return file is not None and fits(file.stamp)


def _archived_sources(listing: Listing, wanted: np.ndarray) -> Generator[Source, None, np.ndarray]:
    """One pass over each container that holds a wanted image. Returns the rows that are loose files."""
    containers = {container.location: container for container in listing.containers}
    inside: dict[Container, dict[str, list[int]]] = {}
    loose = []
    for row in wanted.tolist():
        if found := container_of(listing.location(row), containers):
            inside.setdefault(found[0], {}).setdefault(found[1], []).append(row)
        else:
            loose.append(row)

    def source(row: int, data: bytes, fault: str) -> Source:
        return Source(int(listing.rows["key"][row]), len(data), listing.location(row), data, row, fault)

    for container, rows in inside.items():
        for name, data in read_images(container, list(rows), listing.indexes):
            yield from (source(row, data or b"", DAMAGED if data is None else "") for row in rows.pop(name))
        yield from (source(row, b"", CHANGED) for row in itertools.chain.from_iterable(rows.values()))
    return np.array(loose, np.int64)


def _record_sources(listing: Listing, wanted: np.ndarray) -> Generator[Source, None, np.ndarray]:
    """One pass over each TFRecord file that holds a wanted image. Returns the rows that are loose files."""
    by_file: dict[str, dict[int, int]] = {}
    loose = []
    for row in wanted.tolist():
        file, _, position = listing.location(row).rpartition("#")
        if position.isdecimal():
            by_file.setdefault(file, {})[int(position)] = row
        else:
            loose.append(row)
    for file, rows in by_file.items():
        with contextlib.suppress(FileNotFoundError):
            for place, example in enumerate(tfrecords.examples(file)):
                if place in rows:
                    data = tfrecords.image_in(example, listing.header.record_image)
                    key = file_key(listing.paths[rows[place]], len(data), tfrecords.stamp_of(data))
                    # Any other image in this place would be given the wrong label.
                    if key == int(listing.rows["key"][rows[place]]):
                        row = rows.pop(place)
                        yield Source(key, len(data), listing.location(row), data, row)
        for row in rows.values():
            yield Source(int(listing.rows["key"][row]), 0, listing.location(row), b"", row, CHANGED)
    return np.array(loose, np.int64)


def _in_tasks(sources: Iterator[Source]) -> Iterator[list[Source]]:
    task: list[Source] = []
    held = 0
    for source in sources:
        task.append(source)
        held += len(source.data or b"")
        if len(task) >= TASK_IMAGES or held >= CHUNK_BYTES:
            yield task
            task, held = [], 0
    if task:
        yield task


def _counted(results: Iterable[list[Chunk]], advance: Callable[[int], None]) -> Iterator[Chunk]:
    for chunk in itertools.chain.from_iterable(results):
        advance(len(chunk.files) + len(chunk.header.faults) + len(chunk.passing))
        yield chunk


class _NoOpenCvThreads:
    """Turns off OpenCV's own threads, since converting several images at once already fills the cores.

    The setting belongs to the whole process, so the last conversion to finish restores it.
    """

    def __init__(self) -> None:
        self._lock, self._inside, self._threads = threading.Lock(), 0, 0

    def __enter__(self) -> None:
        with self._lock:
            if not self._inside:
                self._threads = cv2.getNumThreads()
                cv2.setNumThreads(0)
            self._inside += 1

    def __exit__(self, *error: object) -> None:
        with self._lock:
            self._inside -= 1
            if not self._inside:
                cv2.setNumThreads(self._threads)


_no_opencv_threads = _NoOpenCvThreads()


def _cores(settings: Settings) -> int:
    """The cores to convert on. `workers` lowers the number, since the largest images take gigabytes."""
    cores = machine.cpu_count()
    return cores if settings.workers == "auto" else min(cores, settings.workers)


class _Converter:
    """Converts images on the threads of one process. Images whose id is in the sorted `known_ids` are skipped."""

    def __init__(
        self,
        listing: Listing,
        wanted: np.ndarray,
        settings: Settings,
        processes: int,
        known_ids: np.ndarray,
        restart_markers: bool,
        rules: PixelRules,
        render: Render | None = None,
    ) -> None:
        self._render, self._rules = render, rules
        self._stored_as, self._restart_markers = (settings.shorter_side, settings.background), restart_markers
        self._converted = np.ascontiguousarray(known_ids)
        self._decoders = _cores(settings) // processes + 1
        remote = storage.is_bucket(listing.location(wanted[0])) and not listing.header.record_image
        fitting = READ_BYTES // int(listing.rows["size"][wanted].mean())
        requests = min(fitting, max(BUCKET_REQUESTS, 16 * processes)) // processes
        self._readers = max(self._decoders, requests * remote)
        self._ahead = 2 * self._readers + 16
        if listing.containers:  # queued images are already in memory, so fewer may wait
            self._readers = self._decoders
            self._ahead = min(
                2 * self._readers + 16, READ_BYTES // 2 // int(listing.rows["size"][wanted].max())
            )

    def run(
        self,
        store: Callable[[list[Outcome]], Chunk],
        sources: Iterable[Source],
        advance: Callable[[], None] = lambda: None,
    ) -> list[Chunk]:
        with contextlib.closing(self.outcomes(sources)) as outcomes:
            chunks = _in_chunks((outcome for _, outcome in outcomes), advance)
            return list(bounded_map(store, chunks, threads=4))

    def outcomes(self, sources: Iterable[Source]) -> Generator[tuple[int, Outcome], None, None]:
        decoders = threading.Semaphore(self._decoders)

        def with_row(source: Source) -> tuple[int, Outcome]:
            return source.row, self._outcome(decoders, source)

        with _no_opencv_threads:
            yield from bounded_map(with_row, sources, self._readers, self._ahead)

    def _outcome(self, decoders: threading.Semaphore, source: Source) -> Outcome:
        try:
            return self._convert(decoders, source)
        except MemoryError:  # the file is not at fault, so it is not rejected
            raise OutOfMemoryError(
                f"Memory ran out while converting {source.location}. Shrink or remove that image, or use a "
                "machine with more memory."
            ) from None

    def _convert(self, decoders: threading.Semaphore, source: Source) -> Outcome:
        source = loaded(source)
        if source.fault or (data := source.data) is None:
            return Outcome(source.key, fault=source.fault, passing=True)
        image_id = hash64(data)
        place = self._converted.searchsorted(np.uint64(image_id))
        if self._converted[place : place + 1].tolist() == [image_id]:
            return Outcome(source.key, image_id)
        signals: list[Signal] = []
        try:
            with decoders:
                if self._render:
                    return Outcome(source.key, image_id, self._render(data))
                pixels = to_pixels(data, *self._stored_as, self._rules.mapping, signals.append)
                if signals and (fault := self._rules.fault(signals[0])):
                    return Outcome(source.key, fault=fault, passing=fault == UNSETTLED)
                image = for_training(data, pixels, self._restart_markers)
        except UnreadableImage as error:
            return Outcome(source.key, fault=error.reason)
        return Outcome(source.key, image_id, image, miniature=miniature(pixels))


def _in_chunks(outcomes: Iterable[Outcome], advance: Callable[[], None]) -> Iterator[list[Outcome]]:
    chunk: list[Outcome] = []
    size, begun = 0, time.monotonic()
    for outcome in outcomes:
        advance()
        chunk.append(outcome)
        size += len(outcome.image.jpeg) if outcome.image else 0
        if len(chunk) >= CHUNK_IMAGES or size >= CHUNK_BYTES or time.monotonic() - begun >= CHUNK_SECONDS:
            yield chunk
            chunk, size, begun = [], 0, time.monotonic()
    if chunk:
        yield chunk
