"""Whether a new model replaces the champion, and why. Pure functions; docs/retraining.md states the rule."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from components.records.gate_result import BY_HAND, Check, GateResult, describe_shrinking
from trainer.export.footprint import Footprint
from trainer.settings import Settings
from trainer.tasks.judged import Judged
from trainer.tasks.lost_classes import never_learnt
from trainer.tasks.metric import ACCURACY, COST, MEAN_AVERAGE_PRECISION, Metric
from trainer.tasks.metrics import listed, shortened
from trainer.tasks.scores import Baseline, Comparison, Scores, Standing
from trainer.tasks.statistics import smallest_clear_lead
from trainer.typed_text import format_names

FEWEST_COMPARED = 10
FEWEST_TESTED = 5  # images, for a class to be missed from the test split
FEWEST_CLEARED = 20  # images in each class, for the class check to say that none fell
SMALL_TEST_SPLIT = 100
# With refresh_margin=auto, each promotion since the best version raises the confidence that the next one needs.
# Otherwise one of many slightly worse models would always get through by luck.
CONFIDENCE_STEP = 0.05
# Weekly tries reach the usual confidence by luck about once a year, and this one hardly ever.
BEYOND_LUCK = 0.999
FEWEST_LOSSLESS, MOST_PERFECT, HARMLESS_LOSS = 50, 3, 0.005
USUAL_LOSSES = 0.03  # the share of images that a retrained model loses, and wins back elsewhere
NOTICEABLE_GAIN = 0.03
# No test image can show the gain of an untested class, and an equally good model is behind half of the time.
LOSS_FOR_A_CLASS = 0.02
AFTER_A_FALL = (
    f"Check those labels and training images. If the fall is acceptable, promote the model with {BY_HAND}."
)


class Best(NamedTuple):
    """The best version so far, where that is not the champion."""

    version: int
    scores: Scores
    seen: np.ndarray
    promotions: int = 1  # since that version, the champion's included


@dataclass(frozen=True)
class Past:
    """What the gate needs to know beyond today's scores."""

    shrunk: Mapping[str, tuple[int, int]] = field(default_factory=dict)  # from `shrunk_classes`
    new_data: bool = False  # the model trained on images or labels that the champion did not
    best: Best | None = None
    test_counts: Mapping[str, int] = field(default_factory=dict)  # when the champion was judged
    untested: frozenset[str] = frozenset()  # classes that only new labels have, and that have gained images


class Misfit(NamedTuple):
    """A champion that breaks max_model_mb or max_latency_ms, where the new model does not."""

    fault: str  # as in "44 MB is over max_model_mb=20. It has 44 MB and 25 ms"
    replacement: Footprint


def decide(
    model: Judged,
    champion: Scores | None,
    seen: np.ndarray,
    settings: Settings,
    past: Past | None = None,
    misfit: Misfit | None = None,
) -> GateResult:
    """Runs every check, and compares the model with the champion if there is one.

    `seen` marks the test images that trained either model, chose its epoch, or have a near copy in train.
    """
    verdict, standing = judge_alone(model, settings, is_first=champion is None), model.standing
    if standing.unanswered or not standing.images or not model.is_defined:
        return verdict
    verdict.checks += _against_baseline(model, settings, is_first=champion is None)
    if model.metric.costs and model.metric.name != COST.name:
        spent = Judged(model.scores, COST._replace(costs=model.metric.costs), model.groups)
        verdict.checks += _against_baseline(spent, settings, is_first=True)
    if champion is None:
        verdict.checks.append(Check(passed=True, reason="There is no champion to beat."))
        return verdict

    past, metric = past or Past(), standing.metric
    known, retired = model.scores.known, retired_classes(model, champion, past, settings)
    lacking = champion.known - known
    verdict.checks += _classes_kept(lacking - retired, (past.shrunk.keys() & known) - retired, past)
    verdict.checks += _classes_tested(standing, lacking | past.shrunk.keys(), past)
    comparison = model.compare(champion, seen, retired, settings)
    if comparison.count < FEWEST_COMPARED:
        verdict.checks.append(_no_evidence(metric, comparison))
        return verdict
    if misfit:
        verdict.checks += _in_place_of(misfit, metric, comparison, settings)
        verdict.comparison = comparison
        return verdict
    with_best = (
        model.compare(past.best.scores, past.best.seen, retired, settings) if past.best else comparison
    )
    if comparison.lower > 0:
        doubt = _against_a_win(metric, comparison, with_best, past.best, settings)
    else:
        doubt = _against_refreshing(standing, comparison, with_best, past, settings)
    classes = _class_check(metric, comparison, (champion.known & known) - retired, settings)
    if past.best and classes.passed:
        classes = _sliding(metric, comparison, with_best, past.best.version, settings) or classes
    if metric.name == COST.name:  # the table says what a fall is worth
        classes = _unless_lost(classes, comparison)
    overall = _overall(metric, comparison, retired, doubt, settings)
    verdict.checks.append(_with_untested(overall, metric, comparison, with_best, past, settings))
    verdict.checks += [classes] if metric.of_class else []
    verdict.comparison = comparison
    verdict.is_best = _is_ahead(with_best, BEYOND_LUCK) or bool(retired)
    return verdict


def retired_classes(model: Judged, champion: Scores, past: Past, settings: Settings) -> frozenset[str]:
    return frozenset(filter(settings.retires, (*(champion.known - model.scores.known), *past.shrunk)))


def judge_alone(model: Judged, settings: Settings, is_first: bool = False) -> GateResult:
    """The checks that need no champion."""
    standing = model.standing
    if unanswered := standing.unanswered:
        reason = (
            f"The model's output is not a number (NaN or infinite) for {unanswered:,} of "
            f"{standing.images:,} test images. Lower learning_rate, or set precision=fp32."
        )
        return GateResult(checks=[Check(passed=False, reason=reason)])
    if standing.images and not model.is_defined:
        reason = (
            f"{standing.metric.heading} is undefined on the test images, which are only of "
            f"{listed(sorted(standing.tested))}. Add test images of the others, or choose another metric."
        )
        return GateResult(checks=[Check(passed=False, inconclusive=True, reason=reason)])
    # A later model is held to what the champion gets right, by the class check.
    # Under a cost table it may be cheapest never to give some answer.
    stops = is_first and settings.max_class_drop < 1 and not model.metric.costs
    usual = model.scores.standing
    if settings.min_accuracy and usual.metric.name != standing.metric.name:
        floor = _floor(usual, settings.min_accuracy)
    else:
        floor = _floor(standing, settings.min_accuracy)
    return GateResult(checks=[floor, *_never_right(standing, stops)])


def small_test_split(count: int, settings: Settings) -> str:
    """A warning, or nothing when this many test images are enough for these settings."""
    if settings.trial:  # it scores no test image
        return ""
    remedy = "Add images; test_fraction sets the share of new ones that are held out."
    if count < FEWEST_COMPARED:
        return (
            f"The test split is too small to decide: with {count} images, and {FEWEST_COMPARED} needed, no "
            f"model can replace a champion. {remedy}"
        )
    if settings.refresh_margin == "auto":
        if count >= SMALL_TEST_SPLIT:
            return ""
        return (
            f"The test split is too small to decide between close models: on {count} images, one that is a few "
            f"points better or worse than a champion often scores the same. {remedy}"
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
            passed=False,
            inconclusive=True,
            reason="There are no test images, or only copies of training images, so the model's accuracy is "
            f"unknown. Add other images; test_fraction sets the share of new ones that are held out. "
            f"Or promote the model untested with {BY_HAND}.",
        )
    metric, passed = standing.metric, not min_accuracy or accuracy >= min_accuracy
    is_held = min_accuracy or metric.name in (ACCURACY.name, MEAN_AVERAGE_PRECISION.name)
    finding = f", which {'meets' if passed else 'is below'} min_accuracy={min_accuracy:g}" if is_held else ""
    return Check(
        passed=passed,
        reason=f"{metric.heading} is {metric.text(accuracy)} on {count:,} test {metric.examples}{finding}. "
        f"Its 95% interval is {metric.text(low, 1)} to {metric.text(high, 1)}.",
    )


def _against_baseline(model: Judged, settings: Settings, is_first: bool) -> list[Check]:
    baseline = model.baseline(settings.confidence)
    return [_baseline(model.standing, baseline, is_first)] if baseline else []


def _baseline(standing: Standing, baseline: Baseline, is_first: bool) -> Check:
    metric = standing.metric
    figures = (
        f"{metric.prefix}{metric.text(standing.value)} against {metric.text(baseline.value)} on "
        f"{standing.images:,} test {metric.examples}."
    )
    if baseline.beaten and baseline.is_lead_tested:
        return Check(passed=True, reason=f"Clearly better than {baseline.answer}: {figures}")
    if baseline.beaten:
        return Check(
            passed=True, reason=f"Better than {baseline.answer}, and clearly not by guessing: {figures}"
        )
    # A champion that finds a rare defect may never lead in accuracy, and new data must still reach it.
    if baseline.finds_rare and not is_first:
        reason = f"It clearly finds the rarer classes, unlike {baseline.answer}: {figures}"
        return Check(passed=True, reason=reason)
    if baseline.finds_rare:
        finding = (
            f"The model clearly finds the rarer classes, but its accuracy does not show that it beats "
            f"{baseline.answer}: {figures} Add test images of the rarer classes. Or, if the report's recall and "
            f"precision are good enough, promote it with {BY_HAND}; later models are then compared with it."
        )
    elif metric.gain(standing.value, baseline.value) > 0 or metric.merit(standing.value) == 1:
        which = ", above all of the rarer classes" if metric.of_class else ""
        finding = (
            f"The model is not clearly better than {baseline.answer}: {figures} Add test {metric.examples}{which}, "
            f"or promote it with {BY_HAND}."
        )
    else:
        return Check(passed=False, reason=f"No better than {baseline.answer}: {figures} {baseline.remedy}")
    return Check(passed=False, inconclusive=True, reason=finding)


def _never_right(standing: Standing, stops: bool) -> Iterator[Check]:
    if not (counts := standing.never_right):
        return
    reason = (
        f"The model never gets {listed(list(counts))} right: 0 of {sum(counts.values()):,} test images. "
        "Check those labels, and add training images."
    )
    if stops and never_learnt(max(counts.values()), standing.weak):
        yield Check(passed=False, reason=f"{reason} If it is of use all the same, promote it with {BY_HAND}.")
    else:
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


def _no_evidence(metric: Metric, comparison: Comparison) -> Check:
    reason = (
        f"There is no evidence either way: only {comparison.count} test {metric.examples} can be compared, and it takes "
        f"{FEWEST_COMPARED}.{_left_out(comparison)} Add test {metric.examples} that neither model has seen."
    )
    return Check(passed=False, inconclusive=True, reason=reason)


def _overall(
    metric: Metric, comparison: Comparison, retired: frozenset[str], doubt: str, settings: Settings
) -> Check:
    """The check on the task's metric. `doubt` says why a model that is not behind may not pass, if there is a reason."""
    figures = _figures(metric, comparison, settings.confidence)
    if comparison.lower > 0 and not doubt:
        return Check(passed=True, reason=f"Better than the champion: {figures}")
    if _gain(metric, comparison) < 0:
        finding = "Worse than" if comparison.upper < 0 else "Behind"
        return Check(passed=False, reason=f"{finding} the champion: {figures}")
    if retired:
        return Check(
            passed=True, reason=f"It retires {listed(sorted(retired))}, and is not behind: {figures}"
        )
    if not doubt:
        return Check(passed=True, reason=f"A refresh on new data, and not behind the champion: {figures}")
    if comparison.lower > 0:
        return Check(
            passed=False, reason=f"Ahead of the champion, but not of an earlier version: {figures} {doubt}"
        )
    if _gain(metric, comparison) == 0:
        return Check(passed=False, reason=f"Tied with the champion, which stays: {figures} {doubt}")
    return Check(
        passed=False, reason=f"Ahead of the champion, but by no more than chance explains: {figures} {doubt}"
    )


def _with_untested(
    overall: Check,
    metric: Metric,
    comparison: Comparison,
    with_best: Comparison,
    past: Past,
    settings: Settings,
) -> Check:
    """A model that gains an untested class, or images of one, passes if it is about as good on the others."""
    if not past.untested:
        return overall
    note = f"{listed(sorted(past.untested))} is untested, since only new labels have it."
    is_level = all(
        one.upper >= 0 and -_gain(metric, one) <= max(LOSS_FOR_A_CLASS, 1.001 / one.count) * metric.scale
        for one in (comparison, with_best)
        if one.count
    )
    if overall.passed or not is_level or settings.refresh_margin != "auto":
        return overall.model_copy(update={"reason": f"{overall.reason} {note}"})
    figures = _figures(metric, comparison, settings.confidence)
    return Check(
        passed=True,
        reason=f"It learns from new labels, and is about as good as the champion: {figures} {note}",
    )


def _in_place_of(
    misfit: Misfit, metric: Metric, comparison: Comparison, settings: Settings
) -> Iterator[Check]:
    """A model that fits need not match a champion that does not. Only the loss of a whole class stops it."""
    gain = _gain(metric, comparison)
    cost = f"{metric.difference(-gain)[1:]}{metric.unit}" if gain < 0 else "nothing"
    yield Check(
        passed=True,
        reason=f"The champion does not fit: {misfit.fault}. This model has {misfit.replacement.brief}, and "
        f"changing to it costs {cost}: {_figures(metric, comparison, settings.confidence)}",
    )
    if not (classes := _class_check(metric, comparison, frozenset(), settings)).passed:
        yield _unless_lost(classes, comparison)


def _unless_lost(classes: Check, comparison: Comparison) -> Check:
    """Makes a failed class check a warning, unless a whole class is lost."""
    if classes.passed or any(change.lost for change in comparison.per_class):
        return classes
    return Check(passed=True, warning=True, reason=classes.reason.removesuffix(f" {AFTER_A_FALL}"))


def _against_a_win(
    metric: Metric, comparison: Comparison, with_best: Comparison, best: Best | None, settings: Settings
) -> str:
    """Why a model that is clearly better than the champion does not pass. Nothing when it does."""
    if best is None or settings.refresh_margin != "auto" or with_best.count < FEWEST_COMPARED:
        return ""
    return "" if _is_ahead(comparison, BEYOND_LUCK) else _against_best(metric, with_best, best, settings)


def _against_refreshing(
    standing: Standing, comparison: Comparison, with_best: Comparison, past: Past, settings: Settings
) -> str:
    """Why a model that is level, or a little ahead, does not pass. Nothing when it does."""
    margin, more = settings.refresh_margin, f"More test {standing.metric.examples} would tell"
    if not past.new_data:
        return f"It trained on no new data, so it must be clearly better. {more}."
    if not margin:
        return f"{more}; refresh_margin=auto lets a model on new data through."
    learnt = standing.tested - standing.never_right.keys()
    if unproven := sorted(set(comparison.added) - learnt - past.untested):
        return f"No test image shows that it has learnt {listed(unproven)}. Add images of a new class, or remove it."
    if margin != "auto" and comparison.lower <= -margin * standing.metric.scale:
        return f"It may be more than refresh_margin={margin:g} behind."
    return _against_best(standing.metric, with_best, past.best, settings) if past.best else ""


def _against_best(metric: Metric, with_best: Comparison, best: Best, settings: Settings) -> str:
    margin = settings.refresh_margin
    if with_best.count < FEWEST_COMPARED:
        finding = f"Too few test {metric.examples} can be compared with"
    elif margin == "auto":
        needed = min(0.5 + CONFIDENCE_STEP * best.promotions, settings.confidence)
        if _is_ahead(with_best, needed) or _is_harmless(metric, with_best, best.promotions):
            return ""
        finding = f"So that small losses do not add up, the gate must be {needed:.0%} sure that it beats"
    elif with_best.lower > -margin * metric.scale:
        return ""
    else:
        finding = f"It may be more than refresh_margin={margin:g} behind"
    return (
        f"{finding} version {best.version}, the best so far: {metric.text(with_best.accuracy)} against "
        f"{metric.text(with_best.champion_accuracy)} on {with_best.count:,} {metric.examples}. Add test "
        f"{metric.examples}, or promote the model with {BY_HAND}."
    )


def _is_harmless(metric: Metric, comparison: Comparison, promotions: int) -> bool:
    """Whether the model loses next to nothing. Near 100% no model can show a lead, and new data must still pass."""
    if _gain(metric, comparison) < 0:
        return False
    # On few images a worse model is often perfect too, so that counts only a few times.
    is_perfect = metric.merit(comparison.accuracy) == 1 and promotions <= MOST_PERFECT
    loses_none = not comparison.losses and (comparison.count >= FEWEST_LOSSLESS or is_perfect)
    return loses_none or comparison.lower > -HARMLESS_LOSS * metric.scale


def _gain(metric: Metric, comparison: Comparison) -> float:
    return metric.gain(comparison.accuracy, comparison.champion_accuracy)


def _is_ahead(comparison: Comparison, confidence: float) -> bool:
    return (comparison.confidence_ahead or 0.0) >= confidence


def _figures(metric: Metric, comparison: Comparison, confidence: float) -> str:
    text = (
        f"{metric.prefix}{metric.text(comparison.accuracy)} against the champion's "
        f"{metric.text(comparison.champion_accuracy)} on the same "
        f"{comparison.count:,} {metric.examples} ({comparison.wins:,} won, {comparison.losses:,} lost; at "
        f"confidence={confidence:g} the {'difference' if metric.higher_is_better else 'gain'} is at least "
        f"{metric.difference(comparison.lower)} and at most "
        f"{metric.difference(comparison.upper)}{metric.unit}).{_left_out(comparison)}"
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


def _class_check(metric: Metric, comparison: Comparison, kept: frozenset[str], settings: Settings) -> Check:
    """Checks that no class fell by more than max_class_drop. `kept` are the shared classes that are meant to stay."""
    limit = f"max_class_drop={settings.max_class_drop:g}"
    kind = metric.of_class
    if lost := sorted(
        (change for change in comparison.per_class if change.lost), key=lambda change: -change.lost
    ):
        return Check(
            passed=False,
            reason=f"The model has lost {listed([change.name for change in lost])} outright. "
            f"'{shortened(lost[0].name)}' went from {lost[0].lost:,} of {lost[0].count:,} right to none. {AFTER_A_FALL}",
        )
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
        return _no_clear_fall(metric, comparison, kept, settings.max_class_drop)
    return Check(
        passed=False,
        reason=f"{kind.capitalize()} fell by more than {limit} for {what} went from {worst.champion_recall:.1%} to "
        f"{worst.recall:.1%} on {worst.count:,} images. {AFTER_A_FALL}",
    )


def _sliding(
    metric: Metric, comparison: Comparison, with_best: Comparison, best: int, settings: Settings
) -> Check | None:
    """A class may not fall further once it is clearly below the best version's, or small falls would add up."""
    falling = {change.name for change in comparison.per_class if change.recall < change.champion_recall}
    for change in with_best.per_class:
        if change.dropped and change.name in falling:
            return Check(
                passed=False,
                reason=f"{metric.of_class.capitalize()} of '{shortened(change.name)}' has fallen by more "
                f"than max_class_drop={settings.max_class_drop:g} since version {best}, the best so far: from "
                f"{change.champion_recall:.1%} to {change.recall:.1%} on {change.count:,} images. {AFTER_A_FALL}",
            )
    return None


def _no_clear_fall(metric: Metric, comparison: Comparison, kept: frozenset[str], limit: float) -> Check:
    """The class check when no class clearly fell. It is inconclusive if a class had too few images to show a fall."""
    if limit == 1:
        return Check(passed=True, reason="Any class may fall, since max_class_drop=1.")
    fell = f"{metric.of_class} fell by more than max_class_drop={limit:g}"
    falls = {change.name: round(change.champion_recall - change.recall, 9) for change in comparison.per_class}
    doubts = []
    if fallen := sorted((name for name in falls if falls[name] > limit), key=lambda name: -falls[name]):
        doubts.append(f"For {listed(fallen)} it did on the test images, but chance could explain that.")
    if few := sorted(
        kept - {change.name for change in comparison.per_class if change.count >= FEWEST_CLEARED}
    ):
        doubts.append(f"Fewer than {FEWEST_CLEARED} images can be compared for {listed(few)}.")
    if not doubts:
        return Check(passed=True, reason=f"No class's {fell} on the test images.")
    reason = f"It is unknown whether a class's {fell}. {' '.join(doubts)} Add test images of those classes."
    return Check(passed=True, inconclusive=True, reason=reason)
