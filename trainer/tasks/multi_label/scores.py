"""A multi-label model's result for each image of a split, and the metrics that follow from it."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, ClassVar

import numpy as np
from pydantic import BaseModel, model_validator

from trainer import migrations
from trainer.settings import Settings
from trainer.tasks import formulas
from trainer.tasks.judged import value_of
from trainer.tasks.label_sets import LabelSets, set_name
from trainer.tasks.logit_table import LogitTable
from trainer.tasks.lost_classes import weak_classes
from trainer.tasks.metric import EXACT_MATCH, MACRO_F1, MEAN_AVERAGE_PRECISION, Metric, ranks
from trainer.tasks.metrics import ClassMetrics, Figure, Metrics
from trainer.tasks.multi_label.comparison import compare, paired
from trainer.tasks.multi_label.ranking import MeanOverLabels, ranked, standard_error
from trainer.tasks.multi_label.report import labels_section
from trainer.tasks.resampling import Resamples
from trainer.tasks.scores import (
    Baseline,
    Comparison,
    ReportSection,
    Standing,
    distinct_among,
    most_first,
)
from trainer.tasks.shuffling import beats_shuffling, sampled_rows
from trainer.tasks.statistics import Z_95

USUAL = MEAN_AVERAGE_PRECISION._replace(of_class="average precision")
CURVE = np.linspace(0, 1, 21)  # the scores at which all labels together are cut


class LabelMetrics(ClassMetrics):
    average_precision: float
    threshold: float | None  # None for a label that the model lacks


class CurvePoint(BaseModel):
    threshold: float
    precision: float
    recall: float


class MultiLabelMetrics(Metrics):
    """`accuracy` is the share of images whose labels are all right, as is `exact_match`."""

    HAS_CONFUSION: ClassVar[bool] = False

    mean_average_precision: float  # over the labels that have images
    interval: tuple[float, float]  # of that
    micro_f1: float
    exact_match: float
    per_class: dict[str, LabelMetrics]  # type: ignore[assignment]
    curve: list[CurvePoint]

    @model_validator(mode="before")
    @classmethod
    def _migrated(cls, fields: Any) -> Any:
        return migrations.multi_label_metrics(fields) if isinstance(fields, dict) else fields

    def _usual_figure(self) -> Figure:
        return Figure.of(USUAL, self.mean_average_precision, self.interval)

    def figures(self) -> dict[str, float | None]:
        return super().figures() | self.model_dump(
            include={"mean_average_precision", "micro_f1", "exact_match"}
        )


@dataclass(frozen=True, eq=False)
class LabelScores:
    """The Scores of a multi-label model. Every id is a position in `classes`."""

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
    table_rows: np.ndarray | None = None  # where these are only some of the table's images
    repeats: np.ndarray | None = None  # marks copies of an earlier image, which are no further evidence

    @property
    def known(self) -> frozenset[str]:
        return frozenset(self.columns)

    @cached_property
    def correct(self) -> np.ndarray:
        return self.predicted.equals(self.labels)

    @cached_property
    def found(self) -> LabelSets:
        """Each image's labels that were also predicted."""
        return self.predicted.shared_with(self.labels)

    def logits(self, name: str) -> np.ndarray:
        """Every image's calibrated logit for a label. A label that the model lacks is equally unlikely everywhere."""
        if name in self.columns:
            column = self.table.column(self.columns[name])
            return (column if self.table_rows is None else column[self.table_rows]).astype(
                float
            ) / self.temperature
        return np.full(len(self.labels), -30.0)

    def tested(self, rows: np.ndarray | None = None) -> Iterator[tuple[str, np.ndarray]]:
        """Yields each label that any of these images has, with the positions of those images."""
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
        distinct = self if self.repeats is None else self.take(np.flatnonzero(~self.repeats))
        (each, mean), counts = self.precisions, distinct.labels.counts(len(self.classes))
        margin = Z_95 * standard_error(mean.without, len(self.labels))
        margin *= (len(self.labels) / max(1, len(distinct.labels))) ** 0.5 or 1
        hits = distinct.found.counts(len(self.classes))
        interval = max(0.0, mean.value - margin), min(1.0, mean.value + margin)
        return Standing(
            USUAL,
            len(self.labels),
            self.unanswered,
            mean.value,
            interval,
            set(each),
            most_first(self.classes, np.where(hits, 0, counts)),
            weak_classes(hits, counts),
        )

    def values(self, metric: Metric, resamples: Resamples) -> np.ndarray:
        if metric.name == EXACT_MATCH.name:
            return resamples.mean(self.correct)
        if ranks(metric):
            return formulas.of_rankings(metric, self._rankings(metric), resamples)
        return formulas.of_predictions(metric, self.labels, self.predicted, len(self.classes), resamples)

    def mistake(self, metric: Metric) -> float:
        if not ranks(metric) and metric.name != MACRO_F1.name:
            return 1 / (len(self.labels) + 2)
        counts = self.labels.counts(len(self.classes))
        return formulas.mistakes_weight(
            metric, counts[[self.classes.index(metric.positive)]] if metric.positive else counts
        )

    def _rankings(self, metric: Metric) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        return ((self.logits(name), found) for name, found in self.tested() if metric.positive in ("", name))

    def baseline(self, confidence: float, metric: Metric | None = None) -> Baseline:
        if self.repeats is not None and self.repeats.any():
            return self.take(np.flatnonzero(~self.repeats)).baseline(confidence, metric)
        metric, sample = metric or USUAL, self.take(sampled_rows(len(self.labels)))
        answer, constant = "giving every image the same scores", replace(self, columns={})
        if not ranks(metric):
            sets = LabelSets.of([self._commonest()]).take(np.zeros(len(self.labels), int))
            answer, constant = "always giving the commonest labels", replace(self, predicted=sets)
        value = float(np.nan_to_num(value_of(constant, metric)))
        beaten = value_of(self, metric) > value and beats_shuffling(
            sample._rankings(metric), len(sample.labels), confidence
        )
        return Baseline(answer, value, beaten, is_lead_tested=metric.name == USUAL.name)

    def _commonest(self) -> tuple[int, ...]:
        return Counter(tuple(self.labels.of_image(image)) for image in range(len(self.labels))).most_common(
            1
        )[0][0]

    def take(self, rows: np.ndarray, repeats: np.ndarray | None = None) -> "LabelScores":
        return replace(
            self,
            labels=self.labels.take(rows),
            predicted=self.predicted.take(rows),
            confidence=self.confidence[rows],
            label_probability=self.label_probability[rows],
            table_rows=rows if self.table_rows is None else self.table_rows[rows],
            repeats=repeats,
        )

    @property
    def details(self) -> dict[str, np.ndarray]:
        return {"confidence": self.confidence, "label_probability": self.label_probability}

    def named(self, image: int) -> tuple[str, str]:
        label, prediction = (
            set_name(self.classes[id_] for id_ in sets.of_image(image))
            for sets in (self.labels, self.predicted)
        )
        return label, prediction

    def metrics(self, metric: Metric | None = None) -> MultiLabelMetrics:
        size, standing = len(self.classes), self.standing
        actual, claimed = self.labels.counts(size), self.predicted.counts(size)
        right = self.found.counts(size)
        f1, present = 2 * right / np.maximum(actual + claimed, 1), actual + claimed > 0
        loss, curve = _over_all_labels(self)
        exact_match = self.correct.sum() / max(1, standing.images)
        return MultiLabelMetrics(
            accuracy=exact_match,
            mean_average_precision=standing.value,
            interval=standing.interval,
            count=standing.images,
            distinct=distinct_among(standing.images, self.repeats),
            top5_accuracy=None,
            macro_f1=f1[present].sum() / max(1, present.sum()),
            micro_f1=2 * right.sum() / max(1, actual.sum() + claimed.sum()),
            exact_match=exact_match,
            log_loss=loss,
            unanswered=self.unanswered,
            per_class={
                name: LabelMetrics(
                    precision=right[id_] / max(1, claimed[id_]),
                    recall=right[id_] / max(1, actual[id_]),
                    f1=f1[id_],
                    count=actual[id_],
                    average_precision=self.precisions[0].get(name, 0.0),
                    threshold=self.thresholds.get(name),
                )
                for id_, name in enumerate(self.classes)
                if present[id_] or name in self.columns
            },
            confusion={},
            curve=curve,
        )

    def compare(
        self, champion: "LabelScores", seen: np.ndarray, retired: frozenset[str], settings: Settings
    ) -> Comparison:
        return compare(self, champion, seen, retired, settings)

    def paired(
        self, champion: "LabelScores", seen: np.ndarray, retired: frozenset[str]
    ) -> tuple[np.ndarray, "LabelScores"]:
        return np.flatnonzero(~seen), paired(self, champion, retired)

    def report(
        self, metrics: MultiLabelMetrics, comparison: Comparison | None, metric: Metric | None = None
    ) -> ReportSection:
        return labels_section(self, metrics, comparison)


def _over_all_labels(scores: LabelScores) -> tuple[float, list[CurvePoint]]:
    """The mean binary cross-entropy, and the precision and recall of all labels together at each threshold."""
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
