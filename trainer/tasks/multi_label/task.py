"""The multi-label task: each image has any number of labels, or none."""

from collections.abc import Iterable, Iterator, Sequence
from typing import TYPE_CHECKING

import numpy as np

from trainer.settings import Settings
from trainer.tasks import tallies
from trainer.tasks.decision import Decision, Decoding
from trainer.tasks.label_errors import EmbeddedImages, LabelErrors
from trainer.tasks.label_sets import NO_LABEL, SEPARATOR, LabelSets, Targets, set_name
from trainer.tasks.logit_cache import CacheEntry, cached_logits
from trainer.tasks.logit_table import LogitTable
from trainer.tasks.metric import (
    AUROC,
    EXACT_MATCH,
    MACRO_F1,
    MEAN_AVERAGE_PRECISION,
    MICRO_F1,
    RECALL_AT_PRECISION,
    Metric,
    ranks,
)
from trainer.tasks.multi_label.label_errors import find_label_errors
from trainer.tasks.multi_label.scores import LabelScores
from trainer.tasks.of_classes import OfClasses
from trainer.tasks.statistics import best_temperature, sigmoid

if TYPE_CHECKING:
    import torch

    from trainer.tasks.objective import Objective

USUAL_THRESHOLD = 0.5
LEAST_GAIN = 0.2  # of the way from the F1 of always saying yes to a perfect one
FEWEST_FOR_OWN_THRESHOLD = 20  # validation images with the label, and without


class MultiLabel(OfClasses):
    name = "multi_label"
    metric = MEAN_AVERAGE_PRECISION
    metrics: Sequence[Metric] = (
        MEAN_AVERAGE_PRECISION,
        AUROC,
        RECALL_AT_PRECISION,
        MACRO_F1,
        MICRO_F1,
        EXACT_MATCH,
    )
    lists_labels = True

    def labels_in(self, name: str) -> list[str]:
        return [] if name == NO_LABEL else name.split(SEPARATOR)

    def name_of(self, labels: Iterable[str]) -> str:
        return set_name(labels)

    def merged(self, names: Iterable[str]) -> str | None:
        return self.name_of(label for name in names for label in self.labels_in(name))

    def strata(self, targets: Targets, repeats: np.ndarray | None = None) -> np.ndarray:
        """An image goes by its rarest label, which is the one that a split is likeliest to miss."""
        return targets.labels.rarest(len(targets.classes), repeats)

    def completed(self, metric: Metric, train: Targets) -> Metric:
        return metric

    def objective(
        self, train: Targets, settings: Settings, device: "torch.device", metric: Metric
    ) -> "Objective":
        from trainer.tasks.multi_label.objective import BinaryCrossEntropy
        from trainer.tasks.objective import WithMetric, class_weights_for

        counts = train.labels.counts(len(train.classes))
        shares, weights = counts / len(train.stored), class_weights_for(settings, counts)
        usual = BinaryCrossEntropy(train.label_sets, shares, weights, device)
        if metric.name == usual.metric.name and not metric.positive:
            return usual
        if ranks(metric):
            return WithMetric(
                usual, metric, tallies.RankingTally(metric, train.classes, lambda logits: logits)
            )
        return WithMetric(
            usual, metric, tallies.PredictionTally(metric, len(counts), lambda logits: logits >= 0)
        )

    def probabilities(self, logits: np.ndarray, untrained: list[int], temperature: float) -> np.ndarray:
        probabilities = sigmoid(logits.astype(float) / temperature)
        probabilities[:, untrained] = 0
        probabilities[~np.isfinite(logits).all(axis=1)] = np.nan
        return probabilities

    def output_layer(self) -> "torch.nn.Module":
        import torch

        return torch.nn.Sigmoid()

    def decide(self, probabilities: np.ndarray, decision: Decision) -> tuple[LabelSets, np.ndarray]:
        marks = probabilities >= np.asarray(decision.thresholds or USUAL_THRESHOLD)
        return LabelSets.marked(marks), np.where(marks, probabilities, 1 - probabilities).prod(axis=1)

    def default_decision(self, class_count: int) -> Decision:
        return Decision(thresholds=[USUAL_THRESHOLD] * class_count)

    def fit(self, logits: np.ndarray, truth: Targets, model: Decoding, metric: Metric) -> Decision:
        """Puts each label's threshold where its F1 is best. Rare labels share the one at which all labels do best."""
        untrained = model.untrained
        trained = np.setdiff1d(np.arange(logits.shape[1]), untrained)
        logits, marks = logits[:, trained], truth.labels.marks(logits.shape[1])[:, trained]
        margins, doubt = np.where(marks, logits, -logits), 1 / (marks.size + 2)
        temperature = best_temperature(
            lambda heat: float((np.logaddexp(0, -margins / heat) + doubt * margins / heat).sum(dtype=float))
        )
        cuts, positives = (
            np.full(len(trained) + len(untrained), _best_cut(logits.ravel(), marks.ravel(), 0.0)),
            marks.sum(axis=0),
        )
        for column in np.flatnonzero(
            np.minimum(positives, len(marks) - positives) >= FEWEST_FOR_OWN_THRESHOLD
        ):
            cuts[trained[column]] = _best_cut(logits[:, column], marks[:, column], cuts[trained[column]])
        return Decision(
            temperature=temperature, thresholds=np.maximum(1e-9, sigmoid(cuts / temperature)).tolist()
        )

    def scores(
        self, logits: Iterable[np.ndarray], model: Decoding, targets: Targets, metric: Metric
    ) -> LabelScores:
        labels = targets.labels
        ids = {name: id_ for id_, name in enumerate(dict.fromkeys([*targets.classes, *model.classes]))}
        outputs = {name: column for column, name in enumerate(model.classes)}
        as_outputs = labels.renumbered(np.array([outputs.get(name, -1) for name in targets.classes]))
        answers: list[LabelSets] = []
        confidence, of_labels = np.zeros(len(labels)), np.zeros(len(labels))

        def noted() -> Iterator[np.ndarray]:
            done = 0
            for batch in logits:
                rows = np.arange(done, done := done + len(batch))
                probabilities = self.probabilities(batch, model.untrained, model.decision.temperature)
                answer, confidence[rows] = self.decide(probabilities, model.decision)
                marks = as_outputs.take(rows).marks(len(model.classes))
                of_labels[rows] = np.where(marks, probabilities, 1 - probabilities).prod(axis=1)
                answers.append(answer)
                yield np.nan_to_num(batch, posinf=0, neginf=0)

        table = LogitTable(noted(), len(model.classes))
        predictable = model.known
        known = {name: column for name, column in outputs.items() if name in predictable}
        return LabelScores(
            classes=list(ids),
            labels=labels,
            predicted=LabelSets.joined(answers).renumbered(np.array([ids[name] for name in model.classes])),
            confidence=np.nan_to_num(confidence),
            label_probability=np.nan_to_num(of_labels) * (as_outputs.sizes == labels.sizes),
            unanswered=int(np.isnan(confidence).sum()),
            table=table,
            columns=known,
            thresholds={name: model.decision.thresholds[column] for name, column in known.items()},
            temperature=model.decision.temperature,
        )

    def cached_scores(
        self,
        logits: Iterable[np.ndarray],
        model: Decoding,
        targets: Targets,
        metric: Metric,
        cache: CacheEntry,
    ) -> LabelScores:
        kept = cached_logits(logits, len(targets.stored) * len(model.classes), cache)
        return self.scores(kept, model, targets, metric)

    def label_errors(self, targets: Targets, images: EmbeddedImages) -> LabelErrors:
        return find_label_errors(targets.labels, images)

    def margins(self, marks: np.ndarray) -> np.ndarray:
        return np.abs(marks - USUAL_THRESHOLD).min(axis=1, initial=np.inf)


def _best_cut(logits: np.ndarray, marks: np.ndarray, otherwise: float) -> float:
    """The cut with the best F1. It lies half-way between two images' logits, so that rounding moves neither across it."""
    order = np.argsort(-logits, kind="stable")
    ranked, found = logits[order].astype(float), np.cumsum(marks[order])
    # Half of F1, at each cut between two different logits.
    f1 = np.where(ranked[:-1] > ranked[1:], found[:-1] / (np.arange(1, len(ranked)) + found[-1]), 0)
    # Where the scores tell little, F1 is best for saying yes to nearly everything.
    always_yes = found[-1] / (len(ranked) + found[-1])
    is_telling = f1.any() and f1.max() >= always_yes + LEAST_GAIN * (0.5 - always_yes)
    return float(ranked[f1.argmax() :][:2].mean()) if is_telling else otherwise
