"""Scores on a random sample to which images of rare classes were added.

Overall figures come from the random images alone, so that they estimate the whole split's. Each class is judged on
all of its images.
"""

from functools import cached_property
from typing import Any

import numpy as np

from trainer.data.dataset import Dataset
from trainer.data.groups import Sample, groups_or_singletons, rows_of
from trainer.data.sampling import random_count
from trainer.settings import Settings
from trainer.tasks.judged import Judged
from trainer.tasks.metric import Metric
from trainer.tasks.metrics import Metrics
from trainer.tasks.scores import Comparison, ReportSection, Scores, Standing


def counted(scores: Scores, dataset: Dataset, sample: Sample, metric: Metric) -> Judged:
    """The scores that count, from those of all of the dataset's images in the sample's split."""
    every = scores.take(sample.rows, sample.repeats)
    groups = groups_or_singletons(dataset).units[rows_of(dataset, sample.split)][sample.rows]
    random = np.flatnonzero(sample.rows < random_count(dataset, sample.split))
    if len(random) == len(sample.rows):
        return Judged(every, metric, groups, sample.repeats)
    return ToppedUp(every, len(random), metric, groups, sample.repeats)


class ToppedUp(Judged):
    """The random images are the first of `every`, so an image has the same position in both."""

    def __init__(
        self, every: Scores, random: int, metric: Metric, groups: np.ndarray, repeats: np.ndarray
    ) -> None:
        super().__init__(
            every.take(np.arange(random), repeats[:random]), metric, groups[:random], repeats[:random]
        )
        self._every = every

    @cached_property
    def standing(self) -> Standing:
        of_classes = self._every.standing
        return super().standing._replace(
            unanswered=of_classes.unanswered,
            tested=of_classes.tested,
            never_right=of_classes.never_right,
            weak=of_classes.weak,
        )

    def metrics(self) -> Metrics:
        of_classes = self._every.metrics()
        return (
            super()
            .metrics()
            .model_copy(update={"per_class": of_classes.per_class, "macro_f1": of_classes.macro_f1})
        )

    def compare(
        self, champion: Scores, seen: np.ndarray, retired: frozenset[str], settings: Settings
    ) -> Comparison:
        rows = np.arange(len(self.groups))
        overall = super().compare(champion.take(rows), seen[rows], retired, settings)
        per_class = self._every.compare(champion, seen, retired, settings).per_class
        return overall.model_copy(update={"per_class": per_class})

    def report(self, metrics: Any, comparison: Comparison | None) -> ReportSection:
        return self._every.report(metrics, comparison, self.metric)
