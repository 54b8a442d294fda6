"""Scores each slice of the images, finds the weak ones, and those that fell against the champion."""

import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from components.evaluation.slice_columns import MOST_SHOWN, SliceColumn
from components.records.gate_result import BY_HAND, Check
from trainer.tasks.judged import Judged
from trainer.tasks.lost_classes import FALSE_ALARMS
from trainer.tasks.metrics import Slice, shortened
from trainer.tasks.scores import Scores
from trainer.tasks.statistics import hypergeometric_tail

FEWEST_IMAGES = 5  # a smaller slice is not tested, so that it does not weaken the tests of the others
MOST_WEAK = 10  # of a column that is not named


class Rival(NamedTuple):
    """The champion's scores, and which images can be compared."""

    scores: Scores
    seen: np.ndarray
    retired: frozenset[str]


class _Members(NamedTuple):
    column: SliceColumn
    name: str
    rows: np.ndarray


def slices_of(
    model: Judged, columns: Sequence[SliceColumn], rival: Rival | None, limit: float
) -> list[Slice]:
    """Every slice of the named columns, and the weak slices of the others. `limit` is max_class_drop."""
    every = [members for column in columns for members in _members(column)]
    weak = _weak(~model.scores.correct, model.groups, every)
    flagged, shown = list(zip(every, weak, strict=True)), []
    for column in columns:
        own = [(members, is_weak) for members, is_weak in flagged if members.column is column]
        shown += own[:MOST_SHOWN] if column.is_named else [pair for pair in own if pair[1]][:MOST_WEAK]
    tests = sum(members.column.is_named and len(members.rows) >= FEWEST_IMAGES for members, _ in shown)
    found = []
    for members, is_weak in shown:
        rows, part = members.rows, model.take(members.rows)
        is_defined = part.is_defined
        result = Slice(
            column=members.column.name,
            name=members.name,
            count=len(rows),
            value=part.standing.value if is_defined else None,
            interval=part.standing.interval if is_defined else None,
            weak=is_weak,
        )
        if rival and members.column.is_named and (~rival.seen[rows]).sum() >= FEWEST_IMAGES:
            _, theirs, gain = part.against(rival.scores.take(rows), rival.seen[rows], rival.retired)
            if not math.isnan(gain.value):
                result.champion_value, result.gain = theirs, gain.value
                # Bonferroni: the chance of any false alarm stays the same, however many slices there are.
                result.fell = (
                    limit < 1 and gain.bounds(1 - FALSE_ALARMS / tests)[1] < -limit * model.metric.scale
                )
        found.append(result)
    return found


def checks_of(slices: Sequence[Slice], model: Judged, limit: float) -> Iterator[Check]:
    metric, compared = model.metric, [item for item in slices if item.gain is not None]
    if fallen := sorted((item for item in compared if item.fell), key=lambda item: item.gain or 0):
        worst, others = fallen[0], len(fallen) - 1
        before = worst.champion_value or 0.0
        after = before + metric.gain(1, 0) * (worst.gain or 0.0)
        yield Check(
            passed=False,
            reason=f"The slice {shortened(worst.column)} = '{shortened(worst.name)}' fell by more than "
            f"max_class_drop={limit:g}: its {metric.title} went from {metric.text(before, 1)} to {metric.text(after, 1)}."
            f"{f' So did {others:,} more.' if others else ''} Check those images and their labels. If the fall is "
            f"acceptable, promote the model with {BY_HAND}.",
        )
    elif compared:
        yield Check(
            passed=True, reason=f"None of {len(compared):,} slices clearly fell against the champion."
        )


def _members(column: SliceColumn) -> list[_Members]:
    """The column's slices, the largest first."""
    rows: dict[str, list[int]] = {}
    for row, cell in enumerate(column.cells):
        rows.setdefault(cell, []).append(row)
    ordered = sorted(rows.items(), key=lambda item: (-len(item[1]), item[0]))
    return [_Members(column, name, np.array(own)) for name, own in ordered]


def _weak(wrong: np.ndarray, groups: np.ndarray, slices: Sequence[_Members]) -> list[bool]:
    """Fisher's test of each slice against the other images, with Bonferroni's correction.

    Where the images of a group are right or wrong together, the counts shrink by Kish's design effect.
    """
    group_of = np.unique(groups, return_inverse=True)[1]
    correlation = _correlation_within(wrong, group_of)
    is_tested = [FEWEST_IMAGES <= len(members.rows) < len(members.column.cells) for members in slices]
    level = FALSE_ALARMS / max(1, sum(is_tested))

    def counts(rows: np.ndarray) -> tuple[float, float]:
        effect = 1 + correlation * ((np.bincount(group_of[rows]) ** 2).sum() / len(rows) - 1)
        return wrong[rows].sum() / effect, len(rows) / effect

    def is_weak(members: _Members) -> bool:
        of_column = wrong[: len(members.column.cells)]
        if wrong[members.rows].mean() <= of_column.mean():
            return False
        mistakes, size = counts(members.rows)
        other_mistakes, others = counts(np.delete(np.arange(len(of_column)), members.rows))
        # Rounded against the finding.
        hits, drawn, rest = math.floor(mistakes + 1e-9), round(size), math.ceil(other_mistakes - 1e-9)
        return hypergeometric_tail(hits, drawn, hits + rest, drawn + max(rest, round(others))) <= level

    return [tested and is_weak(members) for members, tested in zip(slices, is_tested, strict=True)]


def _correlation_within(wrong: np.ndarray, group_of: np.ndarray) -> float:
    """The correlation between the results of two images of one group, from 0 to 1."""
    sizes = np.bincount(group_of)
    if not (pairs := (sizes * (sizes - 1)).sum()) or not wrong.var():
        return 0.0
    centred = wrong - wrong.mean()
    products = (np.bincount(group_of, centred) ** 2).sum() - (centred**2).sum()
    return float(np.clip(products / pairs / wrong.var(), 0, 1))
