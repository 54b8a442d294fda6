"""Which candidate of a model search leads, and which are not worth their time. docs/training.md states the rules.

They read only stored results, so a resume makes the same choices. Each score is a merit, which is like an accuracy.
"""

import math
from collections.abc import Sequence

from trainer.tasks.metric import Metric
from trainer.workspace.model_folder import CandidateResult

SMALLEST_LEAD, SMALLEST_CROSS_VALIDATED_LEAD = 0.002, 0.005
# Of two equal models, one wins all of three disagreements once in eight times.
NEARLY_PERFECT, FEWEST_MISTAKES_TO_BEAT = 0.96, 4
MISTAKES_LEFT_BY_TUNING = 0.5  # fine-tuning seldom removes more of a frozen network's mistakes
MISTAKES_OF_A_MEMBER = 1.5  # a network with more, in the probe's mistakes, only drags an ensemble down
FAIR_CHANCE, FEWEST_EPOCHS = 1 / 4, 2  # before which a curve says little
# How far behind a flat curve may be, for each whole training still ahead of it: in the leader's mistakes, plus points.
CATCHING_UP, CATCHING_UP_MARGIN = 1.5, 0.075


def rated(tried: CandidateResult, metric: Metric) -> CandidateResult:
    """A copy with merits in place of the metric's values."""
    figures = tried.model_dump(include={"validation_accuracy", "cross_validated_accuracy"}, exclude_none=True)
    return tried.model_copy(update={name: metric.merit(value) for name, value in figures.items()})


def standing(tried: CandidateResult) -> float:
    """Cross-validation is the steadier figure, and validation the one on the rivals' images, so both count."""
    figures = [
        figure for figure in (tried.validation_accuracy, tried.cross_validated_accuracy) if figure is not None
    ]
    return sum(figures) / len(figures) if figures else 0.0


def chance_lead(score: float, count: int) -> float:
    """One standard error of a score on `count` validation images, and at least one image."""
    count = max(1, count)
    return max(SMALLEST_LEAD, 1.001 / count, math.sqrt(score * (1 - score) / count))


def beats(other: CandidateResult, leader: CandidateResult, count: int) -> bool:
    """Whether a later candidate takes the lead. A tie goes to the earlier one, except that an ensemble wins ties."""
    theirs, ours = other.cross_validated_accuracy, leader.cross_validated_accuracy
    if theirs is not None and ours is not None:
        return theirs > ours + SMALLEST_CROSS_VALIDATED_LEAD
    if leader.name in other.members and leader.validation_accuracy is not None:
        # A fine-tuned member's score is that of its luckiest epoch.
        luck = chance_lead(leader.validation_accuracy, count) if leader.epochs else 0.0
        return standing(other) + luck >= leader.validation_accuracy - 1e-9
    return standing(other) > standing(leader) + chance_lead(standing(leader), count)


def leader_of(finished: Sequence[CandidateResult], count: int) -> CandidateResult | None:
    leader = finished[0] if finished else None
    for other in finished[1:]:
        if leader and beats(other, leader, count):
            leader = other
    return leader


def is_unbeatable(leader: CandidateResult, count: int) -> bool:
    """Even a rival with no mistake would lead by no more than luck often gives."""
    score = standing(leader)
    is_nearly_perfect = score >= NEARLY_PERFECT and (1 - score) * count < FEWEST_MISTAKES_TO_BEAT
    return is_nearly_perfect or score + chance_lead(score, count) >= 1


def is_too_far_behind(frozen: float, leader: CandidateResult) -> bool:
    """Whether a network that scores `frozen` under a linear head could not reach the leader by fine-tuning."""
    # Both figures come from the same images.
    score = leader.cross_validated_accuracy or standing(leader)
    return MISTAKES_LEFT_BY_TUNING * (1 - frozen) > 1 - score


def helps_an_ensemble(tuned: CandidateResult, probe: CandidateResult, count: int) -> bool:
    allowed = MISTAKES_OF_A_MEMBER * (1 - standing(probe)) + chance_lead(standing(probe), count)
    return 1 - standing(tuned) <= allowed


def is_hopeless(scores: Sequence[float], planned: int, to_reach: float) -> bool:
    """Whether the curve stays below `to_reach` even if it goes on rising as fast as in its later half."""
    if len(scores) < max(FEWEST_EPOCHS, FAIR_CHANCE * planned):
        return False
    half = len(scores) // 2
    rise = (max(scores) - max(scores[:-half])) / half
    left = planned - len(scores)
    hope = max(rise * left, left / planned * (CATCHING_UP * (1 - to_reach) + CATCHING_UP_MARGIN))
    return max(scores) + hope < to_reach
