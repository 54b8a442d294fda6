"""Keeps a new image in one split with the images that look the same, so that no model is tested on a copy."""

import numpy as np

from components.data import columns
from components.data.sources.rows import ANY_SPLIT, NO_SPLIT
from components.data.versions.copies.detection import Copies
from components.data.versions.copies.groups import Groups
from components.data.versions.splits import as_bits


def joined(
    image_ids: np.ndarray,
    units: np.ndarray,
    allowed: np.ndarray,
    earlier: np.ndarray,
    likenesses: np.ndarray,
    history: np.ndarray,
    copies: Copies,
) -> tuple[np.ndarray, np.ndarray]:
    """Each image's unit and earlier split, for `splits.assign`. The user's splits and earlier ones always stand."""
    keys, unit_of = np.unique(units, return_inverse=True)
    # Images that have gone count too, each as a unit of its own, since a model may have learnt from them.
    places = columns.positions(image_ids, likenesses["key"])
    gone = columns.look_up(history["key"], history["split"], likenesses["key"][places < 0], NO_SPLIT)
    owner = unit_of[places]
    owner[places < 0] = len(keys) + np.arange(len(gone))
    past, may = (
        np.r_[np.zeros(len(keys), np.uint8), as_bits(gone)],
        np.full(len(keys) + len(gone), ANY_SPLIT, np.uint8),
    )
    np.bitwise_or.at(past, unit_of, as_bits(earlier))
    np.bitwise_and.at(may, unit_of, allowed)
    is_new = past == 0
    may = np.where(past & may, past & may, may)

    groups = Groups()
    # Look-alikes are joined too, the closest first, but only into small groups.
    for pairs, bounded in ((copies.pairs, False), (copies.look_alikes, True)):
        for first, second in owner[pairs[(is_new[owner] & (places >= 0))[pairs].any(axis=1)]].tolist():
            first, second = groups.root(first), groups.root(second)
            if (shared := may[first] & may[second]) and groups.join(first, second, bounded):
                may[min(first, second)], past[min(first, second)] = shared, past[first] | past[second]

    leader, inherited = np.arange(len(keys)), np.full(len(keys), NO_SPLIT, np.uint8)
    for members in groups.members():
        new = [member for member in members if member < len(keys) and is_new[member]]
        if past[members[0]]:
            bits = int(may[members[0]])
            inherited[new] = (bits & -bits).bit_length() - 1
        elif new:
            leader[new] = new[0]
    return keys[leader][unit_of], np.where(inherited[unit_of] == NO_SPLIT, earlier, inherited[unit_of])
