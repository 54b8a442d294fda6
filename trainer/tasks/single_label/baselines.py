"""Compares a single-label model with the best answer that ignores the image. The tests are exact on few images."""

from dataclasses import replace
from typing import TYPE_CHECKING

import numpy as np

from trainer.tasks.judged import value_of
from trainer.tasks.metric import ACCURACY, COST, Metric, ranks
from trainer.tasks.metrics import shortened
from trainer.tasks.scores import Baseline
from trainer.tasks.shuffling import beats_shuffling, sampled_rows
from trainer.tasks.single_label import spending
from trainer.tasks.statistics import binomial_tail, hypergeometric_tail

if TYPE_CHECKING:
    from trainer.tasks.single_label.scores import ClassScores


def baseline(scores: "ClassScores", metric: Metric, confidence: float) -> Baseline:
    if ranks(metric):
        return _same_scores(scores, metric, confidence)
    count, answer = len(scores.labels), int(np.bincount(scores.labels).argmax())
    if metric.costs and metric.name == COST.name:
        answer = spending.cheapest_constant(scores, metric.costs)
    others, claimed = scores.labels != answer, scores.predicted != answer
    found, words = (
        int(scores.correct[others].sum()),
        f"always answering '{shortened(scores.classes[answer])}'",
    )
    finds_others = hypergeometric_tail(found, int(others.sum()), int(claimed.sum()), count) < 1 - confidence
    value = value_of(replace(scores, predicted=np.full(count, answer)), metric)
    if metric.name == ACCURACY.name:
        return Baseline(
            words,
            value,
            binomial_tail(int(scores.correct.sum()), count, value) < 1 - confidence,
            finds_others,
        )
    is_ahead = metric.gain(value_of(scores, metric), value) > 0
    by_chance = np.bincount(scores.labels, minlength=len(scores.classes))[scores.predicted].mean() / count
    beats_chance = (
        by_chance > 0 and binomial_tail(int(scores.correct.sum()), count, by_chance) < 1 - confidence
    )
    return Baseline(words, value, is_ahead and (finds_others or beats_chance), is_lead_tested=False)


def _same_scores(scores: "ClassScores", metric: Metric, confidence: float) -> Baseline:
    value = float(np.nan_to_num(value_of(replace(scores, columns={}), metric)))
    sample = scores.take(sampled_rows(len(scores.labels)))
    beaten = value_of(scores, metric) > value and beats_shuffling(
        sample.rankings(metric), len(sample.labels), confidence
    )
    return Baseline("giving every image the same scores", value, beaten, is_lead_tested=False)
