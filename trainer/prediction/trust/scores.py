"""From a network's outputs to probabilities that mean what they say, and the score below which one is unsure."""

import math

import numpy as np

from trainer.prediction.trust import Threshold

COLDEST, HOTTEST, SEARCH_STEPS = 0.02, 50.0, 24
RISK = 0.05  # that a promised precision does not hold
BINS, STEPS = 10, 1000


def log_probabilities(logits: np.ndarray, untrained: list[int], temperature: float = 1.0) -> np.ndarray:
    """Minus infinity for a class without training images; a row of NaN where the network broke down."""
    scaled = (
        np.where(np.isfinite(logits).all(axis=1, keepdims=True), logits, np.nan).astype(float) / temperature
    )
    scaled[:, untrained] = -np.inf
    scaled -= scaled.max(axis=1, keepdims=True)
    return scaled - np.log(np.exp(scaled).sum(axis=1, keepdims=True))


def fit_temperature(logits: np.ndarray, labels: np.ndarray, untrained: list[int]) -> float:
    """By likelihood, with one more mistake imagined: else a validation split with none would make every score 1."""
    known = np.flatnonzero(~np.isin(labels, [-1, *untrained]))
    doubt = 1 / (len(known) + 2)

    def loss(log_temperature: float) -> float:
        of_label = log_probabilities(logits, untrained, math.exp(log_temperature))[known, labels[known]]
        of_others = np.log(np.maximum(1e-300, -np.expm1(of_label)))
        return float(-((1 - doubt) * of_label + doubt * of_others).sum())

    low, high = math.log(COLDEST), math.log(HOTTEST)
    for _ in range(SEARCH_STEPS if len(known) else 0):
        third = (high - low) / 3
        low, high = (low, high - third) if loss(low + third) < loss(high - third) else (low + third, high)
    return math.exp((low + high) / 2)


def threshold_for(confidence: np.ndarray, correct: np.ndarray, target: float) -> Threshold:
    """The lowest that validation can promise; failing that, the lowest that reaches the target there."""
    if not target:
        return Threshold(target_precision=0, score=0, promised=True)
    order = np.argsort(-confidence, kind="stable")
    # On a grid, since serving computes the same image's score a little differently.
    scores, wrong = (
        np.floor(STEPS * confidence[order]).clip(max=STEPS - 1) / STEPS,
        np.cumsum(~correct[order]),
    )
    can_cut = np.r_[scores[:-1] > scores[1:], True]
    reaches = can_cut & (1 - wrong / np.arange(1, len(wrong) + 1) >= target)
    promises = reaches & (_chances_of_so_few(wrong, 1 - target) <= RISK)
    cuts = np.flatnonzero(promises if promises.any() else reaches)
    score = scores[cuts[-1]] if len(cuts) else None
    return Threshold(target_precision=target, score=score, promised=bool(promises.any()))


def fewest_to_promise(target: float) -> int:
    """Answers, none of them wrong."""
    return math.ceil(math.log(RISK) / math.log(target))


def _chances_of_so_few(wrong: np.ndarray, rate: float) -> np.ndarray:
    """For each n: of at most wrong[n - 1] mistakes in n answers, if they came at this rate."""
    spread, chances = np.eye(1, wrong[-1] + 1)[0], []
    for count in wrong.tolist():
        spread = (1 - rate) * spread + rate * np.r_[0, spread[:-1]]
        chances.append(spread[: count + 1].sum())
    return np.array(chances)


def reliability(confidence: np.ndarray, correct: np.ndarray) -> list[tuple[float, float, int]]:
    """For each tenth of the scale that has answers: their mean score, their accuracy and their number."""
    bins = np.minimum(BINS - 1, (confidence * BINS).astype(int))
    inside = (bins == number for number in np.unique(bins))
    return [(float(confidence[rows].mean()), float(correct[rows].mean()), int(rows.sum())) for rows in inside]


def calibration_error(confidence: np.ndarray, correct: np.ndarray) -> float:
    gaps = sum(count * abs(score - accuracy) for score, accuracy, count in reliability(confidence, correct))
    return gaps / max(1, len(confidence))
