"""The single-label task: each image has exactly one class."""

import contextlib
from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING

import numpy as np

from trainer.errors import CorruptDataError
from trainer.settings import Settings, digest
from trainer.storage.documents import Document
from trainer.tasks.label_errors import EmbeddedImages, LabelErrors
from trainer.tasks.label_sets import LabelSets, Targets
from trainer.tasks.scores import CacheEntry, Decoding
from trainer.tasks.single_label.label_errors import find_label_errors
from trainer.tasks.single_label.scores import ACCURACY, ClassScores, log_probabilities, scores_from_logits
from trainer.tasks.statistics import best_temperature

if TYPE_CHECKING:
    import torch

    from trainer.tasks.objective import Objective

COLUMNS = {"predicted": np.int64, "confidence": float, "label_probability": float, "label_in_top": bool}


class CachedScores(Document):
    """The columns of ClassScores, in the order of the split's index."""

    FORMAT = "shardline.answers"

    made_by: str
    classes: list[str]
    known: list[str]
    predicted: list[int]
    confidence: list[float]
    label_probability: list[float]
    label_in_top: list[bool]


class SingleLabel:
    name = "single_label"
    metric = ACCURACY
    lists_labels = False
    is_numeric = False

    def labels_in(self, name: str) -> list[str]:
        return [name]

    def name_of(self, labels: Iterable[str]) -> str:
        return "".join(labels)

    def merged(self, names: Iterable[str]) -> str | None:
        distinct = set(names)
        return distinct.pop() if len(distinct) == 1 else None

    def strata(self, targets: Targets, repeats: np.ndarray | None = None) -> np.ndarray:
        return targets.labels.ids

    def objective(self, train: Targets, settings: Settings, device: "torch.device") -> "Objective":
        from trainer.tasks.objective import class_weights_for
        from trainer.tasks.single_label.objective import CrossEntropy

        counts = train.labels.counts(len(train.classes))
        return CrossEntropy(counts, class_weights_for(settings, counts), device)

    def probabilities(self, logits: np.ndarray, untrained: list[int], temperature: float) -> np.ndarray:
        return np.exp(log_probabilities(logits, untrained, temperature))

    def output_layer(self) -> "torch.nn.Module":
        import torch

        return torch.nn.Softmax(dim=1)

    def decide(self, probabilities: np.ndarray, thresholds: Sequence[float]) -> tuple[LabelSets, np.ndarray]:
        return LabelSets.one_each(probabilities.argmax(axis=1)), probabilities.max(axis=1)

    def default_thresholds(self, class_count: int) -> list[float]:
        return []

    def fit(self, logits: np.ndarray, truth: LabelSets, untrained: list[int]) -> tuple[float, list[float]]:
        """Fits the temperature by likelihood.

        One more mistake is imagined, or a validation split with no mistake would make every score 1.
        """
        known = ~np.isin(truth.ids, untrained)
        cells, doubt = (truth.owners[known], truth.ids[known]), 1 / (known.sum() + 2)

        def loss(temperature: float) -> float:
            of_label = log_probabilities(logits, untrained, temperature)[cells]
            of_others = np.log(np.maximum(1e-300, -np.expm1(of_label)))
            return float(-((1 - doubt) * of_label + doubt * of_others).sum())

        return best_temperature(loss) if known.any() else 1.0, []

    def scores(self, logits: Iterable[np.ndarray], model: Decoding, targets: Targets) -> ClassScores:
        return scores_from_logits(logits, model, targets)

    def cached_scores(
        self, logits: Iterable[np.ndarray], model: Decoding, targets: Targets, cache: CacheEntry
    ) -> ClassScores:
        """Keeps a few numbers for each image, however many classes there are."""
        location, made_by = f"{cache.stem}.json", digest(cache.made_by, model.temperature)
        with contextlib.suppress(CorruptDataError):  # they can be made again
            if (stored := CachedScores.find(location)) and stored.made_by == made_by:
                return ClassScores(
                    classes=stored.classes,
                    labels=targets.stored.astype(np.int64),
                    known=frozenset(stored.known),
                    **{column: np.array(getattr(stored, column), kind) for column, kind in COLUMNS.items()},
                )
        scores = self.scores(logits, model, targets)
        if cache.may_write():
            columns = {column: getattr(scores, column).tolist() for column in COLUMNS}
            CachedScores(made_by=made_by, classes=scores.classes, known=sorted(scores.known), **columns).save(
                location
            )
        return scores

    def label_errors(self, targets: Targets, images: EmbeddedImages) -> LabelErrors:
        return find_label_errors(targets.stored, images)
