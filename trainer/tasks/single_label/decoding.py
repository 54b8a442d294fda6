"""From a single-label model's logits to its probabilities and its prediction."""

import numpy as np

from trainer.tasks.costs import cheapest
from trainer.tasks.decision import Decision

NO_CHANCE = -1e4  # the log-odds of a class that a model lacks


def log_probabilities(logits: np.ndarray, untrained: list[int], temperature: float = 1.0) -> np.ndarray:
    """The log-softmax: minus infinity for an untrained class, and a row of NaN where a logit is not finite."""
    scaled = (
        np.where(np.isfinite(logits).all(axis=1, keepdims=True), logits, np.nan).astype(float) / temperature
    )
    scaled[:, untrained] = -np.inf
    scaled -= scaled.max(axis=1, keepdims=True)
    return scaled - np.log(np.exp(scaled).sum(axis=1, keepdims=True))


def log_odds(logs: np.ndarray) -> np.ndarray:
    """Ranks images as their probabilities do, but keeps the surest ones apart, whose probabilities round to 1."""
    logs = np.nan_to_num(logs, nan=NO_CHANCE, neginf=NO_CHANCE)
    is_top = logs.argmax(axis=1)[:, None] == np.arange(logs.shape[1])
    beside_top = np.logaddexp.reduce(np.where(is_top, NO_CHANCE, logs), axis=1, keepdims=True)
    return logs - np.where(is_top, beside_top, np.log1p(-np.exp(np.where(is_top, NO_CHANCE, logs))))


def decide(probabilities: np.ndarray, decision: Decision) -> np.ndarray:
    """Each image's likeliest class or, with a cost table, the one that is expected to cost least."""
    if not decision.label_weights:
        return probabilities.argmax(axis=1)
    return cheapest(decision.costs, probabilities, np.array(decision.label_weights))
