"""Compares ways to get a model on the same splits of several sets, by test accuracy and by time as whole processes.

An arm is `auto`, settings such as `max_model_mb=20`, a peer (`timm` or `autogluon`), or `rival`, which runs the
`shardline` command in the variable RIVAL. Each result is added to a file, so an interrupted benchmark continues.
"""

import argparse
import json
import os
import tempfile
from pathlib import Path

import numpy as np

from benchmarks.quality import arms, splits

FIRST = "auto"  # the others are compared with it, and AutoGluon gets its CPU time
ARMS = (FIRST, "timm", "autogluon", "max_model_mb=20", "max_model_mb=6")

Results = dict[tuple[str, str, int], dict]  # by arm, set and split


def read(file: Path) -> Results:
    rows = map(json.loads, file.read_text().splitlines()) if file.exists() else []
    return {(row["arm"], row["set"], row["split"]): row for row in rows}


def measure(arm: str, data: Path, split: int, is_whole: bool, file: Path) -> None:
    results, name = read(file), data.stem
    if (arm, name, split) in results:
        return
    seconds = (
        results[FIRST, name, split]["cpu_seconds"] / len(os.sched_getaffinity(0)) if arm == "autogluon" else 0
    )
    with tempfile.TemporaryDirectory() as folder:
        images = splits.write(splits.draw(data, split, is_whole), Path(folder).resolve())
        row = {"arm": arm, "set": name, "split": split} | arms.run(arm, images, split, seconds)
        groups = [
            group for files in splits.labelled(images / "test").values() for group in splits.subjects(files)
        ]
        row["subjects"] = [
            number for _, number in sorted((file, n) for n, group in enumerate(groups) for file in group)
        ]
    with file.open("a") as lines:
        print(json.dumps(row), file=lines)
    print(f"{name}, split {split}, {arm}: {np.mean(row['right']):.3f} in {row['seconds']:.0f} s", flush=True)


def comparison(pairs: list[tuple[dict, dict]]) -> str:
    """One row of the table, from pairs of the first arm's result and another arm's on the same split."""
    first, other = (np.concatenate([pair[side]["right"] for pair in pairs]) for side in (0, 1))
    lead = other.astype(int) - first
    # Pictures of one subject are not independent, so their errors are added up first.
    by_subject = [
        np.bincount(ours["subjects"], np.subtract(theirs["right"], ours["right"], dtype=int) - lead.mean())
        for ours, theirs in pairs
    ]
    margin = 1.96 * np.linalg.norm(np.concatenate(by_subject)) / len(lead)
    wall, cpu = (
        sum(pair[1][key] for pair in pairs) / sum(pair[0][key] for pair in pairs)
        for key in ("seconds", "cpu_seconds")
    )
    return (
        f"{len(pairs)} | {first.mean():.3f} | {other.mean():.3f} | {100 * lead.mean():+.1f} ± {100 * margin:.1f} "
        f"| {(~first).sum()}, {(~other).sum()} | {wall:.2f} | {cpu:.2f}"
    )


def report(results: Results) -> None:
    for arm in dict.fromkeys(key[0] for key in results if key[0] != FIRST):
        print(
            f"\n| Set | Splits | {FIRST} | {arm} | Its lead, in points | Mistakes | Its time | Its CPU time |"
        )
        print("|---" * 8 + "|")
        pairs = [
            (results[FIRST, name, split], row)
            for (own, name, split), row in sorted(results.items())
            if own == arm and (FIRST, name, split) in results
        ]
        for name in dict.fromkeys(row["set"] for _, row in pairs):
            print(f"| {name} | {comparison([pair for pair in pairs if pair[1]['set'] == name])} |")
        if pairs:
            print(f"| All | {comparison(pairs)} |")


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument(
        "sets", type=Path, help="holds each set as class folders, or as a CSV of files and classes"
    )
    parser.add_argument("--arms", nargs="*", default=ARMS)
    parser.add_argument("--only", nargs="+", help="the names of the sets to run")
    parser.add_argument("--splits", type=int, default=splits.SPLITS, choices=range(1, splits.SPLITS + 1))
    parser.add_argument("--whole", action="store_true", help="use every image, and not 570 of each set")
    parser.add_argument("--results", type=Path, default=Path("build/quality.jsonl"))
    options = parser.parse_args()
    options.results.parent.mkdir(parents=True, exist_ok=True)
    found = [
        path for path in sorted(options.sets.iterdir()) if path.suffix == ".csv" or any(path.glob("*/*"))
    ]
    if not (sets := [path for path in found if not options.only or path.stem in options.only]):
        parser.error(f"{options.sets} holds no such set.")
    for split in range(options.splits):
        for data in sets:
            for arm in options.arms:
                measure(arm, data, split, options.whole, options.results)
    report(read(options.results))


if __name__ == "__main__":
    main()
