"""Learns a table of whole grades as numbers and as classes, on three splits whose test images do not overlap."""

import argparse
import tempfile
from pathlib import Path

import numpy as np
from sklearn.metrics import cohen_kappa_score

from benchmarks.quality import splits
from benchmarks.whole_runs import predictions

ARMS = {"numbers": "regression", "classes": "single_label"}


def answers(images: Path, out: Path, settings: dict[str, str]) -> np.ndarray:
    """Each test image's grade, prediction and interval."""
    rows = predictions(images, out, settings)
    columns = ("label", "predicted", "low", "high")
    return np.array([[row.get(name, "nan") for name in columns] for row in rows], float)


def line(name: str, found: np.ndarray) -> str:
    grades, values, low, high = found.T
    kappa = cohen_kappa_score(grades, np.rint(values), weights="quadratic")
    covered = ((low <= grades) & (grades <= high)).mean()
    return (
        f"{name:<18} {len(grades):>4} images  rounded accuracy {(np.rint(values) == grades).mean():.1%}  "
        f"mean error {np.abs(values - grades).mean():.3f}  weighted kappa {kappa:.3f}"
        + ("" if np.isnan(low).all() else f"  covered {covered:.1%}  width {(high - low).mean():.2f}")
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("table", type=Path, help="a CSV of file names and grades")
    parser.add_argument("--set", action="append", default=[], metavar="NAME=VALUE", help="for both arms")
    parser.add_argument("--work", type=Path, help="keep the runs here, and repeat none that is there")
    given = parser.parse_args()
    settings, found = dict(item.split("=", 1) for item in given.set), {arm: [] for arm in ARMS}
    with tempfile.TemporaryDirectory() as scratch:
        work = (given.work or Path(scratch)).absolute()
        for arm, task in ARMS.items():
            for number in range(splits.SPLITS):
                if not (images := work / f"split-{number}").exists():
                    splits.write(splits.draw(given.table, number, is_whole=True), images)
                found[arm].append(answers(images, work / f"{arm}-{number}", settings | {"task": task}))
                print(line(f"{arm}, split {number + 1}", found[arm][-1]), flush=True)
    for arm, each in found.items():
        print(line(f"{arm}, all", np.concatenate(each)))


if __name__ == "__main__":
    main()
