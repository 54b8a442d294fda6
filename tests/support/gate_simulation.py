"""A year of weekly runs through the real gate, with models whose true accuracy is known.

Each image has a difficulty and each model its own luck on it, so that two models at 90% each lose 3% of the
images to the other. The test split lasts, with a twentieth replaced each week, so a lucky champion stays lucky.
The task gets harder as the models get better, which keeps the champion at 90%.
"""

from collections import Counter
from dataclasses import dataclass
from statistics import NormalDist

import numpy as np

from components.verdict import gate
from components.verdict.metrics import Scores
from trainer.settings import Settings

CLASSES = ["a", "b", "c", "d", "e"]
SHARED_VARIANCE = 0.9
TURNOVER = 0.05
GAINS = {"+3 points": 0.03, "+1 point": 0.01, "equal": 0.0, "-1 point": -0.01, "-3 points": -0.03}
OUTAGES = ("class missing from train", "class missing", "nine tenths missing", "class nearly missing")
CLASS_CHANGES = (
    "stray folder, equal",
    "new class, equal",
    "renamed class, equal",
    "renamed class, -3 points",
)
WEEKS = (*GAINS, *GAINS, *OUTAGES, *CLASS_CHANGES)


@dataclass
class Model:
    level: float  # its true accuracy less the first champion's
    luck: np.ndarray


class Year:
    def __init__(self, images, margin, seed):
        self.random = np.random.default_rng(seed)
        self.margin = margin
        self.labels = np.arange(images) % len(CLASSES)
        self.difficulty = self.random.normal(size=images)
        self.champion = self.best = self._model(0)
        self.tried, self.passed, self.lowest = Counter(), Counter(), 0.0

    def run(self):
        highest = 0.0
        for kind in self.random.choice(WEEKS, 52).tolist():
            self.tried[kind] += 1
            self.passed[kind] += self._week(kind)
            highest = max(highest, self.champion.level)
            self.lowest = min(self.lowest, self.champion.level - highest)
        return self

    def _model(self, level):
        return Model(level, self.random.normal(size=len(self.labels)))

    def _week(self, kind):
        replaced = self.random.random(len(self.labels)) < TURNOVER
        for draws in (self.difficulty, self.champion.luck, self.best.luck):
            draws[replaced] = self.random.normal(size=replaced.sum())
        # The hardest case for an outage is a model that is truly better on what is left.
        gain = 0.03 if kind in OUTAGES else GAINS[kind.rpartition(", ")[2]]
        model = self._model(self.champion.level + gain)

        today, known, old = list(CLASSES), set(CLASSES), set(CLASSES)
        rows, retire = np.ones(len(self.labels), bool), "none"
        then = dict.fromkeys(CLASSES, 2 * len(self.labels))
        now = dict(then)
        if kind == "class missing from train":
            known, now["e"] = known - {"e"}, then["e"] // 10
        elif kind == "class missing":
            known, now["e"], rows = known - {"e"}, 0, self.labels != 4
        elif kind == "class nearly missing":
            now["e"], rows = 2, self.labels != 4
        elif kind == "nine tenths missing":
            now, rows = (
                {name: count // 10 for name, count in then.items()},
                np.arange(len(rows)) < len(rows) // 10,
            )
        elif kind.startswith("stray"):
            known.add("New folder")
        elif kind.startswith("new"):
            old.remove("e")
        elif kind.startswith("renamed"):
            today[4], known, now["e"], retire = "E", known - {"e"} | {"E"}, 0, "e"

        seen = np.zeros(rows.sum(), bool)
        best = None
        if self.margin and self.best is not self.champion:
            best = gate.Best(1, self._scores(self.best, today, old, rows), seen)
        verdict = gate.decide(
            self._scores(model, today, known, rows),
            self._scores(self.champion, today, old, rows),
            seen,
            Settings(refresh_margin=self.margin, retire_classes=retire),
            gate.Past(gate.shrunk_classes(then, now), True, best),
        )
        if verdict.passed:
            self.champion, self.best = model, model if verdict.is_best else self.best
        return verdict.passed

    def _scores(self, model, today, known, rows):
        limit = NormalDist().inv_cdf(min(0.9 + model.level - self.champion.level, 0.999))
        right = SHARED_VARIANCE**0.5 * self.difficulty + (1 - SHARED_VARIANCE) ** 0.5 * model.luck < limit
        classes = [*today, *sorted(known - set(today))]
        # A model answers in its own names, and with another class for one that it does not know.
        answers = np.array(
            [
                id_ if name in known else classes.index(name.lower()) if name.lower() in known else 0
                for id_, name in enumerate(today)
            ]
        )
        predicted = answers[np.where(right, self.labels, (self.labels + 1) % len(today))][rows]
        ones = np.ones(len(predicted))
        return Scores(classes, self.labels[rows], predicted, ones, ones, ones > 0, frozenset(known))


def simulate(images, margin, years):
    """The share of each kind of week in which the champion changed, and each year's worst true fall from its peak."""
    done = [Year(images, margin, seed).run() for seed in range(years)]
    tried, passed = (sum((getattr(year, name) for year in done), Counter()) for name in ("tried", "passed"))
    return {kind: passed[kind] / tried[kind] for kind in WEEKS}, [year.lowest for year in done]
