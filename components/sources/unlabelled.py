"""Lists the images that the setting `unlabelled` names, and keeps them out of the data's classes."""

import itertools
import os

from components.sources import containers
from components.sources.containers import PackedFiles
from components.sources.patterns import without_excluded
from components.sources.rows import Rows, TooManyForMemory, is_companion, some_of
from components.sources.source_files import Files, folders_above
from components.sources.spool import Scratch
from trainer import storage
from trainer.errors import InputError, did_you_mean, remedy
from trainer.settings import Settings
from trainer.storage import Entry

MAX_UNLABELLED = 500_000  # the prepare step converts them alone, and compares them with the held-out images
ONLY_CLASS = "unknown"


def without_unlabelled(base: str, files: list[Entry], settings: Settings) -> list[Entry]:
    """The files of the folder `base`, but for those of an `unlabelled` that lies inside it."""
    return files if settings.unlabelled == "none" else _outside(settings.unlabelled, base, files)


def refuse_same(data: str, settings: Settings) -> None:
    if settings.unlabelled != "none" and _resolved(data) == _resolved(settings.unlabelled):
        raise _refusal(
            settings,
            "is the data itself. Put the images without labels in a folder of their own, which may lie inside the "
            "data. If a table in it labels some of the images, pass that table as the data.",
        )


def read_unlabelled(location: str, settings: Settings, data: str) -> Rows:
    """Every image below the location, in archives too. Labelled `data` that lies inside it is passed over."""

    def rows_of(base: str, files: list[Entry], _: Settings) -> Rows:
        rows = Rows(base)
        for file in without_excluded(files, settings):
            if not is_companion(file.path):
                rows.add(file.path, file.size, file.stamp, ONLY_CLASS)
        return rows

    if itself := storage.stat(location):
        source = PackedFiles(location, storage.parent(location), [itself], settings)
    else:
        files = without_excluded(_outside(data, location, _files_in(location, settings)), settings)
        source = PackedFiles(location, location, files, settings)
    if archives := containers.archives_among(source):
        rows = containers.read_archives(source, archives, rows_of)
    elif itself:
        raise _refusal(settings, "is a file, and no zip or tar archive. Name the folder of the images.")
    else:
        rows = rows_of(location, source.files, settings)
    if len(rows.paths) > MAX_UNLABELLED:
        raise _too_many(settings)
    if not rows.paths:
        left_out = f" Left out:{some_of(rows.rejects)}" if rows.rejects else ""
        raise _refusal(
            settings, f"has no images. Put image files there, or zip or tar archives of them.{left_out}"
        )
    return rows


def _files_in(folder: str, settings: Settings) -> list[Entry]:
    try:
        # There is room for the labelled images, and for excluded ones, that share the folder.
        files = Files(folder, Scratch(), 4 * MAX_UNLABELLED, 2 * MAX_UNLABELLED)
    except TooManyForMemory:
        raise _too_many(settings) from None
    above, name = next(folders_above(folder), None), storage.name(folder)
    if above and not files.count and name not in (beside := storage.list_folders(above)):
        raise _refusal(settings, f"does not exist. Check the location.{did_you_mean(name, beside)}")
    return list(itertools.chain.from_iterable(files.chunks()))


def _outside(location: str, base: str, files: list[Entry]) -> list[Entry]:
    """Those files of the folder `base` that are not at or below `location`. Either may be reached by a link."""
    spellings = {(spell(base).rstrip("/") + "/", spell(location)) for spell in (storage.absolute, _resolved)}
    inner = tuple(f"{whole.removeprefix(start)}/" for start, whole in spellings if whole.startswith(start))
    return [file for file in files if not f"{file.path}/".startswith(inner)] if inner else files


def _resolved(location: str) -> str:
    location = storage.absolute(location)
    return location if storage.is_bucket(location) else os.path.realpath(location)


def _too_many(settings: Settings) -> InputError:
    return _refusal(
        settings,
        f"holds more than {MAX_UNLABELLED:,} images, which is the limit. Name a folder with a part of them.",
    )


def _refusal(settings: Settings, fault: str) -> InputError:
    return InputError(
        f"unlabelled={storage.absolute(settings.unlabelled)} {fault}",
        remedies=[remedy("Do without unlabelled images.", unlabelled="none")],
    )
