"""The metric: the one figure by which epochs, candidates and versions are compared."""

from typing import NamedTuple

from trainer.tasks.costs import CostTable


class Metric(NamedTuple):
    name: str
    higher_is_better: bool = True
    is_share: bool = True  # it lies between 0 and 1
    short_name: str = ""
    unit_name: str = ""  # what follows its name, such as " per image"
    of_class: str = (
        "recall"  # the name of the figure by which the task compares single classes, if it has any
    )
    examples: str = "images"  # what it is a mean over, in a sentence
    is_own: bool = False  # it comes from a user's scorer, and is shown as that names and gives it
    # A run fills these in.
    span: tuple[float, float] | None = None  # the least and the most that it can be, where only the data says
    scale: float = 1.0  # the size of one whole mistake, such as a false alarm's cost
    precision: float = 0.0  # for recall at a precision
    positive: str = ""  # the one class that a ranking metric looks for; blank for the mean over all
    of_present_classes: bool = False  # macro F1 leaves out a class that is predicted but has no image
    costs: CostTable | None = None  # set under any metric, since the decision follows them

    @property
    def key(self) -> str:
        """Its name in the setting `metric` and in results."""
        return key_of(self.name)

    @property
    def title(self) -> str:
        """Its name in a sentence, such as "recall at precision 0.9 of 'crack'"."""
        precision, positive = f" {self.precision:g}" if self.precision else "", self.positive
        return f"{self.name}{self.unit_name}{precision}{positive and f' of {positive!r}'}"

    @property
    def heading(self) -> str:
        return self.title if self.is_own else self.title[0].upper() + self.title[1:]

    @property
    def in_percent(self) -> bool:
        return self.is_share and not self.is_own

    @property
    def prefix(self) -> str:
        """What stands before a value in a sentence. Accuracy needs nothing."""
        return "" if self.name == "accuracy" else f"{self.short_name or self.title} "

    def text(self, value: float, digits: int = 2) -> str:
        return f"{value:.{digits}%}" if self.in_percent else f"{value:.{digits + 2}g}"

    def difference(self, gain: float, digits: int = 2) -> str:
        """A gain with its sign, in `unit`."""
        return f"{100 * gain:+.{digits}f}" if self.in_percent else f"{gain:+.{digits + 1}g}"

    @property
    def unit(self) -> str:
        return " points" if self.in_percent else ""

    def gain(self, value: float, over: float) -> float:
        """How much better `value` is than `over`. It is negative when `value` is worse."""
        return value - over if self.higher_is_better else over - value

    def merit(self, value: float) -> float:
        """The value as if it were an accuracy, from 0 to 1, for the rules that count mistakes."""
        return max(0.0, value if self.higher_is_better else 1 - value / self.scale)


def key_of(name: str) -> str:
    return name.lower().replace(" ", "_")


ACCURACY, BALANCED_ACCURACY = Metric("accuracy"), Metric("balanced accuracy")
MACRO_F1, MICRO_F1, EXACT_MATCH = Metric("macro F1"), Metric("micro F1"), Metric("exact match")
AUROC, AVERAGE_PRECISION = Metric("AUROC"), Metric("average precision")
MEAN_AVERAGE_PRECISION = Metric("mean average precision", short_name="mAP")
RECALL_AT_PRECISION = Metric("recall at precision")
COST = Metric("cost", higher_is_better=False, is_share=False, unit_name=" per image")


def ranks(metric: Metric) -> bool:
    """Whether the metric judges how images are ranked, and not the predictions."""
    return metric.name in (
        AUROC.name,
        AVERAGE_PRECISION.name,
        MEAN_AVERAGE_PRECISION.name,
        RECALL_AT_PRECISION.name,
    )
