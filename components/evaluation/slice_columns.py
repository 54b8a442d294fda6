"""The columns by which results are sliced: those of the label table, and each image's folder, size and brightness."""

import contextlib
import io
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
from PIL import Image

from components.datasets.browsing import Images, Sources
from components.datasets.listing import Listing
from components.datasets.originals import Originals
from components.sources.other_columns import MOST_VALUES
from components.sources.rows import NO_SPLIT, split_named
from trainer.data.groups import Sample
from trainer.errors import InputError, did_you_mean, remedy
from trainer.settings import Settings, digest
from trainer.storage import columns
from trainer.typed_text import names_in

FOLDER, SIZE, BRIGHTNESS = BUILT_IN = ("folder", "size", "brightness")
BLANK = "(blank)"
MOST_NUMBERS, QUARTERS = 12, (0.25, 0.5, 0.75)  # a column with more numbers is cut into quarters
MOST_MEASURED = 2000  # images whose files are read for their size and brightness, unless those are named
FOLDER_LEVELS = 3
MOST_SHOWN = 200  # slices of one column


class SliceColumn(NamedTuple):
    name: str
    cells: list[str]  # of the first so many scored images
    is_named: bool  # in the setting `slices`


def named(settings: Settings, listing: Listing) -> list[str]:
    """The columns in the setting `slices`, spelt as the data has them. Refuses one that it lacks."""
    if settings.slices == "none":
        return []
    offered = list(
        dict.fromkeys([*(name for part in listing.parts() for name in part.other_columns), *BUILT_IN])
    )
    folded, found = {name.casefold(): name for name in reversed(offered)}, []
    every = names_in(settings.slices)
    for typed in (
        [settings.slices] if settings.slices in offered else sorted(every - {settings.slices, ""} or every)
    ):
        if not (name := typed if typed in offered else folded.get(typed.casefold())):
            raise InputError(
                f"slices names '{typed}', which is no column to slice {listing.data} by.{did_you_mean(typed, offered)} "
                f"Choose among {', '.join(offered)}. The columns of files, labels and splits do not count, nor does "
                f"one that is empty or has over {MOST_VALUES:,} values.",
                remedies=[remedy("Let the report look for weak slices.", slices="none")],
            )
        found.append(name)
    return sorted(set(found))


def stamps(settings: Settings, listing: Listing) -> list[str]:
    """Digests of the named columns' cells, so that a run judges the model again when they change."""
    names = named(settings, listing)
    return [
        digest(name, sorted(zip(part.rows["key"].tolist(), part.cells(name), strict=True)))
        for part in (listing.parts() if names else ())
        for name in names
        if name in part.other_columns
    ]


def columns_of(
    settings: Settings,
    listing: Listing,
    images: Images,
    originals: Originals,
    sample: Sample,
    labels: Sequence[str],
) -> list[SliceColumn]:
    """Every column, for the images of the sample that have these `labels`, which are its first."""
    rows, wanted = sample.rows[: len(labels)], named(settings, listing)
    places = images.rows_of(sample.split)[rows]
    found = _of_table(listing, images, places, wanted)
    paths = [images.short_path(place) for place in places.tolist()]
    measured = rows if {SIZE, BRIGHTNESS} & set(wanted) - set(found) else rows[:MOST_MEASURED]
    built_in = dict(_folders(paths)) | _of_pixels(originals, sample.split, measured)
    return [
        SliceColumn(name, cells, name in wanted)
        for name, cells in (built_in | found).items()
        if name in wanted or not _repeats(cells, labels)
    ]


def _of_table(
    listing: Listing, images: Images, places: np.ndarray, wanted: list[str]
) -> dict[str, list[str]]:
    sources, found = Sources.of(images.dataset), dict[str, list[str]]()
    keys = np.broadcast_to(sources.keys, sources.image_ids.shape)
    keys = keys[columns.positions(sources.image_ids, images.index["image_id"][places])].tolist()
    for part in listing.parts():
        for name, column in part.other_columns.items():
            earlier = found.get(name, [""] * len(keys))
            found[name] = [cell or other for cell, other in zip(column.cells(keys), earlier, strict=True)]
    return {name: _in_ranges(cells, name in wanted) for name, cells in found.items()}


def _folders(paths: list[str]) -> Iterator[tuple[str, list[str]]]:
    """Each image's whole folder, and its name at each level where there are several, such as line-2 in cat/line-2."""
    folders = [[name for name in path.split("/")[:-1] if split_named(name) == NO_SPLIT] for path in paths]
    yield FOLDER, ["/".join(names) or BLANK for names in folders]
    depth = max(map(len, folders), default=0)
    for level in range(max(0, depth - FOLDER_LEVELS), depth if depth > 1 else 0):
        yield (
            f"{FOLDER} at level {level + 1}",
            [names[level] if names[level:] else BLANK for names in folders],
        )


def _of_pixels(originals: Originals, split: str, rows: np.ndarray) -> dict[str, list[str]]:
    found = list(originals.map(_size_and_brightness, split, rows))
    sizes = [f"{width} x {height}" if width else BLANK for width, height, _ in found]
    if len(set(sizes)) > MOST_NUMBERS:
        sizes = _in_quarters(np.array([min(size) or np.nan for *size, _ in found]), " px on the shorter side")
    return {SIZE: sizes, BRIGHTNESS: _in_quarters(np.array([level for *_, level in found]).round(), "%")}


def _size_and_brightness(data: bytes) -> tuple[int, int, float]:
    with (
        contextlib.suppress(OSError, ValueError, Image.DecompressionBombError),
        Image.open(io.BytesIO(data)) as image,
    ):
        width, height = image.size
        image.draft("L", (32, 32))
        return width, height, float(np.asarray(image.convert("L")).mean()) / 2.55
    return 0, 0, np.nan


def _in_ranges(cells: list[str], is_named: bool) -> list[str]:
    """A column of many numbers, such as weights, becomes four ranges. Named whole numbers may be ids, and stay apart."""
    values = set(cells) - {""}
    are_ids = is_named and len(values) <= MOST_SHOWN and all(map(str.isdecimal, values))
    with contextlib.suppress(ValueError):
        if len(values) > MOST_NUMBERS and not are_ids:
            return _in_quarters(np.array([float(cell or "nan") for cell in cells]))
    return [cell or BLANK for cell in cells]


def _in_quarters(numbers: np.ndarray, unit: str = "") -> list[str]:
    is_known, names = np.isfinite(numbers), np.full(len(numbers), BLANK, object)
    if is_known.any():
        quarters = np.searchsorted(np.quantile(numbers[is_known], QUARTERS), numbers)
        for quarter in np.unique(quarters[is_known]):
            inside = is_known & (quarters == quarter)
            ends = dict.fromkeys(f"{end:.10g}" for end in (numbers[inside].min(), numbers[inside].max()))
            names[inside] = " to ".join(ends) + unit
    return names.tolist()


def _repeats(cells: list[str], labels: Sequence[str]) -> bool:
    """Whether the column says no more than the labels do, as class folders do. The classes have their own table."""
    return len(set(zip(cells, labels, strict=False))) == len(set(labels[: len(cells)]))
