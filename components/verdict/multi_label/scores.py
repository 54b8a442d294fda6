"""One model's answers on a split, and its metrics."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import ClassVar

import numpy as np
from pydantic import BaseModel, computed_field

from components.verdict.lost_classes import weak_classes
from components.verdict.metrics import Z_95, Baseline, ClassMetrics, Metrics, Standing, most_first
from components.verdict.multi_label.baseline import beats_shuffling, sampled_rows
from components.verdict.multi_label.ranking import MeanOverLabels, ranked, standard_error
from components.verdict.multi_label.table import LogitTable
from trainer.labels.multi import MultiLabel
from trainer.labels.sets import LabelSets

CURVE = np.linspace(0, 1, 21)  # the scores at which all labels together are cut


@dataclass(frozen=True, eq=False)
class LabelScores:
    """Images are in index order. Every id is a position in `classes`."""

    classes: list[str]
    labels: LabelSets
    predicted: LabelSets
    confidence: np.ndarray  # the probability that the whole answer is right
    label_probability: np.ndarray  # of exactly the given labels
    unanswered: int
    table: LogitTable
    columns: dict[str, int]  # of the labels that the model can predict
    thresholds: dict[str, float]
    temperature: float = 1.0

    @property
    def known(self) -> frozenset[str]:
        return frozenset(self.columns)

    @cached_property
    def correct(self) -> np.ndarray:
        return self.predicted.equals(self.labels)

    @cached_property
    def found(self) -> LabelSets:
        """The labels that each image has and was given."""
        return self.predicted.shared_with(self.labels)

    def logits(self, name: str) -> np.ndarray:
        """A label that the model lacks is equally unlikely everywhere."""
        if name in self.columns:
            return self.table.column(self.columns[name]).astype(float) / self.temperature
        return np.full(len(self.labels), -30.0)

    def tested(self, rows: np.ndarray | None = None) -> Iterator[tuple[str, np.ndarray]]:
        """Each label that any of these images has, with their positions among them."""
        labels = self.labels if rows is None else self.labels.take(rows)
        pairs = zip(self.classes, labels.images_by_class(len(self.classes)), strict=True)
        return ((name, positives) for name, positives in pairs if len(positives))

    @cached_property
    def precisions(self) -> tuple[dict[str, float], MeanOverLabels]:
        each, mean = {}, MeanOverLabels(len(self.labels))
        for name, positives in self.tested():
            mean.add(label := ranked(self.logits(name), positives))
            each[name] = label.average_precision
        return each, mean

    @cached_property
    def standing(self) -> Standing:
        (each, mean), counts = self.precisions, self.labels.counts(len(self.classes))
        margin = Z_95 * standard_error(mean.without, len(self.labels))
        hits = self.found.counts(len(self.classes))
        interval = max(0.0, mean.value - margin), min(1.0, mean.value + margin)
        return Standing(
            MultiLabel.measure,
            len(self.labels),
            self.unanswered,
            mean.value,
            interval,
            set(each),
            most_first(self.classes, np.where(hits, 0, counts)),
            weak_classes(hits, counts),
        )

    def baseline(self, confidence: float) -> Baseline:
        images, rows = len(self.labels), sampled_rows(len(self.labels))
        share = len(self.labels.ids) / images / max(1, len(self.standing.tested))
        labels = ((self.logits(name)[rows], positives) for name, positives in self.tested(rows))
        beaten = self.standing.value > share and beats_shuffling(labels, len(rows), confidence)
        return Baseline("giving every image the same scores", share, beaten)

    def measure_without(self, left_out: np.ndarray) -> float:
        if not left_out.any():
            return self.standing.value
        rows = np.flatnonzero(~left_out)
        each = [ranked(self.logits(name)[rows], found).average_precision for name, found in self.tested(rows)]
        return sum(each) / max(1, len(each))

    def named(self, image: int) -> tuple[str, str]:
        label, answer = (
            [self.classes[id_] for id_ in sets.of_image(image)] for sets in (self.labels, self.predicted)
        )
        return MultiLabel().name_of(label), MultiLabel().name_of(answer)


class LabelMetrics(ClassMetrics):
    average_precision: float
    threshold: float | None  # None for a label that the model lacks


class CurvePoint(BaseModel):
    threshold: float
    precision: float
    recall: float


class MultiLabelMetrics(Metrics):
    """`accuracy` is the mean average precision, over the labels that have images."""

    MEASURE: ClassVar[str] = MultiLabel.measure

    mean_average_precision: float
    interval: tuple[float, float]
    micro_f1: float
    exact_match: float
    per_class: dict[str, LabelMetrics]  # type: ignore[assignment]
    curve: list[CurvePoint]

    @computed_field  # type: ignore[prop-decorator]
    @property
    def accuracy_interval(self) -> tuple[float, float]:
        return self.interval


def measure(scores: LabelScores) -> MultiLabelMetrics:
    size, standing = len(scores.classes), scores.standing
    actual, claimed = scores.labels.counts(size), scores.predicted.counts(size)
    right = scores.found.counts(size)
    f1, present = 2 * right / np.maximum(actual + claimed, 1), actual + claimed > 0
    loss, curve = _over_all_labels(scores)
    return MultiLabelMetrics(
        accuracy=standing.value,
        mean_average_precision=standing.value,
        interval=standing.interval,
        count=standing.images,
        top5_accuracy=None,
        macro_f1=f1[present].sum() / max(1, present.sum()),
        micro_f1=2 * right.sum() / max(1, actual.sum() + claimed.sum()),
        exact_match=scores.correct.sum() / max(1, standing.images),
        log_loss=loss,
        unanswered=scores.unanswered,
        per_class={
            name: LabelMetrics(
                precision=right[id_] / max(1, claimed[id_]),
                recall=right[id_] / max(1, actual[id_]),
                f1=f1[id_],
                count=actual[id_],
                average_precision=scores.precisions[0].get(name, 0.0),
                threshold=scores.thresholds.get(name),
            )
            for id_, name in enumerate(scores.classes)
            if present[id_] or name in scores.columns
        },
        confusion={},
        curve=curve,
    )


def _over_all_labels(scores: LabelScores) -> tuple[float, list[CurvePoint]]:
    """The mean loss of a yes or no, and precision and recall at each cut."""
    loss, cells, taken, hits = 0.0, 0, np.zeros(len(CURVE)), np.zeros(len(CURVE))
    for name, positives in zip(
        scores.classes, scores.labels.images_by_class(len(scores.classes)), strict=True
    ):
        if len(positives) or name in scores.columns:
            logits = scores.logits(name)
            softplus = np.logaddexp(0, logits)
            loss, cells = loss + softplus.sum() - logits[positives].sum(), cells + len(logits)
            steps = (np.exp(logits - softplus) * (len(CURVE) - 1)).astype(int)
            taken += np.bincount(steps, minlength=len(CURVE))
            hits += np.bincount(steps[positives], minlength=len(CURVE))
    taken, hits = np.cumsum(taken[::-1])[::-1], np.cumsum(hits[::-1])[::-1]
    return loss / max(1, cells), [
        CurvePoint(threshold=round(cut, 2), precision=right / count, recall=right / max(1, hits[0]))
        for cut, right, count in zip(CURVE, hits, taken, strict=True)
        if count
    ]
