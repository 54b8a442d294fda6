"""Short ways to call evaluation and the audit."""

import numpy as np

from components.audit.detection import detect
from components.evaluation.on_demand import assess
from trainer.settings import Settings
from trainer.tasks.decision import Decision, Decoding
from trainer.tasks.judged import Judged
from trainer.tasks.label_sets import LabelSets, Targets
from trainer.tasks.task import TASKS

UNFITTED = Decoding([], [], Decision())


def evaluate_model(model, dataset):
    return assess(model, dataset, Settings()).metrics


def judged(scores, metric=None, groups=None):
    """By the task's usual metric and with no groups, unless they are given."""
    return Judged(
        scores, metric or scores.standing.metric, np.arange(len(scores.correct)) if groups is None else groups
    )


def one_each(labels, class_count):
    ids = np.arange(class_count)
    return Targets(list(map(str, ids)), LabelSets.one_each(ids), labels)


def marked(marks):
    return Targets(list(map(str, range(marks.shape[1]))), LabelSets.marked(marks), np.arange(len(marks)))


def detect_single_label(vectors, labels, same_pixels):
    return detect(vectors, TASKS["single_label"], one_each(labels, labels.max() + 1), same_pixels)
