"""Keeps unlabelled images and held-out ones apart, with their copies, whichever of the two came first.

The unlabelled images have a state of their own, whose `history` is every image that a training was ever given.
"""

import functools
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from components.datasets.detail_hash import DETAIL, EDITED, are_same_picture, copies_between
from components.datasets.duplicates import in_crowds
from components.datasets.engine import Engine, table_of
from components.datasets.perceptual_hash import PATTERN, PERCEPTUAL_HASH, SAME_COLOUR_AND_SHAPE
from components.datasets.state import State
from components.sources.rows import TRAIN
from trainer import storage
from trainer.data.dataset import SPLITS, Dataset
from trainer.data.groups import components
from trainer.data.sampling import index_blocks
from trainer.errors import InputError
from trainer.host import machine
from trainer.host.parallel import bounded_map

FOLDER = "unlabelled"  # under datasets/
# All pairs of two sets are compared up to this many. Beyond it, an image meets those nearest to it in brightness.
MOST_PAIRS = 1_000_000_000
BLOCK, WINDOW, MOST_THREADS = 256, 1024, 4
# Below EDITED, since it is better to lose a few unlabelled images than to train on a test image's crop.
MAYBE_EDITED = 0.93
CROWD_SAMPLE = 20_000  # labelled images, which show whether a picture is a common one
_BRIGHTNESS = sum(SAME_COLOUR_AND_SHAPE[:3])  # the most by which copies differ
_HASHED = np.dtype([("image_id", "<u8"), PERCEPTUAL_HASH.descr[1], DETAIL.descr[1]])
_PAIR = np.dtype([("one", "<u8"), ("other", "<u8"), ("is_same", "?")])  # not mirrored, cropped or only alike


class _Images(NamedTuple):
    """Some images of an engine."""

    rows: str  # what follows FROM in a query with the column `image_id`
    prefix: str = ""  # of the tables `likenesses` and `details` that hold their hashes

    def batches(self, engine: Engine) -> Iterator[np.ndarray]:
        return engine.batches(
            f"""SELECT image_id, likeness, detail FROM (SELECT image_id FROM {self.rows})
            JOIN {self.prefix}likenesses ON {self.prefix}likenesses.key = image_id
            JOIN {self.prefix}details ON {self.prefix}details.key = image_id ORDER BY image_id""",
            _HASHED,
        )


def find_unusable(engine: Engine, dataset: Dataset) -> None:
    """Of the unlabelled images in `readable`, makes `repeats_of_train` and `held_out_copies`.

    A held-out image that has been removed still counts, since it keeps its split if it comes back.
    """
    datasets = storage.parent(dataset.location)
    state = State.read(datasets)[0]
    for name in ("history", "records", "likenesses", "details"):
        state.load(name, f"labelled_{name}", engine, datasets)
    engine.make("labelled", "SELECT image_id, label, split FROM labelled_records LIMIT 0")
    for split, name in enumerate(SPLITS):
        for rows in index_blocks(dataset, name):
            splits = np.full(len(rows), split, np.uint8)
            engine.add("labelled", table_of(image_id=rows["image_id"], label=rows["label"], split=splits))
    if engine.count("labelled ANTI JOIN labelled_details ON key = image_id"):
        raise InputError(
            f"{datasets} lacks the hashes that tell the copies of {dataset.location}'s images, so unlabelled cannot "
            "be used with it. Prepare the data again, and pass the dataset that this prints."
        )
    engine.make(
        "held_out",
        f"""SELECT image_id FROM labelled WHERE split != {TRAIN}
        UNION SELECT key FROM labelled_history WHERE split != {TRAIN}""",
    )
    engine.make(
        "repeats_of_train",
        "FROM readable SEMI JOIN labelled USING (image_id) ANTI JOIN held_out USING (image_id)",
    )
    others = "readable ANTI JOIN repeats_of_train USING (image_id) ANTI JOIN held_out USING (image_id)"
    pairs = _resembling(engine, _Images(others), _Images("held_out", "labelled_"), MAYBE_EDITED)
    # To lose an unlabelled image costs little, so the same picture is left out however common it is.
    in_crowd, _ = _in_crowds(engine, pairs["other"], "labelled", "labelled_")
    engine.put("copies", table_of(image_id=pairs["one"][pairs["is_same"] | ~in_crowd]))
    engine.make("held_out_copies", "FROM readable WHERE image_id IN (FROM copies UNION ALL FROM held_out)")


def send_learnt_to_train(engine: Engine, datasets: str) -> np.ndarray:
    """Enters in `history`, as training images, the new ones in `kept` that a model may have seen without a label.

    Returns the pairs of such a copy and the unlabelled image that it is a copy of.
    """
    folder = storage.join(datasets, FOLDER)
    state = State.read(folder)[0]
    if not (len(state.history) or "history" in state.header.tables):
        return np.empty(0, _PAIR)
    for name in ("history", "likenesses", "details"):
        state.load(name, f"unlabelled_{name}", engine, folder)
    engine.make("learnt", "SELECT key AS image_id FROM unlabelled_history")
    pairs = send_copies_to_train(engine, "unlabelled_")
    engine.drop("unlabelled_history", "unlabelled_likenesses", "unlabelled_details")
    return pairs


def send_copies_to_train(engine: Engine, prefix: str) -> np.ndarray:
    """As `send_learnt_to_train`, for the images in `learnt`, whose hashes are in tables with this prefix."""
    engine.make("fresh", "SELECT image_id FROM kept ANTI JOIN history ON key = image_id")
    pairs = _resembling(engine, _Images("fresh"), _Images("learnt", prefix))
    pairs = _true_copies(engine, pairs, "one", "kept")
    engine.put("copies", table_of(image_id=pairs["one"]))
    engine.run(
        f"INSERT INTO history SELECT image_id, {TRAIN} FROM fresh WHERE image_id IN (FROM copies UNION ALL FROM learnt)"
    )
    engine.drop("learnt", "fresh")
    return pairs


def held_out_pairs(engine: Engine, table: str, prefix: str) -> np.ndarray:
    """Pairs of an image in `table`, whose hashes have this prefix, and one in `held_out` that it is a copy of."""
    pairs = _resembling(engine, _Images(table, prefix), _Images("held_out"))
    return _true_copies(engine, pairs, "other", "selected")


def _true_copies(engine: Engine, pairs: np.ndarray, side: str, labelled: str) -> np.ndarray:
    """Without the pairs that are only alike because this `side` is one of a crowd in the table `labelled`."""
    in_crowd, in_crowd_of_same = _in_crowds(engine, pairs[side], labelled, "")
    return pairs[~in_crowd | (pairs["is_same"] & ~in_crowd_of_same)]


def link_learnt(engine: Engine, pairs: np.ndarray, but: str = "SELECT key FROM history") -> None:
    """Enters each unlabelled image in `edits` as a version of its labelled copy, a held-out one if there is one.

    The user's own splits may hold that copy out. The gate then knows that a model which lists the other has seen it.
    The images of the query `but` are labelled ones, and stay as they are.
    """
    if len(pairs):
        engine.put("copies", pairs)
        engine.run(f"""
            INSERT INTO edits SELECT other, arg_max(coalesce(earlier.image_id, one), (split, one))
            FROM copies JOIN selected ON selected.image_id = one LEFT JOIN edits earlier ON earlier.key = one
            WHERE other NOT IN ({but} UNION ALL SELECT key FROM edits) GROUP BY other""")


def _in_crowds(
    engine: Engine, image_ids: np.ndarray, labelled: str, prefix: str
) -> tuple[np.ndarray, np.ndarray]:
    """Whether each of these images looks like a crowd of `labelled` ones, as from a fixed camera, and is no copy of them.

    The second mask says the same of a crowd that even the finer hash takes for one picture.
    """
    if not len(image_ids):
        return np.empty(0, bool), np.empty(0, bool)
    engine.put("suspects", table_of(image_id=np.unique(image_ids)))
    engine.make("sampled", f"SELECT image_id, label FROM {labelled} ORDER BY image_id LIMIT {CROWD_SAMPLE}")
    sampled = engine.rows("FROM sampled")
    kin = _resembling(engine, _Images("sampled", prefix), _Images("suspects", prefix))
    ids = np.union1d(sampled["image_id"], image_ids)
    labels = np.full(len(ids), -1)
    labels[np.searchsorted(ids, sampled["image_id"])] = sampled["label"]
    links = np.searchsorted(ids, np.column_stack([kin["one"], kin["other"]]))
    sizes, places = np.bincount(sampled["label"]), np.searchsorted(ids, image_ids)
    alike, same = (
        in_crowds(components(len(ids), some), labels, sizes) for some in (links, links[kin["is_same"]])
    )
    return alike[places], same[places]


def _resembling(engine: Engine, first: _Images, second: _Images, least: float = EDITED) -> np.ndarray:
    """Pairs of an image of the `first` and one of the `second`, of which either may be a copy of the other."""
    found = [np.empty(0, _PAIR)]
    for some in first.batches(engine):
        for others in second.batches(engine):
            blocks = _blocks(some, others)
            found += bounded_map(
                functools.partial(_compare, least), blocks, min(MOST_THREADS, machine.thread_count())
            )
    return np.concatenate(found)


def _blocks(first: np.ndarray, second: np.ndarray) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """Pieces of the two sets that are near enough in brightness to be compared. Blank pictures are in none."""

    def by_brightness(rows: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        rows = rows[rows["detail"].any(axis=(1, 2))]
        levels = rows["likeness"][:, PATTERN : PATTERN + 3].sum(axis=1)
        return rows[order := np.argsort(levels, kind="stable")], levels[order]

    (first, own_levels), (second, levels) = by_brightness(first), by_brightness(second)
    reach = max(WINDOW, MOST_PAIRS // max(1, len(first)) // 2)
    for start in range(0, len(first), BLOCK):
        darkest, brightest = own_levels[start : start + BLOCK][[0, -1]]
        lowest, low, high, highest = np.searchsorted(
            levels, [darkest - _BRIGHTNESS, darkest, brightest + 1, brightest + 1 + _BRIGHTNESS]
        )
        near = second[max(lowest, low - reach) : min(highest, high + reach)]
        for at in range(0, len(near), WINDOW):
            yield first[start : start + BLOCK], near[at : at + WINDOW]


def _compare(least: float, sides: tuple[np.ndarray, np.ndarray]) -> np.ndarray:
    rows = np.concatenate(sides)
    pairs = copies_between(rows["detail"], rows["likeness"], len(sides[0]), least)
    one, other = rows["image_id"][pairs].T
    return table_of(one=one, other=other, is_same=are_same_picture(rows["detail"], pairs))[one != other]
