"""The regression task. A label name is a number, and a network has one output, which goes by the class "value"."""

from collections.abc import Iterable, Sequence
from itertools import pairwise
from typing import TYPE_CHECKING

import numpy as np

from trainer.errors import InputError, remedy
from trainer.settings import Settings
from trainer.tasks.decision import Decision, Decoding, Estimates, Scale
from trainer.tasks.label_errors import EmbeddedImages, LabelErrors
from trainer.tasks.label_numbers import RANGES, number_in, number_name, numbers_of, ranges_of
from trainer.tasks.label_sets import LabelSets, Targets
from trainer.tasks.logit_cache import CacheEntry, cached_logits
from trainer.tasks.metric import Metric
from trainer.tasks.regression import decoding
from trainer.tasks.regression.formulas import MEAN_ERROR, METRICS, OF_WHOLE_NUMBERS
from trainer.tasks.regression.label_errors import find_label_errors
from trainer.tasks.regression.scores import VALUE, NumberScores

if TYPE_CHECKING:
    import torch

    from trainer.tasks.objective import Objective

SAME_ANSWER = 0.2  # in spreads: two outputs that are nearer count as one answer


class Regression:
    name = "regression"
    metric = MEAN_ERROR
    metrics: Sequence[Metric] = METRICS
    lists_labels = False
    is_numeric = True

    def labels_in(self, name: str) -> list[str]:
        """A name that is no number, as in a correction from before the task changed, is a class that no data has."""
        return [name if number_in(name) is None else VALUE]

    def name_of(self, labels: Iterable[str]) -> str:
        return "".join(labels)

    def merged(self, names: Iterable[str]) -> str | None:
        distinct = set(names)
        return distinct.pop() if len(distinct) == 1 else None

    def strata(self, targets: Targets, repeats: np.ndarray | None = None) -> np.ndarray:
        return ranges_of(_numbers(targets), repeats)

    def check(self, metric: Metric, names: Sequence[str]) -> None:
        if metric in OF_WHOLE_NUMBERS and (fraction := next((name for name in names if "." in name), "")):
            raise InputError(
                f"metric={metric.key} is for whole numbers, and this data has the label {fraction}. Choose one of "
                f"{', '.join(other.key for other in METRICS if other not in OF_WHOLE_NUMBERS)}.",
                remedies=[remedy("Use the task's usual metric.", metric="auto")],
            )

    def completed(self, metric: Metric, train: Targets) -> Metric:
        """A whole mistake is as large as the labels' standard deviation, which is a constant answer's RMSE."""
        self.check(metric, [train.names[label] for label in np.unique(train.stored)])
        if metric.higher_is_better or not len(train.stored):
            return metric
        return metric._replace(scale=float(_numbers(train).std()) or 1.0)

    def scale_of(self, train: Targets) -> Scale:
        return decoding.scale_of(train)

    def objective(
        self, train: Targets, settings: Settings, device: "torch.device", metric: Metric
    ) -> "Objective":
        from trainer.tasks.regression.objective import Huber

        return Huber(train, metric, device)

    def probabilities(self, logits: np.ndarray, untrained: list[int], temperature: float) -> np.ndarray:
        """The standardised number, as it is."""
        return np.where(np.isfinite(logits), logits, np.nan).astype(float)

    def output_layer(self) -> "torch.nn.Module":
        import torch

        return torch.nn.Identity()

    def decide(self, probabilities: np.ndarray, decision: Decision) -> tuple[LabelSets, np.ndarray]:
        """Each image's grade or range, as `answers` names them. Every interval is as sure as any other."""
        scale = _scale(decision)
        values = decoding.decode(probabilities[:, 0], scale).value
        ranges = np.searchsorted(_edges(scale)[1:-1], np.nan_to_num(values))
        return LabelSets.one_each(ranges), np.full(len(values), decoding.COVERAGE)

    def answers(self, model: Decoding) -> list[str]:
        scale = _scale(model.decision)
        ranges = [f"{low:.4g} to {high:.4g}" for low, high in pairwise(_edges(scale))]
        return list(map(number_name, scale.grades)) or ranges

    def estimates(self, probabilities: np.ndarray, decision: Decision) -> Estimates:
        return decoding.decode(probabilities[:, 0], _scale(decision))

    def agree(self, first: np.ndarray, second: np.ndarray, decision: Decision) -> np.ndarray:
        is_near = np.abs(first - second)[:, 0] <= SAME_ANSWER
        return is_near | (self.estimates(first, decision).value == self.estimates(second, decision).value)

    def mistakes(self, probabilities: np.ndarray, decision: Decision, truth: Targets) -> np.ndarray:
        return (
            np.abs(self.estimates(probabilities, decision).value - _numbers(truth)) / _scale(decision).spread
        )

    def default_decision(self, class_count: int) -> Decision:
        return Decision()

    def fit(self, logits: np.ndarray, truth: Targets, model: Decoding, metric: Metric) -> Decision:
        return Decision(scale=decoding.fit(logits[:, 0], _numbers(truth), _scale(model.decision), metric))

    def scores(
        self, logits: Iterable[np.ndarray], model: Decoding, targets: Targets, metric: Metric
    ) -> NumberScores:
        outputs = self.probabilities(np.concatenate([np.empty((0, 1)), *logits]), [], 1.0)
        return NumberScores(
            _scale(model.decision), _numbers(targets), *self.estimates(outputs, model.decision)
        )

    def cached_scores(
        self,
        logits: Iterable[np.ndarray],
        model: Decoding,
        targets: Targets,
        metric: Metric,
        cache: CacheEntry,
    ) -> NumberScores:
        return self.scores(cached_logits(logits, len(targets.stored), cache), model, targets, metric)

    def label_errors(self, targets: Targets, images: EmbeddedImages) -> LabelErrors:
        return find_label_errors(targets, images)

    def margins(self, marks: np.ndarray) -> np.ndarray:
        """Any change in the estimate is another answer."""
        return np.zeros(len(marks))


def _numbers(targets: Targets) -> np.ndarray:
    return numbers_of(targets.names)[targets.stored]


def _scale(decision: Decision) -> Scale:
    """A network that a user trained has none, and its output is the number itself."""
    return decision.scale or decoding.UNSCALED


def _edges(scale: Scale) -> np.ndarray:
    if not scale.grades:
        return np.linspace(scale.least, scale.most, RANGES + 1)
    return np.r_[scale.least, np.convolve(scale.grades, [0.5, 0.5], "valid"), scale.most]
