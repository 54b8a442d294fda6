"""New images against a model's validation images, by how far each lies from its training data."""

import math
from statistics import NormalDist

import numpy as np
from pydantic import BaseModel

from trainer.prediction.trust import Calibration

# Each of two tests has this chance of a false alarm, and a least effect, which matters with many images.
FALSE_ALARM = 0.005
LEAST_EXCESS, LEAST_SHIFT = 0.05, 0.6
FEWEST_TO_TELL = 20


class ClassShare(BaseModel):
    label: str
    share: float
    usual_share: float


class Comparison(BaseModel):
    drifted: bool
    summary: str
    count: int
    unfamiliar_fraction: float
    usual_unfamiliar_fraction: float
    class_shares: list[ClassShare]  # the most changed first


def compare(
    calibration: Calibration, classes: list[str], predicted: np.ndarray, strangeness: np.ndarray
) -> Comparison:
    usual = calibration.familiarity.usual / calibration.familiarity.limit
    share, usual_share = float((strangeness > 1).mean()), float((usual > 1).mean())
    has_strangers = share >= usual_share + LEAST_EXCESS and _fisher(strangeness > 1, usual > 1) < FALSE_ALARM
    shift, chance = _rank_test(strangeness, usual)
    has_shifted = shift >= LEAST_SHIFT and chance < FALSE_ALARM

    figures = (
        f"{share:.0%} of {len(strangeness):,} images are unfamiliar, against {usual_share:.0%} in validation"
    )
    if has_strangers:
        summary = f"The images have drifted: {figures}."
    elif has_shifted:
        summary = f"The images have drifted: on the whole they lie further from the training data; {figures}."
    elif min(len(strangeness), len(usual)) < FEWEST_TO_TELL:
        summary = f"There are too few images, here or in validation, to tell of drift: {figures}."
    else:
        summary = f"No drift shows: {figures}."
    shares = np.bincount(predicted, minlength=len(classes)) / len(strangeness)
    return Comparison(
        drifted=has_strangers or has_shifted,
        summary=summary,
        count=len(strangeness),
        unfamiliar_fraction=share,
        usual_unfamiliar_fraction=usual_share,
        class_shares=[
            ClassShare(label=classes[id_], share=shares[id_], usual_share=calibration.class_shares[id_])
            for id_ in np.argsort(-np.abs(shares - calibration.class_shares), kind="stable")
            if shares[id_] or calibration.class_shares[id_]
        ],
    )


def _fisher(new: np.ndarray, usual: np.ndarray) -> float:
    """The chance that so few of all marked images are among the usual ones, if both sets are alike."""

    def ways(count: int, chosen: int) -> float:
        return math.lgamma(count + 1) - math.lgamma(chosen + 1) - math.lgamma(count - chosen + 1)

    marked = int(new.sum() + usual.sum())
    return sum(
        math.exp(ways(len(usual), few) + ways(len(new), marked - few) - ways(len(new) + len(usual), marked))
        for few in range(max(0, marked - len(new)), int(usual.sum()) + 1)
    )


def _rank_test(new: np.ndarray, usual: np.ndarray) -> tuple[float, float]:
    """How often a new image is stranger than a usual one, and Mann and Whitney's chance of that. `usual` is sorted."""
    below = (np.searchsorted(usual, new, "left") + np.searchsorted(usual, new, "right")) / 2
    shift = float(below.mean()) / len(usual)
    spread = math.sqrt((len(new) + len(usual) + 1) / (12 * len(new) * len(usual)))
    return shift, 1 - NormalDist(0.5, spread).cdf(shift)
