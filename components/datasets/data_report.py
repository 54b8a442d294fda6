"""The data report, and the warnings that it opens with."""

import csv
import itertools
import tempfile
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence

import cv2
import numpy as np
import simplejpeg

from components.datasets.engine import Engine
from components.datasets.listing import Listing
from components.datasets.selection import Selection
from components.datasets.state import StateHeader
from components.reports import html
from components.sources.rows import Reject, is_companion, no_images_left
from trainer import storage
from trainer.data.dataset import SPLITS, Dataset, Shard, jpeg_of
from trainer.host.parallel import bounded_map
from trainer.storage import columns
from trainer.tasks.label_numbers import MOST_GRADES, number_name, numbers_of

REPORT, LEFT_OUT = "report.html", "left-out.csv"
IMBALANCE = 5
LISTED_ROWS, LISTED_CLASSES = 200, 2000
THUMBNAILS, THUMBNAILS_PER_CLASS, THUMBNAIL_SIDE = 96, 8, 112
# Samples come from a few shards, because each costs a download when it lies in a bucket.
SAMPLED_SHARDS = 6
NEARLY_BLACK = 20
LOOK_ALIKE_SHARE = 0.25
FAR_OUT = 10  # in spans between the first and the last tenth of the numbers
_SPAN = ["offset", "length", "label"]


def write_report(
    dataset: Dataset,
    listing: Listing,
    selection: Selection,
    state: StateHeader,
    rejects: list[Reject],
    said: Sequence[str] = (),
) -> tuple[str, list[str]]:
    """Returns the report's location and its warnings."""
    is_numeric = dataset.task.is_numeric
    classes, counts = _ranges(selection) if is_numeric else (dataset.classes, selection.class_counts())
    totals = counts.sum(axis=1)
    samples = _samples(dataset, selection.engine, state.shards)
    left_out = storage.join(dataset.location, LEFT_OUT)
    lost = [] if is_numeric else _lost_classes(listing, selection, totals)
    duplicate_count = sum(1 for _ in _duplicates(selection, listing))
    warnings = [
        *listing.warnings,
        *said,
        *selection.new_labels.warnings(left_out),
        *_warnings_on_untested(selection.new_labels.classes),
        *([no_images_left(lost)] if lost else []),
        *_warnings_on_images(selection, state, rejects, samples, left_out, is_numeric),
        *(
            _warnings_on_numbers(selection)
            if is_numeric
            else _warnings_on_classes(classes, counts, selection.new_labels.classes)
        ),
    ]
    warnings = list(dict.fromkeys(warnings))  # the listing may have named the same lost classes
    shown = np.arange(len(classes))
    if len(classes) > LISTED_CLASSES:
        shown = np.sort(
            np.argsort(totals, kind="stable")[np.r_[: LISTED_CLASSES // 2, -LISTED_CLASSES // 2 : 0]]
        )
    inside = listing.base.rstrip("/") + "/"
    page = html.render(
        "data_report.html",
        data=listing.data,
        source=listing.source + selection.new_labels.summary,
        dataset=dataset,
        split_counts={split: dataset.count(split) for split in SPLITS},
        class_count=np.count_nonzero(totals),
        listed_class_count=listing.class_count,
        classes=[(label, classes[label], counts[label].tolist()) for label in shown.tolist()],
        sizes=np.percentile(totals[totals > 0], [0, 50, 100], method="lower").tolist(),
        samples=[
            (
                dataset.label_names[label],
                [simplejpeg.encode_jpeg(pixels, 75, colorsubsampling="420") for pixels in images],
            )
            for label, images in sorted(samples.items())
        ],
        changes=state.changes,
        warnings=warnings,
        reject_count=len(rejects),
        rejects=[
            (reject.path.removeprefix(inside), reject.reason)
            for reject in sorted(rejects, key=lambda reject: not reject.unreadable)[:LISTED_ROWS]
        ],
        duplicate_count=duplicate_count,
        listed_again=selection.duplicate_count - duplicate_count,
        duplicates=[
            [path.removeprefix(inside) for path in pair]
            for pair in itertools.islice(_duplicates(selection, listing), LISTED_ROWS)
        ],
        left_out=left_out,
    )
    write_left_out(left_out, rejects, _duplicates(selection, listing))
    location = storage.join(dataset.location, REPORT)
    storage.write_bytes(location, page.encode())
    return location, warnings


def _duplicates(selection: Selection, listing: Listing) -> Iterator[tuple[str, str]]:
    """Each file that repeats another, once. One that is only listed twice repeats nothing."""
    pairs = (pair for pair, _ in itertools.groupby(selection.duplicates(listing.base)))
    return ((path, kept) for path, kept in pairs if path != kept)


def _lost_classes(listing: Listing, selection: Selection, totals: np.ndarray) -> list[str]:
    """The classes that have no image, although an earlier version or the listing had some."""
    lost = [selection.classes[label] for label in np.flatnonzero(totals == 0)]
    unknown = set(listing.class_names) - set(selection.classes)
    names = listing.header.classes
    if labels := [at for at, name in enumerate(names) if unknown.intersection(listing.task.labels_in(name))]:
        rows = selection.engine.rows(f"SELECT label, path FROM listed WHERE label IN {labels}")
        # A folder that holds only notes was never a class.
        labels = [label for label, path in rows.tolist() if not is_companion(path)]
        lost += [name for name in listing.classes_among(np.array(labels, int)) if name in unknown]
    return lost


def write_left_out(location: str, rejects: list[Reject], duplicates: Iterable[tuple[str, str]]) -> None:
    """Writes the CSV of the files that were left out.

    No cell can be taken for a formula: paths are absolute, and reasons begin with our own words.
    """
    with tempfile.NamedTemporaryFile("w", encoding="utf-8", errors="backslashreplace", newline="") as file:
        writer = csv.writer(file, quoting=csv.QUOTE_ALL)
        writer.writerow(["path", "reason"])
        writer.writerows(reject[:2] for reject in rejects)
        writer.writerows((path, f"duplicate of {kept}") for path, kept in duplicates)
        file.flush()
        storage.upload(file.name, location)


def _warnings_on_images(
    selection: Selection,
    state: StateHeader,
    rejects: list[Reject],
    samples: dict[int, list[np.ndarray]],
    file: str,
    is_numeric: bool,
) -> Iterator[str]:
    if unreadable := sum(reject.unreadable for reject in rejects):
        yield f"Left out {unreadable:,} unreadable image(s), listed in {file}."
    if selection.conflicts:
        advice = (
            "Give each one number, such as their mean."
            if is_numeric
            else "If that is meant, set task=multi_label."
        )
        yield f"Left out {len(selection.conflicts):,} file(s) whose image has several labels; see {file}. {advice}"
    if selection.across_splits:
        yield f"{selection.across_splits:,} image(s) were in several of your splits. Each is kept in one."
    if (look_alikes := selection.look_alikes()) >= LOOK_ALIKE_SHARE * selection.count:
        yield (
            f"{look_alikes:,} of {selection.count:,} images look alike, as from a fixed camera, so "
            "copies cannot be told from other shots. If several show one object or scene, give each a group: list "
            "the images in a table, and name its column of groups with group_column."
        )
    if state.changes and state.changes.moved:
        yield (
            f"{state.changes.moved:,} image(s) changed split, as your splits or groups require. "
            "Earlier models may have been trained on images that are now tested on."
        )
    dark = [pixels.max() < NEARLY_BLACK for images in samples.values() for pixels in images]
    if sum(dark) > len(dark) / 2:
        yield "Most sampled images are nearly black. If they have over 8 bits, narrow value_range."


def _warnings_on_untested(classes: Sequence[str]) -> Iterator[str]:
    if classes:
        yield (
            f"Only new labels have {_named(list(classes))}, which is therefore learnt but untested. To test it, add "
            "images of it to the data."
        )


def _warnings_on_classes(classes: list[str], counts: np.ndarray, untested: Sequence[str]) -> Iterator[str]:
    totals = counts.sum(axis=1)
    present = np.flatnonzero(totals)
    for split, name in enumerate(SPLITS):
        if lacking := [
            classes[at] for at in present[counts[present, split] == 0] if classes[at] not in untested
        ]:
            yield f"The {name} split has no image of {_named(lacking)}. Add more images, or more groups."
    spellings = defaultdict(list)
    for label in present:
        spellings[classes[label].casefold()].append(classes[label])
    if alike := [name for names in spellings.values() if len(names) > 1 for name in names]:
        yield f"These differ only in letter case, and are separate classes: {_named(alike)}."
    largest, smallest = totals.argmax(), present[totals[present].argmin()]
    if totals[largest] >= IMBALANCE * totals[smallest]:
        yield (
            f"The classes are imbalanced: '{classes[largest]}' has {totals[largest]:,} images and "
            f"'{classes[smallest]}' {totals[smallest]:,}. Rare classes get more weight, unless class_weights=none."
        )


def _numbers(selection: Selection) -> tuple[np.ndarray, np.ndarray]:
    """The numbers that images have, in rising order, and each one's images in each split."""
    numbers, counts = numbers_of(selection.label_sets), selection.label_counts().T
    order = np.argsort(numbers)
    order = order[counts[order].any(axis=1)]
    return numbers[order], counts[order]


def _ranges(selection: Selection) -> tuple[list[str], np.ndarray]:
    """Names each grade, or each of some ranges of equal width that has images, and counts those in each split."""
    numbers, counts = _numbers(selection)
    if len(numbers) <= MOST_GRADES:
        return list(map(number_name, numbers)), counts
    bins = np.minimum(MOST_GRADES * (numbers - numbers[0]) // np.ptp(numbers), MOST_GRADES - 1)
    starts = columns.run_starts(bins)
    ends = (dict.fromkeys(map(number_name, part[[0, -1]])) for part in np.split(numbers, starts)[1:])
    return list(map(" to ".join, ends)), np.add.reduceat(counts, starts)


def _warnings_on_numbers(selection: Selection) -> Iterator[str]:
    numbers, counts = _numbers(selection)
    totals = counts.sum(axis=1)
    low, high = numbers[np.searchsorted(np.cumsum(totals), np.array([0.1, 0.9]) * totals.sum())]
    beyond = np.maximum(low - numbers, numbers - high)
    if high > low and (is_far := beyond > FAR_OUT * (high - low)).any():
        yield (
            f"{totals[is_far].sum():,} image(s) have a number far from the others, such as "
            f"{number_name(numbers[beyond.argmax()])}. If it stands for a missing one, leave its cell blank."
        )


def _named(classes: list[str]) -> str:
    more = f" and {len(classes) - 6:,} more classes" if len(classes) > 6 else ""
    return ", ".join(f"'{name}'" for name in classes[:6]) + more


def _samples(dataset: Dataset, engine: Engine, shards: list[Shard]) -> dict[int, list[np.ndarray]]:
    largest = np.argsort([-shard.records for shard in shards], kind="stable")[:SAMPLED_SHARDS]
    pool = engine.rows(f'FROM records WHERE shard IN {largest.tolist()} ORDER BY label, shard, "offset"')
    by_class = np.split(pool, columns.run_starts(pool["label"]))[1:]
    each = min(THUMBNAILS_PER_CLASS, max(2, THUMBNAILS // len(by_class)))
    spread = np.unique(np.linspace(0, len(by_class) - 1, THUMBNAILS // each).round().astype(int))
    picked = np.concatenate([by_class[place][:each] for place in spread])

    def read(shard: int) -> list[tuple[int, np.ndarray]]:
        location = storage.join(storage.parent(dataset.location), "shards", shards[shard].name)
        found = []
        with storage.open_read(location) as file:
            for offset, length, label in sorted(picked[picked["shard"] == shard][_SPAN].tolist()):
                file.seek(offset)
                found.append((label, _thumbnail(jpeg_of(file.read(length), location, offset))))
        return found

    samples = defaultdict(list)
    for found in bounded_map(read, np.unique(picked["shard"]).tolist(), SAMPLED_SHARDS):
        for label, pixels in found:
            samples[label].append(pixels)
    return samples


def _thumbnail(jpeg: bytes) -> np.ndarray:
    pixels = simplejpeg.decode_jpeg(jpeg, min_height=THUMBNAIL_SIDE, min_width=THUMBNAIL_SIDE)
    height, width = pixels.shape[:2]
    side = min(height, width)
    square = pixels[(height - side) // 2 :, (width - side) // 2 :][:side, :side]
    return cv2.resize(square, (THUMBNAIL_SIDE, THUMBNAIL_SIDE))
