"""Planted copies: how many the audit finds, what else it raises, and whether they land in their original's split."""

import argparse
import itertools
import random
import shutil
import tempfile
from collections import Counter
from pathlib import Path

from PIL import Image, ImageEnhance, ImageOps

from benchmarks.audit import audited

EDITS = {
    "resaved": lambda image: image,
    "halved": lambda image: image.resize((image.width // 2, image.height // 2), Image.Resampling.LANCZOS),
    "brightened": lambda image: ImageEnhance.Brightness(image).enhance(1.2),
    "mirrored": ImageOps.mirror,
    "cropped": lambda image: ImageOps.crop(image, (image.width // 20, image.height // 20)),
}
TILE, PAIRS_IN_A_ROW = 150, 4


def plant(photos: Path, folder: Path, each: int, seed: int) -> dict[str, list[tuple[str, str]]]:
    shutil.copytree(photos, folder)
    files = sorted(folder.glob("*/*.jpg"))
    twins = Counter(file.read_bytes() for file in files)  # of which a dataset keeps one
    files = [file for file in files if twins[file.read_bytes()] == 1]
    originals = iter(random.Random(seed).sample(files, each * len(EDITS)))
    planted = {kind: [] for kind in EDITS}
    for kind, edit in EDITS.items():
        for original in itertools.islice(originals, each):
            copy = original.with_stem(f"{original.stem}-{kind}")
            edit(Image.open(original).convert("RGB")).save(copy, quality=70)
            planted[kind].append((str(original), str(copy)))
    return planted


def draw_sheet(pairs: list[tuple[str, str]], file: Path) -> None:
    sheet = Image.new(
        "RGB", (PAIRS_IN_A_ROW * (2 * TILE + 20), (len(pairs) // PAIRS_IN_A_ROW + 1) * (TILE + 10))
    )
    for place, pair in enumerate(pairs):
        row, column = divmod(place, PAIRS_IN_A_ROW)
        for side, path in enumerate(pair):
            sheet.paste(
                ImageOps.pad(Image.open(path), (TILE, TILE)),
                (column * (2 * TILE + 20) + side * TILE, row * (TILE + 10)),
            )
    sheet.save(file)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("photos", type=Path, help="class folders of JPEGs")
    parser.add_argument("--each", type=int, default=40, help="copies of each kind")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--out", type=Path, help="keeps the embeddings for another time")
    parser.add_argument("--sheet", type=Path, help="a picture of the other pairs to write")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        planted = plant(options.photos, Path(scratch, "photos"), options.each, options.seed)
        found, images, _ = audited(Path(scratch, "photos"), options.out or Path(scratch, "out"))
        raised = {
            frozenset(pair) for group in found["near_duplicates"] for pair in itertools.combinations(group, 2)
        }
        splits = {images.path(row): split for row, split in enumerate(images.splits)}
        for kind, pairs in planted.items():
            apart = sum(splits[original] != splits[copy] for original, copy in pairs)
            seen = sum(frozenset(pair) in raised for pair in pairs)
            print(f"{kind}: {seen} of {len(pairs)} found, {apart} in another split")
        copies = {copy for pairs in planted.values() for _, copy in pairs}
        others = sorted(tuple(sorted(pair)) for pair in raised if not pair & copies)
        print(f"{len(others)} other pairs among {len(splits) - len(copies):,} photos")
        if options.sheet:
            draw_sheet(others, options.sheet)


if __name__ == "__main__":
    main()
