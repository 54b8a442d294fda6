"""How many labels `select` saves against random choice, and whether it finds a class that the model lacks.

Each set is embedded once by the default backbone. A third of it is held out, and the rest is the pool. Labelling
begins with two images of each class and goes on in rounds, after each of which a logistic regression is fitted.
"""

import argparse
from pathlib import Path

import numpy as np
from sklearn.linear_model import LogisticRegression
from sklearn.preprocessing import StandardScaler

from benchmarks.audit import audited
from components.datasets.state import State
from components.labelling.copies import HASHES
from components.labelling.labelled import Labelled
from components.labelling.pool import FILE, Pool
from components.labelling.selecting import choose
from trainer import storage
from trainer.prediction.predictor import Input
from trainer.storage.columns import positions
from trainer.tasks.label_sets import LabelSets

FIRST_OF_A_CLASS, ROUND, ROUNDS = 2, 30, 10
RARE_SHARE, LOOKED_AT, RARE_SEEDS = 0.02, 50, 10


class Embedded:
    def __init__(self, data: Path, out: Path) -> None:
        _, images, self.vectors = audited(data, out)
        self.labels, self._task = images.index["label"].astype(int), images.dataset.task
        state, ids = State.read(storage.parent(images.dataset.location))[0], images.index["image_id"]
        self._files = np.zeros(len(ids), FILE)
        self._files["image_id"] = ids
        for name, table in (("likeness", state.likenesses), ("detail", state.details)):
            self._files[name] = table[name][positions(table["key"], ids)]

    def fitted(self, train: np.ndarray, others: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The classes, and their probabilities for the other images."""
        scaler = StandardScaler().fit(self.vectors[train].astype(float))
        known, unknown = (scaler.transform(self.vectors[rows].astype(float)) for rows in (train, others))
        head = LogisticRegression(C=0.1, tol=1e-3).fit(known, self.labels[train])
        return head.classes_, head.predict_proba(unknown)

    def by_select(self, train: np.ndarray, pool: np.ndarray, count: int) -> np.ndarray:
        offered = Pool(
            [Input(str(row)) for row in pool], self._files[pool], self.vectors[pool], [None] * len(pool)
        )
        hashes = self._files[train][list(HASHES.names)].astype(HASHES)
        labelled = Labelled(
            np.zeros(len(pool), bool), hashes, self.vectors[train], LabelSets.one_each(self.labels[train])
        )
        return np.array(
            [int(item.path) for item in choose(offered, labelled, self._task, count).images.inputs], int
        )

    def by_margin(self, train: np.ndarray, pool: np.ndarray, count: int) -> np.ndarray:
        ordered = np.sort(self.fitted(train, pool)[1], axis=1)
        return pool[np.argsort(ordered[:, -1] - ordered[:, -2])[:count]]

    def at_random(self, train: np.ndarray, pool: np.ndarray, count: int) -> np.ndarray:
        return pool[:count]

    def curve(self, method, seed: int) -> list[tuple[int, float]]:
        """The number of labels and the accuracy after each round."""
        test, pool = np.split(
            np.random.default_rng(seed).permutation(len(self.labels)), [len(self.labels) // 3]
        )
        train = np.concatenate(
            [pool[self.labels[pool] == label][:FIRST_OF_A_CLASS] for label in set(self.labels)]
        )
        points = []
        for done in range(ROUNDS + 1):
            if done:
                train = np.r_[train, method(train, pool[~np.isin(pool, train)], ROUND)]
            classes, probabilities = self.fitted(train, test)
            points.append((len(train), np.mean(classes[probabilities.argmax(axis=1)] == self.labels[test])))
        return points

    def finds_missing_class(self, method, seed: int) -> bool:
        """A quarter of the other classes' images are labelled. Each seed leaves out the next class."""
        random, missing = np.random.default_rng(seed), seed % (self.labels.max() + 1)
        others = random.permutation(np.flatnonzero(self.labels != missing))
        train, pool = np.split(others, [len(others) // 4])
        rare = random.permutation(np.flatnonzero(self.labels == missing))[
            : round(len(pool) * RARE_SHARE / (1 - RARE_SHARE))
        ]
        return missing in self.labels[method(train, random.permutation(np.r_[pool, rare]), LOOKED_AT)]


def labels_to_reach(curve: np.ndarray, accuracies: np.ndarray) -> np.ndarray:
    """When the curve first reaches each accuracy. Between two rounds, it is taken to be straight."""
    labels = np.arange(curve[0, 0], curve[-1, 0] + 1)
    best = np.maximum.accumulate(np.interp(labels, *curve.T))
    return np.r_[labels, np.inf][np.searchsorted(best, accuracies - 1e-9)]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "sets", nargs="+", type=Path, help="class folders, or tables of file names and classes"
    )
    parser.add_argument("--out", type=Path, default=Path("benchmark-selection"), help="keeps the embeddings")
    parser.add_argument("--seeds", type=int, default=5)
    given = parser.parse_args()
    print(
        "set\tmethod\tlabels\taccuracy\tsaved at the last round\tsaved over all rounds\tmissing class found"
    )
    for data in given.sets:
        embedded, curves = Embedded(data, given.out / data.stem), {}
        for name, method in {
            "random": embedded.at_random,
            "margin": embedded.by_margin,
            "select": embedded.by_select,
        }.items():
            curves[name] = np.mean([embedded.curve(method, seed) for seed in range(given.seeds)], axis=0)
            needed, usual = (
                labels_to_reach(curves[key], curves["random"][1:, 1]) for key in (name, "random")
            )
            found = sum(embedded.finds_missing_class(method, seed) for seed in range(RARE_SEEDS))
            figures = "{:.0f}\t{:.3f}".format(*curves[name][-1])
            figures += f"\t{1 - needed[-1] / usual[-1]:.0%}\t{1 - needed.sum() / usual.sum():.0%}"
            print(f"{data.stem}\t{name}\t{figures}\t{found} of {RARE_SEEDS}", flush=True)


if __name__ == "__main__":
    main()
