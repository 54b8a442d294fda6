"""What every kind of source is reduced to: one row for each image, with its label, split and group."""

import functools
import math
import re
import unicodedata
from array import array
from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Literal, NamedTuple

from components.sources.other_columns import Column
from trainer import storage
from trainer.data.images import size_fault
from trainer.errors import InputError, Remedy, remedy
from trainer.storage.columns import hash64
from trainer.tasks.metrics import listed
from trainer.tasks.task import TASKS, Task

MAX_IMAGES = 50_000_000
MAX_IN_MEMORY = 5_000_000  # for a source that cannot be read in parts
MAX_CLASSES = 25_000

TRAIN, VALIDATION, TEST, NO_SPLIT = 0, 1, 2, 3
ANY_SPLIT = 0b111  # a bit for each
_SPLIT_WORDS = {
    **dict.fromkeys(("train", "training"), TRAIN),
    **dict.fromkeys(("val", "valid", "validation", "validate", "eval", "dev"), VALIDATION),
    **dict.fromkeys(("test", "testing"), TEST),
}
_AFTER_SPLIT = re.compile(r"[ _-]?(set|data|dataset|images|imgs|split)$")
_NO_CLASS = re.compile(
    r"(nolabels?|(not|un|non)(labell?ed|annotated|classified|categori[sz]ed)|untagged|tolabel|tobelabell?ed)"
    r"(images|imgs|data|set|batch|part)?\d*"
)
_COMPANION_ENDINGS = frozenset(
    f".{extension}"
    for extension in (
        *("txt", "md", "csv", "tsv", "json", "jsonl", "xml", "xmp", "yaml", "yml", "toml", "ini", "log"),
        *("html", "pdf", "py", "ipynb", "sh", "aae", "db", "cache", "npy", "mat", "xlsx", "docx"),
        *("xlsm", "xlsb", "xls", "ods", "parquet", "names", "lst"),
    )
)


_NO_GROUP = {"", "na", "n/a", "nan", "nat", "none", "null", "unknown", "missing", "-", "?"}

AS_MULTI_LABEL = remedy("Let an image have several labels, or none.", task="multi_label")


class SeveralLabels(InputError):
    """Data that was read as single-label may be multi-label."""

    is_sure = True

    def __init__(self, message: str, remedies: Sequence[Remedy] = (AS_MULTI_LABEL,)) -> None:
        super().__init__(message, remedies=remedies)


class MaybeSeveralLabels(SeveralLabels):
    """The labels may as well be other cells."""

    is_sure = False


class TooManyImages(InputError):
    """No form of the data may have so many."""


class TooManyForMemory(InputError):
    """Another form of the data may have so many."""


class TooManyClasses(InputError):
    may_be_sets = False
    location = ""


NEEDS_TASK = (
    "Multi-label data needs task=multi_label; for a single-label model, keep one label for each image."
)


class Reject(NamedTuple):
    path: str
    reason: str
    unreadable: bool = True  # counts towards max_reject_fraction


@functools.lru_cache(maxsize=MAX_CLASSES)
def split_named(word: str) -> int:
    """The split that a name such as `val`, `test_set` or `TrainData` is."""
    return _SPLIT_WORDS.get(_AFTER_SPLIT.sub("", word.strip().lower()), NO_SPLIT)


def words_of(name: str) -> list[str]:
    return [word.lower() for word in re.findall(r"[A-Z]?[a-z]+|[A-Z]+", name)]


def split_within(name: str) -> int:
    """The one split that a name such as `cifar_train-0001.tfrecord` or `seg_test` mentions."""
    found = {split_named(word) for word in words_of(name)} - {NO_SPLIT}
    return found.pop() if len(found) == 1 else NO_SPLIT


def split_of_shard(path: str) -> int:
    """The split that a file of many images is named for, or else the one that its folders are."""
    split = split_within(storage.name(path))
    return split_within(path) if split == NO_SPLIT else split


def split_of_list(path: str) -> int:
    """The split that a list or table is named for. Validation is drawn from a `trainval`."""
    return split_within(re.sub(r"(?i)(train)val|(train|val|test)list", r"\1\2 ", path))


def split_of_folders(path: str, label: str) -> int:
    return _split_of_folder(path[: path.rfind("/") + 1], label)


@functools.lru_cache(maxsize=1 << 16)
def _split_of_folder(folder: str, label: str) -> int:
    if storage.is_absolute(folder):
        return NO_SPLIT
    return min((split_named(name) for name in folder.split("/")[:-1] if name != label), default=NO_SPLIT)


def is_companion(path: str) -> bool:
    """Whether the name is that of notes or annotations, which nobody expects to be an image."""
    if path.endswith((".jpg", ".png")) or path[-1:].isdigit():  # a digit ends a row of a packed file
        return False
    return path[path.rfind(".") :].lower() in _COMPANION_ENDINGS or path.endswith(("README", "LICENSE"))


@functools.lru_cache(maxsize=MAX_CLASSES)
def class_name(spelling: str) -> str:
    printable = spelling.encode(errors="backslashreplace").decode()
    return re.sub(r"^[\s\u200b\ufeff]+|[\s\u200b\ufeff]+$", "", unicodedata.normalize("NFC", printable))


@functools.lru_cache(maxsize=MAX_CLASSES)
def means_no_label(name: str) -> bool:
    """Whether it is a name such as `no_label` or `Unlabeled`, where tools put what nobody has labelled."""
    return _NO_CLASS.fullmatch(re.sub(r"[\W_]+", "", name.lower())) is not None


def file_key(path: str, size: int, stamp: str) -> int:
    return hash64(f"{path}\0{size}\0{stamp}")


def located(base: str, path: str) -> str:
    return path if storage.is_absolute(path) else storage.join(base, path)


class Rows:
    """Collects a source's images. Paths are relative to `base` wherever they lie below it."""

    def __init__(self, base: str) -> None:
        self.base = base
        self.task: Task = TASKS["single_label"]  # says what the names in `classes` mean
        self.source = ""  # how the data was read, as in "class folders"
        self.labels_from: Literal["folders", "pattern"] | None = None  # where the paths give the labels
        self.paths: list[str] = []
        self.keys, self.sizes, self.groups = array("Q"), array("Q"), array("Q")
        self.labels, self.splits = array("I"), array("B")
        self.classes: dict[str, int] = {}
        self.class_order: list[str] = []  # where the source numbers its classes
        self.label_file, self.label_title = "", ""  # the table and the column of the labels, if any
        self.record_image = ""  # for TFRecords, the feature that holds the image
        self.is_packed = False  # read from containers, whose readers have seen to the files beside the images
        self.rejects: list[Reject] = []
        self.warnings: list[str] = []
        self.accounted_for: set[str] = set()  # the tables and lists that were used, or warned of
        self.unlabelled: Counter[str] = Counter()  # images under names that mean no label
        # Labels as they are written: of the rows, and of the files that are missing or cannot be images.
        self.labels_kept: set[str] = set()
        self.labels_rejected: set[str] = set()
        self.columns: dict[str, Column] = {}  # those that training does not use
        self.doubts: list[InputError] = []  # the first stops the run, if this reading is the one that is used
        self.applied: set[str] = set()  # the settings that this reading had a use for
        self.lacking: dict[str, InputError] = {}  # by setting, a column that another table may yet supply
        self.group_is_guessed = False  # from a title such as case_id, which may as well number the images
        self._group_ids: dict[str, int] = {}

    def doubt(self, message: str, *remedies: Remedy) -> None:
        self.doubts.append(InputError(message, remedies=remedies))

    def group_id(self, name: str) -> int:
        """Spellings such as p3 and P3, or 3 and 003, get the id of the first. 0 is no group."""
        if (known := self._group_ids.get(name)) is None:
            folded = unicodedata.normalize("NFKC", spelling := class_name(name)).casefold()
            known = 0 if folded in _NO_GROUP else hash64(f"group {spelling}")
            folded = (folded.lstrip("0") or "0") if folded.isdecimal() else folded
            known = self._group_ids[name] = self._group_ids.setdefault(folded, known)
        return known

    def group_spellings(self) -> Mapping[str, int]:
        return self._group_ids

    def add(
        self, path: str, size: int, stamp: str, label: str, split: int = NO_SPLIT, group: str = ""
    ) -> None:
        if is_new := label not in self.classes:
            if not (label := self._class_of(label)):
                return self.reject(path, "no label", unreadable=False)
            if (is_new := label not in self.classes) and self._means_no_label(label):
                label = class_name(label)
                self.unlabelled[label] += 1
                return self.reject(path, f"no label: '{label}' is no class", unreadable=False)
        if fault := size_fault(size):
            return self.reject(path, fault, unreadable=not is_companion(path), label=label)
        self.paths.append(path)
        self.keys.append(file_key(path, size, stamp))
        self.sizes.append(size)
        self.labels.append(self.classes.setdefault(label, len(self.classes)))
        self.splits.append(split)
        self.groups.append(self.group_id(group) if group else 0)
        if len(self.paths) > MAX_IN_MEMORY:
            raise too_many_for_memory(self.base)
        if is_new:
            self.labels_kept.add(label)
            self._check_new_class(label)

    def _class_of(self, label: str) -> str:
        return class_name(label)

    def _means_no_label(self, name: str) -> bool:
        return means_no_label(name)

    def _check_new_class(self, name: str) -> None:
        if len(self.classes) > MAX_CLASSES:
            fault = too_many_classes(self.base)
            fault.may_be_sets = any(re.search(r"[\s|;,]", name) for name in self.classes)
            raise fault

    def label_names(self) -> list[str]:
        return list(self.classes)

    def rename(self, names: Mapping[str, str]) -> None:
        """`names` has a new one for each of `label_names`. Classes that get the same name become one."""
        old, self.classes = self.classes, {}
        ids = [self.classes.setdefault(names[name], len(self.classes)) for name in old]
        if len(self.classes) < len(old):
            self.labels = array("I", (ids[label] for label in self.labels))

    def take(self, other: "Rows") -> None:
        """Adds another reading of the same base, whose classes are among these."""
        ids = [self.classes[name] for name in other.classes]
        self.paths += other.paths
        self.keys += other.keys
        self.sizes += other.sizes
        self.groups += other.groups
        self.splits += other.splits
        self.labels.extend(ids[label] for label in other.labels)
        settled = {located(self.base, path) for path in other.paths} | {
            reject.path for reject in other.rejects
        }
        self.rejects = [reject for reject in self.rejects if reject.path not in settled] + other.rejects
        self.warnings += other.warnings
        self.unlabelled += other.unlabelled
        self.take_labels(other)
        self.accounted_for |= other.accounted_for
        self.take_notes(other)

    def take_labels(self, other: "Rows") -> None:
        self.labels_kept |= other.labels_kept
        self.labels_rejected |= other.labels_rejected

    def lost_classes(self) -> list[str]:
        """The classes all of whose files were rejected as they were listed."""
        return [] if self.task.is_numeric else sorted(self.labels_rejected - self.labels_kept)

    def take_notes(self, other: "Rows") -> None:
        """Takes the other columns and the open questions of a reading that this one stands for."""
        self.columns = other.columns | self.columns
        self.doubts += other.doubts
        self.applied |= other.applied

    def drop(self, is_unwanted: Callable[[str], bool]) -> None:
        self.keep([at for at, path in enumerate(self.paths) if not is_unwanted(path)])

    def keep(self, kept: list[int]) -> None:
        names = list(self.classes)
        self.classes = {}
        self.labels = array(
            "I", (self.classes.setdefault(names[self.labels[at]], len(self.classes)) for at in kept)
        )
        self.paths = [self.paths[at] for at in kept]
        for column in (self.keys, self.sizes, self.groups, self.splits):
            column[:] = array(column.typecode, [column[at] for at in kept])

    def reject(self, path: str, reason: str, unreadable: bool = True, label: str = "") -> None:
        if unreadable and (label := self._class_of(label)) and not self._means_no_label(label):
            self.labels_rejected.add(label)
        self.rejects.append(Reject(path if "://" in path else located(self.base, path), reason, unreadable))


def no_images_left(classes: list[str]) -> str:
    return (
        f"No images are left of {listed(classes)}, so a model will not learn {'them' if classes[1:] else 'it'}. "
        "If that is not meant, bring the files back, or mend those that the data report lists as rejected."
    )


def too_many_images(location: str) -> InputError:
    return TooManyImages(f"{location} holds more than {MAX_IMAGES:,} images, which is the limit. Use a part.")


def too_many_rows(location: str) -> InputError:
    return TooManyImages(
        f"{location} has more than {MAX_IMAGES:,} rows, which is the limit for a label table. Use a part, or give "
        "each image one row."
    )


def too_many_for_memory(location: str, reason: str = "", remedies: Sequence[Remedy] = ()) -> InputError:
    return TooManyForMemory(
        f"{location} holds more than {MAX_IN_MEMORY:,} images, which is the limit for data in this form"
        f"{reason and f', because {reason}'}. These forms can have {MAX_IMAGES:,}: class folders; a CSV, JSONL or "
        "Parquet table that gives each image's whole path with its label, split and group; and many Parquet, "
        "WebDataset or TFRecord files that hold the labels too.",
        remedies=remedies,
    )


def too_many_classes(location: str) -> TooManyClasses:
    fault = TooManyClasses(
        f"{location} has more than {MAX_CLASSES:,} classes, which is the limit. Check that the folders or the "
        "label column really name classes. Several labels in a cell need task=multi_label, and numbers to "
        "predict need task=regression."
    )
    fault.location = location
    return fault


def some_of(rejects: list[Reject]) -> str:
    lines = [f"\n  {reject.path}: {reject.reason}" for reject in rejects[:5]]
    return "".join(lines) + (f"\n  and {len(rejects) - 5:,} more" if len(rejects) > 5 else "")


def refuse_many_rejects(
    rejects: list[Reject], others: int, limit: float, full_list: str = "", count: int = 0
) -> None:
    """`count` is the number of unreadable files, where `rejects` names only some."""
    unreadable = [reject for reject in rejects if reject.unreadable]
    count = count or len(unreadable)
    total = count + others
    if unreadable and count / total > limit:
        enough = min(100, math.floor(100 * count / total) + 1) / 100
        where = f" All are listed in {full_list}." if full_list else ""
        raise InputError(
            f"{count:,} of {total:,} images ({count / total:.1%}) cannot be read, and "
            f"max_reject_fraction allows {limit:.1%}. Mend or remove them, or raise that setting."
            f"{where}{some_of(unreadable)}",
            remedies=[remedy("Leave out the images that cannot be read.", max_reject_fraction=enough)]
            if others
            else [],
        )


def refuse_few_classes(
    data: str, task: Task, names: Iterable[str], rejects: list[Reject], warnings: Sequence[str] = ()
) -> None:
    """Refuses images whose label names leave a model nothing to tell apart."""
    if task.is_numeric:
        kinds, kind, needs = (
            list(names),
            "number",
            "A model needs images with at least two different numbers.",
        )
    else:
        kinds, kind = list({label for name in names for label in task.labels_in(name)}), "class"
        needs = (
            "A classifier needs images of at least two classes, such as DATA/cat/1.jpg and DATA/dog/2.jpg."
        )
    if len(kinds) < 2:
        found = f"only one {kind}, '{kinds[0]}'" if kinds else "no usable labelled images"
        raise InputError(
            f"{data} has {found}. {needs}{' Left out:' if rejects else ''}{some_of(rejects)}"
            + "".join(f"\n{warning}" for warning in warnings[:5])
        )
