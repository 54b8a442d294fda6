"""The report's line charts, as coordinates."""

import math
from dataclasses import dataclass

import numpy as np

from trainer.prediction.confidence import reliability
from trainer.tasks.scores import Scores
from trainer.workspace.model_folder import Epoch

POINTS_IN_A_CURVE = 300
# The plotting area inside a chart's 480 x 220 view box.
LEFT, RIGHT, TOP, BOTTOM = 48, 464, 12, 192

Series = dict[str, list[tuple[float, float]]]


@dataclass(frozen=True)
class Chart:
    title: str
    curves: dict[str, list[tuple[float, float]]]  # in the view box's coordinates, as are the ticks
    x_ticks: list[tuple[float, str]]
    y_ticks: list[tuple[float, str]]


def by_epoch(title: str, epochs: list[Epoch], fields: dict[str, str], y_format: str) -> Chart | None:
    shown = epochs[:: -math.ceil(len(epochs) / POINTS_IN_A_CURVE) or 1][::-1]  # ends on the last epoch
    series = {}
    for name, field in fields.items():
        points = [(epoch.epoch, getattr(epoch, field)) for epoch in shown]
        if points := [(x, y) for x, y in points if y is not None and math.isfinite(y)]:
            series[name] = points
    if not series:
        return None
    first, last = shown[0].epoch, shown[-1].epoch
    values = [y for points in series.values() for _, y in points]
    y_ticks = _round_ticks(min(values), max(values))

    def across(epoch: float) -> float:
        return round(LEFT + (RIGHT - LEFT) * ((epoch - first) / (last - first) if last > first else 0.5), 1)

    def up(value: float) -> float:
        return round(BOTTOM - (BOTTOM - TOP) * (value - y_ticks[0]) / (y_ticks[-1] - y_ticks[0]), 1)

    x_ticks = range(first, last + 1, math.ceil((last - first + 1) / 10))
    return Chart(
        title=f"{title} by epoch",
        curves={name: [(across(x), up(y)) for x, y in points] for name, points in series.items()},
        x_ticks=[(across(epoch), str(epoch)) for epoch in x_ticks],
        y_ticks=[(up(value), y_format.format(value).replace(".0%", "%")) for value in y_ticks],
    )


def _round_ticks(low: float, high: float) -> list[float]:
    """Two or more round numbers that enclose the range."""
    rough = max(high - low, high / 50, 0.01) / 4
    power = 10 ** math.floor(math.log10(rough))
    step = next(power * factor for factor in (1, 2, 5, 10) if power * factor >= rough)
    last = max(1, math.ceil(high / step - 1e-9))
    first = min(math.floor(low / step + 1e-9), last - 1)
    return [step * count for count in range(first, last + 1)]


def calibration_charts(scores: Scores) -> list[Chart]:
    """Whether a score means what it says, and what answering only the surest images gains."""
    if not len(scores.correct) or (confidence := scores.details.get("confidence")) is None:
        return []
    bins = [(score, accuracy) for score, accuracy, _ in reliability(confidence, scores.correct)]
    right = np.cumsum(scores.correct[np.argsort(-confidence, kind="stable")])
    counts = np.unique(np.linspace(1, len(right), POINTS_IN_A_CURVE).round().astype(int))
    answered = [(count / len(right), right[count - 1] / count) for count in counts.tolist()]
    return [
        of_shares("Accuracy by score", {"ideal": [(0, 0), (1, 1)], "measured": bins}),
        of_shares("Accuracy by the share answered", {"measured": answered}),
    ]


def of_shares(title: str, series: Series) -> Chart:
    """A chart whose axes are both shares."""
    y_ticks = _round_ticks(min(y for points in series.values() for _, y in points), 1)
    return _by_share(title, series, {share: f"{share:.1%}".replace(".0%", "%") for share in y_ticks})


def of_costs(title: str, series: Series) -> Chart:
    """A chart of costs by a share. It is cut off a little above its cheaper end, so that the valley shows."""
    curve = next(iter(series.values()))
    lone = [points[0][1] for points in series.values() if len(points) == 1]
    y_ticks = _round_ticks(0, max([1.5 * min(curve[0][1], curve[-1][1]), *lone]))
    shown = {name: [(x, min(y, y_ticks[-1])) for x, y in points] for name, points in series.items()}
    return _by_share(title, shown, {cost: f"{cost:g}" for cost in y_ticks})


def _by_share(title: str, series: Series, y_ticks: dict[float, str]) -> Chart:
    """The horizontal axis runs from 0% to 100%."""
    low, high = min(y_ticks), max(y_ticks)

    def across(share: float) -> float:
        return round(LEFT + (RIGHT - LEFT) * share, 1)

    def up(value: float) -> float:
        return round(BOTTOM - (BOTTOM - TOP) * (value - low) / (high - low), 1)

    return Chart(
        title=title,
        curves={name: [(across(x), up(y)) for x, y in points] for name, points in series.items()},
        x_ticks=[(across(fifths / 5), f"{fifths / 5:.0%}") for fifths in range(6)],
        y_ticks=[(up(value), text) for value, text in y_ticks.items()],
    )
