"""The stored metrics of a model on a split, and the helpers that put them into tables and sentences."""

import zlib
from typing import Any, ClassVar

from pydantic import BaseModel, computed_field

from trainer.tasks.metric import ACCURACY, Metric, key_of
from trainer.tasks.statistics import accuracy_interval

OTHER_CLASSES = "(all others)"
LONGEST_NAME, LONGEST_IN_METADATA = 200, 60
NAMES_IN_A_SENTENCE = 5


class ClassMetrics(BaseModel):
    precision: float
    recall: float
    f1: float
    count: int


class Figure(BaseModel):
    """The value of the metric that a run went by."""

    name: str
    value: float | None  # None without examples, and where it is undefined, as AUROC is on one class
    interval: tuple[float, float] | None  # 95%
    higher_is_better: bool
    is_share: bool  # it is shown in percent
    title: str  # the name with its precision and class, if it has them

    @classmethod
    def of(cls, metric: Metric, value: float | None, interval: tuple[float, float] | None) -> "Figure":
        kind = {name: getattr(metric, name) for name in ("name", "higher_is_better", "title")}
        return cls(**kind, is_share=metric.in_percent, value=value, interval=interval)

    @property
    def text(self) -> str:
        return (
            "undefined" if self.value is None else Metric(self.name, is_share=self.is_share).text(self.value)
        )


class Cost(BaseModel):
    """What a model's predictions cost on a split, and what the best answer that ignores the image would."""

    total: float
    per_image: float
    constant_answer: str
    constant_total: float


class Slice(BaseModel):
    """The images that have one value in one column."""

    column: str
    name: str
    count: int
    value: float | None  # of the run's metric; None where it is undefined, as AUROC is on one class
    interval: tuple[float, float] | None
    weak: bool  # the model is wrong there clearly more often than on the other images
    champion_value: float | None = None  # this and the next on the images that can be compared
    gain: float | None = None
    fell: bool = False


class Metrics(BaseModel):
    """The metrics that every run stores. A ratio with nothing to divide by is 0, as in scikit-learn."""

    HAS_CONFUSION: ClassVar[bool] = True
    EXAMPLES: ClassVar[str] = "images"

    accuracy: float | None  # None, like the other figures about classes, where a prediction is a number
    count: int
    distinct: int | None = None  # how many of them are not copies of each other; intervals go by this
    top5_accuracy: float | None  # None with five classes or fewer, where it is always 1
    macro_f1: float | None
    log_loss: float | None
    unanswered: int  # images for which the model's output was not a number
    per_class: dict[str, ClassMetrics]
    confusion: dict[str, dict[str, int]]  # true class, then predicted class; zeros are left out
    metric: Figure | None = None  # None in records that were stored without it
    cost: Cost | None = None  # only with a cost table
    slices: list[
        Slice
    ] = []  # every one of the columns in the setting `slices`, and the weak ones of the others

    @computed_field  # type: ignore[prop-decorator]
    @property
    def accuracy_interval(self) -> tuple[float, float] | None:
        return None if self.accuracy is None else self._accuracy_interval(self.accuracy)

    def _accuracy_interval(self, accuracy: float) -> tuple[float, float]:
        if (
            self.metric and self.metric.interval and self.metric.name == ACCURACY.name
        ):  # which respects groups
            return self.metric.interval
        return accuracy_interval(accuracy, self.distinct or self.count)

    @property
    def headline(self) -> Figure:
        """The metric that chose the epoch, and that the gate tested."""
        return self.metric or self._usual_figure()

    def _usual_figure(self) -> Figure:
        return Figure.of(ACCURACY, self.accuracy or 0.0, self._accuracy_interval(self.accuracy or 0.0))

    def figures(self) -> dict[str, float | None]:
        """The overall figures that the evaluate step logs."""
        low, high = self.accuracy_interval or (None, None)
        return {
            "accuracy": self.accuracy,
            "accuracy_low": low,
            "accuracy_high": high,
            "top5_accuracy": self.top5_accuracy,
            "macro_f1": self.macro_f1,
            "log_loss": self.log_loss,
            "cost": self.cost.per_image if self.cost else None,
            key_of(self.headline.name): self.headline.value,
        }


def under_own_name(figures: Any, measure: str) -> Any:
    """Renames keys for a result: `validation_accuracy` becomes, say, `validation_mean_average_precision`.

    Training stores the run's metric in fields named for accuracy, whichever metric it is. The old key stays, as
    None.
    """
    if isinstance(figures, list):
        return [under_own_name(item, measure) for item in figures]
    if measure == ACCURACY.name or not isinstance(figures, dict):
        return figures
    named: dict[str, Any] = {}
    for key, value in figures.items():
        named[key] = None
        named[key.replace(ACCURACY.name, key_of(measure))] = under_own_name(value, measure)
    return named


def small_confusion(
    metrics: Metrics, most_classes: int, longest: int = LONGEST_IN_METADATA
) -> tuple[list[str], list[list[int]]]:
    """Names and rows (one for each true class) of a matrix of bounded size that still counts every image.

    With too many classes, those of the most frequent mistakes stay and the rest share a row and column.
    """
    names = list(metrics.per_class)
    if len(names) > most_classes:
        in_mistakes = [name for true, predicted, _ in mistakes(metrics) for name in (true, predicted)]
        names = list(dict.fromkeys(in_mistakes + names))[:most_classes]
    position = {name: place for place, name in enumerate(names)}
    size = len(names) + (len(names) < len(metrics.per_class))
    rows = [[0] * size for _ in range(size)]
    for true, row in metrics.confusion.items():
        for predicted, count in row.items():
            rows[position.get(true, -1)][position.get(predicted, -1)] += count
    return [*(shortened(name, longest) for name in names), OTHER_CLASSES][:size], rows


def mistakes(metrics: Metrics) -> list[tuple[str, str, int]]:
    """True class, predicted class and count, the most frequent first."""
    cells = [
        (true, predicted, count)
        for true, row in metrics.confusion.items()
        for predicted, count in row.items()
        if predicted != true
    ]
    return sorted(cells, key=lambda cell: -cell[2])


def shortened(name: str, longest: int = LONGEST_NAME) -> str:
    """A checksum stands for the middle of a long name, so that different names stay different."""
    if len(name) <= longest:
        return name
    middle = f"…{zlib.crc32(name.encode(errors='replace')):08x}…"
    end = (longest - len(middle)) // 2
    return f"{name[:end]}{middle}{name[-end:]}"


def listed(names: list[str]) -> str:
    shown = ", ".join(f"'{shortened(name)}'" for name in names[:NAMES_IN_A_SENTENCE])
    more = len(names) - NAMES_IN_A_SENTENCE
    return f"{shown} and {more:,} more" if more > 0 else shown
