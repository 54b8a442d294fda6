"""Reads the settings `metric` and `positive_class`, and refuses what does not suit the task."""

from collections.abc import Collection

from trainer.errors import InputError, did_you_mean, remedy
from trainer.settings import Settings
from trainer.tasks.costs import CostTable
from trainer.tasks.label_sets import Targets
from trainer.tasks.metric import (
    ACCURACY,
    AVERAGE_PRECISION,
    COST,
    MEAN_AVERAGE_PRECISION,
    RECALL_AT_PRECISION,
    Metric,
    ranks,
)
from trainer.tasks.task import Task

USUAL_PRECISION = 0.9
# Other usual names. The first that the task has counts.
ALIASES = {
    "accuracy": ("exact_match", "rounded_accuracy"),
    "average_precision": ("mean_average_precision",),
    **dict.fromkeys(("ap", "map", "mean_average_precision"), ("average_precision", "mean_average_precision")),
    **dict.fromkeys(("auc", "roc_auc"), ("auroc",)),
    **dict.fromkeys(("f1", "f1_macro"), ("macro_f1",)),
    "costs": ("cost",),
    **dict.fromkeys(("mae", "mean_absolute_error"), ("mean_error",)),
    "spearman": ("rank_correlation",),
    **dict.fromkeys(("kappa", "qwk"), ("weighted_kappa",)),
}


def metric_for(task: Task, settings: Settings, costs: CostTable | None, train: Targets) -> Metric:
    return task.completed(chosen_metric(task, settings, train.classes)._replace(costs=costs), train)


def chosen_metric(task: Task, settings: Settings, classes: Collection[str]) -> Metric:
    """As much of the metric as the settings alone say."""
    offered, has_costs = {metric.key: metric for metric in task.metrics}, settings.costs != "none"
    if has_costs and COST.key not in offered:
        raise InputError(
            f"costs needs one class for each image, and this data has task={task.name}. Leave costs out.",
            remedies=[remedy("Do without costs.", costs="none")],
        )
    typed, _, number = settings.metric.partition(":")
    typed = typed if typed != "auto" else COST.key if has_costs else task.metric.key
    metric = next((offered[key] for key in (typed, *ALIASES.get(typed, ())) if key in offered), None)
    if metric is None:
        raise _refusal(
            f"metric={settings.metric} does not suit task={task.name}.{did_you_mean(typed, list(offered))} "
            f"Choose one of {', '.join(offered)}."
        )
    if metric.name == COST.name and not has_costs:
        raise _refusal("metric=cost needs a table of label,predicted,cost. Name it with the setting costs.")
    if metric.name == RECALL_AT_PRECISION.name:
        metric = metric._replace(precision=float(number or USUAL_PRECISION))
    elif number:
        raise _refusal(
            f"metric={settings.metric} has a number, which only {RECALL_AT_PRECISION.key} takes. Remove it."
        )
    if settings.min_accuracy and not task.metric.is_share:
        raise InputError(
            f"min_accuracy does not suit task={task.name}, which has no {ACCURACY.name}. Leave it out.",
            remedies=[remedy("Do without min_accuracy.", min_accuracy=0)],
        )
    return (
        metric
        if settings.positive_class == "auto"
        else _of_one_class(metric, settings.positive_class, classes)
    )


def _of_one_class(metric: Metric, name: str, classes: Collection[str]) -> Metric:
    if not ranks(metric):
        fault = (
            f"positive_class is for the metrics that rank images, and {metric.key} does not. Leave it out."
        )
    elif name not in classes:
        fault = f"positive_class={name} is no class of this data.{did_you_mean(name, list(classes))}"
    else:
        # One label's figure is no mean, and must not pass for the one that min_accuracy is held against.
        return (AVERAGE_PRECISION if metric == MEAN_AVERAGE_PRECISION else metric)._replace(positive=name)
    raise InputError(fault, remedies=[remedy("Do without positive_class.", positive_class="auto")])


def _refusal(message: str) -> InputError:
    return InputError(message, remedies=[remedy("Use the task's usual metric.", metric="auto")])
