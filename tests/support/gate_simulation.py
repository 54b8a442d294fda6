"""Weekly runs through the real gate, with models whose true accuracy is known.

Each image has a difficulty and each model its own luck on it, so that two models at 90% each lose 3% of the
images to the other. The test split lasts, with a twentieth replaced each week, so a lucky champion stays lucky.
The task gets harder as the models get better, which keeps the champion at 90%.
"""

import functools
from collections import Counter
from dataclasses import dataclass
from statistics import NormalDist

import numpy as np
from scipy.stats import norm

from components.evaluation import gate
from components.records.gate_result import shrunk_classes
from tests.support.scoring import judged
from trainer.settings import Settings
from trainer.tasks.label_sets import LabelSets
from trainer.tasks.logit_table import LogitTable
from trainer.tasks.multi_label.scores import LabelScores
from trainer.tasks.single_label.scores import ClassScores

CLASSES = ["a", "b", "c", "d", "e"]
SHARED_VARIANCE = 0.9
TURNOVER, EXTRA = 0.05, 0.1
GAINS = {"+3 points": 0.03, "+1 point": 0.01, "equal": 0.0, "-1 point": -0.01, "-3 points": -0.03}
OUTAGES = ("class missing from train", "class missing", "nine tenths missing", "class nearly missing")
CLASS_CHANGES = (
    "stray folder, equal",
    "new class, equal",
    "renamed class, equal",
    "renamed class, -3 points",
)
WEEKS = (*GAINS, *GAINS, *OUTAGES, *CLASS_CHANGES)
AROUND_THE_START, SPREAD = "around the first champion", 0.015
# The kinds of week in each world. Gains are over the champion of the day.
WORLDS = {
    "mixed": tuple(GAINS),
    "steady": (AROUND_THE_START,),
    "equal": ("equal",),
    "hostile": ("equal", "-1 point"),
}


@dataclass
class Model:
    level: float  # its true accuracy less the first champion's
    luck: np.ndarray


class Year:
    shape = ()

    def __init__(self, images, margin, seed):
        self.random = np.random.default_rng(seed)
        self.margin = margin
        self.labels = np.arange(images) % len(CLASSES)
        self.difficulty = self.random.normal(size=(images, *self.shape))
        self.lacks_e = self.labels != 4
        self.champion = self.best = self._model(0)
        self.tried, self.passed, self.lowest, self.highest = Counter(), Counter(), 0.0, 0.0
        self.promotions = 0  # since the best version

    def run(self, kinds=WEEKS, weeks=52):
        """Each call goes on from where the last one ended."""
        for kind in self.random.choice(kinds, weeks).tolist():
            self.tried[kind] += 1
            self.passed[kind] += self._week(kind)
            self.highest = max(self.highest, self.champion.level)
            self.lowest = min(self.lowest, self.champion.level - self.highest)
        return self

    def _model(self, level):
        return Model(level, self.random.normal(size=self.difficulty.shape))

    def _week(self, kind):
        replaced = self.random.random(len(self.labels)) < TURNOVER
        for draws in (self.difficulty, self.champion.luck, self.best.luck):
            draws[replaced] = self.random.normal(size=draws[replaced].shape)
        if kind == AROUND_THE_START:
            model = self._model(self.random.normal(0, SPREAD))
        else:  # the hardest case for an outage is a model that is truly better on what is left
            gain = 0.03 if kind in OUTAGES else GAINS[kind.rpartition(", ")[2]]
            model = self._model(self.champion.level + gain)

        today, known, old = list(CLASSES), set(CLASSES), set(CLASSES)
        rows, retire = np.ones(len(self.labels), bool), "none"
        then = dict.fromkeys(CLASSES, 2 * len(self.labels))
        now = dict(then)
        if kind == "class missing from train":
            known, now["e"] = known - {"e"}, then["e"] // 10
        elif kind == "class missing":
            known, now["e"], rows = known - {"e"}, 0, self.lacks_e
        elif kind == "class nearly missing":
            now["e"], rows = 2, self.lacks_e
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
        if self.best is not self.champion:
            best = gate.Best(1, self._scores(self.best, today, old, rows), seen, self.promotions)
        verdict = gate.decide(
            judged(self._scores(model, today, known, rows)),
            self._scores(self.champion, today, old, rows),
            seen,
            Settings(refresh_margin=self.margin, retire_classes=retire),
            gate.Past(shrunk_classes(then, now), True, best),
        )
        if verdict.passed:
            self.champion, self.best = model, model if verdict.is_best else self.best
            self.promotions = 0 if verdict.is_best else self.promotions + 1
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
        return ClassScores(classes, self.labels[rows], predicted, ones, ones, ones > 0, frozenset(known))


class MultiLabelYear(Year):
    """Each image has one label in turn, and each other by chance. Levels are points of mean average precision."""

    shape = (len(CLASSES),)

    def __init__(self, images, margin, seed):
        super().__init__(images, margin, seed)
        self.marks = np.eye(len(CLASSES), dtype=bool)[self.labels] | (
            self.random.random(self.difficulty.shape) < EXTRA
        )
        self.lacks_e = ~self.marks[:, 4]

    def _scores(self, model, today, known, rows):
        noise = SHARED_VARIANCE**0.5 * self.difficulty + (1 - SHARED_VARIANCE) ** 0.5 * model.luck
        signal = np.interp(0.9 + model.level - self.champion.level, *_precision_by_signal())
        logits = (signal * (self.marks - 0.5) + noise)[rows]
        classes = [*today, *sorted(known - set(today))]
        columns = {name: CLASSES.index(name.lower()) if name.lower() in CLASSES else 0 for name in known}
        return label_scores(classes, self.marks[rows], logits, columns)


def label_scores(classes, marks, logits, columns):
    ones, table = np.ones(len(marks)), LogitTable(np.array_split(logits, 3), logits.shape[1])
    labels, answers = LabelSets.marked(marks), LabelSets.marked(logits > 0)
    return LabelScores(classes, labels, answers, ones, ones, 0, table, columns, dict.fromkeys(columns, 0.5))


@functools.cache
def _precision_by_signal():
    """The true average precision when a label moves a standard normal score by each amount."""
    signals, share, cuts = (
        np.linspace(0, 8, 161),
        (1 + (len(CLASSES) - 1) * EXTRA) / len(CLASSES),
        np.linspace(-8, 16, 2401),
    )
    hits, misses = share * norm.sf(cuts - signals[:, None]), (1 - share) * norm.sf(cuts)
    density = norm.pdf(cuts - signals[:, None])
    return (density * hits / (hits + misses)).sum(axis=1) / density.sum(axis=1), signals


def pass_rates(done):
    tried, passed = (sum((getattr(year, name) for year in done), Counter()) for name in ("tried", "passed"))
    return {kind: passed[kind] / tried[kind] for kind in tried}


def simulate(images, margin, years, year=Year):
    """The share of each kind of week in which the champion changed, and each year's worst true fall from its peak."""
    done = [year(images, margin, seed).run() for seed in range(years)]
    return pass_rates(done), [year.lowest for year in done]


def histories(world, images, count, years, year=Year, margin="auto"):
    return [year(images, margin, seed).run(WORLDS[world], 52 * years) for seed in range(count)]


def first_challenger_rate(kind, images, trials, year=Year, margin="auto"):
    """Against a champion that was not chosen for its luck on the test images."""
    return pass_rates([year(images, margin, seed).run([kind], 1) for seed in range(trials)])[kind]


class Draws:
    """Models that err independently of each other, on one label for each image."""

    def __init__(self, labels, seed):
        self.labels, self.random = labels, np.random.default_rng(seed)
        self.classes = [str(id_) for id_ in range(labels.max() + 1)]

    def model(self, recall):
        """`recall` is one figure, or one for each class."""
        right = self.random.random(len(self.labels)) < np.broadcast_to(recall, len(self.classes))[self.labels]
        predicted, ones = (
            np.where(right, self.labels, (self.labels + 1) % len(self.classes)),
            np.ones(len(right)),
        )
        return ClassScores(
            self.classes, self.labels, predicted, ones, ones, ones > 0, frozenset(self.classes)
        )

    def useless(self):
        """It is right as often as the commonest class is, whatever the image."""
        return self.model(np.bincount(self.labels).max() / len(self.labels))

    def decide(self, model, champion=None):
        return gate.decide(judged(model), champion, np.zeros(len(self.labels), bool), Settings())


class MultiLabelDraws(Draws):
    def model(self, recall):
        """An image that has a label scores above zero at the rate `recall`, and any other at 2%."""
        marks = np.eye(len(self.classes), dtype=bool)[self.labels]
        shifts = np.where(marks, norm.ppf(np.clip(recall, 1e-6, 1 - 1e-6)), norm.ppf(0.02))
        columns = {name: id_ for id_, name in enumerate(self.classes)}
        return label_scores(self.classes, marks, shifts + self.random.normal(size=marks.shape), columns)

    def useless(self):
        return self.model(0.02)


def check_rates(images, trials, draws=Draws):
    """How often the checks on first models and on classes come out each way."""
    even = draws(np.arange(images) % 5, 0)
    skewed = draws((np.arange(images) % 5 == 0).astype(int), 1)
    tiny = draws(np.arange(images) // 5, 2)
    one_lost, one_fallen = [0, 0.9, 0.9, 0.9, 0.9], [0.7, 0.9, 0.9, 0.9, 0.9]

    def beats_baseline(model):
        return model.baseline(Settings().confidence).beaten

    def class_check(of, recall, champion_recall):
        return of.decide(of.model(recall), of.model(champion_recall)).checks[-1]

    def is_green(check):
        return check.passed and not check.inconclusive

    events = {
        "useless first model": lambda: beats_baseline(even.useless()),
        "useless first model, skewed": lambda: beats_baseline(skewed.useless()),
        "good first model": lambda: even.decide(even.model(0.9)).passed,
        "first model without a class": lambda: even.decide(even.model(one_lost)).passed,
        "false alarm": lambda: not class_check(even, 0.9, 0.9).passed,
        "false alarm, tiny classes": lambda: not class_check(tiny, 0.6, 0.6).passed,
        "lost class": lambda: not class_check(even, one_lost, 0.9).passed,
        "green despite a fall": lambda: is_green(class_check(even, one_fallen, 0.9)),
    }
    return {name: np.mean([event() for _ in range(trials)]) for name, event in events.items()}
