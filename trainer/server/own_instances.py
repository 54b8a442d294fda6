"""Answers a prediction request for a custom loop's model, whose instances and predictions are any JSON."""

from typing import TYPE_CHECKING, Any

from trainer.server.instances import request_in
from trainer.server.options import RequestError

if TYPE_CHECKING:
    from trainer.prediction.own_predictor import OwnPredictor

MAX_COMMAS = 1 << 20  # they count the values, each of which takes far more memory once it is parsed
EXAMPLE = '{"instances": [...]}'


def answer(predictor: "OwnPredictor", body: bytes | bytearray) -> tuple[list[Any], list[dict[str, Any]]]:
    """The predictions, with an error in place of each bad instance's, and what the monitor may count of each."""
    if body.count(b",") > MAX_COMMAS:
        raise RequestError(
            413, f"The request holds over {MAX_COMMAS:,} values. Send fewer instances at once."
        )
    answers = predictor.answers(request_in(body, EXAMPLE)["instances"])
    if all(found.error for found in answers):
        status = 400 if any(found.is_bad_instance for found in answers) else 500
        raise RequestError(status, f"No instance got a prediction. instances[0]: {answers[0].error}")
    predictions = [{"error": found.error} if found.error else found.prediction for found in answers]
    return predictions, [{"error": found.error} for found in answers]
