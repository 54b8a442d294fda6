"""Two models' mean average precision on the same test images, with the same image left out of both in turn."""

from statistics import NormalDist

import numpy as np

from components.verdict.comparison import FALSE_ALARMS, ClassChange, Comparison
from components.verdict.multi_label.ranking import MeanOverLabels, ranked, standard_error
from components.verdict.multi_label.scores import LabelScores, MultiLabelMetrics
from trainer.settings import Settings

MOST_FORMER_NAMES = 20  # retired labels that each new one is tried against


def compare(
    model: LabelScores, champion: LabelScores, seen: np.ndarray, retired: frozenset[str], settings: Settings
) -> Comparison:
    """In a `ClassChange`, "recall" is the label's average precision, which no threshold sways."""
    rows, added = np.flatnonzero(~seen), model.known - champion.known
    tested = [(name, found) for name, found in model.tested(rows) if name not in retired - model.known]
    former = [champion.logits(name)[rows] for name in sorted(retired & champion.known)[:MOST_FORMER_NAMES]]
    ours, theirs, old_ours, old_theirs = (MeanOverLabels(len(rows)) for _ in range(4))

    def change(
        name: str, count: int, now: float, then: float, without: np.ndarray, tests: int
    ) -> ClassChange:
        doubt = -NormalDist().inv_cdf(FALSE_ALARMS / tests) * standard_error(without, count)
        return ClassChange(
            name=name,
            count=count,
            champion_recall=then,
            recall=now,
            dropped=then - now - doubt > settings.max_class_drop,
        )

    per_class = []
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
            )
        )

    gain = ours.value - theirs.value
    margin = NormalDist().inv_cdf(settings.confidence) * standard_error(
        ours.without - theirs.without, len(rows)
    )
    right, champion_right = model.correct[rows], champion.correct[rows]
    old = change("old", len(rows), old_ours.value, old_theirs.value, old_ours.without - old_theirs.without, 1)
    return Comparison(
        measure=MultiLabelMetrics.MEASURE,
        count=len(rows) if tested else 0,
        left_out=int(seen.sum()),
        wins=int((right & ~champion_right).sum()),
        losses=int((champion_right & ~right).sum()),
        accuracy=ours.value,
        champion_accuracy=theirs.value,
        lower=max(-1.0, gain - margin),
        upper=min(1.0, gain + margin),
        added=sorted(added),
        removed=sorted(champion.known - model.known),
        per_class=per_class,
        old_classes=old if added and old_ours.labels else None,
    )
