"""The score below which an answer is unsure, and how well scores mean what they say."""

import math

import numpy as np

from trainer.prediction.trust import Threshold

RISK = 0.05  # that a promised precision does not hold
BINS, STEPS = 10, 1000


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
