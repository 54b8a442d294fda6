"""One run's HTML report: the verdict, the curves and where the model goes wrong."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import simplejpeg

from components.evaluation.advice import what_to_try
from components.history.run_plan import RunPlan
from components.history.run_record import Evaluation
from components.reports import html
from components.verdict.comparison import ClassChange
from components.verdict.metrics import NO_ANSWER, ClassMetrics, Scores, mistakes, shortened, small_confusion
from trainer.data import records
from trainer.data.dataset import Dataset, local_copies
from trainer.data.decoding import transforms
from trainer.settings import Settings
from trainer.workspace.model_folder import Epoch, ModelFolder

CLASSES_IN_MATRIX = 20
CLASSES_IN_TABLE = 15  # the rest are folded away
FREQUENT_MISTAKES = 10
THUMBNAILS = 16
THUMBNAIL_SIZE = 112
THUMBNAIL_QUALITY = 80
POINTS_IN_A_CURVE = 300
# The plotting area inside a chart's 480 x 220 view box.
LEFT, RIGHT, TOP, BOTTOM = 48, 464, 12, 192


class Mistake(NamedTuple):
    source: str
    label: str
    predicted: str
    confidence: float
    thumbnail: bytes


class ClassRow(NamedTuple):
    name: str
    metrics: ClassMetrics
    change: ClassChange | None


@dataclass(frozen=True)
class Chart:
    title: str
    curves: dict[str, list[tuple[float, float]]]  # in the view box's coordinates, as are the ticks
    x_ticks: list[tuple[float, str]]
    y_ticks: list[tuple[float, str]]


def render_report(plan: RunPlan, evaluation: Evaluation, worst: Sequence[Mistake]) -> str:
    metrics, epochs = evaluation.metrics, evaluation.training.epochs
    charts = (
        _chart("Loss", epochs, {"training": "loss", "validation": "validation_loss"}, "{:.3g}"),
        _chart("Accuracy", epochs, {"validation": "validation_accuracy"}, "{:.1%}"),
    )
    defaults = Settings().model_dump()
    names, matrix = small_confusion(metrics, CLASSES_IN_MATRIX)
    classes = _class_rows(evaluation)
    return html.render(
        "run_report.html",
        plan=plan,
        evaluation=evaluation,
        metrics=metrics,
        training=evaluation.training,
        comparison=evaluation.verdict.comparison,
        charts=[chart for chart in charts if chart and evaluation.training.steps],
        area=(LEFT, RIGHT, BOTTOM),
        matrix_names=names,
        matrix=matrix,
        matrix_classes=CLASSES_IN_MATRIX,
        frequent=mistakes(metrics)[:FREQUENT_MISTAKES],
        classes=classes[:CLASSES_IN_TABLE],
        more_classes=classes[CLASSES_IN_TABLE:],
        worst=worst,
        advice=what_to_try(evaluation.training, evaluation.class_counts),
        config=ModelFolder.open(evaluation.model).config(),
        shortened=shortened,
        settings={name: value for name, value in plan.settings if value != defaults[name]},
    )


def confident_mistakes(scores: Scores, dataset: Dataset, split: str) -> list[Mistake]:
    wrong = np.flatnonzero(~scores.correct & (scores.predicted != NO_ANSWER))
    chosen = wrong[np.argsort(-scores.confidence[wrong], kind="stable")[:THUMBNAILS]]
    index, shards = dataset.index(split), dataset.shard_locations(split)
    found = []
    for row in chosen.tolist():
        shard, offset = shards[index["shard"][row]], int(index["offset"][row])
        with local_copies([shard], folder=dataset.downloads) as (path,), open(path, "rb") as file:
            file.seek(offset)
            example = records.parse_example(records.unframe(file.read(index["length"][row]), shard, offset))
        square = transforms.centre_square(example["image/encoded"][0], THUMBNAIL_SIZE, 1.0)
        found.append(
            Mistake(
                source=example["image/filename"][0].decode(errors="replace"),
                label=scores.classes[scores.labels[row]],
                predicted=scores.classes[scores.predicted[row]],
                confidence=float(scores.confidence[row]),
                thumbnail=simplejpeg.encode_jpeg(square, THUMBNAIL_QUALITY),
            )
        )
    return found


def _class_rows(evaluation: Evaluation) -> list[ClassRow]:
    """What needs a look comes first: the most images lost to the champion, then the lowest F1."""
    comparison = evaluation.verdict.comparison
    changes = {change.name: change for change in comparison.per_class} if comparison else {}

    def urgency(row: ClassRow) -> tuple[bool, bool, int, float]:
        change = row.change
        gained = round((change.recall - change.champion_recall) * change.count) if change else 0
        return not (change and change.dropped), not row.metrics.count, min(gained, 0), row.metrics.f1

    rows = (ClassRow(name, of, changes.get(name)) for name, of in evaluation.metrics.per_class.items())
    return sorted(rows, key=urgency)


def _chart(title: str, epochs: list[Epoch], fields: dict[str, str], y_format: str) -> Chart | None:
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
        title=title,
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
