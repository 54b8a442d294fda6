"""Whether a new model replaces the champion, and why. Pure functions; docs/retraining.md states the rule."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Protocol

import numpy as np
from pydantic import BaseModel

from components.verdict.comparison import ClassChange as ClassChange  # released from here, as are two below
from components.verdict.comparison import Comparison, compare
from components.verdict.metrics import Standing, listed, shortened
from components.verdict.paired import difference_bounds as difference_bounds
from components.verdict.paired import drop_statistic as drop_statistic
from components.verdict.paired import smallest_clear_lead
from trainer.settings import Settings, format_names

FEWEST_COMPARED = 10
FEWEST_MISSED = 10  # images, for a class to count as shrunk
FEWEST_TESTED = 5  # images, for a class to be missed from the test split
USUAL_LOSSES = 0.03  # the share of images that a retrained model loses, and wins back elsewhere
NOTICEABLE_GAIN = 0.03
# For each measure: what stands before its figures, and the figure of a single class.
WORDS = {"accuracy": ("", "recall"), "mean average precision": ("mAP ", "average precision")}
BY_HAND = "`shardline models promote --run RUN`"


class Check(BaseModel):
    passed: bool
    reason: str
    warning: bool = False  # it holds nothing back, but a person should know


class Verdict(BaseModel):
    checks: list[Check]
    comparison: Comparison | None = None
    is_best: bool = True  # it takes over as the best version so far, which refreshes are held to

    @property
    def passed(self) -> bool:
        return all(check.passed for check in self.checks)

    @property
    def ordered(self) -> list[Check]:
        """What failed comes first, then the warnings."""
        return sorted(self.checks, key=lambda check: (check.passed, not check.warning))

    @property
    def reasons(self) -> list[str]:
        return [f"Warning: {check.reason}" if check.warning else check.reason for check in self.ordered]

    @property
    def warnings(self) -> list[str]:
        return [check.reason for check in self.checks if check.warning]


class Answers(Protocol):
    """One model's, on the test split."""

    @property
    def known(self) -> frozenset[str]: ...

    @property
    def standing(self) -> Standing: ...


Compare = Callable[[Any, Any, np.ndarray, frozenset[str], Settings], Comparison]


class Best(NamedTuple):
    """The best version so far, where that is not the champion."""

    version: int
    scores: Answers
    seen: np.ndarray


@dataclass(frozen=True)
class Past:
    """What the gate needs to know beyond today's answers."""

    shrunk: Mapping[str, tuple[int, int]] = field(default_factory=dict)  # from `shrunk_classes`
    only_data_changed: bool = False
    best: Best | None = None
    test_counts: Mapping[str, int] = field(default_factory=dict)  # when the champion was judged


def decide(
    model: Answers,
    champion: Answers | None,
    seen: np.ndarray,
    settings: Settings,
    past: Past | None = None,
    compare: Compare = compare,
) -> Verdict:
    """`seen` marks the test images that trained either model, chose its epoch, or have a near copy in train."""
    verdict = judge_alone(model, settings)
    if model.standing.unanswered:
        return verdict
    if champion is None:
        verdict.checks.append(Check(passed=True, reason="There is no champion to beat."))
        return verdict

    past = past or Past()
    lacking = champion.known - model.known
    retired = frozenset(name for name in (*lacking, *past.shrunk) if settings.retires(name))
    verdict.checks += _classes_kept(lacking - retired, (past.shrunk.keys() & model.known) - retired, past)
    verdict.checks += _classes_tested(model.standing, lacking | past.shrunk.keys(), past)
    comparison = compare(model, champion, seen, retired, settings)
    if comparison.count < FEWEST_COMPARED:
        verdict.checks.append(_no_evidence(comparison))
        return verdict
    with_best = (
        compare(model, past.best.scores, past.best.seen, retired, settings) if past.best else comparison
    )
    verdict.checks += [
        _overall(comparison, with_best, retired, past, settings),
        _recall(comparison, settings),
    ]
    verdict.comparison, verdict.is_best = comparison, with_best.lower > 0 or bool(retired)
    return verdict


def judge_alone(model: Answers, settings: Settings) -> Verdict:
    """The checks that need no champion."""
    standing = model.standing
    if unanswered := standing.unanswered:
        reason = (
            f"The model's output is not a number (NaN or infinite) for {unanswered:,} of "
            f"{standing.images:,} test images. Lower learning_rate, or set precision=fp32."
        )
        return Verdict(checks=[Check(passed=False, reason=reason)])
    return Verdict(checks=[_floor(standing, settings.min_accuracy), *_never_right(standing)])


def shrunk_classes(then: Mapping[str, int], now: Mapping[str, int]) -> dict[str, tuple[int, int]]:
    """The classes that have lost over half of their images, with both counts."""
    counts = {name: (count, now.get(name, 0)) for name, count in then.items()}
    # Small classes come and go by chance, unless they all do.
    together = _has_shrunk(sum(then.values()), sum(new for _, new in counts.values()))
    return {
        name: (old, new)
        for name, (old, new) in counts.items()
        if old > 2 * new and (together or not new or _has_shrunk(old, new))
    }


def _has_shrunk(old: int, new: int) -> bool:
    return old > 2 * new and old - new >= FEWEST_MISSED


def describe_shrinking(shrunk: Mapping[str, tuple[int, int]]) -> str:
    names = sorted(shrunk, key=lambda name: shrunk[name][1] - shrunk[name][0])
    then, now = map(sum, zip(*shrunk.values(), strict=True))
    return (
        f"The data has shrunk sharply since the champion was trained: {listed(names)} went from {then:,} "
        f"images to {now:,}."
    )


def small_test_split(count: int, settings: Settings) -> str:
    """A warning, or nothing when this many test images can show a modest gain."""
    remedy = "Add images; test_fraction sets the share of new ones that are held out."
    if count < FEWEST_COMPARED:
        return (
            f"The test split is too small to decide: with {count} images, and {FEWEST_COMPARED} needed, no "
            f"model can replace a champion. {remedy}"
        )
    gain = smallest_clear_lead(round(USUAL_LOSSES * count), count, settings.confidence) / count
    if gain <= NOTICEABLE_GAIN:
        return ""
    return (
        f"The test split is too small to decide between close models: on {count:,} images, a model must be "
        f"about {100 * gain:.0f} points ahead to be clearly better than a champion. {remedy}"
    )


def _floor(standing: Standing, min_accuracy: float) -> Check:
    count, accuracy, (low, high) = standing.images, standing.value, standing.interval
    if not count:
        return Check(
            passed=min_accuracy == 0,
            reason="There are no test images, so the model's accuracy is unknown. Add images.",
        )
    passed = accuracy >= min_accuracy
    return Check(
        passed=passed,
        reason=f"{standing.measure.capitalize()} is {accuracy:.2%} on {count:,} test images, which "
        f"{'meets' if passed else 'is below'} min_accuracy={min_accuracy:g}. "
        f"Its 95% interval is {low:.1%} to {high:.1%}.",
    )


def _never_right(standing: Standing) -> Iterator[Check]:
    if names := list(standing.never_right):
        reason = (
            f"The model never gets {listed(names)} right: 0 of {sum(standing.never_right.values()):,} test images. "
            "Check those labels, and add training images."
        )
        yield Check(passed=True, warning=True, reason=reason)


def _classes_kept(lacking: frozenset[str], shrunk: set[str], past: Past) -> Iterator[Check]:
    if lacking:
        yield Check(
            passed=False,
            reason=f"The model lacks {listed(sorted(lacking))}, which the champion knows. If the images are "
            f"missing, bring them back. If that is meant, {_retiring(lacking)}.",
        )
    if shrunk:
        yield Check(
            passed=False,
            reason=f"{describe_shrinking({name: past.shrunk[name] for name in sorted(shrunk)})} If the images "
            f"are missing, bring them back. If that is meant, promote the model with {BY_HAND}.",
        )


def _classes_tested(standing: Standing, reported: frozenset[str], past: Past) -> Iterator[Check]:
    usual = {name for name, count in past.test_counts.items() if count >= FEWEST_TESTED}
    if untested := sorted(usual - standing.tested - reported):
        yield Check(
            passed=False,
            reason=f"No test image is left of {listed(untested)}, so a loss there would go unseen. Bring test "
            f"images back, or promote the model with {BY_HAND}.",
        )


def _retiring(names: frozenset[str]) -> str:
    value = format_names(sorted(names))
    setting = f"set retire_classes={value}" if len(value) <= 200 else "name them in retire_classes"
    return f"{setting}, which judges this model again without training"


def _no_evidence(comparison: Comparison) -> Check:
    reason = (
        f"There is no evidence either way: only {comparison.count} test images can be compared, and it takes "
        f"{FEWEST_COMPARED}.{_left_out(comparison)} Add test images that neither model has seen."
    )
    return Check(passed=False, reason=reason)


def _overall(
    comparison: Comparison, with_best: Comparison, retired: frozenset[str], past: Past, settings: Settings
) -> Check:
    figures = _figures(comparison, settings.confidence)
    if comparison.lower > 0:
        return Check(passed=True, reason=f"Better than the champion: {figures}")
    if comparison.accuracy < comparison.champion_accuracy:
        finding = "Worse than" if comparison.upper < 0 else "Behind"
        return Check(passed=False, reason=f"{finding} the champion: {figures}")
    if retired:
        return Check(
            passed=True, reason=f"It retires {listed(sorted(retired))}, and is not behind: {figures}"
        )
    doubt = _against_refreshing(comparison, with_best, past, settings.refresh_margin)
    if not doubt:
        reason = f"A refresh on new data, within refresh_margin={settings.refresh_margin:g}: {figures}"
        return Check(passed=True, reason=reason)
    if comparison.accuracy == comparison.champion_accuracy:
        return Check(passed=False, reason=f"Tied with the champion, which stays: {figures} {doubt}")
    return Check(
        passed=False, reason=f"Ahead of the champion, but by no more than chance explains: {figures} {doubt}"
    )


def _against_refreshing(comparison: Comparison, with_best: Comparison, past: Past, margin: float) -> str:
    """Why a model that is level, or a little ahead, does not pass. Nothing when it does."""
    if not past.only_data_changed or comparison.added or comparison.removed:
        note = (
            " refresh_margin applies only when images changed, and no class or recipe did." if margin else ""
        )
        return f"More test images would tell.{note}"
    if not margin:
        return "More test images would tell; refresh_margin=0.02 lets a model on newer data through."
    if comparison.lower <= -margin:
        return f"It may be more than refresh_margin={margin:g} behind."
    if past.best and (with_best.lower <= -margin or with_best.count < FEWEST_COMPARED):
        return (
            f"It may be more than refresh_margin={margin:g} behind version {past.best.version}, the best so "
            f"far: {with_best.accuracy:.2%} against {with_best.champion_accuracy:.2%}."
        )
    return ""


def _figures(comparison: Comparison, confidence: float) -> str:
    text = (
        f"{WORDS[comparison.measure][0]}{comparison.accuracy:.2%} against the champion's "
        f"{comparison.champion_accuracy:.2%} on the same "
        f"{comparison.count:,} images ({comparison.wins:,} won, {comparison.losses:,} lost; at "
        f"confidence={confidence:g} the difference is at least {100 * comparison.lower:+.2f} and at most "
        f"{100 * comparison.upper:+.2f} points).{_left_out(comparison)}"
    )
    if comparison.added:
        text += f" It adds {listed(comparison.added)}."
    if comparison.renamed:
        text += f" Where the champion answers with a retired class, it counts as right: {comparison.renamed:,} images."
    return text


def _left_out(comparison: Comparison) -> str:
    if not comparison.left_out:
        return ""
    return f" Test images left out because a model has seen them or a near copy: {comparison.left_out:,}."


def _recall(comparison: Comparison, settings: Settings) -> Check:
    limit = f"max_class_drop={settings.max_class_drop:g}"
    kind = WORDS[comparison.measure][1]
    dropped = sorted(
        (change for change in comparison.per_class if change.dropped),
        key=lambda change: change.recall - change.champion_recall,
    )
    if dropped:
        worst = dropped[0]
        what = f"{listed([change.name for change in dropped])}. '{shortened(worst.name)}'"
    elif comparison.old_classes and comparison.old_classes.dropped:
        worst, what = comparison.old_classes, "the champion's classes together. It"
    else:
        return Check(passed=True, reason=f"No tested class's {kind} clearly fell by more than {limit}.")
    return Check(
        passed=False,
        reason=f"{kind.capitalize()} fell by more than {limit} for {what} went from {worst.champion_recall:.1%} to "
        f"{worst.recall:.1%} on {worst.count:,} images.",
    )
