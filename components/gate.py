"""Whether a new model replaces the champion, and why. Pure functions; docs/retraining.md states the rule."""

import math
from statistics import NormalDist

import numpy as np
from pydantic import BaseModel

from components.metrics import NO_ANSWER, Scores, shortened
from trainer.settings import Settings

NAMES_IN_A_REASON = 5


class Check(BaseModel):
    passed: bool
    reason: str


class ClassChange(BaseModel):
    name: str
    count: int
    champion_recall: float
    recall: float
    dropped: bool  # by more than the limit, beyond doubt


class Comparison(BaseModel):
    """Both models on the same images: those of shared classes that neither trained on."""

    count: int
    left_out: int  # images of shared classes that a model trained on
    wins: int  # images that only the new model got right
    losses: int
    accuracy: float
    champion_accuracy: float
    lower: float  # each bound on the difference holds, one-sided, at the set confidence
    upper: float
    added: list[str]
    removed: list[str]
    per_class: list[ClassChange]


class Verdict(BaseModel):
    checks: list[Check]
    comparison: Comparison | None = None

    @property
    def passed(self) -> bool:
        return all(check.passed for check in self.checks)

    @property
    def reasons(self) -> list[str]:
        """What failed comes first."""
        return [check.reason for check in sorted(self.checks, key=lambda check: check.passed)]


def decide(model: Scores, champion: Scores | None, seen: np.ndarray, settings: Settings) -> Verdict:
    """`seen` marks the test images that either model trained on."""
    if unanswered := int((model.predicted == NO_ANSWER).sum()):
        reason = (
            f"The model's output is not a number (NaN or infinite) for {unanswered:,} of "
            f"{len(model.labels):,} test images. Lower learning_rate, or set precision=fp32."
        )
        return Verdict(checks=[Check(passed=False, reason=reason)])
    floor = _floor(model, settings.min_accuracy)
    if champion is None:
        return Verdict(checks=[floor, Check(passed=True, reason="There is no champion to beat.")])

    shared = model.known & champion.known
    of_shared_class = _of_classes(model, shared)
    compared = of_shared_class & ~seen
    if lack := _lack_of_evidence(len(shared), of_shared_class, compared):
        return Verdict(checks=[floor, Check(passed=False, reason=f"There is no evidence either way: {lack}")])
    comparison = _compare(model, champion, compared, int((of_shared_class & seen).sum()), settings)
    checks = [floor, _overall(model, comparison, settings.confidence), _classes(comparison, settings)]
    return Verdict(checks=checks, comparison=comparison)


def difference_bounds(wins: int, losses: int, count: int, confidence: float) -> tuple[float, float]:
    """Bonett and Price's interval for paired proportions: Wald's, after adding one win and one loss."""
    total = count + 2
    centre = (wins - losses) / total
    error = math.sqrt(((wins + losses + 2) / total - centre**2) / total)
    margin = NormalDist().inv_cdf(confidence) * error
    return max(-1.0, centre - margin), min(1.0, centre + margin)


def drop_statistic(wins: int, losses: int, count: int, limit: float) -> float:
    """Tango's score statistic for "recall fell by more than `limit`". Unlike Wald's, it holds up in the far
    tail with a handful of images, which is where a thousand small classes are tested."""
    excess = losses - wins - count * limit
    if excess <= 0:
        return 0.0
    linear = (2 * count - losses + wins) * limit - wins - losses
    win_rate = (math.sqrt(linear**2 + 8 * count * wins * limit * (1 - limit)) - linear) / (4 * count)
    return excess / math.sqrt(count * (2 * win_rate + limit * (1 - limit)))


def _floor(model: Scores, min_accuracy: float) -> Check:
    count = len(model.labels)
    if not count:
        return Check(
            passed=min_accuracy == 0,
            reason="There are no test images, so the model's accuracy is unknown. Add images.",
        )
    accuracy = int(model.correct.sum()) / count
    passed = accuracy >= min_accuracy
    return Check(
        passed=passed,
        reason=f"Accuracy is {accuracy:.2%} on {count:,} test images, which "
        f"{'meets' if passed else 'is below'} min_accuracy={min_accuracy:g}.",
    )


def _lack_of_evidence(shared_classes: int, of_shared_class: np.ndarray, compared: np.ndarray) -> str:
    if shared_classes < 2:
        return (
            f"the model and the champion share {'only one class' if shared_classes else 'no class'}. "
            "For a different set of classes, use another model_name."
        )
    if not of_shared_class.any():
        return "no test image belongs to a class that both models know. Add images of those classes."
    if not compared.any():
        return (
            f"the champion or this model trained on all {int(of_shared_class.sum()):,} test images of the "
            "classes that they share. Add test images that neither has seen."
        )
    return ""


def _compare(
    model: Scores, champion: Scores, compared: np.ndarray, left_out: int, settings: Settings
) -> Comparison:
    labels = model.labels[compared]
    right = model.predicted_among_shared[compared] == labels
    champion_right = champion.predicted_among_shared[compared] == labels
    wins, losses = int((right & ~champion_right).sum()), int((champion_right & ~right).sum())
    lower, upper = difference_bounds(wins, losses, len(labels), settings.confidence)
    return Comparison(
        count=len(labels),
        left_out=left_out,
        wins=wins,
        losses=losses,
        accuracy=right.mean(),
        champion_accuracy=champion_right.mean(),
        lower=lower,
        upper=upper,
        added=sorted(model.known - champion.known),
        removed=sorted(champion.known - model.known),
        # By their real answers, so that a new class which swallows an old one shows as a drop.
        per_class=_class_changes(
            model.classes, labels, model.correct[compared], champion.correct[compared], settings
        ),
    )


def _class_changes(
    classes: list[str], labels: np.ndarray, right: np.ndarray, champion_right: np.ndarray, settings: Settings
) -> list[ClassChange]:
    counts, hits, champion_hits, both = (
        np.bincount(chosen, minlength=len(classes)).tolist()
        for chosen in (labels, labels[right], labels[champion_right], labels[right & champion_right])
    )
    tested = np.flatnonzero(counts).tolist()
    # Bonferroni: the chance of any false alarm stays within 1 - confidence, however many classes there are.
    threshold = -NormalDist().inv_cdf((1 - settings.confidence) / len(tested))
    return [
        ClassChange(
            name=classes[id_],
            count=counts[id_],
            champion_recall=champion_hits[id_] / counts[id_],
            recall=hits[id_] / counts[id_],
            dropped=threshold
            < drop_statistic(
                hits[id_] - both[id_], champion_hits[id_] - both[id_], counts[id_], settings.max_class_drop
            ),
        )
        for id_ in tested
    ]


def _overall(model: Scores, comparison: Comparison, confidence: float) -> Check:
    changes = [
        f"{verb} {_listed(names)}"
        for verb, names in (("adds", comparison.added), ("drops", comparison.removed))
        if names
    ]
    figures = (
        f"{comparison.accuracy:.2%} against the champion's {comparison.champion_accuracy:.2%} on the same "
        f"{comparison.count:,} images{' of the shared classes' if changes else ''} "
        f"({comparison.wins:,} won, {comparison.losses:,} lost; at confidence={confidence:g} the difference "
        f"is at least {100 * comparison.lower:+.2f} and at most {100 * comparison.upper:+.2f} points)."
    )
    if comparison.left_out:
        figures += f" Test images left out because a model trained on them: {comparison.left_out:,}."
    if comparison.lower > 0:
        return Check(passed=True, reason=f"Better than the champion: {figures}")
    if comparison.losses > comparison.wins:
        finding = "Worse than" if comparison.upper < 0 else "Behind"
        return Check(passed=False, reason=f"{finding} the champion: {figures}")
    if changes:
        of_new_class = _of_classes(model, frozenset(comparison.added))
        if of_new_class.any() and not model.correct[of_new_class].any():
            reason = f"It {changes[0]} but gets none of their test images right, and is no better: {figures}"
            return Check(passed=False, reason=reason)
        return Check(passed=True, reason=f"It {' and '.join(changes)} without losing on the rest: {figures}")
    if comparison.wins == comparison.losses:
        return Check(passed=False, reason=f"Tied with the champion, which stays: {figures}")
    return Check(
        passed=False,
        reason=f"Ahead of the champion, but by no more than chance explains: {figures} "
        "More test images would tell; confidence=0.5 promotes any measured gain.",
    )


def _classes(comparison: Comparison, settings: Settings) -> Check:
    limit = f"max_class_drop={settings.max_class_drop:g}"
    dropped = sorted(
        (change for change in comparison.per_class if change.dropped),
        key=lambda change: change.recall - change.champion_recall,
    )
    if not dropped:
        return Check(passed=True, reason=f"No class's recall clearly fell by more than {limit}.")
    worst = dropped[0]
    return Check(
        passed=False,
        reason=f"Recall fell by more than {limit} for {_listed([change.name for change in dropped])}. "
        f"'{shortened(worst.name)}' went from {worst.champion_recall:.1%} to {worst.recall:.1%} on "
        f"{worst.count:,} images.",
    )


def _of_classes(scores: Scores, names: frozenset[str]) -> np.ndarray:
    return np.array([name in names for name in scores.classes], bool)[scores.labels]


def _listed(names: list[str]) -> str:
    shown = ", ".join(f"'{shortened(name)}'" for name in names[:NAMES_IN_A_REASON])
    more = len(names) - NAMES_IN_A_REASON
    return f"{shown} and {more:,} more" if more > 0 else shown
