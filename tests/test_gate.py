import math

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from components.gate import decide, difference_bounds, drop_statistic
from components.metrics import NO_ANSWER, Scores
from trainer.settings import Settings

CLASSES = ["cat", "dog", "fox"]
LABELS = np.repeat([0, 1, 2], 100)


def scores(predicted, labels=LABELS, classes=CLASSES, known=None, among_shared=None):
    ones = np.ones(len(labels))
    among_shared = predicted if among_shared is None else among_shared
    return Scores(classes, labels, predicted, among_shared, ones, ones, ones > 0, frozenset(known or classes))


def wrong_on(*rows, labels=LABELS, size=3):
    predicted = labels.copy()
    for chosen in rows:
        predicted[chosen] = (labels[chosen] + 1) % size
    return predicted


def verdict(model, champion, seen=None, **settings):
    seen = np.zeros(len(model.labels), bool) if seen is None else seen
    return decide(model, champion, seen, Settings(**settings))


CHAMPION = scores(wrong_on(slice(0, None, 10)))


def test_the_first_model_needs_only_the_floor():
    assert verdict(CHAMPION, None, min_accuracy=0.9).passed
    below = verdict(CHAMPION, None, min_accuracy=0.91)
    assert not below.passed
    assert "90.00% on 300 test images, which is below min_accuracy=0.91" in below.reasons[0]


def test_a_better_model_passes_unless_it_is_below_the_floor():
    better = scores(wrong_on(slice(0, None, 30)))
    result = verdict(better, CHAMPION)
    assert result.passed
    assert (result.comparison.wins, result.comparison.losses) == (20, 0)
    assert 0 < result.comparison.lower < 20 / 300 < result.comparison.upper
    assert not verdict(better, CHAMPION, min_accuracy=0.99).passed


@pytest.mark.parametrize(
    ("mistakes", "finding"),
    [
        (slice(0, None, 5), "Worse than the champion: 80.00% against the champion's 90.00%"),
        (slice(0, None, 10), "Tied"),
        (slice(1, None, 10), "Tied"),
        (np.r_[1:300:10, 2], "Behind"),
        (slice(11, None, 10), "no more than chance"),
    ],
)
def test_anything_short_of_better_keeps_the_champion(mistakes, finding):
    result = verdict(scores(wrong_on(mistakes)), CHAMPION)
    assert not result.passed
    assert finding in result.reasons[0]


def test_even_odds_promote_any_gain_but_no_tie():
    assert verdict(scores(wrong_on(slice(11, None, 10))), CHAMPION, confidence=0.5).passed
    assert not verdict(CHAMPION, CHAMPION, confidence=0.5).passed


@pytest.mark.parametrize("champion", [None, CHAMPION])
def test_one_output_that_is_not_a_number_rejects(champion):
    predicted = LABELS.copy()
    predicted[7] = NO_ANSWER
    result = verdict(scores(predicted), champion)
    assert not result.passed
    assert "not a number" in result.reasons[0]


def test_a_champion_that_gives_nan_is_replaced():
    assert verdict(CHAMPION, scores(np.full(300, NO_ANSWER))).passed


def test_images_that_the_champion_trained_on_do_not_count():
    seen = np.arange(300) % 2 == 1
    remembers = scores(wrong_on(slice(0, None, 6)))
    model = scores(wrong_on(slice(1, None, 4)))
    assert not verdict(model, remembers).passed
    result = verdict(model, remembers, seen)
    assert result.passed
    assert (result.comparison.count, result.comparison.left_out) == (150, 150)


@pytest.mark.parametrize(
    ("champion", "seen", "cause"),
    [
        (CHAMPION, np.ones(300, bool), "trained on all 300"),
        (scores(LABELS, known=["owl", "bat"]), None, "share no class"),
        (scores(LABELS, known=["cat", "bat"]), None, "share only one class"),
    ],
)
def test_without_evidence_the_champion_stays_and_the_gate_says_so(champion, seen, cause):
    result = verdict(scores(LABELS), champion, seen)
    assert not result.passed
    assert "no evidence" in result.reasons[0]
    assert cause in result.reasons[0]


WITHOUT_FOX = scores(np.minimum(LABELS, 1), known=["cat", "dog"])


def test_a_new_class_ships_when_the_shared_ones_lose_nothing():
    result = verdict(scores(LABELS), WITHOUT_FOX)
    assert result.passed
    assert (result.comparison.count, result.comparison.added) == (200, ["fox"])
    assert not verdict(scores(wrong_on([0])), WITHOUT_FOX).passed


def test_a_new_class_that_was_not_learnt_earns_nothing():
    result = verdict(scores(np.minimum(LABELS, 1)), WITHOUT_FOX)
    assert not result.passed
    assert "none of their test images" in result.reasons[0]


def test_a_new_class_may_not_swallow_an_old_one():
    result = verdict(scores(np.where(LABELS == 1, 2, LABELS), among_shared=LABELS), WITHOUT_FOX)
    assert not result.passed
    assert "'dog' went from 100.0% to 0.0%" in result.reasons[0]


def test_a_removed_class_ships_on_the_same_terms():
    labels = LABELS[:200]
    model = scores(labels, labels, known=["cat", "dog"])
    result = verdict(model, scores(labels, labels))
    assert result.passed
    assert result.comparison.removed == ["fox"]
    worse = scores(wrong_on([0], labels=labels, size=2), labels, known=["cat", "dog"])
    assert not verdict(worse, scores(labels, labels)).passed


def test_a_gain_overall_does_not_excuse_one_class():
    champion, model = scores(wrong_on(slice(0, 70))), scores(wrong_on(slice(200, 230)))
    result = verdict(model, champion)
    assert result.comparison.lower > 0
    assert not result.passed
    assert [change.name for change in result.comparison.per_class if change.dropped] == ["fox"]
    assert verdict(model, champion, max_class_drop=0.3).passed


@pytest.mark.parametrize("per_class", [2, 5, 20])
def test_a_thousand_small_classes_raise_no_false_alarm(per_class):
    """Equal models that disagree on 42% of the images, the hardest case for the test."""
    classes, labels = [str(n) for n in range(1000)], np.repeat(np.arange(1000), per_class)
    random = np.random.default_rng(0)

    def noisy():
        return scores(wrong_on(random.random(len(labels)) < 0.3, labels=labels, size=1000), labels, classes)

    alarms = sum(
        any(change.dropped for change in verdict(noisy(), noisy()).comparison.per_class) for _ in range(40)
    )
    assert alarms <= 2


def test_one_ruined_class_among_a_thousand_is_found():
    classes, labels = [str(n) for n in range(1000)], np.repeat(np.arange(1000), 20)
    model = scores(wrong_on(labels == 7, labels=labels, size=1000), labels, classes)
    changes = verdict(model, scores(labels, labels, classes)).comparison.per_class
    assert [change.name for change in changes if change.dropped] == ["7"]


@given(st.integers(0, 2**32), st.floats(0.5, 0.999), st.booleans())
def test_losses_cannot_add_up_over_a_year_of_runs(seed, confidence, classes_change):
    random = np.random.default_rng(seed)
    champion = CHAMPION
    for week in range(52):
        known = [*CLASSES, f"class of week {week}"] if classes_change else CLASSES
        model = scores(wrong_on(random.random(300) < 0.11), known=known)
        if verdict(model, champion, confidence=confidence).passed:
            assert model.correct.sum() >= champion.correct.sum() + (not classes_change)
            champion = model


@pytest.mark.parametrize("count", [30, 300, 20_000])
def test_the_lower_bound_holds_as_often_as_it_claims(count):
    draws = np.random.default_rng(0).multinomial(count, [0.08, 0.05, 0.87], 4000)
    held = np.mean([difference_bounds(wins, losses, count, 0.95)[0] <= 0.03 for wins, losses, _ in draws])
    assert 0.935 < held < 0.99


def test_the_smallest_margins_that_pass_are_those_in_the_manual():
    def wins_needed(losses):
        return next(wins for wins in range(500) if difference_bounds(wins, losses, 1000, 0.95)[0] > 0)

    assert [wins_needed(losses) for losses in (0, 2, 10, 100)] == [5, 8, 20, 125]


@given(st.integers(0, 40), st.integers(1, 40), st.integers(0, 100), st.floats(0, 1))
def test_the_drop_statistic_is_tangos(wins, lead, ties, limit):
    losses = wins + lead
    count = wins + losses + ties
    assert drop_statistic(wins, losses, count, 0) == pytest.approx(lead / math.sqrt(wins + losses))  # McNemar
    if not 0.001 < limit < lead / count:
        assert drop_statistic(wins, losses, count, limit) >= 0
        return
    rates = np.linspace(0, (1 - limit) / 2, 100_001)[1:-1]
    likelihood = wins * np.log(rates) + losses * np.log(rates + limit) + ties * np.log(1 - 2 * rates - limit)
    variance = count * (2 * rates[likelihood.argmax()] + limit * (1 - limit))
    expected = (lead - count * limit) / math.sqrt(variance)
    assert drop_statistic(wins, losses, count, limit) == pytest.approx(expected, rel=0.01)
