"""What a single-label model's predictions cost, and what others would have."""

from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from trainer.tasks.costs import CostTable, costs_of, expected_costs
from trainer.tasks.metrics import Cost

if TYPE_CHECKING:
    from trainer.tasks.single_label.scores import ClassScores

POINTS = 200


class TradeOff(NamedTuple):
    """The total cost as more and more images are given the class that is dearest to miss."""

    name: str
    curve: list[tuple[float, float]]  # the share of images that are given it, and the total cost
    chosen: tuple[float, float]  # the same for the model's own decision


def of_images(scores: "ClassScores", costs: CostTable) -> np.ndarray:
    return costs_of(costs.entries(scores.classes), scores.labels, scores.predicted)


def dearest_possible(scores: "ClassScores", costs: CostTable) -> float:
    """The most that a mistake on one of these images can cost."""
    present = set(scores.labels.tolist())
    return max([1.0, *(cost for label, _, cost in costs.entries(scores.classes) if label in present)])


def cheapest_constant(scores: "ClassScores", costs: CostTable) -> int:
    return int(_constant_totals(scores, costs).argmin())


def summary(scores: "ClassScores", costs: CostTable) -> Cost:
    total, constants = float(of_images(scores, costs).sum()), _constant_totals(scores, costs)
    return Cost(
        total=total,
        per_image=total / max(1, len(scores.labels)),
        constant_answer=scores.classes[constants.argmin()],
        constant_total=constants.min(),
    )


def trade_off(scores: "ClassScores", costs: CostTable) -> TradeOff | None:
    """An image that is not given the class keeps the model's prediction, or else gets its likeliest other class."""
    entries, count = costs.entries(scores.classes), len(scores.labels)
    if not (entries and count):
        return None
    dearest = max(entries, key=lambda entry: entry[2])[0]
    best, otherwise = np.full(count, -np.inf), np.zeros(count, np.int64)
    for id_, name in enumerate(scores.classes):
        if id_ != dearest:
            odds = scores.log_odds(name)
            best, otherwise = np.maximum(best, odds), np.where(odds > best, id_, otherwise)
    is_given = scores.predicted == dearest
    without = costs_of(entries, scores.labels, np.where(is_given, otherwise, scores.predicted))
    added = costs_of(entries, scores.labels, np.full(count, dearest)) - without
    order = np.lexsort((-scores.log_odds(scores.classes[dearest]), ~is_given))
    totals = without.sum() + np.r_[0, added[order].cumsum()]
    chosen = int(is_given.sum())
    shown = np.unique(np.r_[np.linspace(0, count, POINTS).round().astype(int), chosen]).tolist()
    return TradeOff(
        scores.classes[dearest],
        [(given / count, float(totals[given])) for given in shown],
        (chosen / count, float(totals[chosen])),
    )


def _constant_totals(scores: "ClassScores", costs: CostTable) -> np.ndarray:
    counts = np.bincount(scores.labels, minlength=len(scores.classes))
    return expected_costs(costs.entries(scores.classes), counts[None].astype(float))[0]
