"""The order in which unlabelled images are worth labelling, from their embeddings.

Think of a ridge regression on the embeddings. How unsure it is of an image depends only on which images have labels,
and not on what the labels are. So each next image can be the one that makes it surest of the doubtful images. That
favours images that are like many doubtful ones, and unlike those that are labelled or chosen. (In the design of
experiments this is called a V-optimal design.)
"""

import math
from collections.abc import Callable, Iterator

import numpy as np

from trainer.data.neighbours import unit_length
from trainer.tasks.label_sets import LabelSets

PENALTY = 0.5  # for vectors whose mean squared length is one
INTERCEPT = 0.5
WIDEST = 512  # wider embeddings are projected at random, which keeps their distances
# More labelled images count as this many, or one more label would change too little to keep the chosen ones apart.
MOST_WEIGHT = 500
# An image's weight falls to 1/e at this multiple of the geometric mean of the wanted number and the pool's size.
REACH = 2
FEWEST_CANDIDATES = 10_000
VALUES_AT_ONCE = 1 << 22


class Space:
    """Makes embeddings centred and of one scale, and adds an intercept. `sample` holds some of them."""

    def __init__(self, sample: np.ndarray) -> None:
        width, self._projection = sample.shape[1], None
        if width > WIDEST:
            self._projection = np.random.default_rng(0).standard_normal((width, WIDEST), np.float32)
        unit = self._unit(sample)
        self._centre = unit.mean(axis=0)
        self._scale = max(1e-6, math.sqrt(unit.var(axis=0).sum()))
        self.width = unit.shape[1] + 1

    def points(self, vectors: np.ndarray) -> np.ndarray:
        centred = (self._unit(vectors) - self._centre) / self._scale
        return np.pad(centred, ((0, 0), (0, 1)), constant_values=INTERCEPT)

    def products(self, vectors: np.ndarray) -> np.ndarray:
        """The sum of the points' outer products."""
        total = np.zeros((self.width, self.width))
        for rows in _blocks(len(vectors), vectors.shape[1]):
            points = self.points(vectors[rows])
            total += points.T @ points
        return total

    def _unit(self, vectors: np.ndarray) -> np.ndarray:
        return unit_length(vectors if self._projection is None else vectors @ self._projection)


def doubts(
    space: Space,
    pool: np.ndarray,
    train: np.ndarray,
    labels: LabelSets,
    margins: Callable[[np.ndarray], np.ndarray],
) -> np.ndarray:
    """How near each image of the pool is to another answer, by a ridge regression on `train`. Higher is nearer."""
    classes, ids = np.unique(labels.ids, return_inverse=True)
    sums, owners = np.zeros((len(classes), space.width), np.float32), labels.owners
    for rows in _blocks(len(ids), train.shape[1]):
        np.add.at(sums, ids[rows], space.points(train[owners[rows]]))
    covariance = _covariance(space.products(train)).astype(np.float32)
    head, found = covariance @ sums.T, []
    for rows in _blocks(len(pool), max(pool.shape[1], len(classes))):
        points = space.points(pool[rows])
        spread = np.sqrt(_row_products(points @ covariance, points).clip(min=1e-12))
        found.append(-margins(points @ head) / spread)
    return np.concatenate(found)


def ranked(
    space: Space, pool: np.ndarray, doubt: np.ndarray, labelled: np.ndarray, count: int
) -> Iterator[int]:
    """Yields rows of the pool, the most useful first, of which about `count` are wanted. `doubt` only orders them."""
    rows = np.argsort(-doubt, kind="stable")[: max(FEWEST_CANDIDATES, 4 * count)]
    places = np.searchsorted(-doubt[rows], -doubt[rows])  # equal doubts share a place
    weights = np.exp(-places / (REACH * math.sqrt(count * len(pool))))
    points = space.points(pool[rows]).astype(float)
    covariance = _covariance(space.products(labelled) * min(1, MOST_WEIGHT / max(1, len(labelled))))
    wanted = (points.T * weights) @ points
    steps = points @ covariance
    variances, gains = _row_products(steps, points), _row_products(steps @ wanted, steps)
    is_open = np.ones(len(rows), bool)
    for _ in rows:
        best = int(np.where(is_open, weights * gains / (1 + variances), -np.inf).argmax())
        yield int(rows[best])
        is_open[best] = False
        # Sherman and Morrison's formula, for one more labelled image.
        step = covariance @ points[best] / math.sqrt(1 + variances[best])
        along, across = points @ step, points @ (covariance @ (wanted @ step))
        gains += along * (along * (step @ wanted @ step) - 2 * across)
        variances -= along**2
        covariance -= np.outer(step, step)


def _covariance(products: np.ndarray) -> np.ndarray:
    return np.linalg.inv(products + PENALTY * np.eye(len(products)))


def _row_products(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    return np.einsum("ij,ij->i", first, second)


def _blocks(count: int, width: int) -> Iterator[slice]:
    size = max(1, VALUES_AT_ONCE // max(1, width))
    return (slice(start, start + size) for start in range(0, count, size))
