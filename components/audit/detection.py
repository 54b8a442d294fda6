"""From embeddings and labels to what deserves a look. Cut-offs are relative to the set's own distances."""

from typing import NamedTuple

import numpy as np

from components.audit.neighbours import NEIGHBOURS, Neighbours, nearest
from components.audit.opinions import Judge, Opinions, single
from components.audit.opinions.single import Confusion
from components.data.versions.copies.groups import Groups

# A near copy is at most this share as far as the tenth nearest image, seen from either of the two.
NEAR_COPY = 0.3
# In a small set the tenth nearest shows something else, and any two flowers of a kind would pass for copies.
LONGEST_REACH = 0.5
STRAY_FENCE = 2.0  # in spans between the quartiles, above the upper one


class Detected(NamedTuple):
    """Images go by their rows."""

    opinions: Opinions
    suspects: np.ndarray  # the likeliest first
    copies: np.ndarray  # pairs, the closest first
    groups: list[list[int]]
    strays: np.ndarray  # the strangest first
    strangeness: np.ndarray  # each image's distance from its neighbours, in units of the usual one
    confused: list[Confusion]


def detect(
    vectors: np.ndarray, labels: np.ndarray, same_pixels: np.ndarray, judge: Judge = single.opinions_on
) -> Detected:
    """`same_pixels` are pairs that are already known to be copies."""
    unit = vectors.astype(np.float32)
    unit /= np.maximum(1e-12, np.sqrt(np.einsum("ij,ij->i", unit, unit)))[:, None]
    neighbours = nearest(unit)
    copies = np.concatenate([same_pixels, _near_copies(neighbours)])
    groups, units = Groups(), np.arange(len(labels))
    for first, second in copies.tolist():
        groups.join(first, second)
    for members in groups.members():
        units[members] = members[0]

    opinions = judge(unit, labels, units, neighbours.rows)
    spread = neighbours.distances.mean(axis=1)
    lower, usual, upper = np.percentile(spread, [25, 50, 75])
    strays = np.flatnonzero(spread > upper + STRAY_FENCE * (upper - lower))
    return Detected(
        opinions,
        opinions.suspects(),
        copies,
        groups.members(),
        strays[np.argsort(-spread[strays], kind="stable")],
        spread / max(usual, 1e-12),
        opinions.confused(labels),
    )


def _near_copies(neighbours: Neighbours) -> np.ndarray:
    if neighbours.rows.shape[1] < NEIGHBOURS:
        return np.empty((0, 2), np.int64)
    # The tenth nearest of a burst of frames is one of them.
    reach = np.maximum(neighbours.distances[:, -1], np.median(neighbours.distances[:, -1]) / 3)
    reach = np.minimum(reach, LONGEST_REACH)
    shares = neighbours.distances / np.maximum(1e-12, np.minimum(reach[:, None], reach[neighbours.rows]))
    rows, places = np.nonzero(shares < NEAR_COPY)
    order = np.argsort(shares[rows, places], kind="stable")
    return np.column_stack([rows, neighbours.rows[rows, places]])[order]
