"""Simulated models that predict a number."""

import numpy as np

from tests.support.scoring import judged
from trainer.settings import Settings
from trainer.tasks.decision import Decision, Decoding
from trainer.tasks.label_numbers import number_name
from trainer.tasks.label_sets import LabelSets, Targets
from trainer.tasks.metric_choice import metric_for
from trainer.tasks.task import TASKS

TASK = TASKS["regression"]


def targets_of(numbers):
    distinct, stored = np.unique(numbers, return_inverse=True)
    return Targets(
        ["value"], LabelSets.one_each(np.zeros(len(distinct))), stored, list(map(number_name, distinct))
    )


class Model:
    """Calibrates and scores estimates as if a network had given them."""

    def __init__(self, train, key="auto"):
        self.scale = TASK.scale_of(targets_of(train))
        self.metric = metric_for(TASK, Settings(metric=key), None, targets_of(train))
        self.decoding = Decoding(["value"], [], Decision(scale=self.scale))

    def logits(self, estimates):
        return ((estimates - self.scale.centre) / self.scale.spread)[:, None]

    def fit(self, labels, estimates):
        decision = TASK.fit(self.logits(estimates), targets_of(labels), self.decoding, self.metric)
        self.decoding = self.decoding._replace(decision=decision)
        return self

    def scores(self, labels, estimates):
        return TASK.scores([self.logits(estimates)], self.decoding, targets_of(labels), self.metric)


def passes_equal_model(key, seed, images=200, group_size=1):
    """Whether the paired test finds one of two equally good models of five grades clearly better."""
    draws, groups = np.random.default_rng(seed), np.arange(images) // group_size
    labels = draws.integers(0, 5, images)[groups].astype(float)
    noises = (0.5 * draws.normal(size=images)[groups] + 0.3 * draws.normal(size=images) for _ in range(2))
    model = Model(labels, key)
    ours, theirs = (model.scores(labels, labels + noise) for noise in noises)
    return (
        judged(ours, model.metric, groups)
        .compare(theirs, np.zeros(images, bool), frozenset(), Settings())
        .lower
        > 0
    )
