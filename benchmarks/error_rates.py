"""Prints the manual's tables of how often the precision promise, the unfamiliar flag and drift are wrong."""

import argparse
import itertools

import numpy as np

from tests.support.error_rates import CHANGES, MODELS, SIZES, promises, unfamiliar_shares, verdicts

TRIALS = 4000


def print_table(header: list[str], rows: dict[str, list[str]]) -> None:
    print("|", " | ".join(header), "|")
    print("|---" * len(header) + "|")
    for name, cells in rows.items():
        print("|", " | ".join([name, *cells]), "|")
    print(flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--trials", type=int, default=TRIALS)
    trials, sizes = parser.parse_args().trials, [f"{size} validation images" for size in SIZES]
    print_table(
        ["Model: promises made, false promises", *sizes],
        {
            name: ["{:.1%}, {:.1%}".format(*promises(mistakes, size, trials)) for size in SIZES]
            for name, mistakes in MODELS.items()
        },
    )
    shares = [unfamiliar_shares(size, trials) for size in SIZES]
    print_table(
        ["Ordinary images that are `unfamiliar`", *sizes],
        {
            "On average": [f"{share.mean():.1%}" for share in shares],
            "For 19 models in 20, at most": [f"{np.percentile(share, 95):.1%}" for share in shares],
        },
    )
    rows = {}
    for validation, new in itertools.product(SIZES, SIZES):
        found = [verdicts(change, validation, new, trials) for change in CHANGES.values()]
        rows[f"{validation}, {new}"] = [
            f"{count['drift'] / trials:.1%}, {count['no_drift'] / trials:.1%}" for count in found
        ]
    print_table(["Validation and new images: `drift`, `no_drift`", *CHANGES], rows)


if __name__ == "__main__":
    main()
