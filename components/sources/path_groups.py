"""Finds groups in the images' folders and file names.

A path that says what it is, such as patient_7/1.png or photo_flip.jpg, is grouped on sight, so the answer stays the
same as the data grows. Other folders and names count once there are so many that holding some out costs nothing.
"""

import functools
import itertools
import re
from array import array
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np

from components.sources.label_sets import SetRows
from components.sources.rows import NO_SPLIT, TEST, TRAIN, VALIDATION, Rows, class_name
from trainer.errors import InputError, remedy
from trainer.settings import Settings
from trainer.storage.columns import hash64
from trainer.tasks.label_numbers import MOST_GRADES

# How many folders or names one class must have for them to be groups, when no word says what they are.
MANY_IDS, MANY_NAMES = 5, 10
MANY_IDS_IN_ALL, FEWEST_TO_SPLIT = 8, 3
MOST_COPIES = 100
SAMPLE, RUN = 10_000, 20  # how many paths decide which rules apply, and how many of them are neighbours
_SUBJECT_KINDS = 2  # the first kinds of group, in which a word says what the number is
NEARLY_ALL = 0.9  # the few images outside the groups would be the whole test
_INFERRED, _HASH_BITS = 0xF01D, 48  # an inferred group's hash starts with this mark

# These are sought in plain names: in lower case, with _ for every separator, and with one more _ at the start.
_SUBJECT = re.compile(
    r"_((?:(?:patient|pat|pt|pid|subject|subj|participant|person|case|lesion|slide|specimen|video|vid|clip)"
    r"_?(?:id_?|no_?)?[a-z]?|sub_)\d+|p\d{1,5}(?=_|$))"
)
_SIDE = re.compile(r"_(?<=\d_)(left|right|od|os)(?:_|$)")
_PIECE = re.compile(
    r"_(?:(?:frame|frm|tile|patch|slice|cell|mp[04]|avi|mov)_?\d|x_?\d+_y_?\d|r(?:ow)?_?\d+_c(?:ol)?_?\d)"
)
_EDIT = (
    r"(?:aug(?:ment(?:ed|ation)?)?|(?:[hv]|horizontal|vertical)?_?flip(?:ped|lr|tb|ud|_?[hv])?|mirror(?:ed)?"
    r"|rot(?:ated?|ation)?|\d+deg|nois[ey]|blur(?:red)?|bright(?:ness|er)?|contrast|zoom(?:ed)?|shear(?:ed)?"
    r"|shift(?:ed)?|crop(?:ped)?|jitter|copy|orig(?:inal)?)"
)
_EDIT_AFTER = re.compile(rf"_(?:{_EDIT}[\d_]*)(?:{_EDIT}[\d_]*){{0,4}}$")
_EDIT_BEFORE = re.compile(rf"_{_EDIT}(?:_\d+|\d*)(_[^_].*)")
_COUNTED = re.compile(r"(?:00[^_]*|._0)_0{1,7}$")  # in a name whose digits have all been made 0
_NUMBERED_WORD = re.compile(r"\D*(?:[^\W\d_]{4}|[^\x00-\x7f])\D*\d{1,3}\D*")  # as breed2 or Boeing 737
_ENDING = r"_(?:jpe?g|png|bmp|webp|tiff?)"
_ROBOFLOW = re.compile(rf"{_ENDING}_rf_[0-9a-z]{{16,}}")
_AUGMENTOR = re.compile(rf"\n.*?_original(_.*){_ENDING}_[0-9a-f]{{8}}_[0-9a-f_]{{27}}")
_TOOL = "_by a tool"  # stands for what Roboflow and Augmentor add to a name; no plain name has a space
_DATE = re.compile(
    r"(?<![0-9a-f])(?:(?:19|20)\d\d(?:_?[01]\d(?:_?[0-3]\d\d*)?)?|\d\d?_\d\d?_(?:20)?\d\d|1\d{9}(?:\d{3})?)(?![0-9a-f])"
    r"|_(?:jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)(?:uary|ruary|ch|il|e|y|ust|tember|ober|ember)?(?![a-z])"
    r"|^\D*[0-2]\d_[0-5]\d$"
)
_STORE = re.compile(
    r"_(?:batch|part|chunk|shard|upload|export|import|drop|delivery|round|run|lot|fold|set|week|wk|[kc]?w|day|month"
    r"|year|q|v|version|cam|camera|folder|new_folder|dir|data|images?|imgs?|photos?|train|val|test)_?\d{1,4}_?$"
    r"|_(?:zip|tar|tgz|gz|bz2|xz|zst)$|^_\d+x\d*$|^_\d{3}(?:canon|apple|nikon|media|gopro|msdcf|_pana|andro)$"
)
_LAST_NUMBER = re.compile(r"(\d{1,9})\D*$")
_PADDING = re.compile(r"(?<!\d)0+(?=\d)|(?<=\D)_")
_DIGITS_AS_ZERO = bytes.maketrans(b"123456789", b"0" * 9)
_has_digit = re.compile(r"\d").search

Keys = dict[int, str]  # the name of each grouped row's group


class _Found(NamedTuple):
    keys: Keys
    by: str  # completes "20 groups by"


class Divided(NamedTuple):
    """How the user's splits divide groups. The numbers count held-out images."""

    torn: int  # in a group with an image of an earlier split
    leaked: int  # in a group with a training image
    is_mostly_leaked: bool  # the split that the model is judged on
    pair: str  # two images of one group, in different splits


def group_by_paths(rows: Rows, settings: Settings) -> None:
    """Fills `rows.groups` from the paths, unless a column has filled it, and says so in `rows.source`."""
    if by := find_groups(rows, settings):
        groups = np.asarray(rows.groups)
        rows.source += describe(int(np.count_nonzero(groups)), len(np.unique(groups[groups > 0])), by)
        if (divided := _divided(rows, groups)) and must_split_afresh(rows, divided, settings):
            rows.splits = array("B", [NO_SPLIT]) * len(groups)


def describe(images: int, groups: int, by: str) -> str:
    return f", with {images:,} images in {groups:,} groups by {by}"


def find_groups(rows: Rows, settings: Settings, is_part: bool = False) -> str:
    """Fills `rows.groups`, and says by what. In a part, one image of a subject may have others elsewhere."""
    asked = settings.group_pattern
    if asked.lower() == "none" or not rows.paths:
        return ""
    if is_asked := asked.lower() != "auto":
        keys, by = _by_pattern(rows, asked), f"group_pattern {asked}"
    elif any(rows.groups) or rows.record_image:
        return ""
    else:
        keys, by = _Search(rows).groups(is_part)
    if not keys:
        return ""
    hashes = {key: _group_id(key, is_asked) for key in set(keys.values())}
    groups = np.zeros(len(rows.paths), np.uint64)
    groups[list(keys)] = np.fromiter(map(hashes.__getitem__, keys.values()), np.uint64, len(keys))
    rows.groups = array("Q", groups.tobytes())
    return by


def possible_groups(path: str, cell: str, settings: Settings) -> list[int]:
    """The groups that an image outside the data may be in, by its whole path and by its cell in a column of groups.

    The first is its own, or 0. The others count only if the data has them, since nothing says where the path starts.
    """
    asked, parts = settings.group_pattern, path.split("/")
    if asked.lower() not in ("auto", "none"):
        ends = ["/".join(parts[-count:]) for count in range(1, len(parts) + 1 if "/" in asked else 2)]
        keys = filter(None, (_matched(re.compile(asked), end) for end in ends))
        return [_group_id(key, is_asked=True) for key in keys] or [0]
    named = []
    if (cell := class_name(cell)) and settings.group_column != "none":
        spellings = (cell, cell.lower(), cell.upper(), cell.removesuffix(".0"), cell.lstrip("0"))
        named = [Rows("").group_id(spelling) for spelling in spellings]
    if asked.lower() == "none":
        return named or [0]
    names, folders = _Names([path], [], []), _lines(_plain(parts[-2::-1]))
    subjects = [_subject(match[1]) for match in map(_SUBJECT.search, folders) if match]
    subjects += names.subjects().values()
    others = [*names.sources_of_pieces().values(), names.names[0].rpartition("_")[0], *folders[:2]]
    inferred = [_group_id(key, is_asked=False) for key in (*subjects, *others)]
    return named + inferred if named or subjects else [0, *inferred]


def _group_id(key: str, is_asked: bool) -> int:
    full = hash64(f"group {key}")
    return full if is_asked else _INFERRED << _HASH_BITS | full >> 64 - _HASH_BITS


def _matched(pattern: re.Pattern[str], text: str) -> str:
    """The name of the group that `group_pattern` finds in the text, or nothing."""
    match = pattern.search(text)
    return (
        class_name(match["group" if "group" in pattern.groupindex else 1] or "").casefold() if match else ""
    )


def has_versions(paths: list[str]) -> bool:
    """Whether a sample of these files has one that is named as an augmented version of a photo."""
    return bool(_Names([paths[at] for at in _spread(len(paths))], [], []).originals())


def photos_of(paths: list[str]) -> tuple[np.ndarray, np.ndarray]:
    """A hash of the name of the photo that each file shows, and whether the file is an augmented version of it."""
    names = _Names(paths, [], [])
    sources, is_version = names.originals(), np.zeros(len(paths), bool)
    is_version[list(sources)] = True
    photos = (hash64(sources.get(row, name)) for row, name in enumerate(names.names))
    return np.fromiter(photos, np.uint64, len(paths)), is_version


def are_inferred(groups: np.ndarray) -> bool:
    """Whether a listing's groups were found in the paths, and not named by the user."""
    marks = groups[groups > 0] >> np.uint64(_HASH_BITS)
    return bool(len(marks) and (marks == _INFERRED).all())


def _by_pattern(rows: Rows, asked: str) -> Keys:
    search = remedy("Leave group_pattern out, so that groups are looked for.", group_pattern="auto")
    example = "Put brackets around the group, as ^(p[0-9]+)_ does for p12_left.jpg."
    try:
        pattern = re.compile(asked)
    except (re.error, OverflowError) as error:
        raise InputError(f"group_pattern {asked} is not a regular expression: {error}. {example}") from None
    if not pattern.groups:
        raise InputError(f"group_pattern {asked} has no group. {example}")
    if any(rows.groups):
        raise InputError(
            f"{rows.base} has a column of groups, and group_pattern is set too. Set group_column=none to use the "
            "pattern, or leave the pattern out.",
            remedies=[remedy("Use the pattern, and not the column.", group_column="none"), search],
        )
    texts = rows.paths if "/" in asked else [path.rpartition("/")[2] for path in rows.paths]
    keys = {row: key for row, text in enumerate(texts) if (key := _matched(pattern, text))}
    if not keys:
        has_slash = "/" not in asked and any(map(pattern.search, rows.paths))
        in_path = remedy("Seek it in the whole path.", group_pattern=f"{asked}/?")
        raise InputError(
            f"group_pattern {asked} matches no image in {rows.base}, such as {rows.paths[0]}. It is sought in the "
            "file's name, or in its path if it holds a slash. Mend it, or leave it out.",
            remedies=[in_path, search] if has_slash else [search],
        )
    if missed := [path for row, path in enumerate(rows.paths) if row not in keys]:
        rows.warnings.append(
            f"{len(missed):,} image(s) are in no group, since group_pattern does not match them, such as {missed[0]}."
        )
    return keys


def _divided(rows: Rows, groups: np.ndarray) -> Divided | None:
    splits = np.array(rows.splits)
    trained, validated = (np.isin(groups, groups[splits == split]) for split in (TRAIN, VALIDATION))
    is_held_out = (splits == VALIDATION) | (splits == TEST)
    leaked = (groups > 0) & is_held_out & trained
    torn = leaked | ((groups > 0) & (splits == TEST) & validated)
    if not torn.any():
        return None
    row = int((leaked if leaked.any() else torn).argmax())
    mate = int(np.flatnonzero(groups == groups[row])[splits[groups == groups[row]].argmin()])
    pair = f"{rows.paths[row]} and {rows.paths[mate]}"
    judged = splits == (TEST if (splits == TEST).any() else VALIDATION)
    return Divided(int(torn.sum()), int(leaked.sum()), bool(2 * leaked[judged].sum() > judged.sum()), pair)


def must_split_afresh(rows: Rows, divided: Divided, settings: Settings) -> bool:
    """The user's splits may divide a few inferred groups, whose held-out images then count in no figure."""
    if settings.split_column.lower() == "none":
        rows.source += ", split afresh by group"
        return True
    torn, leaked, is_mostly_leaked, pair = divided
    if (is_asked := settings.group_pattern.lower() != "auto") or is_mostly_leaked:
        raise InputError(
            f"The splits of {rows.base} divide groups, which would flatter the model: {pair} "
            f"{'are' if is_asked else 'seem to be'} in one group but in different splits, and so it is with "
            f"{torn:,} held-out image(s). Set split_column=none to split by group, or group_pattern=none "
            "if they are unrelated.",
            remedies=[
                remedy("Draw new splits that keep each group whole.", split_column="none"),
                remedy("Keep your splits, if such images are unrelated.", group_pattern="none"),
            ],
        )
    if leaked:
        rows.warnings.append(
            f"{leaked:,} held-out image(s) share a group with a training image, as {pair} do. They count as "
            "copies, and so in no figure. If they are unrelated, set group_pattern=none."
        )
    return False


def _plain(texts: list[str]) -> str:
    """The plain names, each after a line break. One long text is much faster to rework than many short ones."""
    text = "\0_".join(["", *texts]).lower()
    for separator in "\n -.()":
        text = text.replace(separator, "_")
    return text.replace("\0", "\n")


def _lines(text: str) -> list[str]:
    return text.split("\n")[1:]


def _spread(count: int) -> list[int]:
    """Positions of a sample, in short runs, since the images of a group lie side by side."""
    starts = range(0, count, RUN * (count // SAMPLE + 1))
    return [at for start in starts for at in range(start, min(start + RUN, count))]


class _Names:
    """The plain names of some files, and what each rule takes from them. Keys count these files."""

    def __init__(self, paths: list[str], labels: list[int], classes: list[str]) -> None:
        self.paths, self.labels, self.classes = paths, labels, classes

    @functools.cached_property
    def text(self) -> str:
        names = (path[path.rfind("/") + 1 :] for path in self.paths)
        # An image inside a Parquet file has only a number.
        text = _plain(["" if ".parquet#" in name else name.rpartition(".")[0] or name for name in names])
        text = _ROBOFLOW.sub(_TOOL, text) if "_rf_" in text else text
        return _AUGMENTOR.sub(rf"\n\1{_TOOL}", text) if "_original_" in text else text

    @functools.cached_property
    def names(self) -> list[str]:
        return _lines(self.text)

    @functools.cached_property
    def shapes(self) -> list[str]:
        """The names with every digit as 0. Many share a shape, which is then searched once."""
        return _lines(self.text.encode(errors="replace").translate(_DIGITS_AS_ZERO).decode())

    def _cut(self, span_of: Callable[[str], slice | None]) -> Keys:
        """That part of each name which `span_of` gives for its shape."""
        spans = {shape: span for shape in set(self.shapes) if (span := span_of(shape))}
        pairs = enumerate(zip(self.names, self.shapes, strict=True)) if spans else ()
        return {row: name[spans[shape]] for row, (name, shape) in pairs if shape in spans}

    def subjects(self) -> Keys:
        """patient12_left.jpg and 12_left.jpg, but neither case_12.jpg nor an image of the class `person`."""
        words, classes = "".join(self.classes) + "_", set(self.classes)

        def span_of(shape: str) -> slice | None:
            if (match := _SUBJECT.search(shape)) and len(match[0]) < len(shape.removesuffix(_TOOL)):
                return slice(*match.span(1)) if f"_{match[1].rstrip('0_')}_" not in words else None
            match = _SIDE.search(shape)
            return slice(1, match.start()) if match and f"_{match[1]}_" not in words else None

        keys = self._cut(span_of)
        subjects = {key: _subject(key) for key in set(keys.values()) if f"_{key}" not in classes}
        return {row: subjects[key] for row, key in keys.items() if key in subjects}

    def sources_of_pieces(self) -> Keys:
        """What precedes the number of a frame or tile."""
        return self._cut(
            lambda shape: slice(match.start()) if (match := _PIECE.search(shape)) and match.start() else None
        )

    def counted_ids(self) -> Keys:
        """An id before a counter, as in 00013_005.png, and as Keras names its copies: aug_13_4821.png."""

        def span_of(shape: str) -> slice | None:
            is_counted = shape.endswith("0") and shape.rfind("_") and _COUNTED.search(shape)
            return slice(shape.rfind("_")) if is_counted and not _EDIT_AFTER.search(shape, 1) else None

        keys = self._cut(span_of)
        ids = {key for key, size in Counter(keys.values()).items() if size > 1}
        dates = {key for key in ids if _DATE.search(key.removeprefix("_aug"))}
        if 2 * len(dates) >= len(ids):  # a few ids look like dates by chance
            ids -= dates
        ids = {key for key in ids if not _STORE.search(key)}
        keys = {row: key for row, key in keys.items() if key in ids}
        pairs = set(zip(map(self.labels.__getitem__, keys), keys.values(), strict=True))
        return keys if len(pairs) > len(dict(pairs)) else {}  # ImageNet has one id for each class

    def originals(self) -> Keys:
        """The name of the photo that each augmented version was made from."""

        def span_of(shape: str) -> slice | None:
            bare = shape.removesuffix(_TOOL)
            if (match := _EDIT_AFTER.search(bare)) and match.start():
                return slice(len(bare[: match.start()].rstrip("_")))
            if match := _EDIT_BEFORE.match(bare):
                return slice(*match.span(1))
            return slice(len(bare)) if bare != shape else None

        return self._cut(span_of)


class _Search:
    def __init__(self, rows: Rows) -> None:
        self.rows, self.labels = rows, rows.labels.tolist()
        self.classes = _lines(_plain(list(rows.classes)))
        if rows.task.is_numeric and not rows.labels_from and len(rows.classes) > MOST_GRADES:
            # Groups are sought within classes, and a measurement is seldom shared by two subjects.
            self.labels, self.classes = [0] * len(rows.paths), ["_value"]
        self.class_sizes = Counter(self.labels)
        self.folders = [path[: path.rfind("/") + 1] for path in rows.paths]
        self.all = self.some = _Names(rows.paths, self.labels, self.classes)
        if len(rows.paths) > SAMPLE:
            some = _spread(len(rows.paths))
            self.some = _Names(
                [rows.paths[at] for at in some], [self.labels[at] for at in some], self.classes
            )

    def _in_names(self, rule: Callable[[_Names], Keys]) -> Keys:
        """All names are read only for a rule that finds something in the sample."""
        return rule(self.all) if self.some is self.all or rule(self.some) else {}

    def groups(self, is_part: bool) -> _Found:
        """An image takes its group from the first kind that gives it one."""
        keys: Keys = {}
        kinds: list[str] = []
        for at, found in enumerate(self._kinds()):
            # A copy follows an original that already has a group.
            joined = {found.keys[row]: keys[row] for row in sorted(found.keys.keys() & keys.keys())}
            new = found.keys
            if joined:
                new = {row: joined.get(key, key) for row, key in new.items() if row not in keys}
            if new and (joined or (is_part and at < _SUBJECT_KINDS) or len(set(new.values())) < len(new)):
                keys |= new
                kinds += [f"{found.by} (such as {self.rows.paths[min(new)]})"]
            if len(keys) == len(self.labels):
                break
        return _Found(keys if self._can_be_split(keys) else {}, " and by ".join(kinds))

    def _kinds(self) -> Iterator[_Found]:
        parts = self._folder_parts()
        subjects = {
            folder: _subject(match[1])
            for folder, names in parts.items()
            if (match := next(filter(None, map(_SUBJECT.search, names)), None))
        }
        yield _Found(self._apart_from_splits(self._of_folders(subjects)), "folder")
        yield _Found(self._apart_from_splits(self._in_names(_Names.subjects)), "name")
        yield _Found(self._apart_from_splits(self._other_folders(parts)), "folder")
        yield _Found(self._apart_from_splits(self._pieces()), "the video or picture that they were cut from")
        yield _Found(self._apart_from_splits(self._counted_names()), "name")
        copies = self._copies()  # a tool's versions of one photo all have the same plain name
        if _TOOL not in self.some.text or self._are_renumbered(copies):
            copies = self._apart_from_splits(copies)
        yield _Found(copies, "the photo that they are versions of")

    def _folder_parts(self) -> dict[str, list[str]]:
        """Each folder's plain names, without the classes and the start that all paths share."""
        folders = list(set(self.folders))
        ends = zip(min(folders).split("/")[:-1], max(folders).split("/"), strict=False)
        shared = len(list(itertools.takewhile(lambda pair: pair[0] == pair[1], ends)))
        classes = set(self.classes)
        plain = (folder.replace("/", "/_").split("/")[shared:-1] for folder in _lines(_plain(folders)))
        return {
            folder: [name for name in names if name not in classes]
            for folder, names in zip(folders, plain, strict=True)
        }

    def _of_folders(self, keys: dict[str, str]) -> Keys:
        return (
            {row: keys[folder] for row, folder in enumerate(self.folders) if folder in keys} if keys else {}
        )

    def _other_folders(self, parts: dict[str, list[str]]) -> Keys:
        """The highest level of many folders that are neither dates nor batches. Ids go before words."""
        names = {name for path in parts.values() for name in path}
        if len(names) < FEWEST_TO_SPLIT or len(names) >= len(self.labels):
            return {}
        dates = set(filter(_DATE.search, names))
        # Among the ids 1000 to 3000, 2024 is no year.
        id_lengths = {len(name) for name in names - dates if name[1:].isdecimal()}
        dates = {name for name in dates if not (name[1:].isdecimal() and len(name) in id_lengths)}
        stores = dates | set(filter(_STORE.search, names))
        ids, words = {}, {}
        for folder, path in parts.items():
            is_dated = not dates.isdisjoint(path)  # as in 2024/05/17
            kept = [name for name in path if name not in stores and not (is_dated and len(name) <= 3)]
            ids[folder] = list(filter(_has_digit, kept))
            words[folder] = [name for name in kept if not _has_digit(name)]
        for levels, many in ((ids, MANY_IDS), (words, MANY_NAMES)):
            for depth in range(max(map(len, levels.values()))):
                named = {folder: path[depth] for folder, path in levels.items() if len(path) > depth}
                if levels is ids and self._are_codes(named):
                    return self._of_folders(named)
                if len(set(named.values())) >= many and self._are_many(keys := self._of_folders(named), many):
                    return {} if levels is words and self._span_splits(keys) else keys
        return {}

    def _are_codes(self, named: dict[str, str]) -> bool:
        """Whether folders are like a17 and b02: without a word, mostly under one class each, and several to a class.

        Lots such as 01 and 02 recur in every class, and a class's only folder is the class under another name.
        """
        names, classes = set(named.values()), set(self.classes)
        some = sorted(names)[:: len(names) // 1000 + 1]
        worded = sum(
            bool(_NUMBERED_WORD.fullmatch(name)) or name.rstrip("_0123456789") in classes for name in some
        )
        if len(names) < FEWEST_TO_SPLIT or 2 * worded > len(some):
            return False
        sizes = Counter(zip(map(named.get, self.folders), self.labels, strict=True))
        pairs = {pair: size for pair, size in sizes.items() if pair[0]}
        own = [pair for pair, size in pairs.items() if size > 1]
        in_class = Counter(label for _, label in own)
        several = sum(count > 1 for count in in_class.values())
        are_counters = all(len(name) <= 3 and name[1:].isdecimal() for name in some)
        is_exclusive = len(names) == len(pairs) if are_counters else 3 * len(names) > 2 * len(pairs)
        return is_exclusive and 2 * len(own) > len(names) and 2 * several >= len(in_class)

    def _span_splits(self, keys: Keys) -> bool:
        """Whether the user spreads most of these over the splits, as one does with breeds and not with people."""
        splits = Counter(key for key, _ in {(key, self.rows.splits[row]) for row, key in keys.items()})
        return 2 * sum(count > 1 for count in splits.values()) > len(splits)

    def _are_many(self, keys: Keys, many: int) -> bool:
        """Whether a class has `many` of these groups, and they are not just the classes under other names."""
        sizes = Counter(zip(map(self.labels.__getitem__, keys), keys.values(), strict=True))
        shared = [(label, key) for (label, key), size in sizes.items() if size > 1]
        most = max(Counter(label for label, _ in shared).values(), default=0)
        if many == MANY_IDS and FEWEST_TO_SPLIT <= most < many:
            in_all = {key.replace(self.classes[label], "") for label, key in shared}
            most = many if len(in_all) >= MANY_IDS_IN_ALL else most
        whole = sum(size for (label, _), size in sizes.items() if 2 * size > self.class_sizes[label])
        return most >= many and 2 * whole < len(keys)

    def _pieces(self) -> Keys:
        """Frames and tiles, by what precedes their number. One of `cat_frame_1` or `my_tile_1` says nothing."""
        keys = self._in_names(_Names.sources_of_pieces)
        sources = {key for key in set(keys.values()) - set(self.classes) if not _STORE.search(key)}
        numbered = set(filter(_has_digit, sources))
        if sources - numbered and self._are_many(keys, MANY_IDS):
            return keys
        return {row: key for row, key in keys.items() if key in numbered}

    def _counted_names(self) -> Keys:
        if not self._are_many(keys := self._in_names(_Names.counted_ids), MANY_NAMES):
            return {}
        originals = {key.removesuffix("_0"): key for key in set(keys.values())}  # Keras adds the _0
        return keys | {row: originals[name] for row, name in enumerate(self.all.names) if name in originals}

    def _copies(self) -> Keys:
        """A photo and its augmented versions. Classes and folders often number their photos alike."""
        if not (sources := self._in_names(_Names.originals)):
            return {}
        wanted = set(sources.values())
        originals = {
            row: name for row, name in enumerate(self.all.names) if name in wanted and row not in sources
        }
        namesakes = Counter((self.labels[row], name) for row, name in originals.items())
        repeated = {photo for photo, count in namesakes.items() if count > 1}
        keys = {}
        for row, name in (sources | originals).items():
            label = self.labels[row]
            keys[row] = (self.folders[row] if (label, name) in repeated else self.classes[label]) + "/" + name
        # cat_aug_1 to cat_aug_900 come from many photos.
        sizes, last = Counter(keys.values()), {key: row for row, key in keys.items()}
        photos = {
            key
            for key, row in last.items()
            if 1 < sizes[key] <= min(MOST_COPIES, self.class_sizes[self.labels[row]] // FEWEST_TO_SPLIT)
        }
        return {row: key for row, key in keys.items() if key in photos}

    def _are_renumbered(self, keys: Keys) -> bool:
        """Whether each held-out split counts its photos from the start, once each, and has fewer than train."""
        splits, photos = self.rows.splits, defaultdict(list)
        if not keys or TRAIN not in splits:
            return False
        for name, label, split in zip(self.all.names, self.labels, splits, strict=True):
            if name.endswith(_TOOL):
                photos[split].append((label, name))
        trained = len(set(photos.pop(TRAIN, [])))
        for held_out in photos.values():
            numbers = {int(match[1]) for _, name in held_out if (match := _LAST_NUMBER.search(name))}
            is_counted = bool(numbers) and max(numbers) <= 1.1 * len(numbers)
            if not (is_counted and len(held_out) == len(set(held_out)) < trained):
                return False
        return True

    def _apart_from_splits(self, keys: Keys) -> Keys:
        """Where train and test both have a video_1/1.jpg, each split has numbered its own videos."""
        splits = self.rows.splits
        if not keys or splits.count(splits[0]) == len(splits):
            return keys
        trained = {
            (key, self.labels[row], self.all.names[row]) for row, key in keys.items() if not splits[row]
        }
        held_out = [(key, self.labels[row], self.all.names[row]) for row, key in keys.items() if splits[row]]
        is_renumbered = 2 * sum(map(trained.__contains__, held_out)) > len(held_out)
        return {row: f"{splits[row]}/{key}" for row, key in keys.items()} if is_renumbered else keys

    def _can_be_split(self, keys: Keys) -> bool:
        """Refuses groups that leave nothing to test on. One group of everything is only a way to name files."""
        if len(keys) < NEARLY_ALL * len(self.labels):
            return True
        if len(set(keys.values())) == 1:
            return False
        if isinstance(self.rows, SetRows):  # its classes are sets of labels, and many a set is rare
            return True
        if len(set(zip(map(self.labels.__getitem__, keys), keys.values(), strict=True))) > len(self.classes):
            return True
        pairs = {(self.classes[self.labels[row]], key) for row, key in keys.items()}
        numbers = ([list(map(int, re.findall(r"\d{1,9}", text))) for text in pair] for pair in pairs)
        if len(pairs) >= FEWEST_TO_SPLIT and all(own and own == of_key for own, of_key in numbers):
            return False  # the classes are the subjects, as in s1/subject01.jpg
        raise InputError(
            f"All the images of each class in {self.rows.base} seem to be of one patient, video or the like, as "
            f"{self.rows.paths[min(keys)]} suggests. A test on them cannot tell how the model does on another. "
            "Add images of others, or set group_pattern=none.",
            remedies=[
                remedy("Split image by image, if no other is ever to be judged.", group_pattern="none")
            ],
        )


def _subject(name: str) -> str:
    """Patient_007 and patient7 are one."""
    return _PADDING.sub("", name)
