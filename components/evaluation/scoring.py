"""Feeds one split of a dataset to a model, for its task to score."""

import itertools
import threading
from collections.abc import Iterable, Iterator
from typing import TYPE_CHECKING

import numpy as np

from components.datasets.originals import Originals
from trainer.data.dataset import Dataset
from trainer.host import machine, progress
from trainer.prediction.calibration import Calibration, decoding_for
from trainer.prediction.predictor import square_of
from trainer.tasks.decision import Decoding
from trainer.workspace.model_folder import ModelConfig, ModelFolder

if TYPE_CHECKING:
    from trainer.prediction.classifier import Classifier

SPLIT = "test"
CORES_FOR_EACH_WORKER = 8  # the network costs far more than decoding does


def stored_differently(config: ModelConfig, dataset: Dataset) -> str:
    then, today = config.preprocessing, dataset.manifest
    if then.mapping != today.mapping:
        return "was scored on images that were stored with another value_range or fourth band than its own."
    if (then.shorter_side, then.background.lower()) == (today.shorter_side, today.background.lower()):
        return ""
    return (
        f"was trained on images stored at {then.shorter_side} px on {then.background}, and was scored on "
        f"images stored at {today.shorter_side} px on {today.background}, which may cost it a little."
    )


def logits_of(
    classifier: "Classifier", batches: Iterable[np.ndarray], count: int, title: str
) -> Iterator[np.ndarray]:
    with progress.bar(title, count) as advance:
        for images in batches:
            yield classifier.logits_and_features(images)[0]
            advance(len(images))


def batches_for(
    classifier: "Classifier", dataset: Dataset, split: str, rows: np.ndarray, are_squares: bool = False
) -> Iterator[np.ndarray]:
    """These rows of a split as the model sees them: uint8 N x 3 x H x W. With `are_squares`, they are stored so."""
    from trainer.data.loader import Loader  # it imports torch

    rules, workers = classifier.config.preprocessing, machine.cpu_count() // CORES_FOR_EACH_WORKER
    if are_squares:
        rules = rules.model_copy(update={"fit": "squash", "resize": "pillow"})
    with Loader(dataset, [split], classifier.batch_size, rules.image_size, workers, False, rows) as loader:
        for images, _ in loader.read(loader.shown(rows, rules)):
            yield images.numpy()


def batches_of_files(
    classifier: "Classifier", originals: Originals, split: str, rows: np.ndarray
) -> Iterator[np.ndarray]:
    """As `batches_for`, but from the user's own files and by the very steps of `predict`."""
    rules, decoders = classifier.config.preprocessing, threading.Semaphore(machine.thread_count())

    def square(data: bytes) -> np.ndarray:
        with decoders:
            return square_of(data, rules, clips=True)  # a champion may know a narrower range

    squares = originals.map(square, split, rows)
    while batch := list(itertools.islice(squares, classifier.batch_size)):
        yield np.stack(batch).transpose(0, 3, 1, 2)


def decoding_of(model: ModelFolder) -> Decoding:
    return decoding_for(model.config(), Calibration.of(model.location))
