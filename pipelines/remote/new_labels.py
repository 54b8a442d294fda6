"""Brings the images of `new_labels` within reach of a run in the cloud."""

import csv
import io

from components.datasets.corrections import id_text
from components.datasets.new_labels_file import (
    ADD,
    CHANGED,
    COLUMNS,
    Row,
    read_image,
    read_rows,
    refuse_many_unread,
)
from pipelines.remote.reporting import Changes
from trainer import storage
from trainer.errors import InputError
from trainer.host import progress
from trainer.host.parallel import bounded_map
from trainer.settings import Settings

THREADS = 16


def with_images_uploaded(folder: str, settings: Settings, changes: Changes, mount: str) -> bytes:
    """Uploads to `folder` the images that lie outside its store and the `mount`. Returns a table that names them."""
    rows, there = read_rows(settings), {file.path for file in storage.list_files(folder)}
    wanted = [
        row
        for row in rows
        if row.action == ADD
        and storage.scheme(row.path) != storage.scheme(folder)
        and not _is_under(mount, row.path)
    ]
    is_allowed = any(id_text(row.image_id) not in there for row in wanted) and changes.allows(
        f"Upload the images of new_labels to {folder}."
    )

    def upload(row: Row) -> tuple[Row, str]:
        if (name := id_text(row.image_id)) not in there:
            if (image := read_image(row)).fault:
                return row, image.fault
            if (name := id_text(image.image_id)) not in there and is_allowed:
                storage.write_bytes(storage.join(folder, name), image.data)
        return row._replace(uploaded=storage.join(folder, name)), ""

    by_line, unread = {row.line: row for row in rows}, []
    with progress.bar("Uploading newly labelled images", len(wanted)) as advance:
        for row, fault in bounded_map(upload, wanted, THREADS):
            advance()
            by_line[row.line] = row
            if fault == CHANGED:
                progress.warn(f"{row.path} has {CHANGED}, so it is left out.")
                del by_line[row.line]
            elif fault:
                unread.append((row, fault))
    refuse_many_unread(settings, unread, rows)
    return _table(by_line)


def refuse_local_images(settings: Settings, mount: str) -> None:
    """For a file that the run reads where it is. It need not exist yet, since a schedule may begin before it does."""
    if not storage.exists(location := storage.absolute(settings.new_labels)):
        return
    for row in read_rows(settings):
        path = row.uploaded or row.path
        if row.action == ADD and path and not (storage.is_bucket(path) or _is_under(mount, path)):
            raise InputError(
                f"{location}, line {row.line:,}, names {path}, which a run in the cloud cannot read. Copy the images "
                "beside that file, and give each as a path from its folder. Or, if runs are kept in a bucket, name a "
                "copy of the file on this machine, and its images are uploaded."
            )


def _is_under(mount: str, path: str) -> bool:
    return bool(mount) and path.startswith(mount)


def _table(by_line: dict[int, Row]) -> bytes:
    """Rows stay on their lines, so that the run's messages fit the user's own file."""
    text = io.StringIO()
    writer = csv.writer(text, quoting=csv.QUOTE_ALL)
    writer.writerow(COLUMNS)
    written = 1
    for line, image_id, *cells in by_line.values():
        text.write("\r\n" * (line - written - 1))
        writer.writerow([id_text(image_id) if image_id else "", *cells])
        written = line
    return text.getvalue().encode("utf-8-sig", "backslashreplace")
