"""What a reader sees in a report."""

import html
import re

from trainer import storage


def text_of(report):
    body = storage.read_bytes(str(report)).decode().partition("<main>")[2]
    return html.unescape(re.sub(r"<[^>]*>", "", body))


def heading_of(record):
    """The heading of a run's verdict."""
    return re.search(r"<h2>(.*?)</h2>", storage.read_bytes(record.report).decode(), re.DOTALL)[1].strip()
