"""A task's scores as a run judges them: by the chosen metric, and with the images of one group as one piece of evidence.

A task has exact tests for its usual metric on independent images. Every other case goes through the cluster bootstrap.
"""

import math
from functools import cached_property
from typing import Any

import numpy as np

from trainer.settings import Settings
from trainer.tasks.metric import Metric
from trainer.tasks.metrics import Figure, Metrics
from trainer.tasks.resampling import Estimate, Resamples
from trainer.tasks.scores import Baseline, Comparison, ReportSection, Scores, Standing

TWO_SIDED_95 = 0.975
FARTHEST = 1e3  # in mistakes; it stands for a bound that one group cannot give, since JSON has no infinity


class Judged:
    def __init__(
        self, scores: Scores, metric: Metric, groups: np.ndarray, repeats: np.ndarray | None = None
    ) -> None:
        """`repeats` marks copies of an earlier image, which the task's own interval allows for."""
        self.scores, self.metric, self.groups = scores, metric, groups
        self._distinct_groups = groups if repeats is None else groups[~repeats]
        usual = scores.standing.metric
        self._is_usual = (metric.name, metric.positive) == (usual.name, usual.positive)

    def take(self, rows: np.ndarray) -> "Judged":
        """A part of the images. It may well lack a class, which one mistake must not bring into a mean."""
        return Judged(
            self.scores.take(rows), self.metric._replace(of_present_classes=True), self.groups[rows]
        )

    @property
    def is_defined(self) -> bool:
        """AUROC, for example, is not on images of one class."""
        return self._is_usual or not math.isnan(value_of(self.scores, self.metric))

    @cached_property
    def standing(self) -> Standing:
        usual = self.scores.standing
        metric = self.metric._replace(of_class=usual.metric.of_class)
        value, interval = usual.value, usual.interval
        if not self._is_usual:
            value = float(np.nan_to_num(value_of(self.scores, metric)))
            interval = value, value
        if not self._is_usual or _has_groups(self._distinct_groups):
            resamples = Resamples.of(self.groups)
            resampled = self.scores.values(metric, resamples)
            low, high = Estimate.of(value, resampled, resamples, self._mistake(self.scores)).bounds(
                TWO_SIDED_95
            )
            least = -1.0 if metric.higher_is_better and not metric.is_share else 0.0  # a correlation
            most = 1.0 if metric.higher_is_better or metric.is_share else value + FARTHEST * metric.scale
            least, most = metric.span or (least, most)
            interval = max(least, min(low, interval[0])), min(most, max(high, interval[1]))
        return usual._replace(metric=metric, value=value, interval=interval)

    @property
    def figure(self) -> Figure:
        if not (self.standing.images and self.is_defined):
            return Figure.of(self.metric, None, None)
        return Figure.of(self.metric, self.standing.value, self.standing.interval)

    def metrics(self) -> Metrics:
        return self.scores.metrics(self.metric).model_copy(update={"metric": self.figure})

    def baseline(self, confidence: float) -> Baseline | None:
        return self.scores.baseline(confidence, self.metric)

    def compare(
        self, champion: Scores, seen: np.ndarray, retired: frozenset[str], settings: Settings
    ) -> Comparison:
        usual = self.scores.compare(champion, seen, retired, settings)
        if not usual.count or (self._is_usual and not _has_groups(self.groups[~seen])):
            return usual
        ours, theirs, gain = self.against(champion, seen, retired)
        if math.isnan(gain.value):
            return usual.model_copy(update={"count": 0})
        farthest = 1.0 if self.metric.is_share else FARTHEST * self.metric.scale
        lower, upper = np.clip(gain.bounds(settings.confidence), -farthest, farthest).tolist()
        changes: dict[str, Any] = {
            "lower": lower,
            "upper": upper,
            "confidence_ahead": gain.confidence_above(0),
        }
        if self._is_usual:
            changes = {
                "lower": min(lower, usual.lower),
                "upper": max(upper, usual.upper),
                "confidence_ahead": min(changes["confidence_ahead"], usual.confidence_ahead or 0.0),
            }
        else:
            changes |= {"measure": self.metric.name, "accuracy": ours, "champion_accuracy": theirs}
        return usual.model_copy(update=changes)

    def against(
        self, champion: Scores, seen: np.ndarray, retired: frozenset[str]
    ) -> tuple[float, float, Estimate]:
        """Both models' values on the images that can be compared, and the gain over the champion."""
        metric, (rows, fair) = self.metric, self.scores.paired(champion, seen, retired)
        both, resamples = (self.scores.take(rows), fair.take(rows)), Resamples.of(self.groups[rows])
        ours, theirs = (value_of(scores, metric) for scores in both)
        gains = metric.gain(1, 0) * (both[0].values(metric, resamples) - both[1].values(metric, resamples))
        return ours, theirs, Estimate.of(metric.gain(ours, theirs), gains, resamples, self._mistake(both[0]))

    def _mistake(self, scores: Scores) -> float:
        """A mistake may take its group along, or not. This lies between the two."""
        group_size = len(self.groups) / max(1, len(np.unique(self.groups)))
        return scores.mistake(self.metric) * math.sqrt(group_size)

    def report(self, metrics: Any, comparison: Comparison | None) -> ReportSection:
        return self.scores.report(metrics, comparison, self.metric)


def value_of(scores: Scores, metric: Metric) -> float:
    return float(scores.values(metric, Resamples.whole(len(scores.correct)))[0])


def _has_groups(groups: np.ndarray) -> bool:
    return len(np.unique(groups)) < len(groups)
