"""Simulated models, for how often the paired tests and the search for weak slices are wrong."""

import numpy as np

from components.evaluation.slice_columns import SliceColumn
from components.evaluation.slices import slices_of
from tests.support.scoring import judged, marked, one_each
from trainer.settings import Settings
from trainer.tasks.costs import CostTable
from trainer.tasks.decision import Decision, Decoding
from trainer.tasks.metric_choice import metric_for
from trainer.tasks.task import TASKS

COSTS = CostTable(rows=[("1", "0", 20.0)])
CASES = [(name, metric.key) for name in ("single_label", "multi_label") for metric in TASKS[name].metrics]


def scored(task, key, logits, targets, **settings):
    """The logits' scores, and the metric with this key."""
    task, costs = TASKS[task], COSTS if key == "cost" else None
    metric = metric_for(
        task, Settings(metric=key, costs="costs.csv" if costs else "none", **settings), costs, targets
    )
    decision = task.default_decision(len(targets.classes))
    if costs:
        decision = Decision(costs=costs.entries(targets.classes), label_weights=[1.0] * len(targets.classes))
    return task.scores([logits], Decoding(targets.classes, [], decision), targets, metric), metric


def drawn(task, random, images, shares=(0.7, 0.2, 0.1)):
    if task == "multi_label":
        return marked(random.random((images, len(shares))) < shares)
    return one_each(random.choice(len(shares), images, p=shares), len(shares))


def noise(random, groups, columns):
    """Most of it is shared within a group."""
    shared = random.normal(size=(groups.max() + 1, columns))[groups]
    return 0.8 * shared + 0.6 * random.normal(size=shared.shape)


def passes_equal_model(task, key, seed, images=200, group_size=1):
    """Whether the paired test finds one of two equally good models clearly better."""
    random, groups = np.random.default_rng(seed), np.arange(images) // group_size
    targets = drawn(task, random, groups.max() + 1)
    targets = targets._replace(stored=targets.stored[groups])
    signal = 2 * targets.labels.marks(3) - 1
    (model, metric), (champion, _) = (
        scored(task, key, 2 * (signal + noise(random, groups, 3)), targets) for _ in range(2)
    )
    comparison = judged(model, metric, groups).compare(
        champion, np.zeros(images, bool), frozenset(), Settings()
    )
    return comparison.lower > 0


def weak_slices(seed, planted_error=0.1, images=300, group_size=1):
    """The weak slices among six columns. The model is wrong on a tenth of the images, or on `planted_error` of
    those with a = 0, which are a fifth.
    """
    random, groups = np.random.default_rng(seed), np.arange(images) // group_size
    values = {
        name: random.integers(0, count, images)[groups]
        for name, count in zip("abcdef", (5, 2, 3, 4, 4, 8), strict=True)
    }
    luck = np.where(random.random(images) < 0.8, random.random(images)[groups], random.random(images))
    labels, wrong = random.integers(0, 2, images), luck < np.where(values["a"] == 0, planted_error, 0.1)
    scores, metric = scored("single_label", "accuracy", np.eye(2)[labels ^ wrong], one_each(labels, 2))
    columns = [SliceColumn(name, list(map(str, cells)), False) for name, cells in values.items()]
    return [
        (item.column, item.name) for item in slices_of(judged(scores, metric, groups), columns, None, 0.05)
    ]
