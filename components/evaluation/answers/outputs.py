"""A model's logits and features for a dataset's images.

A linear head's features are the embeddings, so those that are stored are not made again, and new ones are kept.
"""

import functools
from collections.abc import Iterator
from typing import TYPE_CHECKING

import numpy as np
import safetensors.numpy

from components.evaluation.scoring import SPLIT, batches_for
from trainer.data.dataset import Dataset
from trainer.host import progress
from trainer.workspace import Workspace, embeddings
from trainer.workspace.embeddings import Space
from trainer.workspace.model_folder import WEIGHTS, ModelFolder

if TYPE_CHECKING:
    from trainer.prediction.classifier import Classifier

ROWS_AT_ONCE = 1024

Batch = tuple[np.ndarray, np.ndarray]


class Outputs:
    """The network is loaded only when it has to run, and then once."""

    def __init__(
        self, model: ModelFolder, dataset: Dataset, workspace: Workspace, mixed_precision: bool
    ) -> None:
        self.model, self.dataset, self.config = model, dataset, model.config()
        self._mixed_precision = mixed_precision
        self._embeddings = _own_embeddings(model, dataset, workspace)
        self._first_logits: dict[str, np.ndarray] = {}

    def of_first(self, count: int, split: str, title: str) -> Batch:
        """In one piece, which is kept so that `logits` does not make it again."""
        logits, features = map(np.concatenate, zip(*self.of(split, title, np.arange(count)), strict=True))
        self._first_logits[split] = logits
        return logits, features

    def logits(self, split: str, title: str) -> Iterator[np.ndarray]:
        """Of a whole split."""
        done = 0
        if (first := self._first_logits.get(split)) is not None:
            yield first
            done = len(first)
        for logits, _ in self.of(split, title, np.arange(done, self.dataset.count(split))):
            yield logits

    def of(self, split: str, title: str, rows: np.ndarray) -> Iterator[Batch]:
        """The test split always goes through the network, since that is what the gate vouches for."""
        if not len(rows):
            return
        ids = self.dataset.index(split)["image_id"][rows]
        vectors, missing = (
            embeddings.gather(self._embeddings, ids) if self._embeddings else (np.empty(0), ids)
        )
        if split != SPLIT and not len(missing):
            yield from self._from_embeddings(vectors)
            return
        made = []
        with progress.bar(title, len(rows)) as advance:
            for images in batches_for(self._classifier, self.dataset, split, rows):
                logits, features = self._classifier.logits_and_features(images)
                if self._embeddings and len(missing):
                    made.append(features.astype(np.float16))
                yield logits, features
                advance(len(images))
        if made and np.isfinite(vectors := np.concatenate(made)).all():
            for chunk in embeddings.in_chunks(np.flatnonzero(np.isin(ids, missing))):
                embeddings.save(self._embeddings, ids[chunk], vectors[chunk])

    @functools.cached_property
    def _classifier(self) -> "Classifier":
        from trainer.prediction.classifier import Classifier

        return Classifier(self.model.location, mixed_precision=self._mixed_precision)

    def _from_embeddings(self, vectors: np.ndarray) -> Iterator[Batch]:
        weights, named = (
            safetensors.numpy.load(self.model.read(WEIGHTS)),
            self.config.pretrained_cfg["classifier"],
        )
        head = named if isinstance(named, str) else named[0]
        weight, bias = weights[f"{head}.weight"].reshape(self.config.num_classes, -1), weights[f"{head}.bias"]
        for start in range(0, len(vectors), ROWS_AT_ONCE):
            features = vectors[start : start + ROWS_AT_ONCE].astype(np.float32)
            yield features @ weight.T + bias, features


def _own_embeddings(model: ModelFolder, dataset: Dataset, workspace: Workspace) -> str:
    """The folder of those that are this model's own features, if there are such."""
    space, manifest = Space.of_model(model), dataset.manifest
    if space is None or model.completion.training.steps:
        return ""
    rules = space.preprocessing
    is_stored_alike = (rules.shorter_side, rules.background) == (manifest.shorter_side, manifest.background)
    return space.folder(workspace.embeddings) if is_stored_alike else ""
