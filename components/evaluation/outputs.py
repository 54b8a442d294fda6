"""A model's logits and features for a dataset's images."""

import functools
from collections.abc import Iterator
from typing import TYPE_CHECKING

import numpy as np

from components.datasets.originals import Originals
from components.evaluation.scoring import batches_for, batches_of_files
from trainer import embeddings
from trainer.embeddings import EmbeddingSpec
from trainer.host import progress
from trainer.workspace import Workspace
from trainer.workspace.model_folder import ModelFolder

if TYPE_CHECKING:
    from trainer.prediction.classifier import Classifier

Batch = tuple[np.ndarray, np.ndarray]
EXAMPLES = 16  # enough for their scores to show a fault in an export


class Outputs:
    """Runs a model in full precision, as `predict` does. The network is loaded once, and only if it has to run."""

    def __init__(self, model: ModelFolder, originals: Originals, workspace: Workspace) -> None:
        self.model, self.dataset, self.config = model, originals.dataset, model.config()
        self.originals, self._workspace = originals, workspace
        self._first_logits: dict[str, np.ndarray] = {}
        self._examples: list[tuple[np.ndarray, np.ndarray]] = []

    def of_first(self, count: int, split: str, title: str) -> Batch:
        """The logits and features of a split's first images. The logits are kept, so that `logits` reuses them."""
        logits, features = map(np.concatenate, zip(*self.of(split, title, np.arange(count)), strict=True))
        self._first_logits[split] = logits
        return logits, features

    def logits(self, split: str, title: str) -> Iterator[np.ndarray]:
        """Yields the logits of a whole split, in batches."""
        done = 0
        if (first := self._first_logits.get(split)) is not None:
            yield first
            done = len(first)
        for logits, _ in self.of(split, title, np.arange(done, self.dataset.count(split))):
            yield logits

    def of(self, split: str, title: str, rows: np.ndarray, as_stored: bool = False) -> Iterator[Batch]:
        """Yields logits and features for these rows, from the user's files or, with `as_stored`, from the stored
        copies.
        """
        if not len(rows):
            return
        if as_stored:
            batches = batches_for(self.classifier, self.dataset, split, rows)
        else:
            batches = batches_of_files(self.classifier, self.originals, split, rows)
        with progress.bar(title, len(rows)) as advance:
            for images in batches:
                logits, features = self.classifier.logits_and_features(images)
                self._examples += zip(images[: EXAMPLES - len(self._examples)].copy(), logits, strict=False)
                yield logits, features
                advance(len(images))

    def examples(self) -> tuple[np.ndarray, np.ndarray]:
        """A few images as the model sees them, and their logits. The network runs only if it has seen too few."""
        if len(self._examples) < EXAMPLES:
            rows = np.argsort(self.dataset.index("train")["shard"], kind="stable")[:EXAMPLES]
            list(self.of("train", "Checking the export", rows, as_stored=True))
        images, logits = map(np.stack, zip(*self._examples, strict=True))
        return images, logits

    def features_in_training(self, rows: np.ndarray, title: str) -> np.ndarray:
        """The features of these stored training images. For a probe they are its stored embeddings."""
        space = EmbeddingSpec.of_features(self.model)
        if space and space.fits(self.dataset.manifest):
            folder = space.folder(self._workspace.embeddings)
            vectors, missing = embeddings.gather(folder, self.dataset.index("train")["image_id"][rows])
            if not len(missing):
                return vectors.astype(np.float32)
        return np.concatenate([features for _, features in self.of("train", title, rows, as_stored=True)])

    @functools.cached_property
    def classifier(self) -> "Classifier":
        from trainer.prediction.classifier import Classifier

        return Classifier(self.model.location)
