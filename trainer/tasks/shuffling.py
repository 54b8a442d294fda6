"""Whether a model ranks labels better than chance: a permutation test of its mean average precision.

A constant answer's average precision is the label's share of the images. Random scores beat that on few images,
so the model is compared with its own scores given to other images.
"""

import functools
import math
from collections.abc import Iterable

import numpy as np

MOST_IMAGES = 5000  # a sample of this size settles the question, and bounds the time and memory
FEWEST_SHUFFLES, MOST_SHUFFLES = 199, 1999


def sampled_rows(images: int) -> np.ndarray:
    return np.sort(np.random.default_rng(0).permutation(images)[:MOST_IMAGES])


def beats_shuffling(labels: Iterable[tuple[np.ndarray, np.ndarray]], images: int, confidence: float) -> bool:
    """Runs the test. Each item of `labels` holds every image's score, and the positions of the images with the label."""
    shuffles = min(max(math.ceil(10 / (1 - confidence)) - 1, FEWEST_SHUFFLES), MOST_SHUFFLES)
    orders, totals = _orders(images, shuffles), np.zeros(shuffles + 1)
    for scores, positives in labels:
        totals += average_precisions(scores, orders[:, positives])
    as_good = int((totals[1:] >= totals[0] - 1e-9).sum())
    return not as_good or (as_good + 1) / (shuffles + 1) <= 1 - confidence


def average_precisions(scores: np.ndarray, positives: np.ndarray) -> np.ndarray:
    """The average precision for each row of `positives`. Equal scores share a rank, as in scikit-learn."""
    ranks = np.sort(np.searchsorted(np.sort(-scores), -scores, side="right")[positives], axis=1)
    count = ranks.shape[1]
    last_of_tie = np.diff(ranks, axis=1, append=len(scores) + 1) > 0
    hits = np.where(last_of_tie, np.arange(1, count + 1), count)
    return (np.minimum.accumulate(hits[:, ::-1], axis=1)[:, ::-1] / ranks).mean(axis=1)


@functools.lru_cache(maxsize=4)
def _orders(images: int, shuffles: int) -> np.ndarray:
    """The true order of the images, then the shuffled ones.

    The seed is fixed, so that a run is judged alike each time.
    """
    orders = np.tile(np.arange(images, dtype=np.int16), (shuffles + 1, 1))
    orders[1:] = np.random.default_rng(0).permuted(orders[1:], axis=1)
    return orders
