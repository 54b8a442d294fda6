"""Measures examples/two_tower on MovieLens's ratings.csv: through the pipeline, over seeds, or for tuning."""

import argparse
import json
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
from tests.support import CHECKOUT, command, shardline
from tests.support.serving import Server
from trainer.settings import parse_settings

SEEDS = 3
RATES, TASTES = (0.003, 0.01), (0.25, 0.5, 1.0)
EXAMPLE = CHECKOUT / "examples/two_tower"
EPOCHS = 5
SETTINGS = {
    "entry_point": "two_tower:train",
    "scorer": "two_tower:score",
    "predictor": "two_tower:predictor",
    "code": EXAMPLE / "two_tower",
    "replicas": 2,
    "epochs": EPOCHS,
}


def write(ratings: list[Rating], table: Path) -> Path:
    table.write_text("user,item,time\n" + "".join(f"{user},{item},{time}\n" for time, user, item in ratings))
    return table


def trained_here(table: Path, **settings: object) -> Recommender:
    """The example's loop on one rank with no pipeline around it, which is far quicker for a grid."""
    model = SimpleNamespace()
    session = SimpleNamespace(
        settings=parse_settings(settings | {"epochs": EPOCHS}),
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
    counts = {
        "most popular": Counter(rating.item for rating in past),
        "lately popular": recent_popularity(past),
    }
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
    earlier = write(split(read_ratings(str(table)))[0], work / "earlier.csv")
    past, validation = split(read_ratings(str(earlier)))
    for name, values in baselines(past, validation).items():
        show(name, values)
    for rate in RATES:
        models = [trained_here(earlier, learning_rate=rate, seed=seed) for seed in range(SEEDS)]
        for taste in TASTES:
            for model in models:
                model.taste = taste
            found = (scoring.measure(model.recommend, past, validation) for model in models)
            show(f"learning rate {rate}, taste {taste}", *found)


def over_seeds(table: Path, work: Path) -> None:
    """The test period, with a paired bootstrap over users of the gain on each baseline."""
    past, test = split(read_ratings(str(table)))
    users, known = {rating.user for rating in test}, {rating.user for rating in past}
    print(
        f"{len(past):,} ratings, then {len(test):,} by {len(users)} users, {len(users - known)} of them new"
    )
    seeds = [scoring.measure(trained_here(table, seed=seed).recommend, past, test) for seed in range(SEEDS)]
    show("two towers", *seeds)
    for name, baseline in baselines(past, test).items():
        show(name, baseline)
        for metric, values in baseline.items():
            gains = np.mean([seed[metric] for seed in seeds], axis=0) - values
            means = np.random.default_rng(0).choice(gains, (10_000, len(gains))).mean(axis=1)
            low, high = np.quantile(means, [0.025, 0.975])
            print(f"  gain in {metric}: {gains.mean():.3f} (95%: {low:.3f} to {high:.3f})")


def pipeline(table: Path, work: Path) -> None:
    """An older table, today's, a worse model and a rollback, all with the shardline command."""
    out, ratings = work / "runs", read_ratings(str(table))

    def run(name: str, data: Path, expected: str, **settings: object) -> None:
        result = shardline("run", data, "--out", out, **SETTINGS | settings)
        print(f"{name}: {result['outcome']}, and the champion is version {result['version']}")
        print(f"  {result['metrics']['means']}, against {result['metrics']['baseline_means']}")
        print(*(f"  {reason}" for reason in result["reasons"]), sep="\n", flush=True)
        assert result["outcome"] == expected

    def served() -> list[dict[str, list[str]]]:
        with Server(command("serve", "default", "--out", out, "--port", 0)) as server:
            answers = server.ready().predict([{"user": "1"}, {"user": "nobody"}]).json()["predictions"]
        print(f"Served for user 1 and an unknown user: {json.dumps(answers)}", flush=True)
        assert [len(answer["items"]) for answer in answers] == [10, 10]
        assert not {rating.item for rating in ratings if rating.user == "1"} & set(answers[0]["items"])
        return answers

    run("The oldest 80% of the table", write(split(ratings)[0], work / "older.csv"), "promoted")
    first = served()
    run("The whole table", table, "promoted")
    run("A learning rate of 1", table, "rejected", learning_rate=1, epochs=1)
    assert served() != first
    shardline("models", "promote", 1, "--out", out)
    assert served() == first
    print("After the rollback, the answers are those of version 1.")


PARTS = {"pipeline": pipeline, "seeds": over_seeds, "tune": tune}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("table", type=Path, help="MovieLens's ratings.csv")
    parser.add_argument("--part", choices=PARTS, default="pipeline")
    given = parser.parse_args()
    torch.set_num_threads(1)
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    with tempfile.TemporaryDirectory() as work:
        PARTS[given.part](given.table.absolute(), Path(work))


if __name__ == "__main__":
    main()
