"""Adds the images of `new_labels` to a selection's train split, unless that would leak.

They and their hashes are set aside while the data's images get their splits, so they have no say in those.
"""

from typing import NamedTuple

import numpy as np

from components.datasets import unlabelled_copies
from components.datasets.engine import Engine
from components.datasets.listing import Listing
from components.sources.rows import TRAIN, Reject, located

_HASHES = ("likenesses", "details")
# For each table of images that are left out, the reason for one file.
_REASONS = {
    "overruled": "new label not used: the data has this image under another label",
    "held_out_copies": "new label not used: a copy of a validation or test image",
    "held_out_mates": "new label not used: in the group of a validation or test image",
}


class Joined(NamedTuple):
    """What became of the new labels."""

    images: int = 0  # those that joined the train split
    classes: tuple[str, ...] = ()  # those that only these images have
    left_out: tuple[Reject, ...] = ()

    @property
    def summary(self) -> str:
        return f" {self.images:,} training image(s) come from new labels." if self.images else ""

    def warnings(self, file: str) -> list[str]:
        counts = {reason: sum(one.reason == reason for one in self.left_out) for reason in _REASONS.values()}
        said = [f"{count:,} ({reason.partition(': ')[2]})" for reason, count in counts.items() if count]
        return [f"New labels that are left out: {'; '.join(said)}. See {file}."] if said else []


class TrainOnly:
    """Call the methods in their order. Without new labels, each does nothing."""

    def __init__(self, engine: Engine, listing: Listing) -> None:
        """Takes out of `identified` the new rows whose image the data has too."""
        self._engine, self._base, self._is_used = engine, listing.base, bool(listing.header.new_labels)
        if not self._is_used:
            return
        self._is_new = f'"row" >= {engine.count("listed") - listing.header.new_labels}'
        engine.make(
            "repeated",
            f"""SELECT new."row", bool_or(new.label = own.label) AS agrees
            FROM (FROM identified WHERE {self._is_new} AND image_id > 0) new
            JOIN (FROM identified WHERE NOT {self._is_new}) own USING (image_id) GROUP BY ALL""",
        )
        engine.make("overruled", 'SELECT "row" FROM repeated WHERE NOT agrees')
        engine.make("identified", 'FROM identified ANTI JOIN repeated USING ("row")')

    def set_aside(self) -> None:
        """Moves the new rows from `identified` to `added`. One that was held out before keeps its hashes in place."""
        if not self._is_used:
            return
        engine = self._engine
        engine.make("added", f"FROM identified WHERE {self._is_new} AND image_id > 0")
        engine.make("identified", f"FROM identified WHERE NOT {self._is_new}")
        engine.make(
            "aside",
            f"SELECT image_id FROM added ANTI JOIN history ON history.key = image_id AND split != {TRAIN}",
        )
        for table in _HASHES:
            engine.make(f"added_{table}", f"FROM {table} SEMI JOIN aside ON key = image_id")
            engine.make(table, f"FROM {table} ANTI JOIN aside ON key = image_id")

    def send_copies_to_train(self) -> None:
        """A new image of the data is a training image if it is a copy of one that came from new labels earlier."""
        if self._is_used:
            self._engine.make("learnt", "FROM aside SEMI JOIN history ON key = image_id")
            self._copies = unlabelled_copies.send_copies_to_train(self._engine, "added_")

    def leave_out_leaks(self) -> np.ndarray:
        """Needs `selected`. Returns the distinct labels that are left in `added`."""
        if not self._is_used:
            return np.empty(0, np.uint32)
        engine = self._engine
        engine.make(
            "splits_now",
            """SELECT image_id AS key, split FROM selected UNION ALL
            SELECT DISTINCT "group", split FROM selected WHERE "group" > 0""",
        )
        # These are groups too. What has been removed counts, since it keeps its split if it comes back.
        engine.make(
            "held_out",
            f"""SELECT key AS image_id FROM (FROM splits_now UNION ALL FROM history ANTI JOIN splits_now USING (key))
            WHERE split != {TRAIN}""",
        )
        engine.put("pairs", unlabelled_copies.held_out_pairs(engine, "aside", "added_"))
        engine.make(
            "added",
            """SELECT added.* REPLACE (coalesce(root, "group") AS "group")
            FROM added LEFT JOIN roots ON member = "group" """,
        )
        engine.make(
            "held_out_copies",
            'SELECT "row" FROM added WHERE image_id IN (SELECT one FROM pairs UNION ALL FROM held_out)',
        )
        engine.make("added", 'FROM added ANTI JOIN held_out_copies USING ("row")')
        engine.make("held_out_mates", 'SELECT "row" FROM added WHERE "group" IN (FROM held_out)')
        engine.make("added", 'FROM added ANTI JOIN held_out_mates USING ("row")')
        engine.drop("splits_now", "held_out")
        return engine.column("SELECT DISTINCT label FROM added ORDER BY ALL")

    def join(self, classes: list[str]) -> Joined:
        """Adds the rest to `selected`. The table `labels` has their class ids, and only they have these `classes`."""
        if not self._is_used:
            return Joined()
        engine = self._engine
        engine.run(f"""
            INSERT INTO selected BY NAME
            SELECT image_id, "row", name, stem, labels.label, "group", {TRAIN} AS split
            FROM added JOIN labels ON labels.listed = added.label""")
        for table in _HASHES:
            engine.run(f"INSERT INTO {table} FROM added_{table}")
        unlabelled_copies.link_learnt(engine, self._copies, "SELECT image_id FROM selected")
        left_out = [
            Reject(located(self._base, path), reason, unreadable=False)
            for table, reason in _REASONS.items()
            for path in engine.column(f'SELECT path FROM listed SEMI JOIN {table} USING ("row")').tolist()
        ]
        return Joined(engine.count("added"), tuple(classes), tuple(left_out))
