"""Statistical tests, intervals and small numerical helpers.

They are written out because the steps' image has no SciPy.
"""

import itertools
import math
from collections.abc import Callable
from statistics import NormalDist

import numpy as np

Z_95 = 1.959964
COLDEST, HOTTEST, SEARCH_STEPS = 0.02, 50.0, 24


def binomial_tail(hits: int, count: int, rate: float) -> float:
    """The chance of `hits` or more in `count` tries, for a rate above zero."""
    if rate >= 1:
        return 1.0
    values = np.arange(hits, count + 1)
    logs = _log_choose(count, values) + values * np.log(rate) + (count - values) * np.log1p(-rate)
    return float(np.exp(logs).sum())


def hypergeometric_tail(hits: int, drawn: int, marked: int, count: int) -> float:
    """Fisher's test: the chance of `hits` or more marked items among those drawn from `count`."""
    values = np.arange(max(hits, drawn + marked - count), min(drawn, marked) + 1)
    logs = _log_choose(marked, values) + _log_choose(count - marked, drawn - values)
    return float(np.exp(logs - _log_choose(count, np.array([drawn]))).sum())


def _log_choose(count: int, chosen: np.ndarray) -> np.ndarray:
    log_factorials = np.r_[0, np.cumsum(np.log(np.arange(1, count + 1)))]
    return log_factorials[count] - log_factorials[chosen] - log_factorials[count - chosen]


def difference_bounds(wins: int, losses: int, count: int, confidence: float) -> tuple[float, float]:
    centre, error = _difference(wins, losses, count)
    margin = NormalDist().inv_cdf(confidence) * error
    return max(-1.0, centre - margin), min(1.0, centre + margin)


def confidence_ahead(wins: int, losses: int, count: int) -> float:
    """The confidence at which the lower bound of the difference is zero."""
    centre, error = _difference(wins, losses, count)
    return NormalDist().cdf(centre / error)


def _difference(wins: int, losses: int, count: int) -> tuple[float, float]:
    """Bonett and Price's estimate and its standard error: Wald's, after adding one win and one loss."""
    total = count + 2
    centre = (wins - losses) / total
    return centre, math.sqrt(((wins + losses + 2) / total - centre**2) / total)


def drop_statistic(wins: int, losses: int, count: int, limit: float) -> float:
    """Tango's score statistic for "recall fell by more than `limit`". Unlike Wald's, it holds up in the far
    tail with a handful of images, which is where a thousand small classes are tested."""
    excess = losses - wins - count * limit
    if excess <= 0:
        return 0.0
    linear = (2 * count - losses + wins) * limit - wins - losses
    win_rate = (math.sqrt(linear**2 + 8 * count * wins * limit * (1 - limit)) - linear) / (4 * count)
    return excess / math.sqrt(count * (2 * win_rate + limit * (1 - limit)))


def smallest_clear_lead(losses: int, count: int, confidence: float) -> int:
    """How many more images must be won than lost for the lower bound to be above zero."""
    return next(
        lead
        for lead in itertools.count(1)
        if 2 * losses + lead >= count or difference_bounds(losses + lead, losses, count, confidence)[0] > 0
    )


def accuracy_interval(accuracy: float, count: int) -> tuple[float, float]:
    """Wilson's two-sided 95% interval, which stays honest at 100% and with few images."""
    centre = accuracy * count + Z_95**2 / 2
    margin = Z_95 * math.sqrt(accuracy * (1 - accuracy) * count + Z_95**2 / 4)
    total = count + Z_95**2
    return max(0.0, round((centre - margin) / total, 9)), min(1.0, round((centre + margin) / total, 9))


class StudentT:
    """Student's t distribution. For the angle atan(t / sqrt(freedom)), its density is a power of the cosine."""

    def __init__(self, freedom: int) -> None:
        self._root, self._angles = math.sqrt(freedom), np.linspace(-math.pi / 2, math.pi / 2, 4097)
        masses = np.cos((self._angles[1:] + self._angles[:-1]) / 2) ** (freedom - 1)
        self._below = np.r_[0, masses.cumsum() / masses.sum()]

    def cdf(self, t: float) -> float:
        return float(np.interp(math.atan(t / self._root), self._angles, self._below))

    def quantile(self, share: float) -> float:
        return self._root * math.tan(np.interp(share, self._below, self._angles))


def best_temperature(loss: Callable[[float], float]) -> float:
    low, high = math.log(COLDEST), math.log(HOTTEST)
    for _ in range(SEARCH_STEPS):
        third = (high - low) / 3
        is_colder = loss(math.exp(low + third)) < loss(math.exp(high - third))
        low, high = (low, high - third) if is_colder else (low + third, high)
    return math.exp((low + high) / 2)


def sigmoid(logits: np.ndarray) -> np.ndarray:
    return np.exp(-np.logaddexp(0, -logits))
