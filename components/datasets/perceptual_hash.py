"""A cheap hash of how a picture looks, which saving or resizing it again hardly changes. Cropping and mirroring do."""

from collections.abc import Iterator, Sequence

import cv2
import numpy as np

from components.datasets.engine import Engine, table_of
from trainer.data.order import uniform

# 60 low frequencies of the brightness as a direction, the mean colour, and the shape.
PATTERN, SIZE = 60, 64
PERCEPTUAL_HASH = np.dtype([("key", "<u8"), ("likeness", "i1", SIZE)])  # by image id
SAME_PATTERN = 0.98  # a cosine
# In steps of 2 levels, and of 2% of the sides' ratio. A copy that has lost its colour profile is off by up to 20 levels.
SAME_COLOUR_AND_SHAPE = (14, 14, 14, 2)
FLAT = 2.0  # a spread of so few levels is no pattern
ORDERS, KEY_BITS, SHARED_BITS, NEIGHBOURS = 16, 32, 8, 2
# At the least cosine of a copy, 8 of these 128 bits differ on average, and over 26 once in ten million times.
SKETCH_ORDERS, MOST_DIFFERING_BITS = 4, 26
SIDE = 32
LUMA = np.array([0.299, 0.587, 0.114], np.float32)
ROWS_AT_ONCE = 1 << 16

_COSINES = cv2.dct(np.eye(SIDE, dtype=np.float32), flags=cv2.DCT_ROWS).T[:8]
# Pictures have most of their contrast in the lowest frequencies, where they also differ least.
_WEIGHTS = np.add.outer(np.arange(8), np.arange(8)).ravel()[1 : PATTERN + 1].astype(np.float32)
# Whole numbers, so that every machine adds them up alike.
_PLANES = np.rint(30 * uniform(np.arange(PATTERN, dtype=np.uint64), ORDERS * KEY_BITS) - 15).astype(
    np.float32
)
_PAIR = np.dtype([("lower", "<u8"), ("higher", "<u8")])


def miniature(pixels: np.ndarray) -> np.ndarray:
    """Shrinks a picture to what the hash needs. The rest is done for many at once, since threads would queue for it."""
    # Sampling and then averaging whole blocks is several times quicker than averaging at an odd ratio.
    return cv2.resize(cv2.resize(pixels, (4 * SIDE, 4 * SIDE)), (SIDE, SIDE), interpolation=cv2.INTER_AREA)


def hashes_of(
    image_ids: Sequence[int], miniatures: Sequence[np.ndarray], aspects: Sequence[float]
) -> np.ndarray:
    """The images' hashes, as rows of PERCEPTUAL_HASH. An aspect is the width over the height."""
    small = np.array(miniatures, np.float32).reshape(-1, SIDE, SIDE, 3)
    grey = np.einsum("nijc,c->nij", small, LUMA)
    patterns = (_COSINES @ grey @ _COSINES.T).reshape(-1, 64)[:, 1 : PATTERN + 1]
    has_pattern = (patterns**2).sum(axis=1, keepdims=True) >= (FLAT * SIDE) ** 2
    patterns = patterns * _WEIGHTS
    patterns *= has_pattern * 127 / np.abs(patterns).max(axis=1, keepdims=True, initial=1e-6)
    colours = np.einsum("nijc->nc", small) / SIDE**2 / 2 - 64
    found = np.empty(len(small), PERCEPTUAL_HASH)
    found["key"] = image_ids
    found["likeness"] = np.column_stack([patterns, colours, (50 * np.log(aspects)).clip(-127, 127)]).round()
    return found


def alike_pairs(engine: Engine) -> np.ndarray:
    """Pairs of image ids in the engine's `likenesses` that look the same, the closest first.

    Copies lie side by side in at least one of several orders by random projections, so the time is nearly linear.
    """
    batches = map(_sketches, engine.batches("FROM likenesses", PERCEPTUAL_HASH, ROWS_AT_ONCE))
    engine.put("sketches", _sketches(np.empty(0, PERCEPTUAL_HASH)), batches)
    candidates = (pairs for order in range(ORDERS) for pairs in _neighbours(engine, order) if len(pairs))
    engine.put("candidates", np.empty(0, _PAIR), candidates)
    found, cosines = [np.empty((0, 2), np.uint64)], [np.empty(0)]
    with_hashes = """
        SELECT lower, higher, one.likeness AS one, other.likeness AS other FROM (SELECT DISTINCT * FROM candidates)
        JOIN likenesses one ON one.key = lower JOIN likenesses other ON other.key = higher"""
    for rows in engine.batches(
        with_hashes, np.dtype([*_PAIR.descr, ("one", "i1", SIZE), ("other", "i1", SIZE)])
    ):
        cosine = _cosines(rows["one"][:, :PATTERN], rows["other"][:, :PATTERN])
        found.append(np.column_stack([rows["lower"], rows["higher"]])[cosine >= SAME_PATTERN])
        cosines.append(cosine[cosine >= SAME_PATTERN])
    engine.drop("sketches", "candidates")
    pairs = np.concatenate(found)
    return pairs[np.lexsort((pairs[:, 1], pairs[:, 0], -np.concatenate(cosines)))]


def are_alike(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    """For each row of two arrays of hashes: whether its two pictures look the same. A blank one is like no other."""
    gaps = np.abs(first[:, PATTERN:].astype(np.int16) - second[:, PATTERN:])
    with np.errstate(invalid="ignore"):
        cosines = _cosines(first[:, :PATTERN], second[:, :PATTERN])
    return (gaps <= SAME_COLOUR_AND_SHAPE).all(axis=1) & (cosines >= SAME_PATTERN)


def _sketches(hashes: np.ndarray) -> np.ndarray:
    """For each image that has a pattern: its place in each order, and its colours and shape as one number."""
    hashes = hashes[hashes["likeness"][:, :PATTERN].any(axis=1)]
    sides = hashes["likeness"][:, :PATTERN].astype(np.float32) @ _PLANES > 0
    keys = np.packbits(sides, axis=1).view(">u4").astype(np.uint32)
    looks = np.ascontiguousarray(hashes["likeness"][:, PATTERN:]).view(np.uint32)[:, 0]
    return table_of(key=hashes["key"], looks=looks, **{f"order_{at}": keys[:, at] for at in range(ORDERS)})


def _neighbours(engine: Engine, order: int) -> Iterator[np.ndarray]:
    """The pairs that are near in one order and may be copies. The keys of other orders stand in for the whole hash."""
    own, *others = (f"order_{(order + step) % ORDERS}" for step in range(1 + SKETCH_ORDERS))
    rows = None
    for batch in engine.batches(
        f"SELECT key, looks, {own}, {', '.join(others)} FROM sketches ORDER BY {own}, key"
    ):
        rows = batch if rows is None else np.concatenate([rows[-NEIGHBOURS:], batch])
        looks = np.ascontiguousarray(rows["looks"]).view(np.int8).reshape(-1, 4).T.astype(np.int16, order="C")
        for gap in range(1, NEIGHBOURS + 1):
            is_near = (rows[own][:-gap] ^ rows[own][gap:]) >> (KEY_BITS - SHARED_BITS) == 0
            for values, most in zip(looks, SAME_COLOUR_AND_SHAPE, strict=True):
                is_near &= np.abs(values[:-gap] - values[gap:]) <= most
            near = np.flatnonzero(is_near)
            differing = np.column_stack([rows[name][near] ^ rows[name][near + gap] for name in others])
            near = near[np.unpackbits(differing.view(np.uint8), axis=1).sum(axis=1) <= MOST_DIFFERING_BITS]
            first, second = rows["key"][near], rows["key"][near + gap]
            yield table_of(lower=np.minimum(first, second), higher=np.maximum(first, second))


def _cosines(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    def dot(left: np.ndarray, right: np.ndarray) -> np.ndarray:
        return np.einsum("ij,ij->i", left, right, dtype=np.int32).astype(float)

    return dot(first, second) / np.sqrt(dot(first, first) * dot(second, second))
