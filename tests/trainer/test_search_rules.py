import pytest

from trainer.trainers import search_rules
from trainer.trainers.model_search import time_lost
from trainer.workspace.model_folder import CandidateResult


def tried(accuracy, cross_validated=None, **fields):
    return CandidateResult(
        name=str(accuracy),
        model="",
        image_size=0,
        validation_accuracy=accuracy,
        cross_validated_accuracy=cross_validated,
        **fields,
    )


def leader(count, *finished):
    return search_rules.leader_of(finished, count).name


def test_the_time_of_losing_candidates_is_named():
    probe, tuned, skipped = tried(0.9, hours=1, chosen=True), tried(0.8, hours=7), tried(None)
    assert time_lost([probe, skipped]) == ""
    assert time_lost([probe, tuned, tried(0.7, hours=2)]) == (
        "90% of the time went to candidates that were not chosen, above all 0.8."
    )
    assert time_lost([tuned, tried(0.95, hours=1, chosen=True, members=["0.8"])]) == ""


def test_a_lead_within_one_standard_error_goes_to_the_earlier_candidate():
    assert leader(100, tried(0.9), tried(0.92), tried(0.5)) == "0.9"
    assert leader(100, tried(0.9), tried(0.94), tried(0.95)) == "0.94"
    assert leader(10_000, tried(0.9), tried(0.905)) == "0.905"
    assert leader(1000, tried(0.9, 0.96), tried(0.93)) == "0.9"


def test_two_probes_are_compared_by_cross_validation_alone():
    assert leader(50, tried(0.9, 0.85), tried(0.8, 0.87)) == "0.8"
    assert leader(50, tried(0.8, 0.85), tried(0.9, 0.853)) == "0.8"


def test_an_ensemble_wins_ties_with_its_members_only():
    probe, tuned = tried(0.9, 0.8), tried(0.96, epochs=10)
    assert search_rules.beats(tried(0.9, members=["0.9"]), probe, 50)
    assert not search_rules.beats(tried(0.88, members=["0.9"]), probe, 50)
    assert search_rules.beats(tried(0.94, members=["0.96"]), tuned, 50)
    assert not search_rules.beats(tried(0.94, members=["0.96"]), tuned, 5000)
    assert not search_rules.beats(tried(0.96, members=["0.9"]), tuned, 50)


@pytest.mark.parametrize(
    ("accuracy", "count", "is_unbeatable"),
    [(0.97, 100, True), (0.95, 100, False), (0.97, 1000, False), (0.999, 10_000, True), (0.8, 10, False)],
)
def test_nothing_more_is_tried_when_validation_could_not_show_a_better_model(accuracy, count, is_unbeatable):
    assert search_rules.is_unbeatable(tried(accuracy), count) == is_unbeatable


def test_a_network_with_over_twice_the_mistakes_when_frozen_is_not_fine_tuned():
    assert [search_rules.is_too_far_behind(frozen, tried(1.0, 0.95)) for frozen in (0.89, 0.91)] == [
        True,
        False,
    ]


@pytest.mark.parametrize(
    ("curve", "is_hopeless"),
    [
        ([0.5, 0.5], False),  # too early to tell
        ([0.5, 0.6, 0.61], True),
        ([0.1, 0.25, 0.4], False),  # a slow start, as with many classes
        ([0.86, 0.86, 0.86], False),
        ([0.86, 0.87, 0.86, 0.86, 0.87, 0.86], True),
    ],
)
def test_a_curve_that_cannot_catch_up_is_stopped(curve, is_hopeless):
    assert search_rules.is_hopeless(curve, 10, 0.95) == is_hopeless
