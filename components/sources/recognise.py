"""Tells what kind of source a location is, and hands it to the code that reads that kind.

A file is packed images (`packed_formats`), or else a label table (`table_source`). A folder is read by
`label_pattern` if that is set, and otherwise by its tables, packed images or class folders (`folder_source`).
"""

import errno
import functools
from collections.abc import Callable

from components.sources import class_names, in_parts, unsupported
from components.sources.changes import refuse_changed
from components.sources.combining import read_tables
from components.sources.finder import Finder, looks_like_image
from components.sources.folder_source import read_labels_in
from components.sources.folders import doubt_lots, warn_of_left_out
from components.sources.joining import join_tables
from components.sources.label_table import LabelTable
from components.sources.masks import doubt_masks
from components.sources.packed_formats import read_packed
from components.sources.patterns import exclusion, read_by_pattern, without_excluded
from components.sources.rows import Rows, located
from components.sources.sidecars import Neighbours
from components.sources.source_files import files_in, folders_above
from components.sources.split_lists import apply_split_lists
from components.sources.table_source import read_table
from components.sources.unlabelled import without_unlabelled
from trainer import storage
from trainer.errors import InputError, Remedy, did_you_mean
from trainer.settings import Settings
from trainer.storage import Entry


def read_source(data: str, settings: Settings, read: Callable[[str, Settings], Rows] | None = None) -> Rows:
    """`read` reads a part of the source, in place of the whole."""
    try:
        rows = (read or (_read_file if storage.exists(data) else _read_listed))(data, settings)
    except PermissionError as error:
        raise InputError(
            f"No permission to read {error.filename}. Grant it, or move that out of the data."
        ) from None
    except OSError as error:
        if error.errno not in (errno.ELOOP, errno.ENAMETOOLONG, errno.ENOENT):  # an outage is worth a retry
            raise
        raise InputError(
            f"Cannot read {error.filename}: {error.strerror}. Mend it, or move it out of the data."
        ) from None
    if settings.exclude != "none":  # for a pattern that begins with an archive's name
        rows.drop(exclusion(settings))
    rows.warnings += [
        f"Left out {count:,} image(s) under '{name}', which means that they have no label. If it is a class, "
        "give it another name."
        for name, count in rows.unlabelled.items()
    ]
    return rows


def _read_file(location: str, settings: Settings) -> Rows:
    if rows := read_packed(location, None, settings, read_folder):
        return rows
    unsupported.refuse_as_table(location)
    return read_table(location, settings)


def _read_listed(data: str, settings: Settings) -> Rows:
    if not (files := files_in(data)):
        raise _nothing_at(data)
    rows = read_folder(data, files, settings)
    # A table that is newer than the listing may describe other images under the same names.
    inside = data.rstrip("/") + "/"
    used = {location.removeprefix(inside) for location in rows.accounted_for}
    refuse_changed((inside + file.path, file.stamp) for file in files if file.path in used)
    return rows


def read_folder(base: str, files: list[Entry], settings: Settings) -> Rows:
    """Reads a folder, or an archive that stands for one, from its listed files."""
    labelled = without_unlabelled(base, files, settings)  # a table may still name the others
    if files and not labelled and not in_parts.view.get():
        raise InputError(
            f"Every file in {base} lies in unlabelled={settings.unlabelled}. Pass labelled images as the data."
        )
    kept = without_excluded(labelled, settings)
    if labelled and not kept:
        raise InputError(f"exclude={settings.exclude} leaves out every file in {base}. Narrow it.")
    neighbours = Neighbours(base, kept, settings)
    finder = Finder(base, lambda: files, exclusion(settings))
    packed = functools.partial(read_packed, base, kept, settings, read_folder)
    if settings.label_pattern == "none":
        rows = read_labels_in(finder, neighbours, settings, packed)
    else:
        is_loose = any(looks_like_image(file.path) for file in kept)
        rows = (None if is_loose else packed()) or read_by_pattern(base, kept, settings)
    if rows.is_packed:
        return rows
    if rows.labels_from:
        warn_of_left_out(rows)
        doubt_masks(rows)
    joined = join_tables(rows, neighbours, finder, settings)
    apply_split_lists(rows, neighbours, settings)
    class_names.apply_class_names(rows, neighbours.paths, settings)
    rows.accounted_for |= joined
    neighbours.doubt_unused(rows, lambda path: _ways_to_use(located(base, path), finder, settings))
    doubt_lots(rows)
    if len(kept) < len(labelled):
        rows.source += f", without {len(labelled) - len(kept):,} excluded file(s)"
    elif settings.exclude != "none":
        rows.warnings.append(f"exclude={settings.exclude} matches no file in {base}.")
    return rows


def _ways_to_use(location: str, finder: Finder, settings: Settings) -> list[Remedy]:
    try:
        table = LabelTable(location, finder, settings)
        rows = read_tables(finder.base, [table])
        return [table.how_to_use[1]] if 1 < len(rows.classes) < len(rows.paths) else []
    except InputError:
        return []


def _nothing_at(data: str) -> InputError:
    above, name = next(folders_above(data), None), storage.name(data)
    beside = storage.list_folders(above) if above else [name]
    if name in beside:
        return InputError(f"{data} is empty. Put a folder of images there for each class.")
    return InputError(f"{data} does not exist. Check the location.{did_you_mean(name, beside)}")
