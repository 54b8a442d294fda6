"""Fetching published weights through a passing outage."""

import time
from collections.abc import Callable
from typing import TypeVar

from huggingface_hub import constants

from trainer.errors import InputError

T = TypeVar("T")

PAUSES = (1, 4, 10)  # seconds
PATIENCE = (
    30  # seconds after which no further attempt begins, since the hub's client may itself retry for long
)
LASTING = (401, 404)  # the hub's answers for a model that is private or does not exist


def retried(fetch: Callable[[], T]) -> T:
    begun = time.monotonic()
    for pause in PAUSES:
        try:
            return fetch()
        except Exception as error:  # the hub's client has many error types
            if _is_lasting(error) or time.monotonic() - begun > PATIENCE:
                raise
        time.sleep(pause)
    return fetch()


def _is_lasting(error: Exception) -> bool:
    status = getattr(getattr(error, "response", None), "status_code", None)
    return constants.HF_HUB_OFFLINE or isinstance(error, InputError) or status in LASTING
