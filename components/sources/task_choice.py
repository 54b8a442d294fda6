"""Chooses the task. Data is read as single-label first, and as multi-label only where it plainly is.

Numbers are never guessed, since classes are often numbered.
"""

import contextlib
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from components.sources import numbers
from components.sources.containers import Container
from components.sources.label_cells import PLURAL_TITLES, are_decimals, are_interchangeable, cut
from components.sources.label_sets import TASK, SetRows, is_multi_label
from components.sources.rows import AS_MULTI_LABEL, Rows, SeveralLabels, TooManyClasses
from trainer.errors import InputError, remedy
from trainer.settings import Settings
from trainer.tasks.label_sets import NO_LABEL
from trainer.tasks.task import task_named

Reading = tuple[Rows, list[Container]]

# How many images must have several labels: any one of these pairs of a count and a share. Repeated rows
# need more than lists do, since a correction or a second opinion is often added as a row.
_ENOUGH_LISTS = ((1, 0.25), (2, 0.05), (20, 0.01))
_ENOUGH_REPEATS = ((3, 0.2), (50, 0.05))


class _Sign(NamedTuple):
    """A sign that data which was read as single-label has several labels for an image."""

    says: str
    is_strong: bool  # it is how multi-label data is written
    is_common: bool = True  # it is more than a slip in a few rows


def read_for_task(settings: Settings, read: Callable[[Settings], Reading]) -> Reading:
    """The rows are `SetRows`, with one for each file, if the task is multi-label."""
    if is_multi_label(settings):
        return _as_sets(settings, read)
    if numbers.is_numeric(settings):
        return _as_numbers(settings, read)
    may_choose = settings.task == "auto"
    try:
        rows, containers = read(settings)
    except (SeveralLabels, TooManyClasses) as refusal:
        if not may_choose or (isinstance(refusal, TooManyClasses) and not refusal.may_be_sets):
            raise
        try:
            reading = _as_sets(settings, read)
        except InputError:
            if isinstance(refusal, SeveralLabels) and refusal.is_sure:
                raise
            raise refusal from None
        if _is_plain(reading[0]):
            return reading
        raise
    if may_choose and numbers.are_measurements(rows.classes, len(rows.paths)):
        rows.doubt(
            f"The labels in {rows.label_file or rows.base} are {len(rows.classes):,} different numbers, such as "
            f"{max(rows.classes, key=len)}. To predict a number, set task=regression. If each is a class, set "
            "task=single_label.",
            numbers.as_numbers(),
            remedy("Take each number for a class.", task="single_label"),
        )
        return rows, containers
    if rows.labels_from:
        return rows, containers
    for sign, is_strong, is_common in filter(None, (_lists_in(rows), _repeats_in(rows))):
        if may_choose and is_strong:
            with contextlib.suppress(InputError):
                if _is_plain((reading := _as_sets(settings, read))[0]):
                    return reading
        said = f"{sign} If an image may have several labels, set task=multi_label."
        if may_choose and is_common:
            one = remedy("Give each image one class, as it is written.", task="single_label")
            rows.doubt(
                f"{said} If not, set task=single_label.",
                *((AS_MULTI_LABEL, one) if is_strong else (one, AS_MULTI_LABEL)),
            )
        else:
            rows.warnings.append(said)
    return rows, containers


def _as_sets(settings: Settings, read: Callable[[Settings], Reading]) -> Reading:
    rows, containers = read(settings.model_copy(update={"task": TASK.name}))
    sets = SetRows.of(rows)
    sets.join_repeats()
    if list(sets.classes) == [NO_LABEL]:
        raise InputError(
            f"No image in {sets.label_file or sets.base} has any label. Label some, or check label_column."
        )
    return sets, containers


def _as_numbers(settings: Settings, read: Callable[[Settings], Reading]) -> Reading:
    try:
        rows, containers = read(settings.model_copy(update={"class_names": "none"}))
    except TooManyClasses as refusal:
        raise numbers.too_many_numbers(refusal.location) from None
    rows.task = task_named(settings.task)
    rows.applied.discard("class_names")
    numbers.name_numbers(rows)
    return rows, containers


def _is_plain(rows: Rows) -> bool:
    if not isinstance(rows, SetRows) or rows.is_doubtful or len(rows.classes) < 2:
        return False
    sizes = np.array([len(TASK.labels_in(name)) for name in rows.classes])[np.asarray(rows.labels)]
    are_captions = len(rows.label_names()) > max(20, 0.8 * sizes.sum())
    return not are_captions and _is_enough(int((sizes > 1).sum()), len(sizes), _ENOUGH_LISTS)


def _is_enough(count: int, total: int, enough: tuple[tuple[int, float], ...]) -> bool:
    return any(count >= max(fewest, share * total) for fewest, share in enough)


def _lists_in(rows: Rows) -> _Sign | None:
    """A class that may be several labels, and whether that is likely."""
    if are_decimals(rows.classes):
        return None
    found = cut(rows.classes, rows.label_title)
    several = {name: labels for name, labels in zip(rows.classes, found.labels, strict=True) if labels[1:]}
    alone = {name for name, labels in several.items() if not rows.classes.keys().isdisjoint(labels)}
    # `tench, Tinca tinca` is worth no word. Words are only cut apart with a reason.
    is_likely = found.is_plain or "spaces" in found.how or are_interchangeable(found.labels)
    if not (suspects := alone or (several if is_likely else ())):
        return None
    return _Sign(
        f"'{min(suspects)}' in {rows.label_file or rows.base} may be one class or several.",
        found.is_plain or rows.label_title in PLURAL_TITLES,
    )


def _repeats_in(rows: Rows) -> _Sign | None:
    """Files that have rows under several labels, and whether that is how the table lists them."""
    keys = np.asarray(rows.keys)
    if not (np.diff(np.sort(keys)) == 0).any():
        return None
    labels = np.asarray(rows.labels)
    order = np.lexsort((labels, keys))
    same_file, same_label = np.diff(keys[order]) == 0, np.diff(labels[order]) == 0
    if not len(others := order[1:][same_file & ~same_label]):
        return None
    count, files = len(np.unique(keys[others])), len(keys) - int(same_file.sum())
    # Annotators mostly agree, and so repeat a label. A list of an image's labels does not.
    are_opinions = 4 * (same_file & same_label).sum() > count
    return _Sign(
        f"{count:,} image(s) have rows with different labels in {rows.label_file or rows.base}, such as "
        f"{rows.paths[others.min()]}, and will be left out.",
        not are_opinions and _is_enough(count, files, _ENOUGH_REPEATS),
        _is_enough(count, files, _ENOUGH_REPEATS),
    )
