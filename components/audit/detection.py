"""Finds label errors, near copies and outliers from embeddings. Cut-offs are relative to the dataset's own distances."""

from typing import NamedTuple

import numpy as np

from components.datasets.duplicates import Groups
from trainer.data.groups import FOLDS, folds_of
from trainer.data.neighbours import near_copies, nearest, unit_length
from trainer.tasks.label_errors import Confusion, EmbeddedImages, LabelErrors, NoLabelErrors
from trainer.tasks.label_sets import LabelSets, Targets
from trainer.tasks.task import Task

STRAY_FENCE = 2.0  # in spans between the quartiles, above the upper one


class Detected(NamedTuple):
    """What the audit found. An image is given as its row."""

    label_errors: LabelErrors
    suspects: np.ndarray  # the likeliest first
    copies: np.ndarray  # pairs, the closest first
    groups: list[list[int]]
    strays: np.ndarray  # the strangest first
    strangeness: np.ndarray  # each image's distance from its neighbours, in units of the usual one
    confused: list[Confusion]


def detect(vectors: np.ndarray, task: Task, targets: Targets, same_pixels: np.ndarray) -> Detected:
    """`same_pixels` are pairs that are already known to be copies."""
    unit = unit_length(vectors)
    neighbours = nearest(unit)
    copies = np.concatenate([same_pixels, near_copies(neighbours)])
    groups, units = _grouped(copies, len(same_pixels)), np.arange(len(vectors))
    for members in groups:
        units[members] = members[0]

    folds = folds_of(task.strata(targets), units)
    label_errors = task.label_errors(targets, EmbeddedImages(unit, units, neighbours.rows, folds, FOLDS))
    spread = neighbours.distances.mean(axis=1)
    lower, usual, upper = np.percentile(spread, [25, 50, 75])
    strays = np.flatnonzero(spread > upper + STRAY_FENCE * (upper - lower))
    return Detected(
        label_errors,
        label_errors.suspects(),
        copies,
        groups,
        strays[np.argsort(-spread[strays], kind="stable")],
        spread / max(usual, 1e-12),
        label_errors.confused(targets.stored),
    )


def copies_alone(given: LabelSets, same_pixels: np.ndarray) -> Detected:
    """The audit without embeddings, which can find only the copies that are already known."""
    none, groups = np.empty(0, np.int64), _grouped(same_pixels, len(same_pixels))
    return Detected(NoLabelErrors(given), none, same_pixels, groups, none, np.ones(len(given)), [])


def _grouped(copies: np.ndarray, certain: int) -> list[list[int]]:
    """The first `certain` pairs are joined however large their groups grow."""
    groups = Groups()
    for place, (first, second) in enumerate(copies.tolist()):
        groups.join(first, second, bounded=place >= certain)
    return groups.members()
