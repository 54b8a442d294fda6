"""The cluster bootstrap, which gives any metric an interval and a paired test that respect groups.

Images of one group, such as a patient, are right or wrong together, so whole groups are drawn.
"""

import math
from typing import NamedTuple

import numpy as np

from trainer.tasks.statistics import StudentT

RESAMPLES = 400
MOST_BLOCKS = 256  # more groups are pooled into this many, which bounds the time


class Resamples(NamedTuple):
    blocks: np.ndarray  # each image's block
    weights: np.ndarray  # resamples x blocks: how often each block is drawn

    @classmethod
    def whole(cls, images: int) -> "Resamples":
        """The images as they are, once."""
        return cls(np.zeros(images, np.int64), np.ones((1, 1)))

    @classmethod
    def of(cls, groups: np.ndarray) -> "Resamples":
        """The seed is fixed, so that a run is judged alike each time."""
        draws, (distinct, group_of) = np.random.default_rng(0), np.unique(groups, return_inverse=True)
        count = min(max(1, len(distinct)), MOST_BLOCKS)
        weights = draws.multinomial(count, np.full(count, 1 / count), RESAMPLES).astype(float)
        return cls((draws.permutation(len(distinct)) % count)[group_of], weights)

    def counts(self, images: np.ndarray, columns: np.ndarray, width: int) -> np.ndarray:
        """Counts each of `images` in its column, and gives resamples x width."""
        cells = np.bincount(self.blocks[images] * width + columns, minlength=self.weights.shape[1] * width)
        return self.weights @ cells.reshape(-1, width)

    def mean(self, values: np.ndarray) -> np.ndarray:
        """Each resample's mean of one value for each image."""
        size = self.weights.shape[1]
        sums, images = np.bincount(self.blocks, values, size), np.bincount(self.blocks, minlength=size)
        return ratio(self.weights @ sums, self.weights @ images)


class Estimate(NamedTuple):
    value: float
    error: float  # its standard error
    spread: StudentT

    @classmethod
    def of(cls, value: float, resampled: np.ndarray, resamples: Resamples, mistake: float) -> "Estimate":
        """`mistake` is how far one image can move the value. One win and one loss of that size are imagined, so that
        agreement on a few images proves nothing.
        """
        blocks, defined = resamples.weights.shape[1], resampled[~np.isnan(resampled)]
        if blocks < 2 or not len(defined):
            return cls(value, math.inf, StudentT(1))
        return cls(
            value, math.sqrt(defined.var() * blocks / (blocks - 1) + 2 * mistake**2), StudentT(blocks - 1)
        )

    def bounds(self, confidence: float) -> tuple[float, float]:
        """Each is one-sided."""
        margin = self.spread.quantile(confidence) * self.error if confidence > 0.5 else 0.0
        return self.value - margin, self.value + margin

    def confidence_above(self, limit: float) -> float:
        return self.spread.cdf((self.value - limit) / self.error)


def ratio(above: np.ndarray, below: np.ndarray) -> np.ndarray:
    """NaN where there is nothing to divide by."""
    return above / np.where(below > 0, below, np.nan)
