"""A finer hash than the perceptual hash: 12 x 12 frequencies of the brightness.

A picture's mirror image and its slight crops can be worked out from it, so it also finds copies that were so edited.
"""

import itertools
from collections.abc import Iterator, Sequence

import numpy as np

from components.datasets.perceptual_hash import FLAT, LUMA, PATTERN, SIDE, are_alike

KEPT = 12
DETAIL = np.dtype([("key", "<u8"), ("detail", "i1", (KEPT, KEPT))])  # by image id
# A crop is enlarged, so its highest frequencies would need higher ones of the original than are kept.
COMPARED, SEARCHED = 10, 5
# Cosines, for the same picture saved again, for a candidate, and for an edited copy.
SAME_PICTURE, CANDIDATE, EDITED = 0.997, 0.85, 0.965
CANDIDATES = 4  # for each image
# In the steps of the perceptual hash's colours and shape.
EDITED_COLOUR_AND_SHAPE = (14, 14, 14, 12)
BLOCK, WINDOW = (
    256,
    1024,
)  # a block of images is compared with so many on either side of it, in order of brightness

_FREQUENCIES = np.add.outer(np.arange(KEPT), np.arange(KEPT)).astype(np.float32)
_MIRRORING = np.where(np.arange(KEPT) % 2, -1, 1).astype(np.float32)


def _basis(start: float = 0.0, end: float = 0.0) -> np.ndarray:
    """The cosine transform's waves along one side, without these shares at its ends."""
    places = start + (np.arange(SIDE) + 0.5) / SIDE * (1 - start - end)
    waves = np.cos(np.pi * np.arange(KEPT)[:, None] * places) * np.sqrt(2 / SIDE)
    waves[0] /= np.sqrt(2)
    return waves.astype(np.float32)


def _cropping(start: float, end: float) -> np.ndarray:
    """The matrix that takes the frequencies along one side to those of a crop."""
    return _basis() @ _basis(start, end).T


_CUTS = np.linspace(0, 0.1, 7).tolist()
_CROPPINGS = np.array([_cropping(*ends)[:COMPARED] for ends in itertools.product(_CUTS, repeat=2)])
# Candidates are sought under a few crops: about the centre, and from each corner.
_ROUGH_CROPS = [((cut, cut), (cut, cut)) for cut in (0, 0.025, 0.05, 0.075, 0.1)] + [
    sides for cut in (0.05, 0.1) for sides in itertools.product([(cut, 0), (0, cut)], repeat=2)
]
_ROUGH_VIEWS = np.array(
    [
        np.kron(_cropping(*down)[:SEARCHED], _cropping(*across)[:SEARCHED] * signs)
        * np.sqrt(_FREQUENCIES[:SEARCHED, :SEARCHED]).reshape(-1, 1)
        for signs in (np.abs(_MIRRORING), _MIRRORING)
        for down, across in _ROUGH_CROPS
    ]
)


def details_of(image_ids: Sequence[int], miniatures: Sequence[np.ndarray]) -> np.ndarray:
    """Rows of DETAIL. A blank picture's are all zero."""
    grey = np.array(miniatures, np.float32).reshape(-1, SIDE, SIDE, 3) @ LUMA
    waves = _basis() @ grey @ _basis().T
    waves[:, 0, 0] = 0
    has_pattern = (waves**2).sum(axis=(1, 2), keepdims=True) >= (FLAT * SIDE) ** 2
    waves *= _FREQUENCIES * has_pattern
    found = np.empty(len(grey), DETAIL)
    found["key"] = image_ids
    found["detail"] = np.rint(127 * waves / np.abs(waves).max(axis=(1, 2), keepdims=True, initial=1e-6))
    return found


def are_same_picture(details: np.ndarray, pairs: np.ndarray) -> np.ndarray:
    """For each pair of rows: whether no more than saving or resizing sets them apart."""
    same = [np.empty(0, bool)]
    for start in range(0, len(pairs), 1 << 16):
        first, second = (_unit(details[rows].reshape(len(rows), -1)) for rows in pairs[start:][: 1 << 16].T)
        same.append((first * second).sum(axis=1) >= SAME_PICTURE)
    return np.concatenate(same)


def edited_pairs(
    details: np.ndarray, hashes: np.ndarray, labels: np.ndarray, wanted: np.ndarray
) -> np.ndarray:
    """Pairs of rows, one of them `wanted`, whose second is the first mirrored, or cropped by up to a tenth at each edge.

    Both have one label: a mirror image under another label, such as left for right, is another picture.
    """
    found = [np.empty((0, 2), np.int64)]
    order = np.lexsort((hashes[:, PATTERN : PATTERN + 3].sum(axis=1), labels))
    for rows in np.split(order, np.flatnonzero(np.diff(labels[order])) + 1):
        for original, copy, is_mirrored in _candidates(details, rows, wanted):
            found.append(_edits_among(details, hashes, original, copy, is_mirrored, EDITED))
    return np.concatenate(found)


def copies_between(details: np.ndarray, hashes: np.ndarray, count: int, least: float) -> np.ndarray:
    """Pairs of one of the first `count` rows and a later row, of which one is the other saved again or edited.

    `least` is the cosine that an edited copy must reach.
    """
    first, second = np.split(np.arange(len(details)), [count])
    own, others = _views(details[first]), _views(details[second])
    edited = _edits_among(details, hashes, *_nearest(own, others[:1], first, second), least)
    copy, original, is_mirrored = _nearest(own[:1], others, first, second)
    originals = _edits_among(details, hashes, original, copy, is_mirrored, least)
    # Among look-alikes, only the whole of the finer hash tells which is the same picture.
    whole = _unit(details.reshape(1, len(details), -1))
    nearest = np.column_stack(_nearest(whole[:, first], whole[:, second], first, second, least=0)[:2])
    alike = nearest[are_alike(hashes[nearest[:, 0]], hashes[nearest[:, 1]])]
    return np.unique(np.concatenate([edited, originals[:, ::-1], alike]), axis=0)


def _edits_among(
    details: np.ndarray,
    hashes: np.ndarray,
    original: np.ndarray,
    copy: np.ndarray,
    is_mirrored: np.ndarray,
    least: float,
) -> np.ndarray:
    """The pairs of those candidates that a close look confirms."""
    gaps = hashes[original, PATTERN:].astype(np.int16) - hashes[copy, PATTERN:]
    near = (np.abs(gaps) <= EDITED_COLOUR_AND_SHAPE).all(axis=1)
    pairs = np.column_stack([original, copy])[near]
    if not len(pairs):
        return pairs
    originals = _waves(details[pairs[:, 0]])
    originals[is_mirrored[near]] *= _MIRRORING
    return pairs[_best_crops(originals, details[pairs[:, 1]]) >= least]


def _candidates(
    details: np.ndarray, rows: np.ndarray, wanted: np.ndarray
) -> Iterator[tuple[np.ndarray, ...]]:
    """Originals, their likely copies, and which of those would be mirrored."""
    for start in range(0, len(rows), BLOCK):
        block, window = rows[start : start + BLOCK], rows[max(0, start - WINDOW) : start + BLOCK + WINDOW]
        if not len(block := block[wanted[block]]):
            continue
        own, others, is_mirrored = _nearest(_views(details[block]), _views(details[window], 1), block, window)
        yield own, others, is_mirrored
        # A wanted image may also be the crop of one that is not.
        if len(old := window[~wanted[window]]):
            own, others, is_mirrored = _nearest(_views(details[block], 1), _views(details[old]), block, old)
            yield others, own, is_mirrored


def _views(details: np.ndarray, count: int = len(_ROUGH_VIEWS)) -> np.ndarray:
    """Views x images x low frequencies. The first view is the picture as it is, and the later half are mirrored."""
    return _unit(_waves(details).reshape(len(details), -1) @ _ROUGH_VIEWS[:count].transpose(0, 2, 1))


def _nearest(
    own: np.ndarray,
    others: np.ndarray,
    own_rows: np.ndarray,
    other_rows: np.ndarray,
    least: float = CANDIDATE,
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """One side has every view, and the other only the first."""
    by_view = own @ others.transpose(0, 2, 1)
    best = by_view.max(axis=0)
    best[own_rows[:, None] == other_rows] = -1
    count = min(CANDIDATES, len(other_rows))
    nearest = np.argpartition(-best, count - 1, axis=1)[:, :count]
    first, place = np.nonzero(np.take_along_axis(best, nearest, axis=1) >= least)
    second = nearest[first, place]
    return own_rows[first], other_rows[second], by_view[:, first, second].argmax(axis=0) >= len(_ROUGH_CROPS)


def _best_crops(originals: np.ndarray, copies: np.ndarray) -> np.ndarray:
    """Each copy's cosine with the crop of its original that fits it best, sought along each side in turn."""
    weights, count = _FREQUENCIES[:COMPARED, :COMPARED], len(copies)
    copies, chosen = copies[:, :COMPARED, :COMPARED], np.full(count, len(_CROPPINGS) // 2)
    for _ in range(3):
        crops = _CROPPINGS.reshape(-1, KEPT) @ (originals @ _CROPPINGS[chosen].transpose(0, 2, 1))
        crops = (crops.reshape(count, -1, COMPARED, COMPARED) * weights).reshape(count, len(_CROPPINGS), -1)
        cosines = (crops @ _unit(copies.reshape(count, -1))[:, :, None])[:, :, 0] / _lengths(crops)
        originals, copies = originals.transpose(0, 2, 1), copies.transpose(0, 2, 1)
        chosen = cosines.argmax(axis=1)
    return cosines.max(axis=1)


def _waves(details: np.ndarray) -> np.ndarray:
    return details / np.maximum(1, _FREQUENCIES)


def _unit(vectors: np.ndarray) -> np.ndarray:
    vectors = vectors.astype(np.float32, copy=False)
    return vectors / _lengths(vectors)[..., None]


def _lengths(vectors: np.ndarray) -> np.ndarray:
    return np.maximum(1e-6, np.sqrt(np.einsum("...i,...i->...", vectors, vectors)))
