"""Reads the file of the setting `new_labels`: the labelling page's CSV, or any table of path and label."""

import posixpath
import re
import unicodedata
from collections.abc import Iterator
from typing import NamedTuple

from components.datasets.corrections import WITHDRAW, from_text_cell, id_number
from components.sources.meaning import NO_VALUE
from components.sources.rows import Reject, means_no_label, some_of
from components.sources.table_layout import GROUP_NAMES, LABEL_NAMES, PATH_NAMES, plain
from components.sources.table_text import TextFile
from trainer import storage
from trainer.data.images import size_fault
from trainer.errors import InputError, remedy
from trainer.settings import Settings
from trainer.storage.columns import hash64

ADD, SKIP = "add", "skip"
ACTIONS = (ADD, SKIP, WITHDRAW)
MISSING, CHANGED = "missing", "changed since it was labelled"
_PATH_NAMES = [name for name in PATH_NAMES if not name.endswith(("id", "idcode"))]


class Row(NamedTuple):
    line: int
    image_id: int  # 0 where the file gives none
    path: str  # absolute
    label: str  # the cell as it is
    action: str  # blank where nobody has labelled the image yet
    group: str
    uploaded: str  # where `submit` has put a local image


COLUMNS = Row._fields[1:]


class Image(NamedTuple):
    """What was found at a row's location."""

    fault: str = ""
    image_id: int = 0
    data: bytes = b""
    file: storage.Entry | None = None
    location: str = ""


def read_rows(settings: Settings) -> list[Row]:
    """Refuses all that can be refused without knowing the classes.

    An image's last row counts. Only rows that give no id may add up, since a table can have one for each label.
    """
    location = storage.absolute(settings.new_labels)
    if not storage.exists(location):
        raise InputError(
            f"new_labels={location} is not a file. Name the CSV that the labelling page gave you, or a table of "
            "path and label."
        )
    rows = [_row(location, line, cells) for line, cells in _records(location, settings)]
    if rows and not any(row.action for row in rows):
        raise InputError(f"new_labels={location} has no label in any row. Fill in its column of labels.")
    of_image: dict[int | str, list[Row]] = {}
    for row in sorted(rows, key=lambda row: bool(row.action)):
        earlier = of_image.setdefault(row.image_id or row.path, [])
        adds_up = not row.image_id and all(each.action == ADD for each in (*earlier[-1:], row))
        earlier[:] = [*earlier, row] if adds_up else [row]
    return sorted(row for kept in of_image.values() for row in kept)


def escaped(path: str) -> str:
    """Spells out what a CSV's cell would lose: bytes that are no Unicode, control characters and a last space."""
    return re.sub(r"[\x00-\x1f\ud800-\udfff]|\s\Z", lambda found: f"\\u{ord(found[0]):04x}", path)


def read_image(row: Row) -> Image:
    given = row.uploaded or row.path
    # A Mac writes accented letters in another Unicode form than other systems do.
    forms = [unicodedata.normalize(form, given) for form in ("NFC", "NFD")]
    unescaped = re.sub(r"\\u(?!0000)([0-9a-f]{4})", lambda found: chr(int(found[1], 16)), given)
    spellings = dict.fromkeys([given, *forms, unescaped])
    try:
        for location in filter(None, spellings):
            if file := storage.stat(location):
                break
        else:
            return Image(MISSING)
        if fault := size_fault(file.size):
            return Image(fault)
        data = storage.read_bytes(location)
    except FileNotFoundError:
        return Image(MISSING)
    except PermissionError:
        return Image("no permission to read it")
    except InputError as error:  # a bucket's refusal
        return Image(str(error))
    image_id = hash64(data)
    return Image(CHANGED) if row.image_id not in (0, image_id) else Image("", image_id, data, file, location)


def refuse_many_unread(settings: Settings, unread: list[tuple[Row, str]], rows: list[Row]) -> None:
    """`unread` has the rows whose image has never been read, each with the reason."""
    count = sum(row.action == ADD for row in rows)
    if len(unread) > settings.max_reject_fraction * count:
        listed = some_of([Reject(f"line {row.line:,}, {row.path}", fault) for row, fault in unread])
        raise InputError(
            f"new_labels={storage.absolute(settings.new_labels)} labels {len(unread):,} of {count:,} image(s) that "
            "cannot be read. Put them back, correct their paths or remove their rows. A relative path starts at "
            f"that file's folder.{listed}",
            remedies=[remedy("Go on without this file. Earlier new labels stay.", new_labels="none")],
        )


def _records(location: str, settings: Settings) -> Iterator[tuple[int, dict[str, str]]]:
    """Yields each row with its line number. Titles may stand above the header, and joined files may repeat it."""
    titles = {
        "image_id": ["imageid"],
        "path": _PATH_NAMES,
        "label": [*LABEL_NAMES, plain(settings.label_column), "value"],
        "action": ["action"],
        "group": [plain(settings.group_column), *GROUP_NAMES],
        "uploaded": ["uploaded"],
    }
    header: list[str] = []
    for line, cells in TextFile(location, settings.encoding).rows():
        names = list(map(plain, cells))
        found = {
            column: next((names.index(title) for title in known if title in names), -1)
            for column, known in titles.items()
        }
        if {"imageid", "action", "newlabel"} <= set(names):
            raise InputError(
                f"new_labels={location} holds the review page's corrections. Give it as corrections={location}",
                remedies=[remedy("Apply it as corrections.", new_labels="none", corrections=location)],
            )
        if found["path"] >= 0 and found["label"] >= 0:
            header, places = names, found
        elif header and len(cells) > len(header):
            raise InputError(
                f"{location}, line {line:,}, has more cells than the header. Put quotation marks around a cell "
                "that holds a comma, or give the last column a title."
            )
        elif header:
            yield line, {name: cells[at] if 0 <= at < len(cells) else "" for name, at in places.items()}
    if not header:
        raise InputError(
            f"new_labels={location} has no header with the columns path and label. Add one as its first line, or "
            "name the CSV that the labelling page gave you."
        )


def _row(location: str, line: int, cells: dict[str, str]) -> Row:
    place = f"{location}, line {line:,},"
    image_id, label, action = cells["image_id"].lower(), cells["label"], cells["action"].lower()
    has_id = bool(re.fullmatch(r"id-[0-9a-f]{16}", image_id))
    if not has_id and (image_id.startswith("id-") or (image_id and action)):  # a firm may number its rows
        raise InputError(
            f"{place} has the image_id {cells['image_id']!r}, and the labelling page writes ones such as "
            "id-0123456789abcdef. Restore it, or clear the cell."
        )
    if action and action not in ACTIONS:
        raise InputError(f"{place} has the action {cells['action']!r}. Use add, skip or withdraw.")
    if action == ADD and not label:
        raise InputError(f"{place} has the action add and no label. Give it one, or write skip.")
    if action == SKIP and label:
        raise InputError(f"{place} has a label and the action skip. Clear the label, or write add.")
    if not (has_id or cells["path"]):
        raise InputError(f"{place} has no path. Give the image's, or remove the row.")
    is_labelled = label and label not in NO_VALUE and (label.startswith("(") or not means_no_label(label))
    try:
        path = _located(storage.parent(location), from_text_cell(cells["path"]))
    except InputError as error:
        raise InputError(f"{place} has a path that cannot be read. {error}") from None
    action = action or (ADD if is_labelled else "")
    return Row(
        line, id_number(image_id) if has_id else 0, path, label, action, cells["group"], cells["uploaded"]
    )


def _located(folder: str, path: str) -> str:
    if not path:
        return ""
    if path.startswith(("/", "~/")) or "://" in path:
        return storage.absolute(path)
    start, slashes, rest = storage.join(folder, path.replace("\\", "/")).rpartition("://")
    return start + slashes + posixpath.normpath(rest)
