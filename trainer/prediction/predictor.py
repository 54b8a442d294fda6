"""From image files to labels, through the very steps that preparation and evaluation take."""

import errno
import itertools
import threading
from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from trainer import storage
from trainer.data import images
from trainer.data.decoding import transforms
from trainer.errors import InputError
from trainer.host import machine, progress
from trainer.host.parallel import bounded_map
from trainer.workspace.model_folder import ModelFolder

PARALLEL_READS = 32  # a bucket answers slowly, but many requests at once
NOT_A_NUMBER = "the model's output is not a number"
NO_MEMORY = "memory ran out while decoding it; shrink it, or use a machine with more memory"

Ranking = list[tuple[str, float]]  # classes and their probabilities, the likeliest first


@dataclass(frozen=True)
class Row:
    path: str
    label: str | None = None
    score: float | None = None
    error: str | None = None


class _Input(NamedTuple):
    path: str  # beginning as it was typed
    location: str = ""
    fault: str = ""


class Predictor:
    """Safe to share between threads."""

    def __init__(self, model: str) -> None:
        ModelFolder.open(model)  # a wrong path is refused before torch loads
        from trainer.prediction.classifier import Classifier

        self._classifier = Classifier(model)
        self.batch_size = self._classifier.batch_size
        self._decoders = threading.Semaphore(machine.cpu_count())
        # Always the same thread, because each thread that calls torch gets a pool of workers of its own.
        self._network = ThreadPoolExecutor(1)

    def square(self, data: bytes) -> np.ndarray:
        """What the model sees of a file. Raises UnreadableImage."""
        rules = self._classifier.config.preprocessing
        with self._decoders:
            stored = images.to_stored_jpeg(data, rules.shorter_side, rules.background, rules.restart_markers)
            return transforms.centre_square(stored.jpeg, rules.image_size, rules.crop_fraction, rules.fit)

    def rank(self, squares: Sequence[np.ndarray], top: int = 1) -> list[Ranking]:
        """An empty ranking means that the network broke down on that image."""
        if not squares:
            return []
        batch = np.stack(squares).transpose(0, 3, 1, 2)
        outputs = self._network.submit(self._classifier.log_probabilities, batch).result()
        classes = self._classifier.config.classes
        best = np.argsort(-outputs, axis=1, kind="stable")[:, :top].tolist()
        return [
            [(classes[id_], float(np.exp(row[id_]))) for id_ in ids if np.isfinite(row[id_])]
            for row, ids in zip(outputs, best, strict=True)
        ]


def predict_paths(model: str, paths: Iterable[str], show_progress: bool = True) -> Iterator[Row]:
    """One row for each file, in order. The model is loaded at once; the rows come as they are ready."""
    predictor = Predictor(model)
    return _rows(predictor, [item for path in paths for item in _expand(path)], show_progress)


def _expand(path: str) -> list[_Input]:
    found: list[_Input] = []

    def unlisted(below: str, error: OSError) -> None:
        found.append(_Input(storage.join(path, below) if below else path, fault=_reason(error)))

    try:
        location = storage.absolute(path)
        if entry := storage.stat(location):
            return [_Input(path, location, images.size_fault(entry.size))]
        for item in storage.list_files(location, skip=images.is_litter, on_error=unlisted):
            fault = images.size_fault(item.size)
            found.append(_Input(storage.join(path, item.path), storage.join(location, item.path), fault))
    except (InputError, OSError) as error:
        return [_Input(path, fault=_reason(error))]
    return found or [_Input(path, fault="no such file, and no folder with files in it")]


def _rows(predictor: Predictor, inputs: list[_Input], show_progress: bool) -> Iterator[Row]:
    failed = 0
    squares = _squares(predictor, inputs)
    with progress.bar("Predicting", len(inputs), shown=show_progress) as advance:
        while batch := list(itertools.islice(squares, predictor.batch_size)):
            rankings = iter(predictor.rank([square for _, square in batch if not isinstance(square, str)]))
            for path, square in batch:
                if not isinstance(square, str) and (ranking := next(rankings)):
                    yield Row(path, *ranking[0])
                else:
                    failed += 1
                    yield Row(path, error=square if isinstance(square, str) else NOT_A_NUMBER)
            advance(len(batch))
    if failed:
        progress.warn(f"{failed:,} of {len(inputs):,} inputs have no prediction; their rows say why.")


def _squares(predictor: Predictor, inputs: list[_Input]) -> Iterator[tuple[str, np.ndarray | str]]:
    """Each path with its square, or why there is none. Reads stay a bounded distance ahead of the model."""

    def read(item: _Input) -> tuple[str, np.ndarray | str]:
        try:
            return item.path, item.fault or predictor.square(storage.read_bytes(item.location))
        except (images.UnreadableImage, InputError, OSError, MemoryError) as error:
            return item.path, _reason(error)

    remote = any(storage.is_bucket(item.location) for item in inputs)
    threads = PARALLEL_READS if remote else machine.cpu_count()
    return bounded_map(read, inputs, threads, ahead=predictor.batch_size + PARALLEL_READS)


def _reason(error: Exception) -> str:
    if isinstance(error, FileNotFoundError):
        return "no such file"
    if isinstance(error, MemoryError):
        return NO_MEMORY
    if isinstance(error, OSError) and error.errno == errno.ELOOP:
        return "a link that leads back to itself"
    return getattr(error, "strerror", None) or str(error)
