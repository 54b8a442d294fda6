import math

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from components.evaluation.gate import Best, Past, decide, small_test_split
from components.records.gate_result import GateResult, shrunk_classes
from tests.support.gate_simulation import (
    OUTAGES,
    Draws,
    MultiLabelDraws,
    MultiLabelYear,
    check_rates,
    first_challenger_rate,
    histories,
    label_scores,
    pass_rates,
    simulate,
)
from tests.support.scoring import judged
from trainer.settings import Settings, parse_settings
from trainer.tasks.shuffling import average_precisions
from trainer.tasks.single_label.comparison import NO_ANSWER
from trainer.tasks.single_label.scores import ClassScores
from trainer.tasks.statistics import (
    accuracy_interval,
    binomial_tail,
    difference_bounds,
    drop_statistic,
    hypergeometric_tail,
)
from trainer.typed_text import format_overrides, parse_overrides

CLASSES = ["cat", "dog", "fox"]
LABELS = np.repeat([0, 1, 2], 100)


def scores(predicted, labels=LABELS, classes=CLASSES, known=None):
    ones = np.ones(len(labels))
    return ClassScores(classes, labels, predicted, ones, ones, ones > 0, frozenset(known or classes))


def wrong_on(*rows, labels=LABELS, size=3):
    predicted = labels.copy()
    for chosen in rows:
        predicted[chosen] = (labels[chosen] + 1) % size
    return predicted


def verdict(model, champion, seen=None, past=None, **settings):
    seen = np.zeros(len(model.labels), bool) if seen is None else seen
    return decide(judged(model), champion, seen, Settings(**settings), past)


CHAMPION = scores(wrong_on(slice(0, None, 10)))


def test_the_first_model_must_meet_the_floor():
    assert verdict(CHAMPION, None, min_accuracy=0.9).passed
    below = verdict(CHAMPION, None, min_accuracy=0.91)
    assert not below.passed
    assert "90.00% on 300 test images, which is below min_accuracy=0.91" in below.reasons[0]


@pytest.mark.parametrize(
    ("more_wrong", "untested", "passes"),
    [(0, {"owl"}, True), (2, {"owl"}, True), (9, {"owl"}, False), (0, set(), False)],
)
def test_a_class_from_new_labels_passes_untested_unless_the_others_pay(more_wrong, untested, passes):
    classes, extra = [*CLASSES, "owl"], np.arange(more_wrong) * 30 + 1
    model = scores(wrong_on(slice(0, None, 10), extra), classes=classes)
    champion = scores(CHAMPION.predicted, classes=classes, known=CLASSES)
    best = Best(1, scores(wrong_on(slice(5, None, 10)), classes=classes, known=CLASSES), LABELS < 0)
    for past_best in (None, best) if passes else (None,):
        result = verdict(
            model, champion, past=Past(new_data=True, best=past_best, untested=frozenset(untested))
        )
        assert result.passed == passes
        assert ("'owl' is untested" in " ".join(result.reasons)) == bool(untested)


def with_hits(*classes):
    """Each class is a pair: its right answers and its images."""
    labels = np.repeat(np.arange(len(classes)), [count for _, count in classes])
    wrong = np.concatenate([np.arange(count) >= hits for hits, count in classes])
    names = [f"c{id_}" for id_ in range(len(classes))]
    return scores(wrong_on(wrong, labels=labels, size=len(classes)), labels, names)


def with_logits(marks, logits):
    names = [f"c{id_}" for id_ in range(marks.shape[1])]
    return label_scores(names, marks, logits, {name: id_ for id_, name in enumerate(names)})


def label_verdict(model, champion, past=None):
    return decide(judged(model), champion, np.zeros(len(model.labels), bool), Settings(), past)


@pytest.mark.parametrize(
    ("classes", "passed"),
    [
        ([(0, 20), (0, 20)], False),
        ([(95, 95), (0, 5)], False),
        ([(12, 20), (12, 20)], False),
        ([(3, 3)] * 4, True),
        ([(5, 5)] * 2, True),
        ([(6, 6), (4, 4)], True),
        ([(475, 475), (20, 25)], True),
        ([(470, 475), (25, 25)], True),
    ],
)
def test_a_first_model_must_clearly_beat_the_commonest_class(classes, passed):
    assert verdict(with_hits(*classes), None).passed == passed


def test_no_test_images_promote_nothing():
    assert not verdict(scores(LABELS[:0], LABELS[:0]), None).passed


@pytest.mark.parametrize("good", [91, 87])
def test_a_finder_of_rare_defects_is_left_to_a_person_and_can_then_be_refreshed(good):
    model = with_hits((good, 95), (5, 5))
    first = verdict(model, None)
    assert not first.passed
    assert first.reasons[0].startswith("Cannot tell") and "models promote --run" in first.reasons[0]
    assert verdict(model, model, past=Past({}, True)).passed


def test_a_useless_model_does_not_replace_a_useless_champion():
    result = verdict(with_hits((10, 20), (10, 20)), with_hits((1, 20), (1, 20)))
    assert result.comparison.lower > 0
    assert not result.passed and "always answering" in result.reasons[0]


def test_a_first_model_must_rank_labels_better_than_chance():
    marks = np.arange(12)[:, None] % 4 == np.arange(4)
    assert label_verdict(with_logits(marks, marks - 0.5), None).passed
    for logits in (0.5 - marks, np.ones(marks.shape)):
        assert not label_verdict(with_logits(marks, logits), None).passed


@pytest.mark.parametrize("others", [3, 300])
def test_a_class_that_is_lost_outright_stops_a_model_that_gains_elsewhere(others):
    champion = with_hits((5, 5), (0, 5), *[(16, 20)] * others)
    model = with_hits((0, 5), (5, 5), *[(20, 20)] * others)
    result = verdict(model, champion)
    assert result.comparison.lower > 0 and not result.passed
    assert "'c0' went from 5 of 5 right to none" in result.reasons[0]
    assert verdict(model, champion, max_class_drop=1).passed


def test_many_weak_classes_do_not_hide_a_lost_one():
    weak = [(2, 5)] * 25
    result = verdict(with_hits((0, 5), *weak, (400, 400)), with_hits((5, 5), *weak, (300, 400)))
    assert not result.passed and "'c0' went from 5 of 5 right to none" in result.reasons[0]


@pytest.mark.parametrize(("images", "promotions"), [(10, 3), (25, 20), (250, 20)])
def test_new_data_keeps_reaching_a_model_at_the_ceiling(images, promotions):
    perfect = with_hits((images, images), (images, images))
    best = Best(1, perfect, np.zeros(2 * images, bool), promotions)
    assert verdict(perfect, perfect, past=Past({}, True, best)).passed


def test_one_picture_saved_many_times_does_not_show_a_class_unlearnt():
    model = with_hits((0, 5), (50, 50), (50, 50))
    repeats = (model.labels == 0) & (np.cumsum(model.labels == 0) > 1)
    assert not verdict(model, None).passed and verdict(model.take(np.arange(105), repeats), None).passed


def test_classes_that_are_lost_together_do_not_hide_each_other():
    champion, model = with_hits(*[(5, 5)] * 30, (1, 400)), with_hits(*[(0, 5)] * 30, (400, 400))
    assert sum(change.dropped for change in verdict(model, champion).comparison.per_class) == 30


def test_a_label_that_is_no_longer_given_stops_a_model_that_ranks_better():
    marks = np.repeat(np.eye(3, dtype=bool), [5, 50, 50], axis=0)
    noise = np.random.default_rng(0).normal(size=marks.shape) * [0, 1, 1]
    champion, model = with_logits(marks, marks - 0.5 + noise), with_logits(marks, marks - [2, 0.5, 0.5])
    result = label_verdict(model, champion)
    assert result.comparison.lower > 0 and not result.passed
    assert "'c0' went from 5 of 5 right to none" in result.reasons[0]


@pytest.mark.parametrize(
    ("before", "after", "told"),
    [
        ((2, 2), (0, 2), False),
        ((5, 5), (5, 5), False),
        ((20, 20), (17, 20), False),
        ((20, 20), (20, 20), True),
    ],
)
def test_a_class_check_without_enough_images_says_that_it_cannot_tell(before, after, told):
    result = verdict(with_hits(after, (100, 100), (100, 100)), with_hits(before, (80, 100), (80, 100)))
    assert result.passed
    assert any(line.startswith("Cannot tell") and "'c0'" in line for line in result.reasons) != told
    assert any(line.startswith("No class") for line in result.reasons) == told


def test_by_default_new_data_passes_when_it_is_not_behind():
    champion = with_hits((45, 50), (45, 50))
    for hits, new_data, passed in [(48, True, True), (45, True, True), (44, True, False), (45, False, False)]:
        assert verdict(with_hits((hits, 50), (45, 50)), champion, past=Past({}, new_data)).passed == passed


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


def test_a_first_model_that_never_gets_a_class_right_is_stopped():
    model = with_hits((50, 50), (50, 50), (0, 5))
    result = verdict(model, None)
    assert not result.passed and "never gets 'c2' right: 0 of 5" in result.reasons[0]
    assert verdict(model, None, max_class_drop=1).passed
    too_few = verdict(with_hits((50, 50), (50, 50), (0, 2)), None)
    assert too_few.passed and "never gets 'c2' right" in too_few.warnings[0]
    assert not verdict(CHAMPION, None).warnings


@pytest.mark.parametrize("margin", [0, 0.05, "auto"])
def test_a_stray_folder_leaves_a_tie_a_tie(margin):
    stray = scores(CHAMPION.predicted, known=[*CLASSES, "New folder"])
    assert not verdict(stray, CHAMPION, past=Past(new_data=True), refresh_margin=margin).passed


def test_a_new_class_may_not_swallow_an_old_one():
    result = verdict(scores(np.where(LABELS == 1, 2, LABELS)), WITHOUT_FOX)
    assert not result.passed
    assert "'dog' went from 100 of 100 right to none" in " ".join(result.reasons)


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
    def refreshed(model=CHAMPION, margin=0.02, new_data=True, best=None):
        best = best and Best(4, best, np.zeros(300, bool))
        return verdict(model, CHAMPION, past=Past({}, new_data, best), refresh_margin=margin)

    assert refreshed().passed and not refreshed().is_best
    assert not refreshed(margin=0).passed
    assert not refreshed(new_data=False).passed
    assert not refreshed(scores(wrong_on(slice(0, None, 10), [1]))).passed
    assert "may be more than" in refreshed(scores(wrong_on(slice(1, None, 10)))).reasons[0]
    assert "behind version 4" in refreshed(best=scores(wrong_on(slice(100, None, 10)))).reasons[0]
    assert refreshed(scores(LABELS), best=CHAMPION).is_best


def test_each_promotion_since_the_best_version_asks_for_a_surer_lead_over_it():
    champion = with_hits((45, 50), (45, 50))

    def passes(hits, best_hits, promotions):
        # The best version gets one image right that the others miss, so replacing it is not plainly harmless.
        best = with_hits(*[(best_hits, 50)] * 2)
        best.predicted[[0, 99]] = 1
        past = Past({}, True, Best(4, best, np.zeros(100, bool), promotions))
        return verdict(with_hits((hits, 50), (45, 50)), champion, past=past).passed

    assert [passes(46, 45, promotions) for promotions in (1, 3, 4)] == [True, True, False]
    assert not passes(45, 45, 1) and not passes(46, 46, 1)
    assert passes(50, 45, 8)
    assert not passes(50, 49, 1)  # five images won from the champion, and three behind the best


def test_a_win_beyond_luck_replaces_a_champion_that_is_far_below_the_best_version():
    best = Best(4, with_hits((50, 50), (50, 50)), np.zeros(100, bool))
    champion = with_hits((35, 50), (35, 50))
    assert verdict(with_hits((45, 50), (45, 50)), champion, past=Past(best=best)).passed


def test_small_falls_of_one_class_do_not_add_up():
    best = Best(4, with_hits((100, 100), (50, 100)), np.zeros(200, bool))
    champion = with_hits((84, 100), (70, 100))
    result = verdict(with_hits((80, 100), (100, 100)), champion, past=Past(best=best))
    assert not result.passed and "since version 4, the best so far: from 100.0% to 80.0%" in result.reasons[0]
    assert verdict(with_hits((84, 100), (100, 100)), champion, past=Past(best=best)).passed


def test_a_model_three_points_better_passes_on_a_hundred_images():
    assert first_challenger_rate("+3 points", 100, trials=200) > 0.85
    assert first_challenger_rate("+3 points", 100, trials=50, year=MultiLabelYear) > 0.85
    assert pass_rates(histories("mixed", 100, count=6, years=3))["+3 points"] > 0.7


@pytest.mark.parametrize(("images", "most_lost"), [(25, 0.035), (100, 0.03), (500, 0.015)])
def test_the_champion_holds_over_the_years(images, most_lost):
    def level(world):
        return np.mean([history.champion.level for history in histories(world, images, count=4, years=5)])

    assert level("steady") > 0
    assert level("hostile") > -most_lost


@pytest.mark.parametrize("images", [25, 100, 500])
@pytest.mark.parametrize(("draws", "trials"), [(Draws, 200), (MultiLabelDraws, 40)])
def test_the_checks_err_no_more_often_than_stated(images, draws, trials):
    rates, allowed = check_rates(images, trials, draws), 0.05 + 2 * math.sqrt(0.05 * 0.95 / trials)
    assert max(rate for name, rate in rates.items() if name.startswith(("useless", "false alarm"))) <= allowed
    assert min(rates["good first model"], rates["lost class"]) > 0.85
    assert rates["first model without a class"] <= allowed


@given(st.integers(1, 300), st.floats(0, 1), st.floats(0.01, 1), st.floats(0, 1))
def test_the_exact_tests_are_scipys(count, share, rate, other):
    from scipy.stats import binom, hypergeom

    hits, drawn, marked = (round(part * count) for part in (share, rate, other))
    assert binomial_tail(hits, count, rate) == pytest.approx(binom.sf(hits - 1, count, rate), abs=1e-9)
    expected = hypergeom.sf(hits - 1, count, marked, drawn)
    assert hypergeometric_tail(hits, drawn, marked, count) == pytest.approx(expected, abs=1e-9)


def test_shuffled_average_precisions_are_scikit_learns():
    from sklearn.metrics import average_precision_score

    random = np.random.default_rng(0)
    tied, positives = random.integers(0, 6, 30) / 2, np.array([random.permutation(30)[:8] for _ in range(20)])
    expected = [average_precision_score(np.isin(np.arange(30), row), tied) for row in positives]
    assert average_precisions(tied, positives) == pytest.approx(expected)


def test_a_stored_check_without_the_third_state_reads_as_it_did():
    assert GateResult.model_validate({"checks": [{"passed": True, "reason": "Fine."}]}).reasons == ["Fine."]


@pytest.mark.parametrize("images", [100, 500])
@pytest.mark.parametrize("margin", [0, 0.02, "auto"])
def test_years_of_weekly_runs(images, margin):
    passed, _ = simulate(images, margin, years=20 if images == 500 else 8)
    assert [passed[kind] for kind in OUTAGES] == [0] * len(OUTAGES)
    assert passed["new class, equal"] > 0.9
    if images >= 500:
        assert max(passed["-3 points"], passed["renamed class, -3 points"]) < 0.02
        assert passed["+1 point"] >= 0.6 or not margin


@pytest.mark.parametrize(
    ("count", "margin", "said"),
    [
        (3, "auto", "no model can"),
        (25, "auto", "close models"),
        (100, "auto", None),
        (100, 0, "about 7 points"),
        (500, 0, None),
    ],
)
def test_a_small_test_split_is_said_to_be_so(count, margin, said):
    warning = small_test_split(count, Settings(refresh_margin=margin))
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
