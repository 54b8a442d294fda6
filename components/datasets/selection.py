"""Which images a version holds, under which class id and in which split.

It works on an engine's tables, so only the images that have a copy or a correction come into memory together.
"""

import hashlib
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from components.datasets import history, splits, unlabelled_copies
from components.datasets.catalogue import listing_of
from components.datasets.corrections import Corrections, id_number
from components.datasets.duplicates import Copies, Groups, find_copies, join_units
from components.datasets.engine import Engine, table_of, whole_runs
from components.datasets.listing import Listing
from components.datasets.state import RECORD, State, StateHeader
from components.datasets.train_only import Joined, TrainOnly
from components.sources.path_groups import are_inferred
from components.sources.rows import NO_SPLIT, TEST, TRAIN, VALIDATION, Reject, located
from trainer.errors import InputError, remedy
from trainer.settings import Settings, digest
from trainer.storage import columns
from trainer.tasks.label_sets import LabelSets, Targets
from trainer.tasks.task import sets_named, task_named


@dataclass(frozen=True, eq=False)
class Selection:
    """The images are the engine's table `selected`, with their `row`, `name`, `label`, `group` and `split`."""

    engine: Engine
    classes: list[str]
    label_sets: list[str]  # as in a manifest
    members: LabelSets  # the class ids for each value of an image's `label`
    copies: Copies
    conflicts: list[Reject]
    dropped: list[Reject]  # by corrections
    warnings: list[str]
    across_splits: int  # images that the user had put in more than one split
    new_labels: Joined

    @property
    def count(self) -> int:
        return self.engine.count("selected")

    @property
    def duplicate_count(self) -> int:
        return self.engine.number("SELECT sum(files - 1) FROM of_copies WHERE agreed")

    def fingerprint(self, conversion: str) -> str:
        checksum = hashlib.sha256()
        for rows in self.engine.batches(
            "SELECT image_id, label, name, split FROM selected ORDER BY image_id"
        ):
            records = np.zeros(len(rows), RECORD)
            for field in rows.dtype.names or ():
                records[field] = rows[field]
            checksum.update(records.tobytes())
        return digest(conversion, self.classes + self.label_sets, checksum.hexdigest())

    def label_counts(self) -> np.ndarray:
        """Each split's images with each value of `label`."""
        counts = np.zeros((3, len(self.members)), np.int64)
        rows = self.engine.rows("SELECT split, label, count(*) AS images FROM selected GROUP BY ALL")
        counts[rows["split"], rows["label"]] = rows["images"]
        return counts

    def class_counts(self) -> np.ndarray:
        """Each class's images in each split."""
        return np.column_stack([self.members.counts(len(self.classes), each) for each in self.label_counts()])

    def look_alikes(self) -> int:
        """The images in no group of the user's that the hash cannot tell from many others."""
        self.engine.put("look_alikes", table_of(image_id=self.copies.ids[np.unique(self.copies.look_alikes)]))
        return self.engine.count('selected SEMI JOIN look_alikes USING (image_id) WHERE "group" = 0')

    def duplicates(self, base: str) -> Iterator[tuple[str, str]]:
        """The location of each file that repeats another, with that of the one that was kept."""
        query = """
            SELECT copy.path AS copy, kept.path AS kept FROM copied JOIN of_copies USING (image_id)
            JOIN listed copy ON copy."row" = copied."row" JOIN listed kept ON kept."row" = of_copies."row"
            WHERE agreed AND copied."row" != of_copies."row" ORDER BY ALL"""
        for rows in self.engine.batches(query):
            yield from ((located(base, copy), located(base, kept)) for copy, kept in rows.tolist())


def select(
    engine: Engine,
    listing: Listing,
    corrections: Corrections,
    last: State,
    datasets: str,
    settings: Settings,
) -> Selection:
    """Chooses from the engine's `identified` rows, and brings the tables of `history` up to date."""
    splits.add_macros(engine)
    history.load(engine, last, datasets)
    whole, added = listing, TrainOnly(engine, listing)
    listing, dropped, warnings = _correct(engine, listing, corrections)
    added.set_aside()
    listing = _gather_copies(engine, listing)
    conflicts = _conflicts(engine, listing)

    used = engine.rows("SELECT label, count(*) AS images FROM kept GROUP BY ALL")
    listing.refuse_few_classes(used["label"], conflicts)
    # Classes and numbers have nothing in common, so no id is kept when one gives way to the other.
    known = (
        last.header if task_named(last.header.task).is_numeric == listing.task.is_numeric else StateHeader()
    )
    classes, label_sets, members, class_ids = _numbered(
        listing, used["label"], known.classes, known.label_sets
    )
    strata = listing.task.strata(Targets(classes, members, class_ids, label_sets or classes), used["images"])
    engine.put("labels", table_of(listed=used["label"], label=class_ids, stratum=strata.astype(np.uint32)))

    history.find_replaced(engine)
    learnt = unlabelled_copies.send_learnt_to_train(engine, datasets)
    added.send_copies_to_train()
    _make_images(engine)
    is_inferred = are_inferred(
        engine.column(
            'SELECT unnest([min("group"), max("group")]) FROM images WHERE "group" > 0 HAVING count(*) > 0'
        )
    )
    if is_inferred:
        splits.divide_torn_units(engine)
        splits.redraw_late_groups(engine)
    copies = find_copies(engine, last.edited_copies, last.header.has_edited_copies)
    join_units(engine, copies)
    _assign(engine, whole, members, len(classes), settings)
    _refuse_empty_splits(engine, listing, settings, is_inferred)
    engine.drop("images")

    labels = added.leave_out_leaks()
    classes, label_sets, members, class_ids = _numbered(listing, labels, classes, label_sets)
    engine.put("labels", table_of(listed=labels, label=class_ids))
    of_data = set(listing.classes_among(used["label"]))
    joined = added.join([name for name in listing.classes_among(labels) if name not in of_data])
    history.update(engine)
    unlabelled_copies.link_learnt(engine, learnt)
    across_splits = engine.count("of_copies WHERE agreed AND every = 0")
    return Selection(
        engine, classes, label_sets, members, copies, conflicts, dropped, warnings, across_splits, joined
    )


def _correct(
    engine: Engine, listing: Listing, corrections: Corrections
) -> tuple[Listing, list[Reject], list[str]]:
    """Changes `identified`. The listing that it returns may have new sets of labels."""
    if not corrections.decisions:
        return listing, [], []
    decided = np.array([id_number(decision.image_id) for decision in corrections.decisions], np.uint64)
    engine.put("decided", table_of(image_id=decided))
    rows = _with_paths(engine, "identified SEMI JOIN decided USING (image_id)")
    corrected = corrections.apply(listing_of(listing, rows), rows["image_id"].copy())
    changes = table_of(row=rows["row"], label=corrected.listing.rows["label"], image_id=corrected.image_ids)
    _change(engine, "identified", changes)
    return corrected.listing, corrected.dropped, corrected.warnings


def _gather_copies(engine: Engine, listing: Listing) -> Listing:
    """Makes `copied`, the rows that share their image, `of_copies`, and `kept`, with one row for each image.

    Of copies, the one that the last version kept stays. Failing that, one in a held-out split lends its name.
    """
    engine.make(
        "copied",
        """FROM identified WHERE image_id IN (
            SELECT image_id FROM identified WHERE image_id > 0 GROUP BY ALL HAVING count(*) > 1)""",
    )
    if len(rows := _with_paths(engine, _DISAGREEING)):
        listing = listing_of(listing, rows).with_copies_merged(rows["image_id"])
        _change(
            engine,
            "copied",
            table_of(row=rows["row"], label=listing.rows["label"], image_id=rows["image_id"]),
        )
    engine.make(
        "of_copies",
        """SELECT image_id, count(*) AS files, min(copied.label) = max(copied.label) AS agreed, max("group") AS "group",
            arg_min("row", (copied.name IS DISTINCT FROM last.name, -given(allowed), path_length, copied.name, "row"))
                AS "row",
            bit_and(allowed) AS every, bit_or(allowed) AS either, bit_or(given(allowed)) AS given
        FROM copied LEFT JOIN last_records last USING (image_id) GROUP BY image_id""",
    )
    _join_groups(engine)
    engine.make(
        "kept",
        """SELECT images.* REPLACE (coalesce(root, "group") AS "group") FROM (
            SELECT image_id, "row", name, stem, label, "group", allowed AS every, allowed AS either, 0 AS given
            FROM identified ANTI JOIN of_copies USING (image_id) WHERE image_id > 0
            UNION ALL
            SELECT copied.image_id, "row", name, stem, label, of_copies."group", every, either, given
            FROM of_copies JOIN copied USING ("row") WHERE agreed
        ) images LEFT JOIN roots ON member = "group" """,
    )
    engine.drop("identified")
    return listing


_DISAGREEING = (
    "copied WHERE image_id IN (SELECT image_id FROM copied GROUP BY ALL HAVING min(label) != max(label))"
)


def _with_paths(engine: Engine, rows: str) -> np.ndarray:
    return engine.rows(
        f'SELECT one.*, size, path FROM (FROM {rows}) one JOIN listed USING ("row") ORDER BY "row"'
    )


def _change(engine: Engine, table: str, changes: np.ndarray) -> None:
    engine.put("changes", changes)
    engine.make(
        table,
        f"""SELECT old.* REPLACE (
            coalesce(new.label, old.label) AS label, coalesce(new.image_id, old.image_id) AS image_id
        )
        FROM {table} old LEFT JOIN changes new ON new."row" = old."row" """,
    )


def _conflicts(engine: Engine, listing: Listing) -> list[Reject]:
    rows, conflicts = _with_paths(engine, _DISAGREEING), set()
    rows = rows[np.argsort(rows["image_id"])]
    for files in np.split(rows, columns.run_starts(rows["image_id"]))[1:]:
        names = [f"'{listing.header.classes[label]}'" for label in np.unique(files["label"])]
        reason = f"conflicting labels: the same image is labelled {' and '.join(names[:5])}"
        conflicts |= {Reject(located(listing.base, path), reason, unreadable=False) for path in files["path"]}
    return sorted(conflicts)


def _numbered(
    listing: Listing, labels: np.ndarray, classes: list[str], label_sets: list[str]
) -> tuple[list[str], list[str], LabelSets, np.ndarray]:
    """A selection's `classes`, `label_sets` and `members` with these listed labels too, and each label's stored value.

    A name keeps its place, so that shards can stay.
    """
    names = [listing.header.classes[label] for label in labels]
    classes = list(dict.fromkeys([*classes, *listing.classes_among(labels)]))
    ordered = sorted(names, key=float if listing.task.is_numeric else str)
    label_sets = list(dict.fromkeys([*label_sets, *ordered])) if listing.header.labels else []
    ids = {name: index for index, name in enumerate(label_sets or classes)}
    members = sets_named(listing.task, label_sets or classes, classes)
    return classes, label_sets, members, np.array([ids[name] for name in names], np.uint32)


def _join_groups(engine: Engine) -> None:
    """Makes `roots`, which gives the groups that share an image one id."""
    links = engine.rows("""
        SELECT DISTINCT copied."group" AS one, of_copies."group" AS other FROM copied JOIN of_copies USING (image_id)
        WHERE one NOT IN (0, other)""")
    linked = Groups(largest=2 * len(links))
    for one, other in links.tolist():
        linked.join(one, other)
    pairs = [(member, members[0]) for members in linked.members() for member in members]
    engine.put("roots", np.array(pairs, [("member", "<u8"), ("root", "<u8")]))


def _make_images(engine: Engine) -> None:
    """Makes `images`, with each one's class id, its `earlier` split, those `allowed`, and the `unit` that it moves in.

    An image that the user put in several splits stays in its earlier one, or else takes the most held-out of them.
    """
    engine.make(
        "images",
        f"""SELECT kept.image_id, "row", name, stem, labels.label, stratum, "group",
            coalesce(own.split, replaced.split, of_group.split, {NO_SPLIT})::UTINYINT AS earlier,
            CASE WHEN every > 0 THEN every WHEN as_bit(earlier) & either > 0 THEN as_bit(earlier)
                WHEN given & {1 << TEST} > 0 THEN {1 << TEST} ELSE {1 << VALIDATION} END::UTINYINT AS allowed,
            if("group" > 0, "group", kept.image_id) AS unit
        FROM kept JOIN labels ON labels.listed = kept.label
        LEFT JOIN history own ON own.key = kept.image_id LEFT JOIN replaced ON replaced.image_id = kept.image_id
        LEFT JOIN (FROM history WHERE key IN (SELECT "group" FROM kept)) of_group ON of_group.key = "group" """,
    )
    engine.drop("kept")


def _assign(
    engine: Engine, listing: Listing, members: LabelSets, class_count: int, settings: Settings
) -> None:
    """Makes `selected`, from batches of whole strata. A stratum that outgrows a batch is cut between units."""
    query = """
        SELECT images.*, coalesce(least_stratum, stratum) AS of_unit FROM images LEFT JOIN (
            SELECT unit, min(stratum) AS least_stratum FROM images
            WHERE unit IN (SELECT unit FROM images WHERE unit != image_id) GROUP BY unit
        ) USING (unit) ORDER BY of_unit, unit, image_id"""
    counts = np.zeros((class_count, 3), np.int64)

    def assigned(rows: np.ndarray) -> np.ndarray:
        try:
            chosen = splits.assign(
                rows["unit"],
                rows["stratum"],
                rows["allowed"],
                rows["earlier"],
                settings.validation_fraction,
                settings.test_fraction,
                members.take(rows["label"]),
                counts,
            )
        except splits.TornGroup as group:
            raise _torn(listing, rows[group.members]) from None
        kept = ("image_id", "row", "name", "stem", "label", "group")
        return table_of(**{name: rows[name] for name in kept}, split=chosen.astype(np.uint8))

    batches = map(assigned, whole_runs(engine.batches(query), "of_unit", "unit"))
    engine.put("selected", next(batches), batches)


def _torn(listing: Listing, members: np.ndarray) -> InputError:
    rows = list(dict(members[["allowed", "row"]].tolist()).values())
    places = listing.take(np.array(rows))
    return InputError(
        f"{' and '.join(map(places.location, range(len(rows))))} are in one group but in different splits, which "
        "would leak. Correct the table, or set split_column=none to split by group, or group_column=none.",
        remedies=[
            remedy("Draw new splits that keep each group whole.", split_column="none"),
            remedy("Keep your splits, and use no groups.", group_column="none", group_pattern="none"),
        ],
    )


def _refuse_empty_splits(engine: Engine, listing: Listing, settings: Settings, is_inferred: bool) -> None:
    for split, purpose in ((TRAIN, "train"), (TEST, "test")):
        if not engine.count(f"selected WHERE split = {split}"):
            has_past = engine.count(f"images WHERE earlier != {NO_SPLIT}")
            afresh = (
                " Images keep their earlier splits; a new model_name splits them afresh." if has_past else ""
            )
            anew = remedy("Split afresh, as another model.", model_name=f"{settings.model_name}-2")
            ungrouped = remedy("Use no groups, if the paths do not name any.", group_pattern="none")
            raise InputError(
                f"{listing.data} leaves nothing to {purpose} on: it has {engine.count('selected'):,} distinct readable "
                "images. Give each class at least three that are no copies of each other, from different groups if it "
                f"has groups.{afresh}",
                remedies=([anew] if has_past else []) + ([ungrouped] if is_inferred else []),
            )
