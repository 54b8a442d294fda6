"""Finds wrong numbers, with a ridge regression that has not seen the image that it judges."""

from typing import NamedTuple

import numpy as np

from trainer.tasks.label_errors import ASSUMED_WRONG, Confusion, EmbeddedImages, weights_of
from trainer.tasks.label_numbers import numbers_of
from trainer.tasks.label_sets import Targets

PENALTIES = (0.01, 0.1, 1.0, 10.0)  # for vectors of length one
FEWEST_TO_JUDGE_BY = 20
MOST_ERROR = 0.8  # of a constant answer's; with more, the embeddings do not show the number
SUSPECT_ODDS = 2  # how many times likelier a wrong label must be than a right one
Z_90 = 1.645
FENCE = 10  # in spans between the first and the last tenth


class NumberErrors(NamedTuple):
    names: list[str]
    given: np.ndarray  # each image's stored label
    nearest: np.ndarray  # the stored label that is nearest to each image's estimate
    of_label: np.ndarray
    judged: np.ndarray

    @property
    def as_example(self) -> np.ndarray:
        return self.of_label

    def suspects(self) -> np.ndarray:
        is_doubted = (1 - self.of_label > SUSPECT_ODDS * self.of_label) & (self.nearest != self.given)
        rows = np.flatnonzero(is_doubted & self.judged[0])
        return rows[np.argsort(self.of_label[rows], kind="stable")]

    def suggested(self, suspect: int) -> list[int]:
        return [int(self.nearest[suspect])]

    def reason(self, suspect: int, classes: list[str]) -> str:
        return f"Images like it have about {self.names[self.nearest[suspect]]}"

    def confused(self, labels: np.ndarray) -> list[Confusion]:
        return []


def find_label_errors(targets: Targets, images: EmbeddedImages) -> NumberErrors:
    names, numbers = list(targets.names), numbers_of(targets.names)
    values, weights = numbers[targets.stored], weights_of(images.units)
    if weights.sum() < FEWEST_TO_JUDGE_BY or len(np.unique(images.folds)) < 2:
        return NumberErrors(names, targets.stored, targets.stored, np.ones(len(values)), np.zeros(1, bool))
    # A placeholder such as 9999 must not sway the fit, or widen what counts as usual.
    low, high = np.percentile(values, [10, 90])
    fence = FENCE * (high - low) or np.inf
    is_near = (low - fence <= values) & (values <= high + fence)
    first = _out_of_fold(images, values, weights * is_near)
    span = max(float(np.ptp(values[is_near])), 1e-12)
    estimates = _out_of_fold(images, values, weights * is_near * _rightly_labelled(values - first, span))
    # The second pass weighted its images by the held-out labels, so only the first gives a fair error.
    error, of_constant = (np.abs(values - guess)[is_near].mean() for guess in (first, values[is_near].mean()))

    present = np.unique(targets.stored)
    present = present[np.argsort(numbers[present])]
    nearest = present[np.searchsorted((numbers[present][1:] + numbers[present][:-1]) / 2, estimates)]
    judged = np.array([error < MOST_ERROR * of_constant])
    return NumberErrors(names, targets.stored, nearest, _rightly_labelled(values - estimates, span), judged)


def _rightly_labelled(errors: np.ndarray, span: float) -> np.ndarray:
    """A right label has a normal error, and a wrong one lies anywhere in the span."""
    spread = max(float(np.percentile(np.abs(errors), 90)) / Z_90, 1e-6 * span)
    right = (1 - ASSUMED_WRONG) * np.exp(-((errors / spread) ** 2) / 2) / (spread * np.sqrt(2 * np.pi))
    return right / (right + ASSUMED_WRONG / span)


def _out_of_fold(images: EmbeddedImages, values: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """Each image's estimate from the other folds, at the penalty with the least error."""
    estimates = np.zeros((len(values), len(PENALTIES)))
    for fold in np.unique(images.folds):
        is_held = images.folds == fold
        own = np.maximum(weights[~is_held], 1e-12).astype(np.float32)
        vectors, wanted = images.vectors[~is_held], values[~is_held]
        centre, usual = own @ vectors / own.sum(), np.average(wanted, weights=own)
        vectors = (vectors - centre) * np.sqrt(own)[:, None]
        sizes, directions = np.linalg.eigh((vectors.T @ vectors).astype(float))
        moments = directions.T @ (vectors.T @ (np.sqrt(own) * (wanted - usual)).astype(np.float32))
        heads = directions @ (moments[:, None] / (sizes[:, None] + PENALTIES))
        estimates[is_held] = (images.vectors[is_held] - centre) @ heads.astype(np.float32) + usual
    return estimates[:, (weights @ np.abs(estimates - values[:, None])).argmin()]
