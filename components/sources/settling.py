"""The last checks of a reading, which are the same for every source. A doubtful one stops here."""

import contextlib
import unicodedata
from array import array
from collections import Counter
from collections.abc import Iterator

import numpy as np

from components.sources.label_sets import TASK, SetRows
from components.sources.rows import Rows
from trainer.errors import InputError, remedy
from trainer.settings import SPLIT_LISTS, Settings

_COLUMNS = ("path_column", "label_column", "split_column", "group_column", "image_feature", "label_feature")
_OF_A_SOURCE = (*_COLUMNS, "sheet", "label_pattern", "class_names", "minus_one", "blank_labels", *SPLIT_LISTS)


def settle(rows: Rows, settings: Settings) -> None:
    refuse_doubts(rows, settings)
    settle_similar_classes(rows, settings, np.bincount(rows.labels, minlength=len(rows.classes)))
    if rows.group_is_guessed:
        groups = np.asarray(rows.groups)
        count = len(np.unique(groups[groups > 0]))
        # The column only numbers the images, or is the classes under other names.
        if count == np.count_nonzero(groups) or (
            count == len(rows.classes) == len(set(zip(rows.groups, rows.labels, strict=True)))
            and not rows.task.is_numeric  # each patient may well have an age of their own
        ):
            rows.groups = array("Q", bytes(8 * len(groups)))


def refuse_doubts(rows: Rows, settings: Settings) -> None:
    with keeping_exclusions(settings):
        for fault in (*rows.lacking.values(), *rows.doubts):
            raise fault
    _refuse_unused_settings(rows, settings)


@contextlib.contextmanager
def keeping_exclusions(settings: Settings) -> Iterator[None]:
    """A remedy that excludes more must go on excluding what the user did."""
    try:
        yield
    except InputError as fault:
        for one in fault.remedies:
            if "exclude" in one["settings"] and settings.exclude != "none":
                one["settings"]["exclude"] = f"{settings.exclude},{one['settings']['exclude']}"
        raise


def _refuse_unused_settings(rows: Rows, settings: Settings) -> None:
    typed = [name for name in _OF_A_SOURCE if getattr(settings, name) not in ("auto", "none")]
    if unused := [name for name in typed if name not in rows.applied]:
        hint = " For groups in folders or file names, set group_pattern." if "group_column" in unused else ""
        defaults = {name: Settings.model_fields[name].default for name in unused}
        raise InputError(
            f"{' and '.join(unused)} {'do' if unused[1:] else 'does'} not apply to {rows.base}, which is read as "
            f"{rows.source}. Leave {'them' if unused[1:] else 'it'} out.{hint}",
            remedies=[remedy(f"Do without {' and '.join(unused)}.", None, **defaults)],
        )


def settle_similar_classes(rows: Rows, settings: Settings, sizes: np.ndarray) -> None:
    """`sizes` counts each class's images. Single letters are left alone: a and A are two classes of handwriting."""
    spellings: dict[str, list[str]] = {}
    for name in rows.label_names():
        folded = unicodedata.normalize("NFKC", name).rstrip(".。")
        spellings.setdefault(folded.casefold() if len(folded) > 1 else folded or name, []).append(name)
    similar = [names for names in spellings.values() if names[1:]]
    if not similar or settings.similar_classes == "keep":
        return
    counts: Counter[str] = Counter()
    for name, count in zip(rows.classes, sizes, strict=True):
        counts.update(
            dict.fromkeys(TASK.labels_in(name) if isinstance(rows, SetRows) else [name], int(count))
        )
    for names in similar:
        names.sort(key=lambda name: (-counts[name], name))
    if settings.similar_classes == "auto":
        shown = " and ".join(f"'{name}' ({counts[name]:,})" for name in similar[0][:4])
        raise InputError(
            f"{rows.label_file or rows.base} has the classes {shown}, which differ only in letter case, width or "
            "a final dot. Spell them alike, or set similar_classes to merge or keep.",
            remedies=[
                remedy("Make them one class, under the commonest spelling.", similar_classes="merge"),
                remedy("Keep them as different classes.", similar_classes="keep"),
            ],
        )
    rows.rename({name: names[0] for names in spellings.values() for name in names})
