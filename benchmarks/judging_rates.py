"""How often each paired test passes an equal model, and how often the report names a weak slice, by simulation."""

import argparse
import functools

from tests.support import drawn_numbers
from tests.support.metric_simulation import CASES, passes_equal_model, weak_slices

SHAPES = {"60 images": (60, 1), "200 images": (200, 1), "20 groups of 10": (200, 10)}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tries", type=int, default=1000)
    seeds = range(parser.parse_args().tries)
    print(f"| Task | Metric | {' | '.join(SHAPES)} |")
    tests = {(task, key): functools.partial(passes_equal_model, task) for task, key in CASES}
    tests |= {
        ("regression", metric.key): drawn_numbers.passes_equal_model for metric in drawn_numbers.TASK.metrics
    }
    for (task, key), passes in tests.items():
        passed = (sum(passes(key, seed, *shape) for seed in seeds) for shape in SHAPES.values())
        print(
            f"| {task} | {key} | {' | '.join(f'{count / len(seeds):.1%}' for count in passed)} |", flush=True
        )
    for images, group_size in ((300, 1), (1500, 10)):
        named = sum(("a", "0") in weak_slices(seed, 0.4, images, group_size) for seed in seeds)
        false = sum(bool(weak_slices(seed, 0.1, images, group_size)) for seed in seeds)
        print(
            f"{images} images in groups of {group_size}: a planted slice is named in {named / len(seeds):.1%}, and "
            f"one is named falsely in {false / len(seeds):.1%}."
        )


if __name__ == "__main__":
    main()
