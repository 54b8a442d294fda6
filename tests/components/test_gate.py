import math

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from components.verdict.gate import Best, Past, decide, shrunk_classes, small_test_split
from components.verdict.metrics import NO_ANSWER, Scores, accuracy_interval
from components.verdict.paired import difference_bounds, drop_statistic
from tests.support.gate_simulation import OUTAGES, simulate
from trainer.settings import Settings, format_overrides, parse_overrides, parse_settings

CLASSES = ["cat", "dog", "fox"]
LABELS = np.repeat([0, 1, 2], 100)


def scores(predicted, labels=LABELS, classes=CLASSES, known=None):
    ones = np.ones(len(labels))
    return Scores(classes, labels, predicted, ones, ones, ones > 0, frozenset(known or classes))


def wrong_on(*rows, labels=LABELS, size=3):
    predicted = labels.copy()
    for chosen in rows:
        predicted[chosen] = (labels[chosen] + 1) % size
    return predicted


def verdict(model, champion, seen=None, past=None, **settings):
    seen = np.zeros(len(model.labels), bool) if seen is None else seen
    return decide(model, champion, seen, Settings(**settings), past)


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


@pytest.mark.parametrize(("unseen", "passed"), [(0, False), (9, False), (10, True)])
def test_nothing_passes_on_a_handful_of_images(unseen, passed):
    result = verdict(scores(LABELS), scores(wrong_on(slice(None))), np.arange(300) >= unseen, confidence=0.5)
    assert result.passed == passed
    assert passed or f"no evidence either way: only {unseen} test images" in result.reasons[0]


WITHOUT_FOX = scores(np.minimum(LABELS, 1), known=["cat", "dog"])


def test_a_new_class_earns_its_wins_and_the_figures_are_real_answers():
    model = scores(wrong_on([0]))
    result = verdict(model, WITHOUT_FOX)
    assert result.passed
    comparison = result.comparison
    assert (comparison.count, comparison.wins, comparison.losses, comparison.added) == (300, 100, 1, ["fox"])
    assert (comparison.accuracy, comparison.champion_accuracy) == (model.correct.mean(), 2 / 3)


def test_a_new_class_that_was_not_learnt_earns_nothing_and_is_named():
    result = verdict(scores(np.minimum(LABELS, 1)), WITHOUT_FOX)
    assert not result.passed
    assert "never gets 'fox' right: 0 of 100" in result.warnings[0]


def test_a_class_that_is_never_right_is_named_in_the_first_run_too():
    result = verdict(scores(np.minimum(LABELS, 1)), None)
    assert result.passed
    assert result.reasons[0].startswith("Warning: The model never gets 'fox' right")
    assert not verdict(CHAMPION, None).warnings


@pytest.mark.parametrize("margin", [0, 0.05])
def test_a_stray_folder_leaves_a_tie_a_tie(margin):
    stray = scores(CHAMPION.predicted, known=[*CLASSES, "New folder"])
    assert not verdict(stray, CHAMPION, past=Past(only_data_changed=True), refresh_margin=margin).passed


def test_a_new_class_may_not_swallow_an_old_one():
    result = verdict(scores(np.where(LABELS == 1, 2, LABELS)), WITHOUT_FOX)
    assert not result.passed
    assert "'dog' went from 100.0% to 0.0%" in " ".join(result.reasons)


def test_a_new_class_does_not_excuse_a_fall_spread_over_many_small_ones():
    classes, labels = [str(n) for n in range(21)], np.r_[np.repeat(np.arange(20), 5), np.full(50, 20)]
    champion = scores(np.minimum(labels, 19), labels, classes, known=classes[:20])
    result = verdict(scores(wrong_on(slice(0, 100, 5), labels=labels, size=21), labels, classes), champion)
    assert result.comparison.lower > 0
    assert not result.passed
    assert "classes together. It went from 100.0% to 80.0%" in result.reasons[0]


@pytest.mark.parametrize("tested", [300, 200])
def test_a_lacking_class_is_rejected_until_it_is_retired(tested):
    labels = LABELS[:tested]
    model, champion = scores(np.minimum(labels, 1), labels, known=["cat", "dog"]), scores(labels, labels)
    result = verdict(model, champion, retire_classes="owl")
    assert not result.passed
    assert "retire_classes=fox" in result.reasons[0]
    assert result.comparison.losses == tested - 200
    assert verdict(model, champion, retire_classes="owl, fox").passed
    model.predicted[0] = 1
    assert not verdict(model, champion, retire_classes="fox").passed


def test_a_class_that_is_named_but_still_there_excuses_no_tie():
    assert not verdict(CHAMPION, CHAMPION, retire_classes="fox").passed


def test_a_renamed_class_carries_no_worse_model_through():
    before = scores(np.where(LABELS == 2, 3, LABELS), classes=[*CLASSES, "Fox"], known=["cat", "dog", "Fox"])
    assert not verdict(scores(LABELS), before).passed
    assert verdict(scores(LABELS), before, retire_classes="Fox").passed
    for mistake in (0, 299):
        assert not verdict(scores(wrong_on([mistake])), before, retire_classes="Fox").passed


def test_nor_does_a_merger_into_a_class_that_stays():
    labels = np.minimum(LABELS, 1)
    champion, two = scores(LABELS, labels), ["cat", "dog"]
    assert verdict(scores(labels, labels, known=two), champion, retire_classes="fox").passed
    worse = scores(wrong_on(slice(0, None, 12), labels=labels, size=2), labels, known=two)
    assert "Worse than" in verdict(worse, champion, retire_classes="fox").reasons[0]


def test_a_class_that_loses_its_test_images_stops_the_model():
    labels = LABELS[:200]
    better, champion = scores(labels, labels), scores(wrong_on(slice(0, 50), labels=labels), labels)
    assert verdict(better, champion, past=Past(test_counts={"fox": 4})).passed
    assert "left of 'fox'" in verdict(better, champion, past=Past(test_counts={"fox": 5})).reasons[0]


def test_small_classes_count_when_they_vanish_or_all_shrink():
    then = dict.fromkeys(map(str, range(50)), 12)
    assert len(shrunk_classes(then, dict.fromkeys(then, 3))) == 50
    assert shrunk_classes(then | {"stray": 1}, then | {"0": 3}) == {"stray": (1, 0)}


@given(st.lists(st.sampled_from(["none", "None", "auto", "a,b", 'say "hi"', "é", "x;y", "1"]), unique=True))
def test_any_classes_can_be_retired_through_the_form(names):
    typed = Settings(retire_classes=names).retire_classes
    settings = parse_settings(parse_overrides(format_overrides({"retire_classes": typed})))
    assert all(map(settings.retires, names))
    assert not settings.retires("a") and settings.retires("none") == ("none" in names)


def test_an_outage_stops_even_a_better_model():
    shrunk = shrunk_classes(
        {"cat": 100, "dog": 100, "fox": 100, "rare": 9}, {"cat": 50, "dog": 300, "fox": 49, "rare": 1}
    )
    assert shrunk == {"fox": (100, 49)}
    result = verdict(scores(LABELS), CHAMPION, past=Past(shrunk))
    assert not result.passed
    assert "'fox' went from 100 images to 49" in result.reasons[0]


def test_confidence_leaves_the_class_check_alone():
    model = scores(wrong_on(slice(200, 208)))
    for confidence in (0.5, 0.95, 0.9999):
        changes = verdict(model, scores(LABELS), confidence=confidence).comparison.per_class
        assert not any(change.dropped for change in changes)


def test_a_refresh_needs_new_data_no_loss_and_both_margins():
    def refreshed(model=CHAMPION, margin=0.02, only_data_changed=True, best=None):
        best = best and Best(4, best, np.zeros(300, bool))
        return verdict(model, CHAMPION, past=Past({}, only_data_changed, best), refresh_margin=margin)

    assert refreshed().passed and not refreshed().is_best
    assert not refreshed(margin=0).passed
    assert not refreshed(only_data_changed=False).passed
    assert not refreshed(scores(wrong_on(slice(0, None, 10), [1]))).passed
    assert "may be more than" in refreshed(scores(wrong_on(slice(1, None, 10)))).reasons[0]
    assert "behind version 4" in refreshed(best=scores(wrong_on(slice(100, None, 10)))).reasons[0]
    assert refreshed(scores(LABELS), best=CHAMPION).is_best


@pytest.mark.parametrize("images", [100, 500, 2000])
@pytest.mark.parametrize("margin", [0, 0.02])
def test_years_of_weekly_runs(images, margin):
    passed, _ = simulate(images, margin, years=40 if images == 500 else 8)
    assert [passed[kind] for kind in OUTAGES] == [0] * len(OUTAGES)
    assert passed["new class, equal"] > 0.9
    if images >= 500:
        assert max(passed["-3 points"], passed["renamed class, -3 points"]) < 0.02
        assert passed["+1 point"] >= 0.6 or not margin


@pytest.mark.parametrize(("count", "said"), [(3, "no model can"), (100, "about 7 points"), (500, None)])
def test_a_small_test_split_is_said_to_be_so(count, said):
    warning = small_test_split(count, Settings())
    assert said in warning if said else not warning


@given(st.integers(1, 5000), st.floats(0, 1))
def test_the_accuracy_interval_is_wilsons(count, share):
    from scipy.stats import binomtest

    right = round(share * count)
    expected = binomtest(right, count).proportion_ci(method="wilson")
    assert accuracy_interval(right / count, count) == pytest.approx(tuple(expected), abs=1e-6)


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
            assert model.correct.sum() >= champion.correct.sum() + 1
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
