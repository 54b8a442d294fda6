"""Tells what kind of source a location is, and says so when it could be two."""

import errno
import re

from components.data.sources import tfrecords
from components.data.sources.finder import Finder, looks_like_image
from components.data.sources.folders import read_folders
from components.data.sources.rows import (
    MAX_IMAGES,
    NO_SPLIT,
    TEST,
    TRAIN,
    VALIDATION,
    Rows,
    is_companion,
    too_many_images,
)
from components.data.sources.tables.label_table import LabelTable
from components.data.sources.tables.table_layout import NotALabelTable
from trainer import storage
from trainer.data.images import is_litter
from trainer.errors import InputError, did_you_mean
from trainer.settings import Settings
from trainer.storage import Entry

MOST_TABLES = 12
_ARCHIVE = "is an archive. Unpack it and pass the folder."
_UNSUPPORTED = {
    (".zip", ".tar", ".tar.gz", ".tgz", ".tar.bz2", ".tar.xz", ".tar.zst", ".7z", ".rar"): _ARCHIVE,
    (".csv.gz", ".tsv.gz", ".jsonl.gz"): "is compressed. Unpack it first.",
    (".xlsx", ".xls", ".ods", ".numbers"): "is a spreadsheet. Save it as CSV and pass that.",
    (".parquet", ".arrow"): "is not a format that Shardline reads. Export the images to class folders.",
}
_ARCHIVE_SIGNATURES = (b"PK\x03\x04", b"\x1f\x8b", b"7z\xbc\xaf", b"Rar!", b"\xfd7zXZ")
# By these, the output of a run is known when it lies inside the data.
_OWN_FILES = re.compile(r"(.*/|)(?:datasets/(?:state|staging/\w{32})\.npz|runs/[^/]+/plan\.json)")


def read_source(data: str, settings: Settings) -> Rows:
    try:
        return _read_file(data, settings) if storage.exists(data) else _read_folder(data, settings)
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


def _read_file(location: str, settings: Settings) -> Rows:
    folder, name = storage.parent(location), storage.name(location)
    if tfrecords.is_tfrecord(location):
        beside = [storage.stat(storage.join(folder, name)) for name in tfrecords.CLASS_LISTS]
        return tfrecords.read_tfrecords(folder, [Entry(name, 0, "", 0)], list(filter(None, beside)), settings)
    _refuse_unsupported(location)
    with storage.open_read(location) as file:
        if file.read(8).startswith(_ARCHIVE_SIGNATURES):
            raise InputError(f"{location} {_ARCHIVE}")
    if looks_like_image(name):
        raise InputError(f"{location} is one image. Pass the folder that holds the class folders.")
    if tfrecords.has_usual_name(name):
        raise InputError(f"{location} is not a TFRecord file, plain or GZIP, or is damaged. Write it again.")
    finder = Finder(folder, lambda: _files_in(folder))
    try:
        table = LabelTable(location, finder, settings)
    except NotALabelTable:
        # As in annotations/labels.csv beside images/.
        above = storage.parent(folder)
        if above == "gs:/" or "images" not in storage.list_folders(above):
            raise
        images = [
            file._replace(path=f"images/{file.path}") for file in _files_in(storage.join(above, "images"))
        ]
        finder = Finder(above, lambda: images)
        table = LabelTable(location, finder, settings)
    return _read_tables(finder.base, [table])


def _read_folder(data: str, settings: Settings) -> Rows:
    files = _files_in(data)
    if not files:
        raise _nothing_at(data)
    in_folders: Rows | InputError
    try:
        in_folders = read_folders(data, [file for file in files if not tfrecords.has_usual_name(file.path)])
    except InputError as error:
        in_folders = error
    folders = in_folders if isinstance(in_folders, Rows) and len(in_folders.classes) > 1 else None
    tables, faults = _tables_in(data, files, settings, try_all=folders is None)
    serious = [fault for fault in faults if not isinstance(fault, NotALabelTable)]
    columns = (settings.path_column, settings.label_column, settings.group_column)
    asked_for_table = any(column.lower() not in ("auto", "none") for column in columns)
    if serious and (folders is None or asked_for_table or tables):
        raise serious[0]
    if tables:
        listed = _read_tables(data, tables)
        return listed if folders is None or asked_for_table else _one_reading(folders, listed, tables)

    packed = [file for file in files if file.size and tfrecords.has_usual_name(file.path)]
    if folders is None and not packed:
        unknown = [file for file in files if not is_companion(file.path) and not looks_like_image(file.path)]
        packed = unknown if unknown and tfrecords.is_tfrecord(storage.join(data, unknown[0].path)) else []
    packed = [file for file in packed if not file.path.endswith((".idx", ".index", ".json"))]
    if packed and folders and any(map(looks_like_image, folders.paths)):
        raise InputError(
            f"{data} is ambiguous: it holds both class folders and TFRecords, such as {packed[0].path}. "
            "Pass a folder with one or the other."
        )
    if packed:
        return tfrecords.read_tfrecords(data, packed, files, settings)
    if folders is None or not any(map(looks_like_image, folders.paths)):
        _refuse_unusable(data, files, faults)
    if isinstance(in_folders, InputError):
        raise in_folders
    in_folders.warnings += [
        f"Classes were taken from the folders, not from a table. {fault}" for fault in serious
    ]
    return in_folders


def _files_in(folder: str) -> list[Entry]:
    files, outputs = [], set()
    for file in storage.list_files(folder, skip=is_litter):
        files.append(file)
        if file.path.endswith((".npz", "plan.json")) and (own := _OWN_FILES.fullmatch(file.path)):
            outputs.add(own[1])
        if len(files) > 2 * MAX_IMAGES:  # leaves room for a file of annotations beside each image
            raise too_many_images(folder)
    prefixes = tuple(outputs - {""})
    return [file for file in files if not file.path.startswith(prefixes)] if prefixes else files


def _tables_in(
    data: str, files: list[Entry], settings: Settings, try_all: bool
) -> tuple[list[LabelTable], list[InputError]]:
    endings = (".csv", ".tsv", ".jsonl", *((".txt", ".json") if try_all else ()))
    paths = [file.path for file in files if file.path.lower().endswith(endings)]
    paths = [path for path in paths if "submission" not in storage.name(path).lower()]
    if len(paths) > MOST_TABLES:  # most are then annotations of single images
        stems = {file.path.rpartition(".")[0] for file in files if looks_like_image(file.path)}
        paths = [path for path in paths if path.rpartition(".")[0] not in stems]
    paths.sort(key=lambda path: (path.count("/"), path.endswith((".txt", ".json"))))
    finder = Finder(data, lambda: files)
    tables, faults = [], []
    for path in paths[:MOST_TABLES]:
        try:
            tables.append(LabelTable(storage.join(data, path), finder, settings))
        except InputError as fault:
            if not path.lower().endswith((".txt", ".json")):  # most of those are notes
                faults.append(fault)
    return tables, faults


def _read_tables(base: str, tables: list[LabelTable]) -> Rows:
    """Several tables are read together when each is one split's, and as one when they say the same."""
    splits = [table.own_split for table in tables]
    if len(tables) > 1 and NO_SPLIT not in splits and len(set(splits)) == len(splits):
        rows = Rows(base)
        for table in tables:
            table.read_into(rows, table.default_split)
        return rows
    readings = [Rows(base) for _ in tables]
    for table, rows in zip(tables, readings, strict=True):
        table.read_into(rows)
        if rows is not readings[0] and _contents(rows) != _contents(readings[0]):
            raise InputError(
                f"{base} is ambiguous: {tables[0].location} and {table.location} both label images, and "
                "they differ. Pass the table to use in place of the folder."
            )
    return readings[0]


def _contents(rows: Rows) -> set[tuple[str, str, int, int]]:
    names = list(rows.classes)
    return set(
        zip(rows.paths, (names[label] for label in rows.labels), rows.splits, rows.groups, strict=True)
    )


def _one_reading(folders: Rows, listed: Rows, tables: list[LabelTable]) -> Rows:
    """For data with both class folders and a table. They must sort the images alike."""
    folder_of = dict(zip(folders.paths, folders.labels, strict=True))
    pairs = {(folder_of.get(path), label) for path, label in zip(listed.paths, listed.labels, strict=True)}
    used = {folder for folder, _ in pairs}
    # As on Kaggle: one folder of labelled images, beside others that are not classes.
    one_folder = len(used) == 1 and len(listed.classes) > 1 and len(folder_of) < 10 * len(listed.paths)
    if not one_folder and not len(pairs) == len(used) == len(listed.classes):
        raise InputError(
            f"{folders.base} is ambiguous: its folders look like classes, but {tables[0].location} labels "
            "the images otherwise. To use the table, pass it in place of the folder; to use the folders, "
            "move it out."
        )
    if not one_folder and not any(table.has_splits_or_groups for table in tables):
        split_of = dict(zip(folders.paths, folders.splits, strict=True))
        given = zip(listed.paths, listed.splits, strict=True)
        if all(split in (NO_SPLIT, split_of.get(path)) for path, split in given):
            held_out = len(tables) == 1 and tables[0].default_split in (VALIDATION, TEST)
            if held_out and any(split_of.get(path) in (TRAIN, NO_SPLIT) for path in listed.paths):
                raise InputError(
                    f"{folders.base} is ambiguous: {tables[0].location} holds images out, but no table "
                    "lists those to train on. Add a train.csv, or move the table out."
                )
            return folders
    if unlisted := sum(map(looks_like_image, folder_of.keys() - set(listed.paths))):
        listed.warnings.append(f"Left out {unlisted:,} image(s) that {tables[0].location} does not list.")
    return listed


def _refuse_unusable(data: str, files: list[Entry], faults: list[InputError]) -> None:
    if any(file.path == "train.index" for file in files):
        raise InputError(f"{data} is a prepared dataset. Pass it to `shardline train`, or pass the images.")
    for file in files:
        _refuse_unsupported(storage.join(data, file.path))
    if faults:
        raise faults[0]


def _refuse_unsupported(location: str) -> None:
    for endings, remedy in _UNSUPPORTED.items():
        if location.lower().endswith(endings):
            raise InputError(f"{location} {remedy}")


def _nothing_at(data: str) -> InputError:
    above, name = storage.parent(data), storage.name(data)
    beside = storage.list_folders(above) if above != "gs:/" else [name]
    if name in beside:
        return InputError(f"{data} is empty. Put a folder of images there for each class.")
    return InputError(f"{data} does not exist. Check the location.{did_you_mean(name, beside)}")
