"""Prints the manual's tables of how often the gate passes each kind of model, and what becomes of the champion."""

import argparse
from collections.abc import Iterable

import numpy as np

from tests.support import gate_simulation as simulation

SIZES = (25, 100, 500)
CHECKS = {
    "useless first model": "A useless model beats the constant answer",
    "useless first model, skewed": "The same, with two classes of 80% and 20%",
    "good first model": "A first model with 90% recall passes",
    "first model without a class": "A first model that never gets one class right passes",
    "false alarm": "The class check stops an equal model",
    "false alarm, tiny classes": "The same, with five images in each class and 60% recall",
    "lost class": "It stops a class that falls from 90% recall to none",
    "green despite a fall": "It shows a tick although a class fell from 90% to 70%",
}


def row(title: str, cells: Iterable[str]) -> None:
    print(f"| {title} |", " | ".join(cells), "|", flush=True)


def heading(title: str) -> None:
    print()
    row(title, [f"{SIZES[0]} test images", *map(str, SIZES[1:])])
    print("|---" * (len(SIZES) + 1) + "|")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--multi-label", action="store_true")
    parser.add_argument("--years", type=int, default=5, help="in a row")
    parser.add_argument("--histories", type=int, help="of that many years each; 30, or 6 with --multi-label")
    parser.add_argument("--refresh-margin", type=float, help="in place of the default, auto")
    options = parser.parse_args()
    year = simulation.MultiLabelYear if options.multi_label else simulation.Year
    draws = simulation.MultiLabelDraws if options.multi_label else simulation.Draws
    count = options.histories or (6 if options.multi_label else 30)
    margin = "auto" if options.refresh_margin is None else options.refresh_margin
    trials = 25 * count

    worlds = {
        world: [simulation.histories(world, images, count, options.years, year, margin) for images in SIZES]
        for world in simulation.WORLDS
    }
    heading("The challenger is truly")
    for kind in simulation.GAINS:
        first = (simulation.first_challenger_rate(kind, images, trials, year, margin) for images in SIZES)
        weekly = (simulation.pass_rates(done)[kind] for done in worlds["mixed"])
        row(kind, (f"{once:.0%} / {later:.0%}" for once, later in zip(first, weekly, strict=True)))
    row("equal, every week", (f"{simulation.pass_rates(done)['equal']:.0%}" for done in worlds["equal"]))
    eventful = [simulation.simulate(images, margin, count, year)[0] for images in SIZES]
    for kind in simulation.CLASS_CHANGES:
        row(kind, (f"{passed[kind]:.0%}" for passed in eventful))
    row("any outage", (f"{max(passed[kind] for kind in simulation.OUTAGES):.0%}" for passed in eventful))
    print("\nA pair is the rate against the first champion, then over all the years of the mixed world.")

    heading(f"The champion after {options.years} years, from 90%: mean (worst of {count})")
    for world in ("steady", "hostile"):
        levels = ([90 + 100 * history.champion.level for history in done] for done in worlds[world])
        row(world, (f"{np.mean(each):.1f}% ({min(each):.1f}%)" for each in levels))
    strict = (simulation.histories("hostile", images, count, options.years, year, 0) for images in SIZES)
    levels = ([90 + 100 * history.champion.level for history in done] for done in strict)
    row("hostile, refresh_margin=0", (f"{np.mean(each):.1f}% ({min(each):.1f}%)" for each in levels))
    # This champion rises without end, since each challenger builds on it.
    falls = (np.mean([-100 * history.lowest for history in done]) for done in worlds["mixed"])
    row("mixed: its largest fall from a peak, in points", (f"{fall:.1f}" for fall in falls))

    heading("How often")
    rates = [simulation.check_rates(images, trials, draws) for images in SIZES]
    for name, title in CHECKS.items():
        row(title, (f"{each[name]:.1%}" for each in rates))


if __name__ == "__main__":
    main()
