"""Learns whether an image is of one good class or not, with and without a cost table, on three splits."""

import argparse
import tempfile
from pathlib import Path

from benchmarks.quality import splits
from benchmarks.whole_runs import predictions

GOOD, FAULTY = "good", "faulty"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="class folders, or a CSV of file names and classes")
    parser.add_argument("--good", default="healthy", help="the good class; the others are faulty")
    parser.add_argument("--miss", type=float, default=20, help="the cost of a miss; a false alarm costs 1")
    parser.add_argument("--work", type=Path, help="keep the runs here, and repeat none that is there")
    given = parser.parse_args()
    prices = {(FAULTY, GOOD): given.miss, (GOOD, FAULTY): 1}
    with tempfile.TemporaryDirectory() as scratch:
        (work := (given.work or Path(scratch)).absolute()).mkdir(parents=True, exist_ok=True)
        (table := work / "costs.csv").write_text(f"label,predicted,cost\n{FAULTY},{GOOD},{given.miss}\n")
        for number in range(splits.SPLITS):
            parts = {
                split: [(file, GOOD if label == given.good else FAULTY) for file, label in examples]
                for split, examples in splits.draw(given.data, number, is_whole=True).items()
            }
            if not (images := work / f"inspected-{number}").exists():
                splits.write(parts, images)
            totals = {}
            for arm, settings in {"by accuracy": {}, "by cost": {"costs": table}}.items():
                rows = predictions(images, work / f"{arm}-{number}", settings)
                totals[arm] = sum(prices.get((row["label"], row["predicted"]), 0) for row in rows)
            totals["constant"] = min(
                sum(prices.get((row["label"], answer), 0) for row in rows) for answer in (GOOD, FAULTY)
            )
            figures = ", ".join(f"{arm} {total:g}" for arm, total in totals.items())
            print(f"Split {number + 1}, {len(rows)} test images: {figures}", flush=True)


if __name__ == "__main__":
    main()
