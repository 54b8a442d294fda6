"""A single-label model's result for each image of a split, and the metrics that follow from it."""

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from typing import NamedTuple

import numpy as np

from trainer.settings import Settings
from trainer.tasks import formulas
from trainer.tasks.decision import Decoding
from trainer.tasks.label_sets import LabelSets, Targets
from trainer.tasks.logit_table import LogitTable
from trainer.tasks.lost_classes import weak_classes
from trainer.tasks.metric import ACCURACY, COST, Metric, ranks
from trainer.tasks.metrics import LONGEST_NAME, ClassMetrics, Metrics, mistakes, small_confusion
from trainer.tasks.resampling import Resamples
from trainer.tasks.scores import (
    Baseline,
    ClassChange,
    Comparison,
    ReportSection,
    Standing,
    distinct_among,
    most_first,
)
from trainer.tasks.single_label import baselines, spending
from trainer.tasks.single_label.comparison import NO_ANSWER, compare, paired
from trainer.tasks.single_label.decoding import NO_CHANCE, decide, log_odds, log_probabilities
from trainer.tasks.statistics import accuracy_interval

TOP = 5
SMALLEST_PROBABILITY = 1e-15  # keeps the log loss finite
CLASSES_IN_MATRIX, FREQUENT_MISTAKES, PICTURED_MISTAKES = 20, 10, 16
CLASSES_IN_TABLE = 15  # the report folds the rest away


@dataclass(frozen=True)
class ClassScores:
    """The Scores of a single-label model. Every id is a position in `classes`."""

    classes: list[str]
    labels: np.ndarray
    predicted: np.ndarray
    confidence: np.ndarray  # the probability of the predicted class
    label_probability: np.ndarray
    label_in_top: np.ndarray
    known: frozenset[str]  # the classes that the model can predict
    repeats: np.ndarray | None = None  # marks copies of an earlier image, which are no further evidence
    # Only where `needs_every_score`: each image's log-odds for each of the model's outputs.
    table: LogitTable | None = None
    columns: Mapping[str, list[int]] = field(default_factory=dict)  # the table's, for each class
    table_rows: np.ndarray = field(default_factory=lambda: np.empty(0, np.int64))

    @property
    def correct(self) -> np.ndarray:
        return self.predicted == self.labels

    @property
    def standing(self) -> Standing:
        distinct = self if self.repeats is None else self.take(np.flatnonzero(~self.repeats))
        counts, accuracy = np.bincount(distinct.labels, minlength=len(self.classes)), _mean(self.correct)
        tested = {self.classes[id_] for id_ in np.flatnonzero(counts)}
        hits = np.bincount(distinct.labels[distinct.correct], minlength=len(self.classes))
        return Standing(
            ACCURACY,
            len(self.labels),
            int((self.predicted == NO_ANSWER).sum()),
            accuracy,
            accuracy_interval(accuracy, len(distinct.labels)),
            tested,
            most_first(self.classes, np.where(hits, 0, counts)),
            weak_classes(hits, counts),
        )

    def values(self, metric: Metric, resamples: Resamples) -> np.ndarray:
        if metric.name == ACCURACY.name:
            return resamples.mean(self.correct)
        if metric.costs and metric.name == COST.name:
            return resamples.mean(spending.of_images(self, metric.costs))
        if ranks(metric):
            return formulas.of_rankings(metric, self.rankings(metric), resamples)
        answered = self.predicted != NO_ANSWER
        predicted = LabelSets(answered.astype(np.int64), self.predicted[answered])
        return formulas.of_predictions(
            metric, LabelSets.one_each(self.labels), predicted, len(self.classes), resamples
        )

    def mistake(self, metric: Metric) -> float:
        if metric.name == ACCURACY.name:
            return 1 / (len(self.labels) + 2)
        if metric.costs and metric.name == COST.name:
            return spending.dearest_possible(self, metric.costs) / (len(self.labels) + 2)
        counts = np.bincount(self.labels, minlength=len(self.classes))
        return formulas.mistakes_weight(
            metric, counts[[self.classes.index(metric.positive)]] if metric.positive else counts
        )

    def rankings(self, metric: Metric) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        """For each class that the metric covers and that has images: every image's score, and the class's images."""
        members = LabelSets.one_each(self.labels).images_by_class(len(self.classes))
        for name, positives in zip(self.classes, members, strict=True):
            if len(positives) and metric.positive in ("", name):
                yield self.log_odds(name), positives

    def log_odds(self, name: str) -> np.ndarray:
        """A class that has taken over retired ones gets the highest of their scores."""
        assert self.table
        own = [self.table.column(column)[self.table_rows] for column in self.columns.get(name, ())]
        return np.max([np.full(len(self.labels), NO_CHANCE), *own], axis=0)

    def baseline(self, confidence: float, metric: Metric | None = None) -> Baseline:
        distinct = self if self.repeats is None else self.take(np.flatnonzero(~self.repeats))
        return baselines.baseline(distinct, metric or ACCURACY, confidence)

    def take(self, rows: np.ndarray, repeats: np.ndarray | None = None) -> "ClassScores":
        columns = ("labels", "predicted", "confidence", "label_probability", "label_in_top")
        taken = {name: getattr(self, name)[rows] for name in columns}
        table_rows = self.table_rows[rows] if self.table else self.table_rows
        return replace(self, **taken, repeats=repeats, table_rows=table_rows)

    @property
    def details(self) -> dict[str, np.ndarray]:
        return {"confidence": self.confidence, "label_probability": self.label_probability}

    def named(self, image: int) -> tuple[str, str]:
        answer = self.predicted[image]
        return self.classes[self.labels[image]], "" if answer == NO_ANSWER else self.classes[answer]

    def metrics(self, metric: Metric | None = None) -> Metrics:
        size, count = len(self.classes), len(self.labels)
        answered = self.predicted != NO_ANSWER
        actual = np.bincount(self.labels, minlength=size)
        claimed = np.bincount(self.predicted[answered], minlength=size)
        right = np.bincount(self.labels[self.correct], minlength=size)
        precision, recall = right / np.maximum(claimed, 1), right / np.maximum(actual, 1)
        f1 = 2 * right / np.maximum(actual + claimed, 1)
        present = actual + claimed > 0

        confusion: dict[str, dict[str, int]] = {}
        cells, totals = np.unique((self.labels * size + self.predicted)[answered], return_counts=True)
        for cell, total in zip(cells.tolist(), totals.tolist(), strict=True):
            confusion.setdefault(self.classes[cell // size], {})[self.classes[cell % size]] = total

        return Metrics(
            accuracy=_mean(self.correct),
            count=count,
            distinct=distinct_among(count, self.repeats),
            top5_accuracy=_mean(self.label_in_top) if len(self.known) > TOP else None,
            macro_f1=_mean(f1[present]),
            log_loss=_mean(-np.log(np.maximum(self.label_probability, SMALLEST_PROBABILITY))),
            unanswered=count - int(answered.sum()),
            per_class={
                name: ClassMetrics(
                    precision=precision[id_], recall=recall[id_], f1=f1[id_], count=actual[id_]
                )
                for id_, name in enumerate(self.classes)
                if present[id_] or name in self.known
            },
            confusion=confusion,
            cost=spending.summary(self, metric.costs) if metric and metric.costs else None,
        )

    def compare(
        self, champion: "ClassScores", seen: np.ndarray, retired: frozenset[str], settings: Settings
    ) -> Comparison:
        return compare(self, champion, seen, retired, settings)

    def paired(
        self, champion: "ClassScores", seen: np.ndarray, retired: frozenset[str]
    ) -> tuple[np.ndarray, "ClassScores"]:
        return paired(self, champion, seen, retired)

    def report(
        self, metrics: Metrics, comparison: Comparison | None, metric: Metric | None = None
    ) -> ReportSection:
        costs, wrong = (
            metric.costs if metric else None,
            np.flatnonzero(~self.correct & (self.predicted != NO_ANSWER)),
        )
        spent = spending.of_images(self, costs)[wrong] if costs else np.ones(len(wrong))
        worst = wrong[np.lexsort((-self.confidence[wrong], -spent))[:PICTURED_MISTAKES]].tolist()
        names, matrix = small_confusion(metrics, CLASSES_IN_MATRIX, LONGEST_NAME)
        classes = _class_rows(metrics, comparison)
        values = {
            "matrix_names": names,
            "longest_name": max(len(name.encode()) for name in names),  # in bytes, since CJK text is wide
            "matrix": matrix,
            "matrix_classes": CLASSES_IN_MATRIX,
            "frequent": mistakes(metrics)[:FREQUENT_MISTAKES],
            "worst": [(image, *self.named(image), float(self.confidence[image])) for image in worst],
            "trade_off": spending.trade_off(self, costs) if costs else None,
            "classes": classes[:CLASSES_IN_TABLE],
            "more_classes": classes[CLASSES_IN_TABLE:],
        }
        return ReportSection("single_label.html", values)


def needs_every_score(metric: Metric) -> bool:
    return ranks(metric) or metric.costs is not None


def scores_from_logits(
    logits: Iterable[np.ndarray], model: Decoding, targets: Targets, keeps_every_score: bool = False
) -> ClassScores:
    classes = list(dict.fromkeys([*targets.classes, *model.classes]))
    ids = {name: id_ for id_, name in enumerate(classes)}
    id_of_output = np.array([ids[name] for name in model.classes])
    output_of_id = np.full(len(classes), -1)
    output_of_id[id_of_output] = np.arange(len(id_of_output))

    labels = targets.stored.astype(np.int64)
    scores = ClassScores(
        classes=classes,
        labels=labels,
        predicted=np.full(len(labels), NO_ANSWER),
        confidence=np.zeros(len(labels)),
        label_probability=np.zeros(len(labels)),
        label_in_top=np.zeros(len(labels), bool),
        known=model.known,
    )

    def noted() -> Iterator[np.ndarray]:
        done = 0
        for some in logits if len(labels) else ():
            batch = log_probabilities(some, model.untrained, model.decision.temperature)
            answered = ~np.isnan(batch).any(axis=1)
            rows, outputs = done + np.flatnonzero(answered), batch[answered]
            label_output, chosen = output_of_id[labels[rows]], decide(np.exp(outputs), model.decision)
            of_label = np.where(label_output >= 0, outputs[np.arange(len(rows)), label_output], -np.inf)
            scores.predicted[rows] = id_of_output[chosen]
            scores.confidence[rows] = np.exp(outputs[np.arange(len(rows)), chosen])
            scores.label_probability[rows] = np.exp(of_label)
            # A tie goes to the lower id, as with argmax: a model with constant output must not score 100%.
            earlier = np.arange(outputs.shape[1]) < label_output[:, None]
            ahead = (outputs > of_label[:, None]) | ((outputs == of_label[:, None]) & earlier)
            scores.label_in_top[rows] = np.isfinite(of_label) & (ahead.sum(axis=1) < TOP)
            done += len(batch)
            if keeps_every_score:
                yield log_odds(batch)
        assert done == len(labels), f"the loader gave {done} of {len(labels)} images"

    table = LogitTable(noted(), len(model.classes))
    if not keeps_every_score:
        return scores
    columns = {name: [column] for column, name in enumerate(model.classes)}
    return replace(scores, table=table, columns=columns, table_rows=np.arange(len(labels)))


class _ClassRow(NamedTuple):
    name: str
    metrics: ClassMetrics
    change: ClassChange | None


def _class_rows(metrics: Metrics, comparison: Comparison | None) -> list[_ClassRow]:
    """The classes, with those that lost most images to the champion first, and then by rising F1."""
    changes = {change.name: change for change in comparison.per_class} if comparison else {}

    def urgency(row: _ClassRow) -> tuple[bool, bool, int, float]:
        change = row.change
        gained = round((change.recall - change.champion_recall) * change.count) if change else 0
        return not (change and change.dropped), not row.metrics.count, min(gained, 0), row.metrics.f1

    rows = (_ClassRow(name, of, changes.get(name)) for name, of in metrics.per_class.items())
    return sorted(rows, key=urgency)


def _mean(values: np.ndarray) -> float:
    return float(values.mean(dtype=np.float64)) if len(values) else 0.0
