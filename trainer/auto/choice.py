"""Which candidate leads, and which is not worth more time. Pure functions of validation results."""

from collections.abc import Sequence

from trainer.workspace.model_folder import Epoch, Tried

SMALLEST_LEAD = 0.002
# Of two equal models, one wins all of three disagreements once in eight times.
NEARLY_PERFECT, FEWEST_MISTAKES_TO_BEAT = 0.96, 4
FAIR_CHANCE = 1 / 3  # of its epochs
# How far behind a candidate may be, for each whole training still ahead of it: in the leader's mistakes, plus points.
CATCHING_UP, CATCHING_UP_MARGIN = 1.5, 0.075


def standing(tried: Tried) -> float:
    """Cross-validation is the steadier figure, and validation the one on the rivals' images, so both count."""
    figures = [
        figure for figure in (tried.validation_accuracy, tried.cross_validated_accuracy) if figure is not None
    ]
    return sum(figures) / len(figures) if figures else 0.0


def to_beat(leader: Tried, validation_count: int) -> float:
    """A lead of one image is a tie, which goes to the cheaper model."""
    return standing(leader) + max(SMALLEST_LEAD, 1.001 / max(1, validation_count))


def is_unbeatable(leader: Tried, validation_count: int) -> bool:
    """Even a rival with no mistake would lead by no more than luck often gives."""
    mistakes = (1 - standing(leader)) * validation_count
    is_nearly_perfect = standing(leader) >= NEARLY_PERFECT and mistakes < FEWEST_MISTAKES_TO_BEAT
    return is_nearly_perfect or to_beat(leader, validation_count) >= 1


def leader_of(finished: Sequence[Tried], validation_count: int) -> Tried:
    """They come cheapest first."""
    leader, *others = finished
    for other in others:
        if standing(other) > to_beat(leader, validation_count):
            leader = other
    return leader


def is_hopeless(epochs: Sequence[Epoch], planned: int, leader: Tried) -> bool:
    best = max(epoch.validation_accuracy or 0.0 for epoch in epochs)
    hope = (1 - len(epochs) / planned) * (CATCHING_UP * (1 - standing(leader)) + CATCHING_UP_MARGIN)
    return len(epochs) >= FAIR_CHANCE * planned and best + hope < standing(leader)
