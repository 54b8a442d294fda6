"""Compares two multi-label models' mean average precision on the same test images, by a paired jackknife."""

from dataclasses import replace
from statistics import NormalDist
from typing import TYPE_CHECKING

import numpy as np

from trainer.settings import Settings
from trainer.tasks.lost_classes import FALSE_ALARMS, lost_outright
from trainer.tasks.multi_label.ranking import MeanOverLabels, ranked, standard_error
from trainer.tasks.scores import ClassChange, Comparison

if TYPE_CHECKING:
    from trainer.tasks.multi_label.scores import LabelScores

MOST_FORMER_NAMES = 20  # retired labels that each new one is tried against


def compare(
    model: "LabelScores",
    champion: "LabelScores",
    seen: np.ndarray,
    retired: frozenset[str],
    settings: Settings,
) -> Comparison:
    """In a `ClassChange`, "recall" is the label's average precision, which no threshold sways."""
    rows, added = np.flatnonzero(~seen), model.known - champion.known
    tested = [(name, found) for name, found in model.tested(rows) if name not in retired - model.known]
    former = [champion.logits(name)[rows] for name in sorted(retired & champion.known)[:MOST_FORMER_NAMES]]
    ours, theirs, old_ours, old_theirs = (MeanOverLabels(len(rows)) for _ in range(4))

    def change(
        name: str, count: int, now: float, then: float, without: np.ndarray, tests: int, lost: int = 0
    ) -> ClassChange:
        doubt = -NormalDist().inv_cdf(FALSE_ALARMS / tests) * standard_error(without, count)
        return ClassChange(
            name=name,
            count=count,
            champion_recall=then,
            recall=now,
            dropped=lost > 0 or then - now - doubt > settings.max_class_drop,
            lost=lost,
        )

    per_class, lost = [], _labels_lost(model, champion, rows, settings.max_class_drop)
    for name, found in tested:
        now = ranked(model.logits(name)[rows], found)
        # Otherwise a new name for an old label would count as a gain.
        guesses = [champion.logits(name)[rows], *(former if name in added else ())]
        then = max((ranked(logits, found) for logits in guesses), key=lambda label: label.average_precision)
        ours.add(now)
        theirs.add(then)
        if name not in added:
            old_ours.add(now)
            old_theirs.add(then)
        per_class.append(
            change(
                name,
                len(found),
                now.average_precision,
                then.average_precision,
                now.without - then.without,
                len(tested),
                lost.get(name, 0),
            )
        )

    gain = ours.value - theirs.value
    error = standard_error(ours.without - theirs.without, len(rows))
    margin = NormalDist().inv_cdf(settings.confidence) * error
    right, champion_right = model.correct[rows], champion.correct[rows]
    old = change("old", len(rows), old_ours.value, old_theirs.value, old_ours.without - old_theirs.without, 1)
    return Comparison(
        measure=model.standing.metric.name,
        count=len(rows) if tested else 0,
        left_out=int(seen.sum()),
        wins=int((right & ~champion_right).sum()),
        losses=int((champion_right & ~right).sum()),
        accuracy=ours.value,
        champion_accuracy=theirs.value,
        lower=max(-1.0, gain - margin),
        upper=min(1.0, gain + margin),
        confidence_ahead=NormalDist().cdf(gain / error),
        added=sorted(added),
        removed=sorted(champion.known - model.known),
        per_class=per_class,
        old_classes=old if added and old_ours.labels else None,
    )


def paired(model: "LabelScores", champion: "LabelScores", retired: frozenset[str]) -> "LabelScores":
    """Gives each added label the champion's scores and predictions for the retired label that ranks it best."""
    former, added = sorted(retired & champion.known)[:MOST_FORMER_NAMES], model.known - champion.known
    columns, ids = dict(champion.columns), np.arange(len(champion.classes))
    for name, found in model.tested() if former else ():
        if name in added:
            precisions = [ranked(champion.logits(old), found).average_precision for old in former]
            best = former[int(np.argmax(precisions))]
            columns[name], ids[champion.classes.index(best)] = columns[best], champion.classes.index(name)
    return replace(champion, columns=columns, predicted=champion.predicted.renumbered(ids))


def _labels_lost(
    model: "LabelScores", champion: "LabelScores", rows: np.ndarray, limit: float
) -> dict[str, int]:
    """The labels that the model never predicts rightly any more. A label can rank well and still miss its threshold."""
    hits, champion_hits, counts = (
        sets.take(rows).counts(len(model.classes)) for sets in (model.found, champion.found, model.labels)
    )
    return {
        model.classes[id_]: lost for id_, lost in lost_outright(hits, champion_hits, counts, limit).items()
    }
