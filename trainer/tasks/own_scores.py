"""The values that a user's scorer gives for each example, as the gate reads them. A metric is their mean."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, ClassVar

import numpy as np

from trainer.settings import Settings
from trainer.tasks.judged import FARTHEST, TWO_SIDED_95
from trainer.tasks.metric import Metric
from trainer.tasks.metrics import Metrics
from trainer.tasks.resampling import Estimate, Resamples
from trainer.tasks.scores import Baseline, Comparison, ReportSection, Standing

Columns = dict[str, np.ndarray]  # under each metric's name, a value for each example


class OwnMetrics(Metrics):
    """The fields about classes are None or empty."""

    HAS_CONFUSION: ClassVar[bool] = False
    EXAMPLES: ClassVar[str] = "examples"

    means: dict[str, float]
    baseline_name: str
    baseline_means: dict[str, float]
    groups: int

    def figures(self) -> dict[str, float | None]:
        return {**self.means, **{f"baseline_{name}": mean for name, mean in self.baseline_means.items()}}


def metric_of(name: str, values: np.ndarray, higher_is_better: bool) -> Metric:
    """Values from 0 to 1 that should be high count as an accuracy does. Others are measured by their usual size."""
    least, most = float(values.min()), float(values.max())
    is_share = higher_is_better and least >= 0 and most <= 1
    scale = 1.0 if is_share else float(np.abs(values).mean()) or 1.0
    span = (0.0, 1.0) if is_share else (least, most)
    return Metric(
        name,
        higher_is_better,
        is_share,
        of_class="",
        examples="examples",
        is_own=True,
        span=span,
        scale=scale,
    )


@dataclass(frozen=True, eq=False)
class OwnScores:
    metric: Metric  # the one that is tested
    details: Columns
    groups: np.ndarray
    baselines: Columns
    baseline_name: str

    known: ClassVar[frozenset[str]] = frozenset()

    @property
    def tested(self) -> np.ndarray:
        return self.details[self.metric.name]

    @property
    def correct(self) -> np.ndarray:
        """A scorer knows no right and wrong, so an example counts as right when it is no worse than the mean."""
        return self._signed(self.tested - self.tested.mean()) >= 0

    @cached_property
    def standing(self) -> Standing:
        count, (least, most) = len(self.tested), self.metric.span or (-np.inf, np.inf)
        mean = self._mean_of(self.tested, np.arange(count))
        low, high = mean.bounds(TWO_SIDED_95)
        return Standing(self.metric, count, 0, mean.value, (max(least, low), min(most, high)), set(), {}, 0)

    def named(self, image: int) -> tuple[str, str]:
        return "", f"{self.tested[image]:g}"

    def take(self, rows: np.ndarray, repeats: np.ndarray | None = None) -> "OwnScores":
        details, baselines = (
            {name: values[rows] for name, values in columns.items()}
            for columns in (self.details, self.baselines)
        )
        return replace(self, details=details, groups=self.groups[rows], baselines=baselines)

    def values(self, metric: Metric, resamples: Resamples) -> np.ndarray:
        return resamples.mean(self.details[metric.name])

    def mistake(self, metric: Metric) -> float:
        """Among shares, a mistake loses the best example's value. Otherwise it is as large as the values' spread."""
        values = self.details[metric.name]
        size = (
            (float(values.max()) or 1.0) if metric.is_share else max(float(values.std()), 1e-6 * metric.scale)
        )
        return size / (len(self.tested) + 2)

    def metrics(self, metric: Metric | None = None) -> OwnMetrics:
        return OwnMetrics(
            accuracy=None,
            top5_accuracy=None,
            macro_f1=None,
            log_loss=None,
            per_class={},
            confusion={},
            count=len(self.tested),
            unanswered=0,
            means=means_of(self.details),
            baseline_name=self.baseline_name if self.baselines else "",
            baseline_means=means_of(self.baselines),
            groups=len(np.unique(self.groups)),
        )

    def baseline(self, confidence: float, metric: Metric | None = None) -> Baseline | None:
        if not self.baselines:
            return None
        theirs = self.baselines[self.metric.name]
        gain = self._mean_of(self._signed(self.tested - theirs), self.groups)
        return Baseline(
            self.baseline_name,
            float(theirs.mean()),
            gain.bounds(confidence)[0] > 0,
            remedy="Check the loop and the scorer, then add data or train for longer.",
        )

    def paired(
        self, champion: Any, seen: np.ndarray, retired: frozenset[str]
    ) -> tuple[np.ndarray, "OwnScores"]:
        return np.flatnonzero(~seen), champion

    def compare(
        self, champion: Any, seen: np.ndarray, retired: frozenset[str], settings: Settings
    ) -> Comparison:
        ours, theirs = self.tested[~seen], champion.tested[~seen]
        gains, farthest = self._signed(ours - theirs), FARTHEST * self.metric.scale
        gain = self._mean_of(gains, np.arange(len(gains)))
        bounds = np.clip(gain.bounds(settings.confidence), -farthest, farthest)
        return Comparison.without_classes(self.metric, ours, theirs, gain, bounds, seen)

    def report(
        self, metrics: Any, comparison: Comparison | None, metric: Metric | None = None
    ) -> ReportSection:
        return ReportSection("own_report.html", {"metrics": metrics, "comparison": comparison})

    def _signed(self, differences: np.ndarray) -> np.ndarray:
        return differences if self.metric.higher_is_better else -differences

    def _mean_of(self, values: np.ndarray, groups: np.ndarray) -> Estimate:
        resamples = Resamples.of(groups)
        mistake = self.mistake(self.metric) * np.sqrt(len(groups) / len(np.unique(groups)))
        return Estimate.of(float(values.mean()), resamples.mean(values), resamples, mistake)


def means_of(columns: Columns) -> dict[str, float]:
    return {name: float(values.mean()) for name, values in columns.items()}
