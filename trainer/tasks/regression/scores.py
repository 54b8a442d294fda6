"""A regression model's value for each image, its metrics, and its comparison with a constant or a champion."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, ClassVar

import numpy as np

from trainer.settings import Settings
from trainer.tasks.decision import Scale
from trainer.tasks.judged import TWO_SIDED_95
from trainer.tasks.label_numbers import number_name
from trainer.tasks.metric import Metric
from trainer.tasks.metrics import Figure, Metrics
from trainer.tasks.regression import formulas
from trainer.tasks.regression.decoding import COVERAGE
from trainer.tasks.regression.formulas import KAPPA, MEAN_ERROR, RMSE, ROUNDED_ACCURACY
from trainer.tasks.regression.report import report_values
from trainer.tasks.resampling import Estimate, Resamples
from trainer.tasks.scores import Baseline, Comparison, ReportSection, Standing, distinct_among

VALUE = "value"  # the class that the network's one output goes by


class NumberMetrics(Metrics):
    """The fields about classes are None or empty. So is a metric that is undefined."""

    HAS_CONFUSION: ClassVar[bool] = False

    mean_error: float
    rmse: float
    rank_correlation: float | None
    weighted_kappa: float | None  # this and the next only for whole numbers
    rounded_accuracy: float | None
    coverage: float | None  # the share of labels inside their interval; None for a model that gives none
    interval_width: float | None

    def _usual_figure(self) -> Figure:
        return Figure.of(MEAN_ERROR, self.mean_error, (self.mean_error, self.mean_error))

    def figures(self) -> dict[str, float | None]:
        return self.model_dump(include=NumberMetrics.model_fields.keys() - Metrics.model_fields.keys())


@dataclass(frozen=True, eq=False)
class NumberScores:
    scale: Scale
    labels: np.ndarray
    predicted: np.ndarray  # NaN where the model's output was not a number
    low: np.ndarray
    high: np.ndarray
    repeats: np.ndarray | None = None

    known: ClassVar[frozenset[str]] = frozenset({VALUE})

    @cached_property
    def answers(self) -> np.ndarray:
        """An image with no answer counts as if it had the farthest one."""
        scale = self.scale
        farthest = np.where(2 * self.labels < scale.least + scale.most, scale.most, scale.least)
        return np.where(np.isnan(self.predicted), farthest, self.predicted)

    @property
    def errors(self) -> np.ndarray:
        return np.abs(self.answers - self.labels)

    @property
    def covered(self) -> np.ndarray:
        return (self.low <= self.labels) & (self.labels <= self.high)

    @property
    def correct(self) -> np.ndarray:
        """A grade is right when it rounds to the label, and any other number when its interval holds the label."""
        if self.scale.grades:
            return np.rint(self.answers) == self.labels
        if self.scale.margin is None and len(self.labels):
            return self.errors <= np.quantile(self.errors, COVERAGE)
        return self.covered

    @property
    def details(self) -> dict[str, np.ndarray]:
        return {"low": self.low, "high": self.high}

    @cached_property
    def standing(self) -> Standing:
        count, error = len(self.labels), self._measured(MEAN_ERROR) or 0.0
        distinct = self._distinct()
        resamples = Resamples.of(np.arange(len(distinct.labels)))
        estimate = Estimate.of(
            error, distinct.values(MEAN_ERROR, resamples), resamples, distinct.mistake(MEAN_ERROR)
        )
        low, high = estimate.bounds(TWO_SIDED_95)
        interval = max(0.0, low), min(high, error + self._span)
        unanswered = int(np.isnan(self.predicted).sum())
        return Standing(MEAN_ERROR, count, unanswered, error, interval, {VALUE} if count else set(), {}, 0)

    def named(self, image: int) -> tuple[str, str]:
        value = self.predicted[image]
        return number_name(self.labels[image]), "" if np.isnan(value) else number_name(value)

    def take(self, rows: np.ndarray, repeats: np.ndarray | None = None) -> "NumberScores":
        columns = (column[rows] for column in (self.labels, self.predicted, self.low, self.high))
        return NumberScores(self.scale, *columns, repeats=repeats)  # type: ignore[misc]

    def values(self, metric: Metric, resamples: Resamples) -> np.ndarray:
        return formulas.resampled(metric, self.labels, self.answers, resamples)

    def mistake(self, metric: Metric) -> float:
        """For an error, a mistake is the step to the next grade, or else a usual error."""
        size = 1.0
        if not metric.higher_is_better:
            usual = max(self._measured(MEAN_ERROR) or 0.0, 1e-6 * self.scale.spread)
            size = float(np.diff(self.scale.grades).min()) if self.scale.grades else usual
        return size / (len(self.labels) + 2)

    def metrics(self, metric: Metric | None = None) -> NumberMetrics:
        count = len(self.labels)
        is_whole = self.scale.is_whole and bool((self.labels == np.rint(self.labels)).all())
        has_interval = not np.isnan(self.low).all()
        return NumberMetrics(
            accuracy=None,
            top5_accuracy=None,
            macro_f1=None,
            log_loss=None,
            per_class={},
            confusion={},
            count=count,
            distinct=distinct_among(count, self.repeats),
            unanswered=self.standing.unanswered,
            mean_error=self.standing.value,
            rmse=self._measured(RMSE) or 0.0,
            rank_correlation=self._measured(formulas.RANK_CORRELATION),
            weighted_kappa=self._measured(KAPPA) if is_whole else None,
            rounded_accuracy=self._measured(ROUNDED_ACCURACY) if is_whole else None,
            coverage=float(self.covered.mean()) if has_interval else None,
            interval_width=float(np.nanmean(self.high - self.low)) if has_interval else None,
        )

    def baseline(self, confidence: float, metric: Metric | None = None) -> Baseline:
        """The constant is the best for these very labels, so it is if anything too hard to beat."""
        metric, distinct = metric or MEAN_ERROR, self._distinct()
        numbers, counts = np.unique(self.labels, return_counts=True)
        best = {RMSE.name: self.labels.mean(), ROUNDED_ACCURACY.name: numbers[counts.argmax()]}
        answer = float(best.get(metric.name, np.median(self.labels)))
        gain = distinct._gain(replace(distinct, predicted=np.full(len(distinct.labels), answer)), metric)
        value = replace(self, predicted=np.full(len(self.labels), answer))._measured(metric) or 0.0
        return Baseline(f"always answering {answer:.4g}", value, gain.bounds(confidence)[0] > 0)

    def paired(
        self, champion: Any, seen: np.ndarray, retired: frozenset[str]
    ) -> tuple[np.ndarray, "NumberScores"]:
        return np.flatnonzero(~seen), champion

    def compare(
        self, champion: Any, seen: np.ndarray, retired: frozenset[str], settings: Settings
    ) -> Comparison:
        """An image is won when its error is the smaller one."""
        ours, theirs = (scores.take(np.flatnonzero(~seen)) for scores in (self, champion))
        gain = ours._gain(theirs, MEAN_ERROR)
        bounds = np.clip(gain.bounds(settings.confidence), -self._span, self._span)
        return Comparison.without_classes(MEAN_ERROR, ours.errors, theirs.errors, gain, bounds, seen)

    def report(
        self, metrics: Any, comparison: Comparison | None, metric: Metric | None = None
    ) -> ReportSection:
        return ReportSection(
            "regression.html", report_values(self.labels, self.answers, self.covered, self.scale)
        )

    @property
    def _span(self) -> float:
        """No error is larger. It stands for a bound that one image cannot give, since JSON has no infinity."""
        return float(np.ptp(np.r_[self.labels, self.scale.least, self.scale.most]))

    def _distinct(self) -> "NumberScores":
        return self if self.repeats is None else self.take(np.flatnonzero(~self.repeats))

    def _measured(self, metric: Metric) -> float | None:
        value = formulas.measured(metric, self.labels, self.answers)
        return None if np.isnan(value) else value

    def _gain(self, other: "NumberScores", metric: Metric) -> Estimate:
        """A constant has no correlation, which counts as zero."""
        resamples = Resamples.of(np.arange(len(self.labels)))
        ours, theirs = (np.nan_to_num(scores.values(metric, resamples)) for scores in (self, other))
        gain = metric.gain(self._measured(metric) or 0.0, other._measured(metric) or 0.0)
        return Estimate.of(gain, metric.gain(1, 0) * (ours - theirs), resamples, self.mistake(metric))
