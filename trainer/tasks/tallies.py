"""The metrics that a user may choose, as validation counts that batches and ranks can add up."""

from collections.abc import Callable
from typing import Protocol

import numpy as np

from trainer.tasks import costs, formulas
from trainer.tasks.metric import EXACT_MATCH, Metric

BINS, LARGEST_LOGIT = 512, 16.0
TEMPERATURES = np.geomspace(1 / 8, 4, 11)

OfLogits = Callable[[np.ndarray], np.ndarray]


class Tally(Protocol):
    size: int

    def of(self, logits: np.ndarray, ideal: np.ndarray) -> np.ndarray:
        """A batch's counts. `ideal` is what a perfect model answers, as in `Objective.ideal_outputs`."""

    def value(self, totals: np.ndarray, count: int) -> float:
        """The metric from the counts of `count` images, or NaN."""


class PredictionTally:
    def __init__(self, metric: Metric, class_count: int, predicted: OfLogits) -> None:
        self._metric, self._predicted, self.size = metric, predicted, 3 * class_count + 1

    def of(self, logits: np.ndarray, ideal: np.ndarray) -> np.ndarray:
        actual, claimed = ideal > 0, self._predicted(logits)
        counts = np.concatenate([marks.sum(axis=0) for marks in (actual, claimed, actual & claimed)])
        return np.append(counts, (actual == claimed).all(axis=1).sum())

    def value(self, totals: np.ndarray, count: int) -> float:
        if self._metric.name == EXACT_MATCH.name:
            return float(totals[-1]) / count
        return float(formulas.of_counts(self._metric, *totals[:-1].reshape(3, -1)))


class RankingTally:
    """Counts the scores in bins, so that it keeps nothing for each image."""

    def __init__(self, metric: Metric, classes: list[str], log_odds: OfLogits) -> None:
        self._columns = [classes.index(metric.positive)] if metric.positive else list(range(len(classes)))
        self._metric, self._log_odds, self.size = metric, log_odds, len(self._columns) * BINS * 2

    def of(self, logits: np.ndarray, ideal: np.ndarray) -> np.ndarray:
        # Squeezed, and not clipped, so that a very sure model's scores keep their order.
        levels = np.arcsinh(np.nan_to_num(self._log_odds(logits)[:, self._columns])) / np.arcsinh(
            LARGEST_LOGIT**2
        )
        bins = ((1 - levels) * (BINS / 2)).clip(0, BINS - 1).astype(int)
        cells = 2 * (np.arange(len(self._columns)) * BINS + bins) + (ideal[:, self._columns] > 0)
        return np.bincount(cells.ravel(), minlength=self.size)

    def value(self, totals: np.ndarray, count: int) -> float:
        counts = totals.reshape(-1, BINS, 2)
        return float(
            formulas.mean_of_defined(formulas.of_ranking(self._metric, counts[..., 1], counts[..., 0]))
        )


class CostTally:
    """The cost of the cheapest predictions. Those need calibrated probabilities, so it counts the cost at several
    temperatures, and gives that of the likeliest.
    """

    size = 2 * len(TEMPERATURES)

    def __init__(self, entries: list[costs.Entry], weights: np.ndarray, log_probabilities: OfLogits) -> None:
        self._entries, self._weights, self._log_probabilities = entries, weights, log_probabilities

    def of(self, logits: np.ndarray, ideal: np.ndarray) -> np.ndarray:
        labels, totals = ideal.argmax(axis=1), []
        for temperature in TEMPERATURES:
            probabilities = np.nan_to_num(np.exp(self._log_probabilities(logits / temperature)))
            predicted = costs.cheapest(self._entries, probabilities, self._weights)
            loss = -np.log(probabilities[np.arange(len(labels)), labels].clip(1e-15))
            totals.append((loss.sum(), costs.costs_of(self._entries, labels, predicted).sum()))
        return np.ravel(totals)

    def value(self, totals: np.ndarray, count: int) -> float:
        losses, cost = totals.reshape(-1, 2).T
        return float(cost[losses.argmin()]) / count
