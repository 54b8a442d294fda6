"""What the review page and the labelling page share: their data, and pictures that fit a budget."""

import math
import re
import time
from collections.abc import Mapping, Sequence
from typing import Any, TypeVar

import cv2
import numpy as np
import simplejpeg

from trainer import storage
from trainer.settings import digest
from trainer.tasks.label_sets import NO_LABEL, SEPARATOR
from trainer.tasks.task import Task

Key = TypeVar("Key")

PREVIEW_SIDE, PREVIEW_QUALITY = 512, 75
SMALLEST_SIDE = 96


def page_data(
    *, title: str, identity: Sequence[str], file: str, columns: Sequence[str], task: Task, classes: list[str]
) -> dict[str, Any]:
    """What the page's script needs besides the images. Pages of one `identity` share their decisions in a browser.

    The download is called `file`. Where other work has that name, the last part of `identity` is added to it.
    """
    key = digest(file, task.name, *identity)
    name = re.sub(r"\W+", "-", storage.name(identity[-1].rstrip("/")))[:40].strip("-")
    kind = "set" if task.lists_labels else "number" if task.is_numeric else "class"
    return {
        "about": {
            "key": key,
            "title": printable(title),
            "file": file,
            "suffix": f"{name}-{key[:4]}".lstrip("-"),
            "columns": columns,
        },
        "made": round(1000 * time.time()),
        "task": {"kind": kind, "classes": classes, "separator": SEPARATOR, "none": NO_LABEL},
    }


def section(title: str, items: list[dict[str, Any]], more: int = 0) -> dict[str, Any]:
    """`more` counts the images that did not fit on the page."""
    return {"title": title, "items": items, "more": more}


def printable(text: str) -> str:
    """Spells out the bytes of a file name that are not valid Unicode."""
    return text.encode(errors="backslashreplace").decode()


def preview(pixels: np.ndarray, side: int = PREVIEW_SIDE) -> bytes:
    """A JPEG of the whole image, in proportion, whose longer side is at most `side`."""
    height, width = pixels.shape[:2]
    if (scale := side / max(height, width)) < 1:
        size = max(1, round(width * scale)), max(1, round(height * scale))
        pixels = cv2.resize(pixels, size, interpolation=cv2.INTER_AREA)
    return simplejpeg.encode_jpeg(np.ascontiguousarray(pixels), PREVIEW_QUALITY, colorsubsampling="420")


def within_budget(jpegs: Mapping[Key, bytes], most_bytes: int) -> Mapping[Key, bytes]:
    """The pictures, shrunk only as far as it takes to fit `most_bytes` together."""
    fitted, side = (
        jpegs,
        max((max(simplejpeg.decode_jpeg_header(jpeg)[:2]) for jpeg in jpegs.values()), default=0),
    )
    while (size := sum(map(len, fitted.values()))) > most_bytes and side > SMALLEST_SIDE:
        # A file shrinks more slowly than its area, so aim a little lower.
        side = max(SMALLEST_SIDE, int(0.9 * side * math.sqrt(most_bytes / size)))
        fitted = {key: preview(simplejpeg.decode_jpeg(jpeg), side) for key, jpeg in jpegs.items()}
    return fitted
