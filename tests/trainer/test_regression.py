"""The regression task's metrics, its interval and its tests, on drawn numbers."""

import numpy as np
import pytest
import torch
from scipy.stats import spearmanr
from sklearn import metrics

from components.evaluation import gate
from tests.support.drawn_numbers import TASK, Model, passes_equal_model, targets_of
from tests.support.scoring import judged
from trainer.export.example import number
from trainer.settings import Settings
from trainer.tasks.regression import formulas
from trainer.tasks.resampling import Resamples

THEIRS = {
    "mean_error": metrics.mean_absolute_error,
    "rmse": metrics.root_mean_squared_error,
    "rank_correlation": lambda labels, values: spearmanr(labels, values)[0],
    "weighted_kappa": lambda labels, values: metrics.cohen_kappa_score(
        labels, np.rint(values), labels=np.arange(-9, 12), weights="quadratic"
    ),
    "rounded_accuracy": lambda labels, values: metrics.accuracy_score(labels, np.rint(values)),
}


@pytest.mark.parametrize("metric", formulas.METRICS, ids=lambda metric: metric.key)
def test_each_metric_agrees_with_scikit_learn_or_scipy_also_in_a_resample(metric):
    for seed in range(10):
        draws = np.random.default_rng(seed)
        labels = draws.choice([-2.0, 0, 1, 2, 5], 60)
        values = (labels + draws.normal(size=60)).round(seed % 3)  # with many ties, or few
        assert formulas.measured(metric, labels, values) == pytest.approx(THEIRS[metric.key](labels, values))
        resamples = Resamples.of(np.arange(60) // 3)
        rows = np.repeat(np.arange(60), resamples.weights[0][resamples.blocks].astype(int))
        ours = formulas.resampled(metric, labels, values, resamples)[0]
        assert ours == pytest.approx(THEIRS[metric.key](labels[rows], values[rows]))


@pytest.mark.parametrize(("key", "most"), [*((key, most) for key in THEIRS for most in (5, 300))])
def test_training_validates_by_the_figure_that_evaluation_gives(key, most):
    draws = np.random.default_rng(0)
    labels = draws.integers(0, most, 400).astype(float)
    estimates, model = labels + draws.normal(size=400) * most / 10, Model(labels, key)
    objective = TASK.objective(targets := targets_of(labels), Settings(), torch.device("cpu"), model.metric)
    logits, wanted = torch.tensor(model.logits(estimates)), objective.targets(torch.tensor(targets.stored))
    tally = sum(objective.tally(logits[rows], wanted[rows]) for rows in torch.arange(400).split(64))
    expected = judged(model.fit(labels, estimates).scores(labels, estimates), model.metric).standing.value
    assert objective.figures(tally, 400)[0] == pytest.approx(expected, abs=0.01)


@pytest.mark.parametrize("are_grades", [True, False])
def test_the_interval_holds_nine_labels_in_ten_and_the_exports_example_gives_the_same(are_grades):
    covered = []
    for seed in range(40):
        draws = np.random.default_rng(seed)
        labels = draws.integers(0, 5, 600).astype(float) if are_grades else draws.gamma(2, 10, 600).round(2)
        estimates = labels + draws.standard_t(3, 600) * (0.4 if are_grades else 5)
        model = Model(labels[:200]).fit(labels[200:300], estimates[200:300])
        scores = model.scores(labels[300:], estimates[300:])
        covered.append(scores.covered.mean())
    assert np.mean(covered) == pytest.approx(0.9, abs=0.015)
    scale = model.decoding.decision.scale.model_dump()
    theirs = [list(number(output, scale).values()) for output in model.logits(estimates[300:])[:, 0]]
    assert np.column_stack([scores.predicted, scores.low, scores.high]) == pytest.approx(np.array(theirs))
    assert Model(labels).fit(labels[:8], estimates[:8]).scores(labels, estimates).metrics().coverage is None


def test_grades_are_whole_where_the_metric_gains_and_their_cuts_follow_the_estimates():
    draws = np.random.default_rng(0)
    labels = draws.integers(0, 5, 1000).astype(float)
    leaning = 1 + labels / 2 + draws.normal(size=1000) / 12
    graded = Model(labels).fit(labels[:200], leaning[:200]).scores(labels[200:], leaning[200:])
    assert set(graded.predicted) == set(labels) and graded.metrics().rounded_accuracy > 0.97
    noisy = labels + draws.normal(size=1000) * 0.6
    assert not Model(labels, "rmse").fit(labels, noisy).decoding.decision.scale.cuts


@pytest.mark.parametrize("key", THEIRS)
def test_an_equal_model_is_seldom_clearly_better_although_groups_err_together(key):
    assert sum(passes_equal_model(key, seed, 200, 10) for seed in range(30)) <= 4


@pytest.mark.parametrize("key", THEIRS)
def test_the_gate_wants_a_model_that_beats_a_constant_and_the_champion(key):
    draws = np.random.default_rng(0)
    labels = draws.integers(0, 5, 200).astype(float)
    model = Model(labels, key)
    good, poor = (model.scores(labels, labels + draws.normal(size=200) * noise) for noise in (0.3, 0.9))

    def verdict(scores, champion=None):
        return gate.decide(judged(scores, model.metric), champion, np.zeros(200, bool), Settings())

    assert verdict(poor).passed and verdict(good, poor).passed and not verdict(poor, good).passed
    assert not any(check.inconclusive for check in verdict(good, poor).checks)
    assert not verdict(model.scores(labels, draws.permutation(labels))).passed
    assert not verdict(model.scores(labels, np.full(200, 2.0))).passed
    assert "not a number" in verdict(model.scores(labels, np.r_[np.inf, labels[1:]])).reasons[0]


@pytest.mark.parametrize("count", [0, 1])
def test_a_split_of_no_image_or_one_has_figures_that_json_can_hold(count):
    model = Model(np.arange(5.0))
    scores = judged(model.scores(np.ones(count), np.zeros(count)), model.metric)
    interval = scores.metrics().headline.interval
    assert np.isfinite(interval).all() if count else interval is None
    assert not gate.decide(scores, scores.scores, np.zeros(count, bool), Settings()).passed
