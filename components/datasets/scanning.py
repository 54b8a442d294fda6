"""Turns a source into a listing: in memory if it is small, and in parts if it is not."""

import contextlib
import functools
import gc
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from components.datasets.gathering import GATHERED, Gathered
from components.datasets.large_listing import LargeListing, PartFiles
from components.datasets.listing import LISTED, Listing, ListingHeader, counted
from components.sources import in_parts, rows, settling, unsupported
from components.sources.containers import Container, read_anywhere
from components.sources.in_parts import Attempts, NeedsWhole, TooLarge
from components.sources.label_sets import SetRows
from components.sources.other_columns import complete
from components.sources.partition import parts_of
from components.sources.path_groups import group_by_paths
from components.sources.recognise import read_source
from components.sources.rows import ANY_SPLIT, NO_SPLIT, TEST, TRAIN, VALIDATION, Rows, is_companion
from components.sources.task_choice import read_for_task
from components.sources.unlabelled import read_unlabelled
from trainer import storage
from trainer.data.dataset import SPLITS
from trainer.errors import InputError
from trainer.settings import Settings
from trainer.storage import Entry, columns
from trainer.tasks.task import Task

NAMED_CLASSES = 10


class _Reading(NamedTuple):
    found: Rows
    containers: list[Container]
    batches: Callable[[], Iterator[np.ndarray]]  # of the type GATHERED
    gathered: Gathered | None = None


def listed(data: str, settings: Settings, indexes: str, is_for_training: bool) -> Listing:
    shared = Attempts()
    with _seldom_collecting(), in_parts.using(in_parts.attempts, shared):
        try:
            return _listing(data, _read_whole(data, settings, indexes), settings, indexes, is_for_training)
        except TooLarge as stop:  # the next reading waits, since a handler holds on to all that was read
            packed, shared.stops_early = stop.packed, False
        reading = _read_large(data, settings, indexes, packed, shared)
        return _listing(data, reading, settings, indexes, is_for_training)


def listed_unlabelled(data: str, settings: Settings, indexes: str) -> Listing:
    location = storage.absolute(settings.unlabelled)
    read = functools.partial(read_source, read=functools.partial(read_unlabelled, data=data))
    with _seldom_collecting():
        found, containers = read_anywhere(location, settings, read, indexes)
    reading = _in_one_batch(found, containers)
    try:
        listing = _listing(location, reading, settings, indexes, is_for_training=False)
    except InputError as error:
        raise InputError(f"In unlabelled={location}: {error}", remedies=error.remedies) from None
    return listing.with_fields(source=f"Read {location}: {listing.count:,} unlabelled image(s).")


@contextlib.contextmanager
def _seldom_collecting() -> Iterator[None]:
    """Python's garbage collector would otherwise go over the entries again and again."""
    usual = gc.get_threshold()
    gc.set_threshold(1_000_000)
    try:
        yield
    finally:
        gc.set_threshold(*usual)


def _read_whole(data: str, settings: Settings, indexes: str) -> _Reading:
    with unsupported.explained(data), settling.keeping_exclusions(settings):
        found, containers = read_for_task(
            settings, lambda chosen: read_anywhere(data, chosen, read_source, indexes)
        )
    unsupported.refuse_among(found)
    settling.settle(found, settings)
    group_by_paths(found, settings)
    return _in_one_batch(found, containers)


def _in_one_batch(found: Rows, containers: list[Container]) -> _Reading:
    batch = np.empty(len(found.paths), GATHERED)
    batch["key"], batch["size"], batch["group"] = found.keys, found.sizes, found.groups
    batch["label"], batch["split"] = found.labels, found.splits
    batch["name"] = np.fromiter(map(columns.hash64, found.paths), np.uint64, len(batch))
    batch["is_likely"] = ~np.fromiter(map(is_companion, found.paths), bool, len(batch))
    return _Reading(found, containers, lambda: iter([batch]))


def _read_large(
    data: str, settings: Settings, indexes: str, packed: Sequence[Entry], shared: Attempts
) -> _Reading:
    """Where the parts are refused, or might differ from the whole, a source that is small enough is read whole."""
    try:
        for drops_guessed_groups in (False, True):
            gathered = Gathered(data, settings, indexes, shared.scratch, drops_guessed_groups)
            gathered.read(parts_of(data, settings, packed, shared))
            if not gathered.must_be_read_again:
                break
    except rows.TooManyImages:
        raise
    except NeedsWhole as fault:
        refusal = rows.too_many_for_memory(data, fault.reason, fault.remedies)
    except InputError as fault:
        refusal = fault.with_traceback(None)
    else:
        if gathered.is_exact or not _may_read_whole(shared, gathered.count):
            return _Reading(gathered.whole, list(gathered.containers), gathered.batches, gathered)
        refusal = rows.too_many_for_memory(data)
    if _may_read_whole(shared):
        with contextlib.suppress(rows.TooManyForMemory):
            return _read_whole(data, settings, indexes)
    raise refusal


def _may_read_whole(shared: Attempts, count: int = 0) -> bool:
    is_listable = all(files.count <= 2 * rows.MAX_IN_MEMORY for files in shared.folders.values())
    return shared.may_fit and is_listable and count <= rows.MAX_IN_MEMORY


def _listing(
    data: str, reading: _Reading, settings: Settings, indexes: str, is_for_training: bool
) -> Listing:
    found, containers, batches, gathered = reading
    task, (classes, labels) = found.task, _names_and_classes(found)
    place = {name: index for index, name in enumerate(classes)}
    ids = np.array([place[name] for name in found.classes], np.uint32)
    sizes, splits = np.zeros(len(classes), np.int64), np.zeros(NO_SPLIT + 1, np.int64)
    for batch in batches():
        sizes += np.bincount(ids[batch["label"][batch["is_likely"]]], minlength=len(sizes))
        splits += np.bincount(batch["split"][batch["is_likely"]], minlength=len(splits))
    count, unreadable = int(sizes.sum()), gathered.unreadable if gathered else 0
    rows.refuse_many_rejects(found.rejects, count, settings.max_reject_fraction, count=unreadable)
    used = {name: size for name, size in zip(classes, sizes.tolist(), strict=True) if size}
    present = {name: size for name, size in counted(task, classes, labels or classes, sizes).items() if size}
    masks = np.full(NO_SPLIT + 1, 1 << TEST, np.uint8)
    if is_for_training:
        rows.refuse_few_classes(data, task, used, found.rejects, found.warnings)
        masks = _allowed_splits(splits, data)
        if lost := found.lost_classes():
            found.warnings.append(rows.no_images_left(lost))

    def final(batch: np.ndarray) -> np.ndarray:
        listed = np.empty(len(batch), LISTED)
        for name in ("key", "name", "group", "size"):
            listed[name] = batch[name]
        listed["label"], listed["allowed"] = ids[batch["label"]], masks[batch["split"]]
        return listed

    header = ListingHeader(
        classes=classes,
        count=count,
        class_count=len(present),
        record_image=found.record_image,
        labels=labels,
        task=task.name,
    )
    listing = Listing(
        header,
        data,
        found.base,
        found.paths,
        np.empty(0, LISTED) if gathered else final(next(batches())),
        found.rejects,
        found.warnings,
        _sentence(data, found.source, _held(task, used, present, int(splits.sum())), splits),
        containers,
        indexes,
        complete(found.columns),
    )
    if not (gathered and count):
        return listing
    files = PartFiles()
    for batch, texts in zip(batches(), gathered.texts, strict=True):
        files.add(final(batch), texts)
    return LargeListing(listing, files)


def _sentence(data: str, how: str, held: str, splits: np.ndarray) -> str:
    """`splits` counts the images of each."""
    marked = zip(SPLITS, splits.tolist(), strict=False)
    given = ", ".join(f"{count:,} as {name}" for name, count in marked if count)
    return f"Read {data}{f' as {how}' if how else ''}: {held}{f', with {given}' if given else ''}."


def _held(task: Task, used: dict[str, int], present: dict[str, int], total: int) -> str:
    """`used` counts the images of each label name, and `present` those of each class."""
    images, names = f"image{'s' if total != 1 else ''}", list(used)
    if task.is_numeric and names:
        return f"{total:,} {images} with {len(names):,} different number(s) from {names[0]} to {names[-1]}"
    counts = [f"{name} {count:,}" for name, count in present.items()]
    more = f" and {len(counts) - NAMED_CLASSES:,} more" if len(counts) > NAMED_CLASSES else ""
    named = f"({', '.join(counts[:NAMED_CLASSES])}{more})"
    if not task.lists_labels:
        return f"{total:,} {images} in {len(counts):,} class{'es' if len(counts) != 1 else ''} {named}"
    labels = f"{len(counts):,} label{'s' if len(counts) != 1 else ''}"
    bare = sum(size for name, size in used.items() if not task.labels_in(name))
    return f"{total:,} multi-label {images} with {labels} {named}, {bare:,} of them with no label"


def _names_and_classes(found: Rows) -> tuple[list[str], list[str]]:
    """A listing header's `classes` and `labels`."""
    if found.task.is_numeric:
        return sorted(found.classes, key=float), found.task.labels_in("0")
    if isinstance(found, SetRows) and (labels := _in_order(found)):
        return sorted(found.classes), labels
    return _in_order(found), []


def _in_order(found: Rows) -> list[str]:
    names = dict.fromkeys(found.label_names())
    if found.class_order:
        return [name for name in dict.fromkeys([*found.class_order, *names]) if name in names]
    if all(name.isdecimal() for name in names):
        return sorted(names, key=lambda name: (len(name.lstrip("0")), name.lstrip("0"), name))
    return sorted(names)


def _allowed_splits(given: np.ndarray, data: str) -> np.ndarray:
    """A split that the user did not supply is drawn from the unassigned images, and from a larger train."""
    masks = np.array([1 << TRAIN, 1 << VALIDATION, 1 << TEST, ANY_SPLIT], np.uint8)
    if not given[NO_SPLIT] and not given[TRAIN]:
        raise InputError(
            f"{data} has nothing to train on: every image is marked as validation or test. "
            "Add a train split, or pass a folder that holds the class folders themselves."
        )
    if given[NO_SPLIT] < given[TRAIN]:
        masks[TRAIN] |= sum(1 << split for split in (VALIDATION, TEST) if not given[split])
    return masks
