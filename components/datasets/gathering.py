"""Reads a large source part by part, and judges on the whole what no part can show."""

import gc
import re
from array import array
from collections import Counter
from collections.abc import Iterable, Iterator
from typing import NamedTuple

import numpy as np

from components.datasets.engine import Engine, table_of
from components.sources import numbers, path_groups, rows, settling, unsupported
from components.sources.containers import Container, read_anywhere
from components.sources.in_parts import NeedsWhole, Part
from components.sources.label_sets import SetRows
from components.sources.other_columns import complete, to_arrays
from components.sources.rows import AS_MULTI_LABEL, TEST, TRAIN, VALIDATION, Reject, Rows, is_companion
from components.sources.spool import Scratch, Spool
from components.sources.task_choice import read_for_task
from trainer.errors import remedy
from trainer.settings import Settings
from trainer.storage import columns

MOST_REJECTS = 100_000  # that are named, of the unreadable files and of the others
MOST_WARNINGS = 20
GATHERED = np.dtype(
    [
        *(("key", "<u8"), ("name", "<u8"), ("group", "<u8"), ("size", "<u4"), ("label", "<u4")),
        *(("split", "u1"), ("is_likely", "?")),  # to be an image
    ]
)
_COUNTS = re.compile(r"\d[\d,]*")
_EXCLUDED = re.compile(r", without [\d,]+ excluded file\(s\)")


class _Meaning(NamedTuple):
    label: str
    split: int
    group: int


class Gathered:
    """`whole` is a reading with a row for each class, which stands for all the parts."""

    def __init__(
        self, data: str, settings: Settings, indexes: str, scratch: Scratch, drops_guessed_groups: bool
    ) -> None:
        self._data, self._settings = data, settings
        self._rows, self._spellings = Spool(scratch), Spool(scratch)
        self.texts = Spool(scratch)  # each part's paths and other columns
        self.containers: dict[Container, None] = {}
        self.count = self.unreadable = 0
        self.is_exact = True  # a whole reading would give the same rows
        self.must_be_read_again = False  # with `drops_guessed_groups`
        self._indexes, self._drops_guessed_groups = indexes, drops_guessed_groups
        self._classes: dict[str, int] = {}
        self._sizes: Counter[int] = Counter()
        self._anchors: dict[str, _Meaning] = {}
        self._rejected: Counter[bool] = Counter()
        self._last_rejects: set[Reject] = set()
        self._warnings: dict[str, list[str]] = {}
        self._read = 0
        self._grouped_by = ""
        self._has_lone_versions = False  # files that are named as augmented, and are in no group
        self._has_groups = self._excludes = self._is_split_afresh = self._is_ungrouped = False
        self._respelled: dict[int, int] = {}

    def read(self, parts: Iterable[Part]) -> None:
        for part in parts:
            self._add(part, self._reading(part))
            del part
            gc.collect()  # the readers refer to each other, and so to the part
        self._settle_notes()
        whole = self.whole
        whole.classes, whole.labels = self._classes, array("I", range(len(self._classes)))
        sizes = np.array([self._sizes[label] for label in whole.labels])
        settling.settle_similar_classes(whole, self._settings, sizes)
        if self._has_groups:
            with Engine() as engine:
                self._settle_groups(engine)
        if self._has_lone_versions and not self.must_be_read_again:
            with Engine() as engine:
                self._refuse_scattered_versions(engine)

    def batches(self) -> Iterator[np.ndarray]:
        """Each part's rows. A label is a position in `whole.classes`."""
        labels = np.asarray(self.whole.labels)
        old, new = np.array(sorted(self._respelled.items()), np.uint64).reshape(-1, 2).T
        for batch in self._rows:
            batch["label"] = labels[batch["label"]]
            if self._is_split_afresh:
                batch["split"] = rows.NO_SPLIT
            if self._is_ungrouped:
                batch["group"] = 0
            respelled = columns.look_up(old, new, batch["group"], 0)
            batch["group"] = np.where(respelled > 0, respelled, batch["group"])
            yield batch

    def _reading(self, part: Part) -> Rows:
        with settling.keeping_exclusions(self._settings):
            found, containers = read_for_task(
                self._settings,
                lambda chosen: read_anywhere(self._data, chosen, lambda *_: part.read(chosen), self._indexes),
            )
        self.containers |= dict.fromkeys(containers)
        unsupported.refuse_among(found)
        settling.refuse_doubts(found, self._settings)
        if self._drops_guessed_groups and found.group_is_guessed:
            found.groups, found.group_is_guessed = array("Q", bytes(8 * len(found.paths))), False
        if any(found.groups):
            spellings = found.group_spellings()
            names = np.fromiter(map(columns.hash64, spellings), np.uint64, len(spellings))
            self._spellings.add(
                table_of(name=names, id=np.fromiter(spellings.values(), np.uint64, len(names)))
            )
            self.is_exact &= not isinstance(found, SetRows)  # its groups are joined where they share an image
        is_searched = self._settings.group_pattern.lower() == "auto" and not any(found.groups)
        self._grouped_by = path_groups.find_groups(found, self._settings, is_part=True) or self._grouped_by
        if is_searched and not (self._has_lone_versions or found.record_image):
            lone = [path for path, group in zip(found.paths, found.groups, strict=True) if not group]
            self._has_lone_versions = path_groups.has_versions(lone)
        return found

    def _add(self, part: Part, found: Rows) -> None:
        self._add_notes(found)
        self._compare_anchors(part, found)
        is_own = ~np.fromiter(map(part.borrowed.__contains__, found.paths), bool, len(found.paths))
        paths = [found.paths[at] for at in np.flatnonzero(is_own).tolist()]
        batch, labels = np.empty(len(paths), GATHERED), np.asarray(found.labels)[is_own]
        for name, values in (
            ("key", found.keys),
            ("size", found.sizes),
            ("group", found.groups),
            ("split", found.splits),
        ):
            batch[name] = np.asarray(values)[is_own]
        batch["name"] = np.fromiter(map(columns.hash64, paths), np.uint64, len(paths))
        batch["is_likely"] = ~np.fromiter(map(is_companion, paths), bool, len(paths))
        names, ids = list(found.classes), np.zeros(len(found.classes), np.uint32)
        for label, size in zip(
            *(found.tolist() for found in np.unique(labels, return_counts=True)), strict=True
        ):
            ids[label] = self._classes.setdefault(names[label], len(self._classes))
            self._sizes[self._classes[names[label]]] += size
        batch["label"] = ids[labels]
        self._has_groups |= bool(batch["group"].any())
        self.count += int(batch["is_likely"].sum())
        if self.count > rows.MAX_IMAGES:
            raise rows.too_many_images(self._data)
        if len(self._classes) > rows.MAX_CLASSES and not isinstance(found, SetRows):
            raise (numbers.too_many_numbers if found.task.is_numeric else rows.too_many_classes)(self._data)
        if paths:
            self._rows.add(batch)
            self.texts.add({"paths": columns.text_column(paths), **to_arrays(complete(found.columns))})

    def _add_notes(self, found: Rows) -> None:
        source, excluded = _EXCLUDED.subn("", found.source)
        self._excludes |= bool(excluded)
        if not self._read:
            self.whole = SetRows.of(Rows(found.base)) if isinstance(found, SetRows) else Rows(found.base)
            for name in ("task", "label_file", "record_image", "group_is_guessed", "class_order"):
                setattr(self.whole, name, getattr(found, name))
            self.whole.source = source
        whole, self._read = self.whole, self._read + 1
        if isinstance(whole, SetRows) != isinstance(found, SetRows):
            one = remedy("Give each image one class, as it is written.", task="single_label")
            raise NeedsWhole(
                "only some of it seems to be multi-label, and task is not set", AS_MULTI_LABEL, one
            )
        if (whole.source, whole.base, whole.record_image) != (source, found.base, found.record_image):
            raise NeedsWhole(f"one part of it reads as {whole.source}, and another as {source}")
        if whole.class_order != found.class_order:
            names = list(dict.fromkeys([*whole.class_order, *found.class_order]))
            are_numbers = all(name.isdecimal() for name in names)
            whole.class_order = sorted(names, key=int) if are_numbers else names
            self.is_exact &= are_numbers
        # Those of the anchors come in every part, and those at an edge in two.
        for reject in found.rejects:
            if reject not in self._last_rejects:
                self._rejected[reject.unreadable] += 1
                if self._rejected[reject.unreadable] <= MOST_REJECTS:
                    whole.rejects.append(reject)
                # All the files might show one that its cell names in another way.
                self.is_exact &= not reject.reason.startswith("missing")
        self._last_rejects = set(found.rejects)
        whole.take_labels(found)
        for warning in found.warnings:
            self._warnings.setdefault(_COUNTS.sub("", warning)[:40], []).append(warning)

    def _settle_notes(self) -> None:
        whole, self.unreadable = self.whole, self._rejected[True]
        for said in list(self._warnings.values())[:MOST_WARNINGS]:
            if self._excludes and said[0].startswith("exclude="):  # it matches no file of some part
                continue
            is_of_part = _COUNTS.search(said[0]) and said != said[:1] * self._read
            whole.warnings.append(
                said[0] + (f" This is about one of {self._read:,} parts of the data." if is_of_part else "")
            )
        if (count := self._rejected.total()) > len(whole.rejects):
            whole.warnings.append(
                f"Left out {count:,} files in all, of which the report names {len(whole.rejects):,}."
            )
        whole.source += ", without the excluded files" if self._excludes else ""

    def _compare_anchors(self, part: Part, found: Rows) -> None:
        """An anchor may be in no group only because the rest of its group is in another part."""
        names, unlike, count = list(found.classes), list[str](), 0
        is_anchor = np.fromiter(map(part.anchors.__contains__, found.paths), bool, len(found.paths))
        anchors = {
            found.paths[at]: _Meaning(names[found.labels[at]], found.splits[at], found.groups[at])
            for at in np.flatnonzero(is_anchor).tolist()
        }
        if self._read == 1:
            self._anchors = anchors
        for path in sorted(anchors.keys() | self._anchors.keys()):
            first, now = self._anchors.get(path), anchors.get(path)
            if not (first and now) or first[:2] != now[:2]:
                raise NeedsWhole(
                    f"its parts disagree on the class or split of {path}. Lay all of it out alike"
                    + (
                        ", or set label_pattern to where the class stands in a path"
                        if found.labels_from
                        else ""
                    )
                )
            count += bool(first.group or now.group)
            if first.group != now.group:
                unlike.append(path)
        if self._grouped_by and len(unlike) > max(count, len(anchors) // 10) // 4:
            raise _unclear_groups(f"its parts disagree on the group of {unlike[0]}")

    def _settle_groups(self, engine: Engine) -> None:
        whole = self.whole
        engine.put("spellings", table_of(name=np.empty(0, "u8"), id=np.empty(0, "u8")), self._spellings)
        # Spellings such as p3 and P3 are one group, though parts that saw one each gave them two ids.
        pairs = engine.rows(
            "SELECT DISTINCT id, least FROM spellings JOIN (SELECT name, min(id) AS least FROM spellings "
            "GROUP BY name HAVING min(id) < max(id)) USING (name) WHERE id > least"
        )
        self._respelled = dict(pairs.tolist())
        self.is_exact &= not self._respelled
        engine.drop("spellings")
        engine.put("grouped", _grouped(np.empty(0, GATHERED)), map(_grouped, self.batches()))
        engine.make(
            "groups",
            "SELECT id, min(split) AS first, min(label) < max(label) AS is_mixed FROM grouped GROUP BY id",
        )
        images, groups = engine.count("grouped"), engine.count("groups")
        if whole.group_is_guessed and (
            images == groups
            or (
                groups == len(whole.classes)
                and not whole.task.is_numeric
                and images == self._sizes.total()
                and not engine.count("groups WHERE is_mixed")
            )
        ):
            self.must_be_read_again = True  # the column numbers the images, or renames the classes
            return
        if not self._grouped_by:
            return
        if self._settings.group_pattern.lower() == "auto":
            self.is_exact = False
            if images == groups:
                self._is_ungrouped = True
                return
        whole.source += path_groups.describe(images, groups, self._grouped_by)
        if divided := self._divided(engine):
            self._is_split_afresh = path_groups.must_split_afresh(whole, divided, self._settings)

    def _refuse_scattered_versions(self, engine: Engine) -> None:
        """No part sees that aug_1.jpg is a version of 1.jpg, if many files lie between them."""

        def photos() -> Iterator[np.ndarray]:
            for batch, texts in zip(self.batches(), self.texts, strict=True):
                photo, is_version = path_groups.photos_of(columns.texts_of(texts["paths"]))
                is_lone = is_version & (batch["group"] == 0)
                yield table_of(photo=photo, label=batch["label"], name=batch["name"], is_lone=is_lone)

        batches = photos()
        engine.put("photos", next(batches), batches)
        if name := engine.number(f"""
            SELECT min(name) FROM (
                SELECT min(name) FILTER (is_lone) AS name FROM photos GROUP BY photo, label
                HAVING min(name) < max(name) AND count(*) <= {path_groups.MOST_COPIES}
            )"""):
            raise _unclear_groups(
                f"{self._path_of(name)} seems to be a version of a photo that lies far from it"
            )

    def _divided(self, engine: Engine) -> path_groups.Divided | None:
        engine.make(
            "torn",
            f"FROM grouped JOIN groups USING (id) WHERE split IN ({VALIDATION}, {TEST}) AND first < split",
        )
        if not (torn := engine.count("torn")):
            return None
        sizes = sum(np.bincount(batch["split"], minlength=4) for batch in self._rows) + np.zeros(4, int)
        judged, leaked = TEST if sizes[TEST] else VALIDATION, f"torn WHERE first = {TRAIN}"
        name, group = engine.rows("SELECT name, id FROM torn ORDER BY first, name LIMIT 1").tolist()[0]
        mate = engine.number(f"SELECT name FROM grouped WHERE id = {group} ORDER BY split, name LIMIT 1")
        return path_groups.Divided(
            torn,
            engine.count(leaked),
            bool(2 * engine.count(f"{leaked} AND split = {judged}") > sizes[judged]),
            f"{self._path_of(name)} and {self._path_of(mate)}",
        )

    def _path_of(self, name: int) -> str:
        return next(
            columns.texts_of(texts["paths"])[at]
            for batch, texts in zip(self._rows, self.texts, strict=True)
            for at in np.flatnonzero(batch["name"] == name)
        )


def _unclear_groups(reason: str) -> NeedsWhole:
    return NeedsWhole(
        f"{reason}. Set group_pattern to where the group stands in a path, or to none",
        remedy("Split image by image, if the images are unrelated.", group_pattern="none"),
    )


def _grouped(batch: np.ndarray) -> np.ndarray:
    batch = batch[batch["group"] > 0]
    return table_of(id=batch["group"], name=batch["name"], label=batch["label"], split=batch["split"])
