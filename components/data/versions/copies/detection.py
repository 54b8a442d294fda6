"""Tells copies of one picture from images that merely look alike, as those of a fixed camera do."""

from typing import NamedTuple

import numpy as np

from components.data import columns
from components.data.versions.copies.details import KEPT, are_same_picture, edited_pairs
from components.data.versions.copies.likeness import alike_pairs
from components.data.versions.state import State
from trainer.data.groups import components

SMALLEST_CROWD = 17
# Simple drawings match each other under some crop, and would chain up.
MOST_EDITS = 12


class Copies(NamedTuple):
    """Rows are those of the state's likenesses, so they include images that have gone."""

    group: np.ndarray  # for each row, the first row among its copies
    picture: np.ndarray  # likewise, among those that were only saved again or resized
    pairs: np.ndarray  # of rows in one group
    look_alikes: np.ndarray  # pairs that are alike and in no one group, the closest first
    edited: np.ndarray  # the pairs of mirrored or cropped images, by their ids, for the next state


def find_copies(records: np.ndarray, state: State) -> Copies:
    """`records` are the images of the next version. Edits are sought only of those that are new or relabelled."""
    ids, likenesses = state.likenesses["key"], state.likenesses["likeness"]
    rows = columns.positions(ids, records["image_id"])
    records, rows = records[rows >= 0], rows[rows >= 0]
    labels = np.full(len(ids), -1)
    labels[rows] = records["label"]
    details, places = np.zeros((len(ids), KEPT, KEPT), np.int8), columns.positions(ids, state.details["key"])
    details[places[places >= 0]] = state.details["detail"][places >= 0]

    searched = state.records if state.header.has_edited_copies else state.records[:0]
    is_new = (
        columns.look_up(searched["image_id"], searched["label"].astype(np.int64), records["image_id"], -1)
        != labels[rows]
    )
    found = rows[edited_pairs(details[rows], likenesses[rows], labels[rows], is_new)]
    known = columns.positions(ids, state.edited_copies.ravel()).reshape(-1, 2)
    edited = np.unique(np.concatenate([known[(known >= 0).all(axis=1)], np.sort(found, axis=1)]), axis=0)

    alike = alike_pairs(likenesses)
    in_crowd = _in_crowds(components(len(ids), alike), labels)[alike[:, 0]]
    is_same = are_same_picture(details, alike)
    is_same &= ~_in_crowds(components(len(ids), alike[is_same]), labels)[alike[:, 0]]
    is_copy = is_same | ~in_crowd
    plain = components(len(ids), alike[is_copy])
    chained = components(len(ids), plain[edited])
    pictures_in = np.bincount(chained[np.unique(plain)], minlength=len(ids))
    pairs = np.concatenate([alike[is_copy], edited[pictures_in[chained[plain[edited[:, 0]]]] <= MOST_EDITS]])
    return Copies(
        components(len(ids), pairs), components(len(ids), alike[is_same]), pairs, alike[~is_copy], ids[edited]
    )


def _in_crowds(group: np.ndarray, labels: np.ndarray) -> np.ndarray:
    """For each row: whether its group is large, and holds most of a class or images of several classes.

    Either way, what tells its images' classes is too slight for the hash. A gone image has the label -1.
    """
    rows = np.flatnonzero(labels >= 0)
    sizes = np.bincount(group[rows], minlength=len(group))
    rows = rows[sizes[group[rows]] >= SMALLEST_CROWD]
    cells, counts = np.unique(np.column_stack([group[rows], labels[rows]]), axis=0, return_counts=True)
    commonest, is_crowd = np.zeros(len(group), np.int64), np.zeros(len(group), bool)
    np.maximum.at(commonest, cells[:, 0], counts)
    is_crowd[cells[2 * counts > np.bincount(labels[labels >= 0])[cells[:, 1]], 0]] = True
    # One image of another class may be a wrong label.
    return (is_crowd | ((commonest > 0) & (sizes - commonest > 1)))[group]
