"""Layouts that differ a little from the usual ones, and must not be misread in silence."""

import zipfile

import pytest

from tests.components.test_sources_layouts import labels, read, write
from tests.support.image_sets import fill


def test_an_opendocument_workbook_is_read_by_itself(tmp_path):
    cell = '<table:table-cell office:value-type="string"><text:p>{}</text:p></table:table-cell>'.format
    rows = [("file", "label"), ("0.jpg", "cat"), ("1.jpg", "dog")]
    body = "".join(f"<table:table-row>{cell(name)}{cell(label)}</table:table-row>" for name, label in rows)
    with zipfile.ZipFile(fill(tmp_path, {"images": 2}) / "labels.ods", "w") as book:
        book.writestr("mimetype", "application/vnd.oasis.opendocument.spreadsheet")
        book.writestr("META-INF/manifest.xml", "<manifest:manifest/>")
        book.writestr(
            "content.xml", f'<office:body><table:table table:name="A">{body}</table:table></office:body>'
        )
    assert labels(read(tmp_path / "labels.ods")) == {"images/0.jpg": "cat", "images/1.jpg": "dog"}
