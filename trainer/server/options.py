"""Parses a request's parameters, ours and AutoML's, and gives a prediction the form that they ask for."""

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any, NamedTuple

if TYPE_CHECKING:
    from trainer.prediction.predictor import Answer

MAX_TOP_K = 100
AUTOML_MAX_PREDICTIONS = 10


class RequestError(Exception):
    """A request that the server refuses, with the HTTP status of the reply."""

    def __init__(self, status: int, message: str) -> None:
        super().__init__(message)
        self.status = status


class Options(NamedTuple):
    top: int = 0  # classes to list
    min_score: float = 0.0
    as_automl: bool = False

    @classmethod
    def parse(cls, parameters: Mapping[str, Any]) -> "Options":
        top_k, most, least = (
            parameters.get(name) for name in ("top_k", "maxPredictions", "confidenceThreshold")
        )
        for name, count in (("top_k", top_k), ("maxPredictions", most)):
            # Vertex passes every number on as a double, so 3 may arrive as 3.0.
            if count is not None and (isinstance(count, bool) or count not in range(1, MAX_TOP_K + 1)):
                raise RequestError(400, f"{name} must be a whole number from 1 to {MAX_TOP_K}.")
        if least is not None and not (type(least) in (int, float) and 0 <= least <= 1):
            raise RequestError(400, "confidenceThreshold must be a number from 0 to 1.")
        as_automl = most is not None or least is not None
        default = AUTOML_MAX_PREDICTIONS if as_automl else 0
        return cls(int(most or top_k or default), least or 0.0, as_automl)

    def prediction(self, answer: "Answer", ids: Mapping[str, int]) -> dict[str, Any]:
        if answer.estimate:  # there are no classes to list
            return {**answer.estimate, "unfamiliar": answer.unfamiliar}
        label, score = answer.ranking[0]
        found: dict[str, Any] = {"label": label, "score": score}
        if answer.labels is not None:
            found["labels"] = answer.labels
        if answer.strangeness is not None:  # the model is calibrated, though a flag may still be null
            found |= {"unsure": answer.unsure, "unfamiliar": answer.unfamiliar}
        listed = {label: score for label, score in answer.ranking if score >= self.min_score}
        if (
            answer.follows_costs
        ):  # a client that reads only the list must not pass an unlikely but dear class over
            listed = {label: score} | listed
        if self.top:
            found["top"] = [{"label": label, "score": score} for label, score in listed.items()]
        if self.as_automl:
            found["ids"] = [str(ids[label]) for label in listed]
            found |= {"displayNames": list(listed), "confidences": list(listed.values())}
        return found
