"""Draws a set's three splits. Their test images do not overlap, and pictures of one subject stay together."""

import csv
import itertools
import random
import re
import shutil
from pathlib import Path

SPLITS = 3
# Small enough to repeat on two cores.
SIZES = {"train": 400, "val": 50, "test": 120}
MOST_OF_A_CLASS = 300
EXPOSURE = re.compile(r"exp(\d)_num_(\d+)")  # a magnetic tile is shot several times, with rising numbers
SKETCH = re.compile(r"n\d+_\d+(?=-)")  # several people sketch one photo

Example = tuple[Path, str]


def labelled(data: Path) -> dict[str, list[Path]]:
    """From class folders, or from a CSV of file names and classes."""
    if data.is_dir():
        return {folder.name: sorted(folder.iterdir()) for folder in sorted(data.iterdir()) if folder.is_dir()}
    files, classes = {file.name: file for file in data.parent.rglob("*")}, {}
    with data.open(encoding="utf-8-sig", newline="") as table:
        for name, label, *_ in list(csv.reader(table))[1:]:
            classes.setdefault(label, []).append(files[Path(name).name])
    return classes


def subjects(files: list[Path]) -> list[list[Path]]:
    if all(EXPOSURE.match(file.name) for file in files):
        found, last = [], 9
        for file in sorted(files, key=lambda file: int(EXPOSURE.match(file.name)[2])):
            exposure = int(EXPOSURE.match(file.name)[1])
            if exposure <= last:
                found.append([])
            found[-1].append(file)
            last = exposure
        return found
    by_photo = itertools.groupby(files, lambda file: (SKETCH.match(file.name) or [file.name])[0])
    return [list(group) for _, group in by_photo]


def shuffled(data: Path, most_of_a_class: int) -> list[list[Example]]:
    """The subjects in a fixed random order, in which any run has each class in its usual share."""
    draws, placed = random.Random(0), []
    for label, files in labelled(data).items():
        groups = subjects(files)
        draws.shuffle(groups)
        groups = _take(groups, most_of_a_class)[0]
        for place, group in enumerate(groups):
            placed.append(((place + draws.random()) / len(groups), [(file, label) for file in group]))
    return [group for _, group in sorted(placed)]


def draw(data: Path, number: int, is_whole: bool = False) -> dict[str, list[Example]]:
    """With `is_whole`, all the images are used: a tenth each for validation and test."""
    count = sum(map(len, labelled(data).values()))
    sizes = {"train": count, "val": count // 10, "test": count // 10} if is_whole else SIZES
    rest, tests = shuffled(data, count if is_whole else MOST_OF_A_CLASS), []
    for _ in range(SPLITS):
        test, rest = _take(rest, sizes["test"])
        tests.append(test)
    test = tests.pop(number)
    start = number * len(rest) // SPLITS
    validation, rest = _take([*rest[start:], *rest[:start], *itertools.chain(*tests)], sizes["val"])
    parts = {"train": _take(rest, sizes["train"])[0], "val": validation, "test": test}
    return {name: list(itertools.chain(*groups)) for name, groups in parts.items()}


def write(parts: dict[str, list[Example]], folder: Path) -> Path:
    for name, examples in parts.items():
        for file, label in examples:
            (folder / name / label).mkdir(parents=True, exist_ok=True)
            shutil.copyfile(file, folder / name / label / file.name)
    return folder


def _take(groups: list[list], images: int) -> tuple[list[list], list[list]]:
    """The first groups that hold this many images, and the others."""
    totals = itertools.accumulate(map(len, groups))
    count = next((place for place, total in enumerate(totals, 1) if total >= images), len(groups))
    return groups[:count], groups[count:]
