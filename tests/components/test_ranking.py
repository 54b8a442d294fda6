"""The order in which images are worth labelling."""

import itertools

import numpy as np
import pytest

from components.labelling import ranking
from trainer.tasks.label_sets import LabelSets
from trainer.tasks.task import TASKS


def first(count, pool, train, labels, task="single_label"):
    space = ranking.Space(np.r_[pool, train])
    doubt = ranking.doubts(space, pool, train, labels, TASKS[task].margins)
    return list(itertools.islice(ranking.ranked(space, pool, doubt, train, count), count))


def around(centres, classes, random, noise=0.6):
    return (centres[classes] + noise * random.normal(size=(len(classes), centres.shape[1]))).astype(
        np.float16
    )


@pytest.mark.parametrize("seed", range(5))
def test_each_image_is_the_one_that_leaves_the_least_variance_in_the_pool(seed):
    random = np.random.default_rng(seed)
    pool, train = random.normal(size=(40, 6)), random.normal(size=(3 * seed, 6))
    space = ranking.Space(np.r_[pool, train])
    points, labelled = space.points(pool).astype(float), list(space.points(train))

    def variance_with(row):
        known = np.array([*labelled, points[row]])
        return np.trace(points @ np.linalg.inv(known.T @ known + ranking.PENALTY * np.eye(7)) @ points.T)

    left = set(range(40))
    for row in ranking.ranked(space, pool, np.zeros(40), train, 10):
        assert variance_with(row) == pytest.approx(min(map(variance_with, left)), rel=1e-6)
        left.remove(row)
        labelled.append(points[row])
    assert not left


@pytest.mark.parametrize("task", TASKS)
@pytest.mark.parametrize("width, trained", [(64, 200), (64, 20_000), (900, 200)])
def test_two_rare_kinds_that_training_lacks_both_come_early(task, width, trained):
    random = np.random.default_rng(0)
    centres, known = random.normal(size=(6, width)), np.arange(trained) % 4
    kinds = np.r_[np.arange(1920) % 4, [4] * 40, [5] * 40]
    rows = first(
        20, around(centres, kinds, random), around(centres, known, random), LabelSets.one_each(known), task
    )
    assert {4, 5} <= set(kinds[rows])


@pytest.mark.parametrize("task", ["single_label", "multi_label"])
def test_images_between_two_classes_come_before_clear_ones(task):
    random = np.random.default_rng(0)
    train, pool = random.normal(size=(400, 16)), random.normal(size=(3000, 16))
    rows = first(30, pool, train, LabelSets.one_each(train[:, 0] > 0), task)
    assert np.abs(pool[rows, 0]).mean() < np.abs(pool[:, 0]).mean() / 3
