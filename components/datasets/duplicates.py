"""Finds images that are one picture, saved or resized again, and keeps them in one split."""

from collections import defaultdict
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from components.datasets.detail_hash import DETAIL, KEPT, are_same_picture, edited_pairs
from components.datasets.engine import Engine, table_of, whole_runs
from components.datasets.perceptual_hash import PATTERN, PERCEPTUAL_HASH, alike_pairs
from components.sources.rows import ANY_SPLIT, NO_SPLIT
from trainer.data.groups import components
from trainer.host import machine
from trainer.host.parallel import bounded_map

SEARCHED_AT_ONCE, MOST_SEARCHES = 100_000, 4
LARGEST_GROUP = 16


class Groups:
    def __init__(self, largest: int = LARGEST_GROUP) -> None:
        self._largest = largest
        self._parents: dict[int, int] = {}
        self._sizes: dict[int, int] = defaultdict(lambda: 1)

    def root(self, member: int) -> int:
        while member in self._parents:
            self._parents[member] = member = self._parents.get(self._parents[member], self._parents[member])
        return member

    def join(self, first: int, second: int, bounded: bool = True) -> bool:
        """Joins the groups of two members, and says whether it did. The lower root becomes the new group's."""
        kept, joined = sorted((self.root(first), self.root(second)))
        if kept == joined or (bounded and self._sizes[kept] + self._sizes[joined] > self._largest):
            return False
        self._parents[joined] = kept
        self._sizes[kept] += self._sizes[joined]
        return True

    def members(self) -> list[list[int]]:
        """The members of each group of two or more, with its root first."""
        groups: dict[int, list[int]] = {}
        for member in sorted(self._parents):
            root = self.root(member)
            groups.setdefault(root, [root]).append(member)
        return list(groups.values())


SMALLEST_CROWD = 17
# Simple drawings match each other under some crop, and would chain up.
MOST_EDITS = 12


class Copies(NamedTuple):
    """Which images are copies. Rows are those of `ids`, which also has images that have been removed."""

    ids: np.ndarray  # of the images that are like another, sorted; they are the engine's table `alike` too
    group: np.ndarray  # for each row, the first row among its copies
    picture: np.ndarray  # likewise, among those that were only saved again or resized
    pairs: np.ndarray  # of rows in one group
    look_alikes: np.ndarray  # pairs that are alike and in no one group, the closest first
    edited: np.ndarray  # the pairs of mirrored or cropped images, by their ids, for the next state


def find_copies(engine: Engine, known_edits: np.ndarray, has_searched: bool) -> Copies:
    """Searches the engine's `images`, those of the next version. Only the ones that have a copy come into memory.

    If the last version `has_searched` for edits, they are sought only of images that are new or relabelled.
    """
    engine.put("alike", table_of(image_id=np.unique(known_edits)))
    hashed = engine.column("SELECT key FROM likenesses SEMI JOIN alike ON key = image_id")
    found = [known_edits[np.isin(known_edits, hashed).all(axis=1)], *_edits(engine, has_searched)]
    edited_ids, alike_ids = np.unique(np.concatenate(found), axis=0), alike_pairs(engine)
    ids = np.unique(np.concatenate([edited_ids, alike_ids]))
    edited, alike = np.searchsorted(ids, edited_ids), np.searchsorted(ids, alike_ids)
    engine.put("alike", table_of(image_id=ids))
    labels = engine.column(
        "SELECT coalesce(label::BIGINT, -1) FROM alike LEFT JOIN images USING (image_id) ORDER BY image_id"
    )
    details = np.zeros((len(ids), KEPT, KEPT), np.int8)
    for rows in engine.batches("FROM details SEMI JOIN alike ON key = image_id", DETAIL):
        details[np.searchsorted(ids, rows["key"])] = rows["detail"]
    sizes = engine.rows("SELECT label, count(*) AS images FROM images GROUP BY ALL")
    class_sizes = np.bincount(sizes["label"], sizes["images"])

    in_crowd = in_crowds(components(len(ids), alike), labels, class_sizes)[alike[:, 0]]
    is_same = are_same_picture(details, alike)
    is_same &= ~in_crowds(components(len(ids), alike[is_same]), labels, class_sizes)[alike[:, 0]]
    is_copy = is_same | ~in_crowd
    plain = components(len(ids), alike[is_copy])
    chained = components(len(ids), plain[edited])
    pictures_in = np.bincount(chained[np.unique(plain)], minlength=len(ids))
    pairs = np.concatenate([alike[is_copy], edited[pictures_in[chained[plain[edited[:, 0]]]] <= MOST_EDITS]])
    group, picture = components(len(ids), pairs), components(len(ids), alike[is_same])
    return Copies(ids, group, picture, pairs, alike[~is_copy], edited_ids)


def _edits(engine: Engine, has_searched: bool) -> Iterator[np.ndarray]:
    """Pairs of image ids, the lower first. A class is searched in order of brightness, and a blank picture is not."""
    engine.make(
        "patterned",
        f"""SELECT image_id, images.label, NOT ({has_searched} AND coalesce(last.label = images.label, false)) AS is_new
        FROM images SEMI JOIN (FROM details WHERE detail != unhex(repeat('00', {KEPT * KEPT}))) ON key = image_id
        LEFT JOIN last_records last USING (image_id)""",
    )
    engine.make(
        "patterned", "FROM patterned WHERE label IN (SELECT DISTINCT label FROM patterned WHERE is_new)"
    )
    kind = np.dtype(
        [("image_id", "<u8"), ("label", "<u4"), ("is_new", "?"), PERCEPTUAL_HASH.descr[1], DETAIL.descr[1]]
    )
    # Each byte is a signed number. Adding 128 to all keeps their order.
    colours = (
        f"xor(('0x' || hex(likeness[{at}:{at}]))::INTEGER, 128)" for at in range(PATTERN + 1, PATTERN + 4)
    )
    query = f"""
        SELECT patterned.*, likeness, detail FROM patterned
        JOIN likenesses ON likenesses.key = image_id JOIN details ON details.key = image_id
        ORDER BY label, {" + ".join(colours)}, image_id"""
    batches = whole_runs(engine.batches(query, kind, SEARCHED_AT_ONCE), "label", "image_id")

    def search(rows: np.ndarray) -> np.ndarray:
        pairs = edited_pairs(rows["detail"], rows["likeness"], rows["label"], rows["is_new"])
        return np.sort(rows["image_id"][pairs], axis=1)

    yield from bounded_map(search, batches, min(MOST_SEARCHES, machine.thread_count()))
    engine.drop("patterned")


def in_crowds(group: np.ndarray, labels: np.ndarray, class_sizes: np.ndarray) -> np.ndarray:
    """For each row: whether its group is large, and holds most of a class or images of several classes.

    Either way, what tells its images' classes is too slight for the hash. A gone image has the label -1.
    """
    rows = np.flatnonzero(labels >= 0)
    sizes = np.bincount(group[rows], minlength=len(group))
    rows = rows[sizes[group[rows]] >= SMALLEST_CROWD]
    cells, counts = np.unique(np.column_stack([group[rows], labels[rows]]), axis=0, return_counts=True)
    commonest, is_crowd = np.zeros(len(group), np.int64), np.zeros(len(group), bool)
    np.maximum.at(commonest, cells[:, 0], counts)
    is_crowd[cells[2 * counts > class_sizes[cells[:, 1]], 0]] = True
    # One image of another class may be a wrong label.
    return (is_crowd | ((commonest > 0) & (sizes - commonest > 1)))[group]


def join_units(engine: Engine, copies: Copies) -> None:
    """Gives copies in `images` one `unit`, or else an `earlier` split. The user's splits and earlier ones stand."""
    if not len(copies.ids):
        return
    # Images that have gone count too, each as a unit of its own, since a model may have learnt from them.
    nodes = engine.rows(f"""
        WITH members AS (FROM images SEMI JOIN alike USING (image_id)),
        units AS (
            SELECT unit, bit_or(as_bit(earlier)) AS past, bit_and(allowed) AS may
            FROM images SEMI JOIN members USING (unit) GROUP BY unit
        )
        SELECT members.unit IS NULL AS is_gone, coalesce(members.unit, alike.image_id) AS unit,
            coalesce(past, as_bit(history.split))::UTINYINT AS past, coalesce(may, {ANY_SPLIT})::UTINYINT AS may
        FROM alike LEFT JOIN members USING (image_id) LEFT JOIN units USING (unit)
        LEFT JOIN history ON history.key = alike.image_id ORDER BY alike.image_id""")
    units, owner = np.unique(nodes, return_inverse=True)
    past, may, is_new = units["past"].copy(), units["may"], (units["past"] == 0) & ~units["is_gone"]
    may = np.where(past & may, past & may, may)

    groups = Groups()
    # Look-alikes are joined too, the closest first, but only into small groups.
    for pairs, bounded in ((copies.pairs, False), (copies.look_alikes, True)):
        for first, second in owner[pairs[is_new[owner][pairs].any(axis=1)]].tolist():
            first, second = groups.root(first), groups.root(second)
            if (shared := may[first] & may[second]) and groups.join(first, second, bounded):
                may[min(first, second)], past[min(first, second)] = shared, past[first] | past[second]

    leader, inherited = np.arange(len(units)), np.full(len(units), NO_SPLIT, np.uint8)
    for members in groups.members():
        new = [member for member in members if is_new[member]]
        if past[members[0]]:
            bits = int(may[members[0]])
            inherited[new] = (bits & -bits).bit_length() - 1
        elif new:
            leader[new] = new[0]
    engine.put(
        "joined", table_of(unit=units["unit"], leader=units["unit"][leader], inherited=inherited)[is_new]
    )
    engine.make(
        "images",
        """SELECT images.* REPLACE (coalesce(leader, images.unit) AS unit, coalesce(inherited, earlier) AS earlier)
        FROM images LEFT JOIN joined ON joined.unit = images.unit""",
    )
