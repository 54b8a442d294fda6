"""The single-label task: each image has exactly one class."""

import contextlib
from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from trainer.errors import CorruptDataError
from trainer.settings import Settings, digest
from trainer.storage.documents import Document
from trainer.tasks import tallies
from trainer.tasks.costs import label_weights, usual_mistake
from trainer.tasks.decision import Decision, Decoding
from trainer.tasks.label_errors import EmbeddedImages, LabelErrors
from trainer.tasks.label_sets import LabelSets, Targets
from trainer.tasks.logit_cache import CacheEntry, cached_logits
from trainer.tasks.metric import (
    ACCURACY,
    AUROC,
    AVERAGE_PRECISION,
    BALANCED_ACCURACY,
    COST,
    MACRO_F1,
    RECALL_AT_PRECISION,
    Metric,
    ranks,
)
from trainer.tasks.of_classes import OfClasses
from trainer.tasks.single_label.decoding import decide, log_odds, log_probabilities
from trainer.tasks.single_label.label_errors import find_label_errors
from trainer.tasks.single_label.scores import ClassScores, needs_every_score, scores_from_logits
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


class SingleLabel(OfClasses):
    name = "single_label"
    metric = ACCURACY
    metrics: Sequence[Metric] = (
        ACCURACY,
        BALANCED_ACCURACY,
        MACRO_F1,
        AUROC,
        AVERAGE_PRECISION,
        RECALL_AT_PRECISION,
        COST,
    )
    lists_labels = False

    def labels_in(self, name: str) -> list[str]:
        return [name]

    def name_of(self, labels: Iterable[str]) -> str:
        return "".join(labels)

    def merged(self, names: Iterable[str]) -> str | None:
        distinct = set(names)
        return distinct.pop() if len(distinct) == 1 else None

    def strata(self, targets: Targets, repeats: np.ndarray | None = None) -> np.ndarray:
        return targets.labels.ids

    def completed(self, metric: Metric, train: Targets) -> Metric:
        """Of two classes, a ranking metric looks for the rarer one. AUROC is the same for either."""
        counts = train.labels.counts(len(train.classes))
        if metric.costs and metric.name == COST.name:
            return metric._replace(scale=usual_mistake(metric.costs.entries(train.classes), counts))
        present = np.flatnonzero(counts)
        if metric.positive or not ranks(metric) or metric.name == AUROC.name or len(present) != 2:
            return metric
        return metric._replace(positive=train.classes[present[counts[present].argmin()]])

    def objective(
        self, train: Targets, settings: Settings, device: "torch.device", metric: Metric
    ) -> "Objective":
        from trainer.tasks.objective import WithMetric, class_weights_for
        from trainer.tasks.single_label.objective import CrossEntropy

        counts = train.labels.counts(len(train.classes))
        weights = class_weights_for(settings, counts)
        usual = CrossEntropy(counts, weights, device)
        if metric.name == usual.metric.name:
            return usual
        return WithMetric(usual, metric, _tally(metric, train.classes, np.where(counts, 1 / weights, 0)))

    def probabilities(self, logits: np.ndarray, untrained: list[int], temperature: float) -> np.ndarray:
        return np.exp(log_probabilities(logits, untrained, temperature))

    def output_layer(self) -> "torch.nn.Module":
        import torch

        return torch.nn.Softmax(dim=1)

    def decide(self, probabilities: np.ndarray, decision: Decision) -> tuple[LabelSets, np.ndarray]:
        chosen = decide(probabilities, decision)
        return LabelSets.one_each(chosen), probabilities[np.arange(len(chosen)), chosen]

    def default_decision(self, class_count: int) -> Decision:
        return Decision()

    def fit(self, logits: np.ndarray, truth: Targets, model: Decoding, metric: Metric) -> Decision:
        """Fits the temperature by likelihood and then, for a cost table, each class's weight.

        One more mistake is imagined, or a validation split with no mistake would make every score 1.
        """
        labels, untrained, costs = truth.labels, model.untrained, metric.costs
        known = ~np.isin(labels.ids, untrained)
        cells, doubt = (labels.owners[known], labels.ids[known]), 1 / (known.sum() + 2)

        def loss(temperature: float) -> float:
            of_label = log_probabilities(logits, untrained, temperature)[cells]
            of_others = np.log(np.maximum(1e-300, -np.expm1(of_label)))
            return float(-((1 - doubt) * of_label + doubt * of_others).sum())

        temperature = best_temperature(loss) if known.any() else 1.0
        if costs is None:
            return Decision(temperature=temperature)
        weights = label_weights(
            self.probabilities(logits[cells[0]], untrained, temperature), cells[1], untrained
        )
        return Decision(
            temperature=temperature, costs=costs.entries(truth.classes), label_weights=weights.tolist()
        )

    def scores(
        self, logits: Iterable[np.ndarray], model: Decoding, targets: Targets, metric: Metric
    ) -> ClassScores:
        return scores_from_logits(logits, model, targets, needs_every_score(metric))

    def cached_scores(
        self,
        logits: Iterable[np.ndarray],
        model: Decoding,
        targets: Targets,
        metric: Metric,
        cache: CacheEntry,
    ) -> ClassScores:
        """Keeps a few numbers for each image, however many classes there are, unless the metric needs them all."""
        if needs_every_score(metric):
            return self.scores(
                cached_logits(logits, len(targets.stored) * len(model.classes), cache), model, targets, metric
            )
        location, made_by = f"{cache.stem}.json", digest(cache.made_by, model.decision.decision_fields)
        with contextlib.suppress(CorruptDataError):  # they can be made again
            if (stored := CachedScores.find(location)) and stored.made_by == made_by:
                kept: dict[str, Any] = {
                    name: np.array(getattr(stored, name), kind) for name, kind in COLUMNS.items()
                }
                return ClassScores(
                    classes=stored.classes,
                    labels=targets.stored.astype(np.int64),
                    known=frozenset(stored.known),
                    **kept,
                )
        scores = self.scores(logits, model, targets, metric)
        if cache.may_write():
            columns = {column: getattr(scores, column).tolist() for column in COLUMNS}
            CachedScores(made_by=made_by, classes=scores.classes, known=sorted(scores.known), **columns).save(
                location
            )
        return scores

    def label_errors(self, targets: Targets, images: EmbeddedImages) -> LabelErrors:
        return find_label_errors(targets.stored, images)

    def margins(self, marks: np.ndarray) -> np.ndarray:
        ordered = np.partition(np.pad(marks, ((0, 0), (0, 1))), -2, axis=1)
        return ordered[:, -1] - ordered[:, -2]


def _tally(metric: Metric, classes: list[str], weights: np.ndarray) -> tallies.Tally:
    """`weights` undo the class weights of training, and are zero for a class with no training image."""
    untrained = np.flatnonzero(weights == 0).tolist()

    def logs(logits: np.ndarray) -> np.ndarray:
        return log_probabilities(logits, untrained)

    if metric.costs and metric.name == COST.name:
        return tallies.CostTally(metric.costs.entries(classes), weights, logs)
    if ranks(metric):
        return tallies.RankingTally(metric, classes, lambda logits: log_odds(logs(logits)))
    ids = np.arange(len(classes))
    return tallies.PredictionTally(
        metric, len(ids), lambda logits: logs(logits).argmax(axis=1)[:, None] == ids
    )
