"""The Task protocol and the table of tasks. docs/architecture.md says how to add one.

A stored image has one number for its label, whatever the task. The number stands for a label name: a class such as
"cat", a set of classes such as "cat|dog", or a number such as "2.5". The task says what that name means.
"""

from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING, Annotated, Protocol

import numpy as np
from pydantic import AfterValidator

from trainer.settings import Settings
from trainer.tasks.decision import Decision, Decoding, Estimates, Scale
from trainer.tasks.label_errors import EmbeddedImages, LabelErrors
from trainer.tasks.label_sets import LabelSets, Targets
from trainer.tasks.logit_cache import CacheEntry
from trainer.tasks.metric import Metric
from trainer.tasks.metrics import Metrics
from trainer.tasks.multi_label.scores import MultiLabelMetrics
from trainer.tasks.multi_label.task import MultiLabel
from trainer.tasks.own_scores import OwnMetrics
from trainer.tasks.regression.scores import NumberMetrics
from trainer.tasks.regression.task import Regression
from trainer.tasks.scores import Scores
from trainer.tasks.single_label.task import SingleLabel

if TYPE_CHECKING:
    import torch

    from trainer.tasks.objective import Objective


class Task(Protocol):
    """Everything that differs between tasks. Only `objective` and `output_layer` import torch, when called."""

    name: str
    metric: Metric  # the usual one
    metrics: Sequence[Metric]  # all that the setting `metric` may name
    lists_labels: bool  # whether a prediction has a list of `labels` beside its likeliest one
    is_numeric: bool  # whether a label name is a number, as `label_numbers` spells it

    # Targets

    def labels_in(self, name: str) -> list[str]:
        """The classes in a label name: "cat|dog" gives ["cat", "dog"]."""

    def name_of(self, labels: Iterable[str]) -> str:
        """The inverse of `labels_in`."""

    def merged(self, names: Iterable[str]) -> str | None:
        """The label name of an image whose copies have these names, or None when they conflict."""

    def strata(self, targets: Targets, repeats: np.ndarray | None = None) -> np.ndarray:
        """Each image's stratum. Splits and folds take the same share of every stratum.

        With `repeats`, each of the `targets` stands for that many images.
        """

    # Training

    def check(self, metric: Metric, names: Sequence[str]) -> None:
        """Refuses a metric that does not suit these label names."""

    def scale_of(self, train: Targets) -> Scale | None:
        """What a network's output stands for, where it is a number. The model's config keeps it."""

    def completed(self, metric: Metric, train: Targets) -> Metric:
        """The metric with what depends on the training targets filled in, such as its `scale`."""

    def objective(
        self, train: Targets, settings: Settings, device: "torch.device", metric: Metric
    ) -> "Objective":
        """The loss and the validation metric for these training targets."""

    # Decoding

    def probabilities(self, logits: np.ndarray, untrained: list[int], temperature: float) -> np.ndarray:
        """Each class's probability: zero for an untrained class, and a row of NaN where a logit is not finite."""

    def output_layer(self) -> "torch.nn.Module":
        """The layer that computes `probabilities` in an exported model."""

    def decide(self, probabilities: np.ndarray, decision: Decision) -> tuple[LabelSets, np.ndarray]:
        """Each image's predicted labels, and the probability that all of them are right."""

    def answers(self, model: Decoding) -> list[str]:
        """The name of each id that `decide` gives."""

    def estimates(self, probabilities: np.ndarray, decision: Decision) -> Estimates | None:
        """Each image's value and interval, where a prediction is a number."""

    def agree(self, first: np.ndarray, second: np.ndarray, decision: Decision) -> np.ndarray:
        """Whether two forms of a model, such as its export, give each image the same answer from these probabilities."""

    def mistakes(self, probabilities: np.ndarray, decision: Decision, truth: Targets) -> np.ndarray:
        """How wrong each image's prediction is: 0 if it is right, and 1 for a whole mistake."""

    def default_decision(self, class_count: int) -> Decision:
        """The decision of a model that has no calibration."""

    def fit(self, logits: np.ndarray, truth: Targets, model: Decoding, metric: Metric) -> Decision:
        """Fits the decision on held-out images. The classes of `truth` are the model's."""

    # Evaluation

    def scores(
        self, logits: Iterable[np.ndarray], model: Decoding, targets: Targets, metric: Metric
    ) -> Scores:
        """Scores each image well enough to judge by `metric`, from batches of logits in the order of `targets`.

        Classes are matched by name, since the model may have been trained on another dataset.
        """

    def cached_scores(
        self,
        logits: Iterable[np.ndarray],
        model: Decoding,
        targets: Targets,
        metric: Metric,
        cache: CacheEntry,
    ) -> Scores:
        """The same as `scores`, but `logits` is left unread when the cache has the result."""

    def label_errors(self, targets: Targets, images: EmbeddedImages) -> LabelErrors:
        """Finds the labels that the other images contradict."""

    def margins(self, marks: np.ndarray) -> np.ndarray:
        """How far each image is from getting another answer. `marks` estimates 1 for a class that it has, else 0."""


TASKS: dict[str, Task] = {
    "single_label": SingleLabel(),
    "multi_label": MultiLabel(),
    "regression": Regression(),
}
AnyMetrics = OwnMetrics | NumberMetrics | MultiLabelMetrics | Metrics  # what a stored record's metrics may be


def task_named(name: str) -> Task:
    if name not in TASKS:
        raise ValueError(f"there is no task {name!r}")
    return TASKS[name]


TaskName = Annotated[str, AfterValidator(lambda name: task_named(name).name)]


def sets_named(task: Task, names: Iterable[str], classes: Sequence[str]) -> LabelSets:
    """The class ids in each label name. A label that is not among `classes` is left out."""
    ids = {name: id_ for id_, name in enumerate(classes)}
    return LabelSets.of([ids[label] for label in task.labels_in(name) if label in ids] for name in names)
