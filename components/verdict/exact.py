"""Exact one-sided tests on counts. They are written here because the steps' image has no SciPy."""

import numpy as np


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
