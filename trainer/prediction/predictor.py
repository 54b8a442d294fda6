"""Predicts labels for image files, and says which predictions are unsure and which images are unfamiliar."""

import errno
import functools
import itertools
import threading
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from trainer import storage
from trainer.data import images, pillow_transform, transforms
from trainer.data.pixel_values import Signal
from trainer.errors import InputError
from trainer.host import machine, progress
from trainer.host.parallel import bounded_map
from trainer.pixel_mapping import ValueRange, is_far_outside, range_text
from trainer.prediction.calibration import Calibration, Threshold, decision_of
from trainer.prediction.engine import Batcher, engine_for
from trainer.tasks.task import task_named
from trainer.workspace.model_folder import ModelFolder, Preprocessing

PARALLEL_READS = 32  # a bucket answers slowly, but many requests at once
NOT_A_NUMBER = "the model's output is not a number"
NO_MEMORY = "memory ran out while decoding it; shrink it, or use a machine with more memory"
OUTAGE = "could not be read this time"
_WRONG_PATH = (errno.EACCES, errno.EPERM, errno.ENOTDIR, errno.EISDIR, errno.ENAMETOOLONG)

Ranking = list[tuple[str, float]]  # classes and their probabilities: the prediction, and then the likeliest


@dataclass(frozen=True)
class Row:
    path: str
    label: str | None = None
    score: float | None = None
    error: str | None = None
    unsure: bool | None = None  # this and the next are None for a model without calibration
    unfamiliar: bool | None = None  # also None where it cannot be told
    top: Ranking | None = None
    labels: list[str] | None = None  # only of a multi-label model


@dataclass(frozen=True)
class NumberRow(Row):
    """Of a model that predicts a number. `low` and `high` are None if it has no calibration."""

    value: float | None = None
    low: float | None = None
    high: float | None = None


class Answer(NamedTuple):
    ranking: Ranking
    features: np.ndarray
    unsure: bool | None
    strangeness: float | None
    ids: list[int]  # of the classes that the image is given, the likeliest first
    confidence: float  # that all of that is right
    labels: list[str] | None  # their names, where the task lists them
    unfamiliar: bool | None
    estimate: dict[str, float | None] | None = None  # a number's value, low and high; `ranking` is then empty
    follows_costs: bool = False


class Input(NamedTuple):
    path: str  # beginning as it was typed
    location: str = ""
    fault: str = ""
    stamp: str = ""  # changes whenever the file does


Render = Callable[[Input, bytes], np.ndarray | str]  # a file's square, or why it gets no answer


def square_of(data: bytes, rules: Preprocessing, as_stored: bool = False, clips: bool = False) -> np.ndarray:
    """What a model sees of a file. `as_stored`: as if the prepare step had stored it.

    Raises UnreadableImage, also for values far outside those that the model knows, unless it `clips` them.
    """
    usual = None if clips else rules.usual_values or rules.value_range
    on_signal = functools.partial(_refuse_far_values, usual) if usual else None
    if rules.resize == "pillow" and not as_stored:
        side = pillow_transform.decoding_side(rules)
        return pillow_transform.square(
            images.to_pixels(data, side, rules.background, rules, on_signal), rules
        )
    pixels = images.to_pixels(data, rules.shorter_side, rules.background, rules, on_signal)
    stored = images.encoded(pixels, rules.restart_markers)
    if rules.resize == "pillow":
        return pillow_transform.square(pillow_transform.decode(stored.jpeg), rules)
    return transforms.centre_square(stored.jpeg, rules.image_size, rules.crop_fraction, rules.fit)


def _refuse_far_values(usual: ValueRange, signal: Signal) -> None:
    if signal.levels and is_far_outside(signal.levels.bulk, usual):
        raise images.UnreadableImage(
            f"its values, {range_text(signal.levels.bulk)}, lie far outside the {range_text(usual)} that the model "
            "was trained on; convert it to the same units, or train with a wider value_range"
        )


class Predictor:
    """A loaded model. It is safe to share between threads, whose images are then batched together."""

    def __init__(self, model: str, as_stored: bool = False) -> None:
        folder, self._as_stored = ModelFolder.open(model), as_stored
        self.location = folder.location
        self.config, self.calibration = folder.config(), Calibration.of(folder.location)
        self._threshold = Threshold.of(folder.location) if self.calibration else None
        self.task = task_named(self.config.task)
        self.decision = decision_of(self.config, self.calibration)
        self.ids = {name: id_ for id_, name in enumerate(self.config.classes)}
        self._trained = np.setdiff1d(np.arange(self.config.num_classes), self.config.untrained_classes)
        self.engine = engine_for(folder, self.decision.temperature)
        self.batch_size = self.engine.batch_size
        self.decoders = threading.Semaphore(machine.thread_count())
        self._batcher = Batcher(self.engine)

    def square(self, data: bytes) -> np.ndarray:
        """What the model sees of a file. Raises UnreadableImage."""
        with self.decoders:
            return square_of(data, self.config.preprocessing, self._as_stored)

    def rank(self, squares: Sequence[np.ndarray], top: int = 1) -> list[Ranking]:
        """The `top` likeliest classes of each image. A ranking is empty where the network's output is not a number."""
        return [answer.ranking if answer else [] for answer in self.answers(squares, top)]

    def answers(self, squares: Sequence[np.ndarray], top: int = 1) -> list[Answer | None]:
        """The prediction for each image, or None where the network's output is not a number."""
        return [self._answer(*output, top) for output in self._batcher.outputs(squares)]

    def _answer(self, probabilities: np.ndarray, features: np.ndarray, top: int) -> Answer | None:
        if np.isnan(probabilities).any():
            return None
        chosen, (confidence,) = self.task.decide(probabilities[None], self.decision)
        strangeness = unfamiliar = None
        if self.calibration:
            strangeness = float(self.calibration.detector.strangeness(features[None])[0])
            unfamiliar = self.calibration.detector.is_unfamiliar(strangeness)
        if estimates := self.task.estimates(probabilities[None], self.decision):
            ids, estimate = chosen.of_image(0), estimates.of_image(0)
            return Answer([], features, None, strangeness, ids, float(confidence), None, unfamiliar, estimate)
        ids = sorted(chosen.of_image(0), key=lambda id_: -probabilities[id_])
        # Under a cost table the prediction need not be the likeliest class.
        is_prediction = np.isin(self._trained, [] if self.task.lists_labels else ids)
        best = self._trained[np.lexsort((-probabilities[self._trained], ~is_prediction))[:top]]
        return Answer(
            [(self.config.classes[id_], float(probabilities[id_])) for id_ in best],
            features,
            bool(self._threshold.is_unsure(confidence)) if self._threshold else None,
            strangeness,
            ids,
            float(confidence),
            [self.config.classes[id_] for id_ in ids] if self.task.lists_labels else None,
            unfamiliar,
            follows_costs=bool(self.decision.label_weights),
        )


def predict_paths(
    model: str, paths: Iterable[str], show_progress: bool = True, top_k: int | None = None
) -> Iterator[Row]:
    """One row for each file, in order. The model is loaded at once; the rows come as they are ready."""
    predictor = Predictor(model)

    def row(path: str, found: Answer | str) -> Row:
        if isinstance(found, str):
            return (NumberRow if predictor.task.is_numeric else Row)(path, error=found)
        if found.estimate:
            value, low, high = found.estimate.values()
            return NumberRow(path, unfamiliar=found.unfamiliar, value=value, low=low, high=high)
        top = found.ranking if top_k else None
        return Row(path, *found.ranking[0], None, found.unsure, found.unfamiliar, top, found.labels)

    return itertools.starmap(row, answer_paths(predictor, paths, show_progress, top_k or 1))


def answer_paths(
    predictor: Predictor, paths: Iterable[str], show_progress: bool = True, top: int = 1
) -> Iterator[tuple[str, Answer | str]]:
    """Each file with its answer, or why there is none."""
    inputs = [item for path in paths for item in inputs_at(path)]

    def each() -> Iterator[tuple[str, Answer | str]]:
        failed = 0
        with progress.bar("Predicting", len(inputs), shown=show_progress) as advance:
            for item, found in answer_inputs(predictor, inputs, top, lambda _, data: predictor.square(data)):
                failed += isinstance(found, str)
                yield item.path, found
                advance()
        if failed:
            progress.warn(f"{failed:,} of {len(inputs):,} inputs have no prediction; their rows say why.")

    return each()


def inputs_at(path: str, most: int | None = None) -> list[Input]:
    """The file at `path`, or the first `most` below it."""
    found: list[Input] = []

    def unlisted(below: str, error: OSError) -> None:
        found.append(Input(storage.join(path, below) if below else path, fault=_reason_for(error)))

    def listed(shown: str, location: str, entry: storage.Entry) -> Input:
        return Input(shown, location, images.size_fault(entry.size), f"{entry.size}-{entry.stamp}")

    try:
        location = storage.absolute(path)
        if entry := storage.stat(location):
            return [listed(path, location, entry)]
        entries = storage.list_files(location, skip=images.is_litter, on_error=unlisted)
        for item in itertools.islice(entries, most):
            found.append(listed(storage.join(path, item.path), storage.join(location, item.path), item))
    except (InputError, OSError) as error:
        return [Input(path, fault=_reason_for(error))]
    return found or [Input(path, fault="no such file, and no folder with files in it")]


def answer_inputs(
    predictor: Predictor, inputs: Sequence[Input], top: int, render: Render
) -> Iterator[tuple[Input, Answer | str]]:
    """Each input with its answer, or why there is none. Reads stay a bounded distance ahead of the model."""

    def read(item: Input) -> tuple[Input, np.ndarray | str]:
        try:
            return item, item.fault or render(item, storage.read_bytes(item.location))
        except (images.UnreadableImage, InputError, OSError, MemoryError) as error:
            return item, _reason_for(error)

    remote = any(storage.is_bucket(item.location) for item in inputs)
    threads = PARALLEL_READS if remote else machine.thread_count()
    squares = bounded_map(read, inputs, threads, ahead=predictor.batch_size + PARALLEL_READS)
    while batch := list(itertools.islice(squares, predictor.batch_size)):
        answers = iter(predictor.answers([square for _, square in batch if not isinstance(square, str)], top))
        for item, square in batch:
            yield item, square if isinstance(square, str) else next(answers) or NOT_A_NUMBER


def _reason_for(error: Exception) -> str:
    if isinstance(error, FileNotFoundError):
        return "no such file"
    if isinstance(error, MemoryError):
        return NO_MEMORY
    if isinstance(error, OSError) and error.errno == errno.ELOOP:
        return "a link that leads back to itself"
    reason = getattr(error, "strerror", None) or str(error)
    is_wrong_path = getattr(error, "errno", None) in _WRONG_PATH
    return f"{OUTAGE}: {reason}" if isinstance(error, OSError) and not is_wrong_path else reason


def is_input_fault(reason: str) -> bool:
    """Whether a row's error is the file's own, and not that of the model, the machine or the storage."""
    return not reason.startswith((NOT_A_NUMBER, NO_MEMORY, OUTAGE))
