"""A cheap hash of how a picture looks, which saving or resizing it again hardly changes. Cropping and mirroring do."""

import cv2
import numpy as np

from trainer.data.order import uniform

# 60 low frequencies of the brightness as a direction, the mean colour, and the shape.
PATTERN, SIZE = 60, 64
LIKENESS = np.dtype([("key", "<u8"), ("likeness", "i1", SIZE)])  # by image id
SAME_PATTERN = 0.98  # a cosine
# In steps of 2 levels, and of 2% of the sides' ratio. A copy that has lost its colour profile is off by up to 20 levels.
SAME_COLOUR_AND_SHAPE = (14, 14, 14, 2)
FLAT = 2.0  # a spread of so few levels is no pattern
ORDERS, KEY_BITS, SHARED_BITS, NEIGHBOURS = 16, 32, 8, 2
ROWS_AT_ONCE = 1 << 16

# Pictures have most of their contrast in the lowest frequencies, where they also differ least.
_WEIGHTS = np.add.outer(np.arange(8), np.arange(8)).ravel()[1 : PATTERN + 1].astype(np.float32)


def likeness_of(pixels: np.ndarray) -> np.ndarray:
    # Sampling and then averaging whole blocks is several times quicker than averaging at an odd ratio.
    small = cv2.resize(cv2.resize(pixels, (128, 128)), (32, 32), interpolation=cv2.INTER_AREA)
    grey = cv2.cvtColor(small, cv2.COLOR_RGB2GRAY).astype(np.float32)
    pattern = cv2.dct(grey)[:8, :8].ravel()[1 : PATTERN + 1]
    likeness = np.zeros(SIZE, np.float32)
    if pattern @ pattern >= FLAT**2 * grey.size:
        pattern = pattern * _WEIGHTS
        likeness[:PATTERN] = pattern * (127 / np.abs(pattern).max())
    likeness[PATTERN:-1] = np.array(cv2.mean(small)[:3]) / 2 - 64
    likeness[-1] = min(127, max(-127, 50 * np.log(pixels.shape[1] / pixels.shape[0])))
    return likeness.round().astype(np.int8)


def alike_pairs(likenesses: np.ndarray, wanted: np.ndarray) -> np.ndarray:
    """Pairs of rows that look the same and include a `wanted` one, the closest first.

    Copies lie side by side in at least one of several orders by random projections, so the time is nearly linear.
    """
    rows = np.flatnonzero(likenesses[:, :PATTERN].any(axis=1))
    found = [np.empty((0, 2), np.int64)]
    for keys in _sorting_keys(likenesses, rows).T if wanted.any() else ():
        order = np.argsort(keys, kind="stable")
        for gap in range(1, NEIGHBOURS + 1):
            pairs = np.column_stack([order[:-gap], order[gap:]])
            pairs = rows[pairs[(keys[pairs[:, 0]] ^ keys[pairs[:, 1]]) >> (KEY_BITS - SHARED_BITS) == 0]]
            pairs = pairs[wanted[pairs].any(axis=1)]
            looks = likenesses[:, PATTERN:][pairs].astype(np.int16)
            pairs = pairs[(np.abs(looks[:, 0] - looks[:, 1]) <= SAME_COLOUR_AND_SHAPE).all(axis=1)]
            found.append(np.sort(pairs[_cosines(likenesses, pairs) >= SAME_PATTERN], axis=1))
    pairs = np.unique(np.concatenate(found), axis=0)
    return pairs[np.argsort(-_cosines(likenesses, pairs), kind="stable")]


def _sorting_keys(likenesses: np.ndarray, rows: np.ndarray) -> np.ndarray:
    # Whole numbers, so that every machine adds them up alike.
    planes = np.rint(30 * uniform(np.arange(PATTERN, dtype=np.uint64), ORDERS * KEY_BITS) - 15).astype(
        np.float32
    )
    keys = np.empty((len(rows), ORDERS), np.uint32)
    for start in range(0, len(rows), ROWS_AT_ONCE):
        sides = likenesses[rows[start : start + ROWS_AT_ONCE], :PATTERN].astype(np.float32) @ planes > 0
        keys[start : start + ROWS_AT_ONCE] = np.packbits(sides, axis=1).view(">u4")
    return keys


def _cosines(likenesses: np.ndarray, pairs: np.ndarray) -> np.ndarray:
    first, second = (likenesses[side, :PATTERN] for side in pairs.T)

    def dot(left: np.ndarray, right: np.ndarray) -> np.ndarray:
        return np.einsum("ij,ij->i", left, right, dtype=np.int32).astype(float)

    return dot(first, second) / np.sqrt(dot(first, first) * dot(second, second))
