"""Tells whether an image is a copy of one that is labelled or already chosen, by its hashes or its embedding."""

import numpy as np

from components.datasets.detail_hash import DETAIL, EDITED, are_same_picture, copies_between
from components.datasets.duplicates import SMALLEST_CROWD
from components.datasets.perceptual_hash import PERCEPTUAL_HASH
from trainer.data.neighbours import copy_distance, unit_length

HASHES = np.dtype([PERCEPTUAL_HASH.descr[1], DETAIL.descr[1]])
SAME_SCENE = 0.9  # a cosine of two detail hashes
VERY_NEAR = 0.25  # of the distance of near copies
SAMPLE = 2000
ROWS_AT_ONCE = 8192


class Copies:
    """`hashes` and `vectors` are those of labelled images, and need not be of the same ones."""

    def __init__(
        self, hashes: np.ndarray, vectors: np.ndarray, pool_hashes: np.ndarray, pool_vectors: np.ndarray
    ) -> None:
        self._hashes, self._vectors = [hashes], [vectors]
        self._labelled_scenes, self._pool_scenes = _scenes(hashes[:SAMPLE]), _scenes(pool_hashes[:SAMPLE])
        self._distance = copy_distance(unit_length(np.concatenate([pool_vectors[:SAMPLE], vectors[:SAMPLE]])))

    def admit(self, hashes: np.ndarray, vectors: np.ndarray, is_last_resort: bool) -> np.ndarray:
        """Which of these images are new, in their order. Later ones are then compared with those too.

        A few images have near embeddings by chance, so as a last resort only the very near count as copies.
        """
        distance = self._distance * (VERY_NEAR if is_last_resort else 1)
        unit, is_new = unit_length(vectors), np.ones(len(hashes), bool)
        for earlier in _in_blocks(self._hashes):
            is_new[self._hashed_pairs(hashes, earlier)[:, 0]] = False
        for earlier in _in_blocks(self._vectors):
            is_new &= ~_are_near(unit, unit_length(earlier), distance).any(axis=1)
        are_copies = _are_near(unit, unit, distance)
        are_copies[tuple(self._hashed_pairs(hashes, hashes).T)] = True
        are_copies |= are_copies.T
        for row in range(len(hashes)):
            is_new[row] &= not (are_copies[row, :row] & is_new[:row]).any()
        self._hashes.append(hashes[is_new])
        self._vectors.append(vectors[is_new])
        return is_new

    def _hashed_pairs(self, first: np.ndarray, second: np.ndarray) -> np.ndarray:
        """Pairs of a row of each. A fixed camera's images all hash alike, so its hashes prove nothing."""
        both = np.concatenate([first, second])
        pairs = copies_between(both["detail"], both["likeness"], len(first), EDITED)
        is_known_camera, is_common = (
            ((_scenes(first) @ scenes.T >= SAME_SCENE).sum(axis=1) >= SMALLEST_CROWD)[pairs[:, 0]]
            for scenes in (self._labelled_scenes, self._pool_scenes)
        )
        is_copy = ~is_known_camera & (are_same_picture(both["detail"], pairs) | ~is_common)
        return pairs[is_copy] - [0, len(first)]


def _are_near(first: np.ndarray, second: np.ndarray, distance: float) -> np.ndarray:
    return np.maximum(0, 1 - first @ second.T) < distance


def _scenes(hashes: np.ndarray) -> np.ndarray:
    return unit_length(hashes["detail"].reshape(-1, np.prod(HASHES["detail"].shape)))


def _in_blocks(arrays: list[np.ndarray]) -> list[np.ndarray]:
    return [
        rows[start : start + ROWS_AT_ONCE] for rows in arrays for start in range(0, len(rows), ROWS_AT_ONCE)
    ]
