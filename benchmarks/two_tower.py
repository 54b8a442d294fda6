"""Takes examples/two_tower through the pipeline on MovieLens's ratings.csv, or tunes it on a validation period."""

import argparse
import itertools
import tempfile
from collections import Counter
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh

from examples.two_tower.two_tower import scoring, train
from examples.two_tower.two_tower.ratings import Rating, read_ratings, recent_popularity, split
from examples.two_tower.two_tower.recommending import Recommender
from trainer.settings import parse_settings

SEEDS = 3
GRID = {"learning_rate": (0.001, 0.003, 0.01), "weight_decay": (0.01, 1.0)}
EPOCHS = 5


def write(ratings: list[Rating], table: Path) -> Path:
    table.write_text("user,item,time\n" + "".join(f"{user},{item},{time}\n" for time, user, item in ratings))
    return table


def trained_here(table: Path, **settings: object) -> Recommender:
    """The example's loop on one rank with no pipeline around it, which is far quicker for a grid."""
    model = SimpleNamespace()
    session = SimpleNamespace(
        settings=parse_settings(settings),
        job=SimpleNamespace(data=str(table)),
        mesh=init_device_mesh("cpu", (1,)),
        device="cpu",
        restore=lambda **state: 0,
        steps=range,
        say=lambda text: None,
        export=lambda weights, files: vars(model).update(
            weights={name: weight.full_tensor() for name, weight in weights.items()}, files=files
        ),
    )
    train(session)
    return Recommender(model)


def baselines(past: list[Rating], test: list[Rating]) -> dict[str, dict[str, np.ndarray]]:
    counts = {"most popular": Counter(rating.item for rating in past), "lately popular": recent_popularity(past)}
    return {name: scoring.measure(scoring.most_popular(each), past, test) for name, each in counts.items()}


def show(name: str, *seeds: dict[str, np.ndarray]) -> None:
    means = {metric: [seed[metric].mean() for seed in seeds] for metric in seeds[0]}
    cells = (
        f"{metric} {np.mean(each):.3f}" + (f" ({min(each):.3f} to {max(each):.3f})" if len(each) > 1 else "")
        for metric, each in means.items()
    )
    print(f"{name:<42}", *cells, sep="  ", flush=True)


def tune(table: Path, work: Path) -> None:
    """Drops the test period, and splits the rest by the same rule."""
    torch.set_num_threads(1)
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    earlier = write(split(read_ratings(str(table)))[0], work / "earlier.csv")
    past, validation = split(read_ratings(str(earlier)))
    for name, values in baselines(past, validation).items():
        show(name, values)
    for values in itertools.product(*GRID.values()):
        settings = dict(zip(GRID, values, strict=True))
        models = (trained_here(earlier, **settings, epochs=EPOCHS, seed=seed) for seed in range(SEEDS))
        name = " ".join(f"{name}={value}" for name, value in settings.items())
        show(name, *(scoring.measure(model.recommend, past, validation) for model in models))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("table", type=Path, help="MovieLens's ratings.csv")
    parser.add_argument("--tune", action="store_true", help="try a grid of settings on the validation period")
    given = parser.parse_args()
    with tempfile.TemporaryDirectory() as work:
        (tune if given.tune else whole_pipeline)(given.table.absolute(), Path(work))


if __name__ == "__main__":
    main()
