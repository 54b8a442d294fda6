"""Calls a user's scorer on a model, and checks what it returns."""

import re
import traceback
from collections.abc import Mapping
from typing import Any

import numpy as np

from components.records.run_plan import RunPlan
from trainer import storage
from trainer.errors import InputError, did_you_mean, remedy
from trainer.networks import user_code
from trainer.own_model import OwnModel, Scored, Values
from trainer.tasks.metrics import listed
from trainer.tasks.own_scores import Columns, OwnScores, metric_of
from trainer.workspace.model_folder import ModelFolder

UNNAMED = "score"
LARGEST = 1e100  # the statistics square sums of the values


class ScorerFault(Exception):
    """What the scorer did wrong, as the rest of a sentence that begins with its name."""

    def __init__(self, fault: str, has_remedy: bool = False) -> None:
        super().__init__(fault)
        self.has_remedy = has_remedy


class Scorer:
    """The run's scorer. Every model is scored by today's code, on today's data."""

    def __init__(self, plan: RunPlan) -> None:
        self._settings, self._data = plan.settings, plan.data
        code = storage.read_bytes(plan.code) if plan.code else None
        self._function = user_code.load_function(plan.settings.scorer, code)

    def scores(self, model: str) -> OwnScores:
        scored = self._call(model)
        columns = _columns(scored.values, "values")
        name = self._tested_among(list(columns))
        baselines = {} if scored.baseline is None else _columns(scored.baseline, "baseline")
        if baselines and name not in baselines:
            raise ScorerFault(
                f"gave no baseline for {name!r}, though `baseline` must have the form of `values`"
            )
        groups = np.arange(len(columns[name])) if scored.groups is None else _numbered(scored.groups)
        lengths = {f"values {key!r}": len(values) for key, values in columns.items()}
        lengths |= {f"baseline {key!r}": len(values) for key, values in baselines.items()}
        lengths |= {} if scored.groups is None else {"groups": len(groups)}
        if len(set(lengths.values())) > 1:
            each = ", ".join(f"{length:,} in {key}" for key, length in lengths.items())
            raise ScorerFault(f"gave arrays of different lengths ({each})")
        metric = metric_of(name, columns[name], bool(scored.higher_is_better))
        if self._settings.min_accuracy and not metric.higher_is_better:
            raise InputError(
                f"min_accuracy is a floor, and the scorer says that a lower {name} is better. Leave it out.",
                remedies=[remedy("Do without min_accuracy.", min_accuracy=0)],
            )
        return OwnScores(metric, columns, groups, baselines, str(scored.baseline_name))

    def scores_beside(self, ours: OwnScores, model: str) -> OwnScores:
        """Another model's scores, which must be of the same examples."""
        try:
            theirs = self.scores(model)
        except InputError as error:
            raise ScorerFault(f"failed ({str(error).rstrip('.')})") from None
        if theirs.metric.name != ours.metric.name:
            raise ScorerFault(f"gave {theirs.metric.name!r}, and {ours.metric.name!r} for the new model")
        if (count := len(theirs.tested)) != len(ours.tested):
            raise ScorerFault(f"gave {count:,} examples, and {len(ours.tested):,} for the new model")
        if not np.array_equal(theirs.groups, ours.groups):
            raise ScorerFault("gave other groups than for the new model, so the examples are not the same")
        return theirs

    def _call(self, model: str) -> Scored:
        try:
            scored = self._function(OwnModel(ModelFolder.open(model)), self._data)
        except InputError as error:  # it was written for a person to read
            raise ScorerFault(f"says: {str(error).rstrip('.')}", has_remedy=True) from None
        except (Exception, SystemExit) as error:  # the user's code may raise anything
            if user_code.is_not_its_fault(error):
                raise
            traceback.print_exc()
            raise ScorerFault(f"raised {user_code.described(error)}") from None
        if not isinstance(scored, Scored):
            raise ScorerFault(f"returned a {type(scored).__name__}, not a trainer.own_model.Scored")
        return scored

    def _tested_among(self, names: list[str]) -> str:
        typed = self._settings.metric
        if found := [name for name in names if typed == "auto" or _spelling(name) == _spelling(typed)]:
            return found[0]
        raise InputError(
            f"metric={typed} is not among the scorer's: {listed(names)}.{did_you_mean(typed, names)} Choose one "
            "of them, which judges this model without training again.",
            remedies=[remedy("Test the scorer's first metric.", metric="auto")],
        )


def _spelling(name: str) -> str:
    return re.sub(r"\W+", "_", name.lower())


def _columns(values: Values, field: str) -> Columns:
    named = values if isinstance(values, Mapping) else {UNNAMED: values}
    if not named or not all(isinstance(name, str) and name for name in named):
        raise ScorerFault(f"gave {field} without a metric's name")
    return {
        name: _numbers(array, f"{field} {name!r}" if named is values else field)
        for name, array in named.items()
    }


def _numbers(given: Any, field: str) -> np.ndarray:
    try:
        numbers = np.array(
            given.detach().cpu().double().numpy() if hasattr(given, "detach") else given, float
        )
    except (TypeError, ValueError):
        raise ScorerFault(f"gave {field} that are not an array of numbers") from None
    if numbers.ndim != 1:
        raise ScorerFault(f"gave {field} of shape {numbers.shape}, not one number for each example")
    if not len(numbers):
        raise ScorerFault(f"gave no example in {field}")
    if len(bad := np.flatnonzero(~(np.abs(numbers) < LARGEST))):
        raise ScorerFault(
            f"gave NaN or infinity in {field} for {len(bad):,} of {len(numbers):,} examples, first at index {bad[0]}"
        )
    return numbers


def _numbered(groups: Any) -> np.ndarray:
    """Each example's group as a number. Ids may be numbers or text."""
    try:
        ids = np.asarray(groups)
        if ids.ndim == 1:
            return np.unique(ids, return_inverse=True)[1]
    except (TypeError, ValueError):
        pass
    raise ScorerFault("gave groups that are not one number or text for each example")
