"""The classification metrics, as scikit-learn defines them.

Each function takes many sets of counts at once, such as one for each resample. A metric that is undefined is NaN.
"""

from collections.abc import Iterable

import numpy as np

from trainer.tasks.label_sets import LabelSets
from trainer.tasks.metric import AUROC, BALANCED_ACCURACY, MICRO_F1, RECALL_AT_PRECISION, Metric
from trainer.tasks.resampling import Resamples, ratio

MOST_CELLS = (
    1 << 20
)  # with many resamples, neighbouring scores of a ranking share a level to stay within this
LONGEST_RUN = 10


def of_counts(metric: Metric, actual: np.ndarray, claimed: np.ndarray, right: np.ndarray) -> np.ndarray:
    """Balanced accuracy or F1, from the images that have each class, are given it, and both."""
    if metric.name == BALANCED_ACCURACY.name:
        return mean_of_defined(ratio(right, actual))
    if metric.name == MICRO_F1.name:
        return ratio(2 * right.sum(axis=-1), (actual + claimed).sum(axis=-1))
    counted = np.where(actual > 0, actual + claimed, 0) if metric.of_present_classes else actual + claimed
    return mean_of_defined(ratio(2 * right, counted))


def of_ranking(metric: Metric, positives: np.ndarray, negatives: np.ndarray) -> np.ndarray:
    """A ranking metric, from the images with and without a class at each level of score, the highest first."""
    found, false = positives.cumsum(axis=-1), negatives.cumsum(axis=-1)
    total = found[..., -1]
    if metric.name == AUROC.name:
        return ratio((negatives * (found - positives / 2)).sum(axis=-1), total * false[..., -1])
    precision = np.nan_to_num(ratio(found, found + false))
    if metric.name == RECALL_AT_PRECISION.name:
        return ratio(np.where(precision >= metric.precision, found, 0).max(axis=-1), total)
    return ratio((positives * precision).sum(axis=-1), total)


def mean_of_defined(values: np.ndarray) -> np.ndarray:
    return ratio(np.nansum(values, axis=-1), (~np.isnan(values)).sum(axis=-1))


def of_predictions(
    metric: Metric, labels: LabelSets, predicted: LabelSets, class_count: int, resamples: Resamples
) -> np.ndarray:
    every = labels, predicted, predicted.shared_with(labels)
    return of_counts(metric, *(resamples.counts(sets.owners, sets.ids, class_count) for sets in every))


def of_rankings(
    metric: Metric, rankings: Iterable[tuple[np.ndarray, np.ndarray]], resamples: Resamples
) -> np.ndarray:
    """The mean over classes. Each ranking is every image's score for one, and the positions of those that have it."""
    each = [np.full(len(resamples.weights), np.nan)]
    for scores, positives in rankings:
        levels = np.unique(-scores[positives])
        levels = levels[:: 1 + len(levels) * max(resamples.weights.shape) // MOST_CELLS]
        # Odd places hold the scores that equal a level, and even ones those in between.
        places = np.searchsorted(levels, -scores) + np.searchsorted(levels, -scores, side="right")
        found = resamples.counts(positives, places[positives], 2 * len(levels) + 1)
        taken = resamples.counts(np.arange(len(scores)), places, 2 * len(levels) + 1)
        each.append(of_ranking(metric, found, taken - found))
    return mean_of_defined(np.column_stack(each))


def mistakes_weight(metric: Metric, counts: np.ndarray) -> float:
    """How far one mistake in each class can move a mean over classes of these sizes, as a standard deviation."""
    present = counts[counts > 0]
    if not len(present):
        return 1.0
    # One false alarm can break the required precision, and take a run of found images with it.
    images = min(LONGEST_RUN, 1 / max(1e-9, 1 - metric.precision)) if metric.precision else 1
    return float(np.linalg.norm(images / (present + 2 * images)) / len(present))
