"""From a network's one output to a value and its interval, and the fitting of that on held-out images.

The output is the standardised number. Mapped back, it is the *estimate*. The *value* is the estimate, or the grade
that it falls into.
"""

import itertools
import math
from collections.abc import Sequence

import numpy as np

from trainer.tasks.decision import Estimates, Scale
from trainer.tasks.label_numbers import LARGEST, MOST_GRADES, numbers_of
from trainer.tasks.label_sets import Targets
from trainer.tasks.metric import Metric
from trainer.tasks.regression.formulas import measured
from trainer.tasks.statistics import sigmoid

COVERAGE = 0.9
# In steps between two grades: the cuts that are tried around the middle, and the blur that steadies their choice.
OFFSETS, BLUR = np.linspace(-1, 1, 101), 0.1
PULL = 2.0  # the mistakes that a cut must save to lie a whole step from the middle
UNSCALED = Scale(centre=0, spread=1, least=-LARGEST, most=LARGEST)


def scale_of(train: Targets) -> Scale:
    """The centre and the spread go by the distinct numbers, so that a dataset and its sample have the same."""
    numbers = numbers_of(train.names)
    lower, centre, upper = np.percentile(numbers, [25, 50, 75])
    present = np.unique(numbers[np.unique(train.stored)])
    is_whole = bool((present == np.rint(present)).all())
    return Scale(
        centre=centre,
        spread=(upper - lower) / 2 or 1.0,
        least=present[0],
        most=present[-1],
        is_whole=is_whole,
        grades=present.tolist() if is_whole and 1 < len(present) <= MOST_GRADES else [],
    )


def estimates_of(outputs: np.ndarray, scale: Scale) -> np.ndarray:
    return (scale.centre + scale.spread * outputs.astype(float)).clip(scale.least, scale.most)


def values_of(estimates: np.ndarray, scale: Scale) -> np.ndarray:
    if not scale.cuts:
        return estimates
    return np.where(
        np.isnan(estimates), np.nan, np.array(scale.grades)[np.searchsorted(scale.cuts, estimates)]
    )


def decode(outputs: np.ndarray, scale: Scale) -> Estimates:
    """Without a margin, the interval is NaN."""
    estimates = estimates_of(outputs, scale)
    values, margin = values_of(estimates, scale), np.nan if scale.margin is None else scale.margin
    # A measurement may lie beyond those of training, unlike a grade, but an age or a count is never negative.
    ends = (scale.least, scale.most) if scale.grades else (0 if scale.least >= 0 else -np.inf, np.inf)
    low, high = np.minimum(estimates - margin, values), np.maximum(estimates + margin, values)
    return Estimates(values, low.clip(*ends), high.clip(*ends))


def fit(outputs: np.ndarray, labels: np.ndarray, scale: Scale, metric: Metric) -> Scale:
    """The margin is split-conformal. Too few images for that leave it out."""
    estimates = estimates_of(outputs, scale)
    scale = with_best_cuts(estimates, labels, np.ones(len(labels)), scale, metric)
    values = values_of(estimates, scale)
    is_inside = (np.minimum(estimates, values) <= labels) & (labels <= np.maximum(estimates, values))
    needed = np.sort(np.where(is_inside, 0, np.abs(labels - estimates)))
    rank = math.ceil(round(COVERAGE * (len(labels) + 1), 9))
    return scale.model_copy(update={"margin": float(needed[rank - 1]) if rank <= len(labels) else None})


def with_best_cuts(
    estimates: np.ndarray, labels: np.ndarray, counts: np.ndarray, scale: Scale, metric: Metric
) -> Scale:
    """Answers with whole grades if the metric is then better. Each pair stands for `counts` images."""
    if not scale.grades:
        return scale
    graded = scale.model_copy(update={"cuts": _cuts(estimates, labels, counts, scale.grades)})
    plain, whole = (measured(metric, labels, values_of(estimates, each), counts) for each in (scale, graded))
    return graded if metric.gain(whole, plain) >= 0 else scale


def _cuts(
    estimates: np.ndarray, labels: np.ndarray, counts: np.ndarray, grades: Sequence[float]
) -> list[float]:
    """Puts each cut where the fewest images fall on its wrong side.

    Grades are seldom evenly spaced in what an image shows, and estimates lean towards the common ones.
    """
    cuts = []
    for below, above in itertools.pairwise(grades):
        step, side = above - below, np.where(labels >= above, 1, -1)
        tried = (below + above) / 2 + step * OFFSETS
        wrong = sigmoid(side * (tried[:, None] - estimates) / (BLUR * step)) @ counts
        cuts.append(float(tried[(wrong + PULL * OFFSETS**2).argmin()]))
    # Inside the range, so that the first and the last grade can be given.
    inset = 1e-6 * (grades[-1] - grades[0])
    return np.sort(cuts).clip(grades[0] + inset, grades[-1] - inset).tolist()
