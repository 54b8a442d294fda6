"""Prints the manual's table of how often the gate passes each kind of challenger."""

import argparse

import numpy as np

from tests.support.gate_simulation import CLASS_CHANGES, GAINS, OUTAGES, MultiLabelYear, Year, simulate

YEARS = 200


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--multi-label", action="store_true")
    parser.add_argument("--years", type=int, default=YEARS)
    options = parser.parse_args()
    year = MultiLabelYear if options.multi_label else Year
    cases = [(images, margin) for margin in (0, 0.02) for images in (100, 500, 2000)]
    results = [simulate(images, margin, options.years, year) for images, margin in cases]
    rows = {kind: [f"{passed[kind]:.1%}" for passed, _ in results] for kind in (*GAINS, *CLASS_CHANGES)}
    rows["any outage"] = [f"{max(passed[kind] for kind in OUTAGES):.1%}" for passed, _ in results]
    for name, share in (("median", 50), ("1 year in 20", 5)):
        rows[f"worst fall, {name}"] = [
            f"{-100 * np.percentile(falls, share) + 0:.0f}" for _, falls in results
        ]
    print("| Challenger |", " | ".join(f"{images:,}, margin {margin}" for images, margin in cases), "|")
    for name, cells in rows.items():
        print(f"| {name} |", " | ".join(cells), "|")


if __name__ == "__main__":
    main()
