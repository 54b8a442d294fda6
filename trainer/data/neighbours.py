"""Finds each image's nearest neighbours by cosine distance, in a time that grows almost linearly with the images."""

from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np

NEIGHBOURS = 10
# Each tree halves the images until a part is small enough to compare in full. Small sets are compared whole.
TREES, LARGEST_PART = 8, 2048
ROWS_AT_ONCE = 2048
# Two images are near copies if their distance is below this share of each one's distance to its tenth neighbour.
NEAR_COPY = 0.3
# Caps that tenth distance. In a small set it is so large that any two images of a class would pass for copies.
MAX_REACH = 0.5
CHANCE = 0.02  # the share of images that may be taken for near copies by chance


class Neighbours(NamedTuple):
    rows: np.ndarray  # images x neighbours, the nearest first
    distances: np.ndarray


def unit_length(vectors: np.ndarray) -> np.ndarray:
    unit = vectors.astype(np.float32)
    unit /= np.maximum(1e-12, np.sqrt(np.einsum("ij,ij->i", unit, unit)))[:, None]
    return unit


def nearest(unit: np.ndarray, on_progress: Callable[[], object] = lambda: None) -> Neighbours:
    """Finds the nearest neighbours of each row of `unit`, which holds at least two vectors of length one."""
    count, everything = min(NEIGHBOURS, len(unit) - 1), np.arange(len(unit))
    if len(unit) <= TREES * LARGEST_PART // 2:
        return _best(*_within(unit, everything, count), count)
    random = np.random.default_rng(0)
    found = Neighbours(np.empty((len(unit), 0), np.int64), np.empty((len(unit), 0), np.float32))
    for _ in range(TREES):
        rows, distances = np.empty((len(unit), count), np.int64), np.empty((len(unit), count), np.float32)
        for part in _parts(unit, everything, random):
            rows[part], distances[part] = _within(unit, part, count)
            on_progress()
        found = _best(np.hstack([found.rows, rows]), np.hstack([found.distances, distances]), count)
    return found


def near_copies(neighbours: Neighbours) -> np.ndarray:
    """Returns the pairs of rows that are near copies of each other, the closest pair first."""
    if neighbours.rows.shape[1] < NEIGHBOURS:
        return np.empty((0, 2), np.int64)
    # In a burst of frames even the tenth neighbour is a copy, so its distance gets a lower limit.
    reach = np.maximum(neighbours.distances[:, -1], np.median(neighbours.distances[:, -1]) / 3)
    reach = np.minimum(reach, MAX_REACH)
    shares = neighbours.distances / np.maximum(1e-12, np.minimum(reach[:, None], reach[neighbours.rows]))
    rows, places = np.nonzero(shares < min(NEAR_COPY, _by_chance(neighbours)))
    order = np.argsort(shares[rows, places], kind="stable")
    return np.column_stack([rows, neighbours.rows[rows, places]])[order]


def copy_distance(unit: np.ndarray) -> float:
    """Returns the distance within which a usual image has only its near copies, or 0 if the images are too few."""
    if len(unit) <= NEIGHBOURS:
        return 0.0
    neighbours = nearest(unit)
    reach = min(MAX_REACH, float(np.median(neighbours.distances[:, -1])))
    return reach * min(NEAR_COPY, _by_chance(neighbours))


def _by_chance(neighbours: Neighbours) -> float:
    """Returns the share of the tenth neighbour's distance within which CHANCE of all images have a neighbour anyway.

    The fewer ways in which the images differ, the nearer they come by chance. That shows in how fast the distance
    grows from the seventh neighbour to the tenth.
    """
    seventh, tenth = np.maximum(1e-12, neighbours.distances[:, [6, 9]].T)
    return float((CHANCE / NEIGHBOURS) ** (np.median(np.log(tenth / seventh)) / np.log(10 / 7)))


def _parts(unit: np.ndarray, rows: np.ndarray, random: np.random.Generator) -> Iterator[np.ndarray]:
    """Splits the rows into small parts.

    Each cut is across a direction of wide spread, so it seldom parts neighbours.
    """
    if len(rows) <= LARGEST_PART:
        yield rows
        return
    sample = unit[random.choice(rows, 256, replace=False)]
    sample -= sample.mean(axis=0)
    direction = sample.T @ (sample @ (sample[0] - sample[1]))
    places = np.concatenate(
        [unit[some] @ direction for some in np.array_split(rows, len(rows) // ROWS_AT_ONCE)]
    )
    # Cut at a whole number of parts, so that a part's size, and so the cost per image, is the same in any set.
    parts = -(-len(rows) // LARGEST_PART)
    for half in np.split(rows[np.argsort(places, kind="stable")], [len(rows) * (parts // 2) // parts]):
        yield from _parts(unit, half, random)


def _within(unit: np.ndarray, part: np.ndarray, count: int) -> Neighbours:
    """Finds each row's `count` nearest neighbours within one part, by comparing every pair."""
    vectors, rows, distances = unit[part], [], []
    for start in range(0, len(part), ROWS_AT_ONCE):
        apart = -vectors[start : start + ROWS_AT_ONCE] @ vectors.T
        apart[np.arange(len(apart)), start + np.arange(len(apart))] = np.inf
        closest = np.argpartition(apart, count - 1, axis=1)[:, :count]
        rows.append(part[closest])
        distances.append(np.maximum(0, 1 + np.take_along_axis(apart, closest, axis=1)))
    return Neighbours(np.concatenate(rows), np.concatenate(distances))


def _best(rows: np.ndarray, distances: np.ndarray, count: int) -> Neighbours:
    """Keeps the `count` nearest of each row's candidates, without repeats."""
    order = np.argsort(rows, axis=1)
    rows, distances = np.take_along_axis(rows, order, 1), np.take_along_axis(distances, order, 1)
    distances[:, 1:][rows[:, 1:] == rows[:, :-1]] = np.inf
    order = np.argsort(distances, axis=1, kind="stable")[:, :count]
    return Neighbours(np.take_along_axis(rows, order, 1), np.take_along_axis(distances, order, 1))
