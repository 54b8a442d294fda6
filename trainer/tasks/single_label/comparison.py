"""Compares two single-label models on the same test images, overall and class by class."""

from dataclasses import replace
from statistics import NormalDist
from typing import TYPE_CHECKING

import numpy as np

from trainer.settings import Settings
from trainer.tasks.lost_classes import FALSE_ALARMS, lost_outright
from trainer.tasks.scores import ClassChange, Comparison
from trainer.tasks.statistics import confidence_ahead, difference_bounds, drop_statistic

if TYPE_CHECKING:
    from trainer.tasks.single_label.scores import ClassScores

NO_ANSWER = -1  # the prediction of a model whose output was not a number
# A class counts as a retired class's successor if it took at least this share of what the main successor took.
HEIR_SHARE = 0.25


def compare(
    model: "ClassScores",
    champion: "ClassScores",
    seen: np.ndarray,
    retired: frozenset[str],
    settings: Settings,
) -> Comparison:
    """Compares on every test image except the `seen` ones and those of retired classes that the model lacks."""
    added, wanted = model.known - champion.known, _wanted(model, retired)
    compared, is_new = wanted & ~seen, _among(model.labels, model.classes, added)
    renamed = _renamed(model, champion, retired)

    labels, right = model.labels[compared], model.correct[compared]
    champion_right = (champion.correct | renamed)[compared]
    wins, losses = int((right & ~champion_right).sum()), int((champion_right & ~right).sum())
    lower, upper = difference_bounds(wins, losses, len(labels), settings.confidence)
    old = ~is_new[compared]
    pooled = _class_changes(["old"], np.zeros(old.sum(), int), right[old], champion_right[old], settings)
    return Comparison(
        count=len(labels),
        left_out=int((wanted & seen).sum()),
        wins=wins,
        losses=losses,
        accuracy=right.sum() / max(1, len(labels)),
        champion_accuracy=champion_right.sum() / max(1, len(labels)),
        lower=lower,
        upper=upper,
        confidence_ahead=confidence_ahead(wins, losses, len(labels)),
        added=sorted(added),
        removed=sorted(champion.known - model.known),
        per_class=_class_changes(model.classes, labels, right, champion_right, settings),
        old_classes=pooled[0] if added and pooled else None,
        renamed=int(renamed[compared].sum()),
    )


def paired(
    model: "ClassScores", champion: "ClassScores", seen: np.ndarray, retired: frozenset[str]
) -> tuple[np.ndarray, "ClassScores"]:
    renamed, columns = _renamed(model, champion, retired), dict(champion.columns)
    for label, said in np.unique(
        np.column_stack([model.labels, champion.predicted])[renamed], axis=0
    ).tolist():
        heir, former = model.classes[label], champion.classes[said]
        columns[heir] = [*columns.get(heir, ()), *champion.columns.get(former, ())]
    fair = replace(
        champion, predicted=np.where(renamed, champion.labels, champion.predicted), columns=columns
    )
    return np.flatnonzero(_wanted(model, retired) & ~seen), fair


def _wanted(model: "ClassScores", retired: frozenset[str]) -> np.ndarray:
    return ~_among(model.labels, model.classes, retired - model.known)


def _renamed(model: "ClassScores", champion: "ClassScores", retired: frozenset[str]) -> np.ndarray:
    """Marks the images for which the champion's retired answer counts as right.

    Otherwise a new name for an old class would win all of its images, and so would a merger. In a class that stays,
    the retired name may as well be a mistake, so there it only cancels a win.
    """
    is_new = _among(model.labels, model.classes, model.known - champion.known)
    merged = _took_over(model.labels, champion, retired) & model.correct
    return _among(champion.predicted, champion.classes, retired) & ~champion.correct & (is_new | merged)


def _took_over(labels: np.ndarray, champion: "ClassScores", retired: frozenset[str]) -> np.ndarray:
    """Marks the images whose class has succeeded the retired class that the champion predicts for them."""
    found = np.zeros(len(labels), bool)
    for id_ in (id_ for id_, name in enumerate(champion.classes) if name in retired):
        rows = np.flatnonzero(champion.predicted == id_)
        counts = np.bincount(labels[rows], minlength=1)
        found[rows] = counts[labels[rows]] >= HEIR_SHARE * counts.max()
    return found


def _class_changes(
    classes: list[str], labels: np.ndarray, right: np.ndarray, champion_right: np.ndarray, settings: Settings
) -> list[ClassChange]:
    counts, hits, champion_hits, both = (
        np.bincount(chosen, minlength=len(classes)).tolist()
        for chosen in (labels, labels[right], labels[champion_right], labels[right & champion_right])
    )
    tested = np.flatnonzero(counts).tolist()
    # Bonferroni: the chance of any false alarm stays the same, however many classes there are.
    threshold = -NormalDist().inv_cdf(FALSE_ALARMS / max(1, len(tested)))
    lost = lost_outright(np.array(hits), np.array(champion_hits), np.array(counts), settings.max_class_drop)
    return [
        ClassChange(
            name=classes[id_],
            count=counts[id_],
            champion_recall=champion_hits[id_] / counts[id_],
            recall=hits[id_] / counts[id_],
            lost=lost.get(id_, 0),
            dropped=id_ in lost
            or threshold
            < drop_statistic(
                hits[id_] - both[id_], champion_hits[id_] - both[id_], counts[id_], settings.max_class_drop
            ),
        )
        for id_ in tested
    ]


def _among(ids: np.ndarray, classes: list[str], names: frozenset[str]) -> np.ndarray:
    return np.array([name in names for name in classes], bool)[ids] & (ids != NO_ANSWER)
