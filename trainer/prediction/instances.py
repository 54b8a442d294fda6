"""The JSON of a prediction request, as Vertex sends it online and in batch jobs, and its answer."""

import base64
import json
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from trainer.prediction.predictor import Predictor

MAX_INSTANCES = 1024
MAX_TOP_K = 100
MAX_REQUEST_PIXELS = 400_000_000  # a few kilobytes can hold seconds of decoding
# Parsed JSON can be twenty times its size. Base64 has no commas, so they count the other values.
MAX_COMMAS = 64 * MAX_INSTANCES
IMAGE_FIELDS = ("b64", "data", "content", "image", "image_bytes")
EXAMPLE = '{"instances": [{"b64": "<an image file in base64>"}]}'


class Refusal(Exception):
    def __init__(self, status: int, message: str) -> None:
        super().__init__(message)
        self.status = status


def answer(
    predictor: "Predictor", body: bytes | bytearray, abandoned: Callable[[], bool] = lambda: False
) -> dict[str, Any]:
    """A bad instance gets an error in its place, so that it does not fail a batch job's other images."""
    from trainer.prediction.predictor import (
        NO_MEMORY,  # loaded by now, with the model
        NOT_A_NUMBER,
    )

    def stop_if_abandoned() -> None:
        if abandoned():
            raise Refusal(408, "The client has gone.")

    stop_if_abandoned()
    instances, top_k = _parse(body)
    predictions: list[dict[str, Any]] = [_key(instance) for instance in instances]
    files = {}
    for place, instance in enumerate(instances):
        try:
            files[place] = _image_bytes(instance)
        except ValueError as error:
            predictions[place]["error"] = str(error)
    _refuse_many_pixels(list(files.values()))
    places, readable = list(files), 0
    for start in range(0, len(places), predictor.batch_size):
        squares = {}
        for place in places[start : start + predictor.batch_size]:
            stop_if_abandoned()
            try:
                squares[place] = predictor.square(files.pop(place))
            except ValueError as error:
                predictions[place]["error"] = str(error)
            except MemoryError:
                predictions[place]["error"] = NO_MEMORY
        stop_if_abandoned()
        readable += len(squares)
        for place, ranking in zip(squares, predictor.rank(list(squares.values()), top_k or 1), strict=True):
            top = [{"label": label, "score": score} for label, score in ranking]
            predictions[place] |= top[0] if top else {"error": NOT_A_NUMBER}
            if top and top_k:
                predictions[place]["top"] = top
    if not readable:
        raise Refusal(400, f"No instance is a readable image. instances[0]: {predictions[0]['error']}.")
    return {"predictions": predictions}


def _parse(body: bytes | bytearray) -> tuple[list[Any], int | None]:
    if body.count(b",") > MAX_COMMAS:
        raise Refusal(413, f"The request holds too many values. Send files, not arrays of pixels: {EXAMPLE}")
    try:
        request = json.loads(body)
    except (ValueError, RecursionError) as error:
        raise Refusal(400, f"The body is not valid JSON ({error}). Send {EXAMPLE}") from None
    instances = request.get("instances") if isinstance(request, dict) else None
    if not isinstance(instances, list) or not instances:
        raise Refusal(400, f'The body needs a list of one or more "instances". Send {EXAMPLE}')
    if len(instances) > MAX_INSTANCES:
        raise Refusal(413, f"There are {len(instances):,} instances. Send at most {MAX_INSTANCES:,} at once.")
    parameters = request.get("parameters") or {}
    if not isinstance(parameters, dict):
        raise Refusal(400, '"parameters" must be an object, such as {"top_k": 3}.')
    top_k = parameters.get("top_k")
    # Vertex passes every number on as a double, so 3 may arrive as 3.0.
    if top_k is not None and (isinstance(top_k, bool) or top_k not in range(1, MAX_TOP_K + 1)):
        raise Refusal(400, f"top_k must be a whole number from 1 to {MAX_TOP_K}.")
    return instances, top_k and int(top_k)


def _refuse_many_pixels(files: list[bytes]) -> None:
    from trainer.data.images import pixels_to_decode

    pixels = 0
    for count, file in enumerate(files):
        pixels += pixels_to_decode(file)
        if pixels > MAX_REQUEST_PIXELS:
            raise Refusal(
                413,
                f"The images hold over {MAX_REQUEST_PIXELS:,} pixels together. "
                f"Send smaller ones, or fewer: the first {count:,} fit.",
            )


def _key(instance: Any) -> dict[str, Any]:
    key = instance.get("key") if isinstance(instance, dict) else None
    whole = isinstance(key, float) and key.is_integer()
    return {"key": key} if whole or isinstance(key, str | int) else {}


def _image_bytes(instance: Any) -> bytes:
    for _ in range(2):  # {"data": {"b64": ...}} is the deepest form
        if isinstance(instance, dict):
            instance = next((instance[name] for name in IMAGE_FIELDS if name in instance), None)
    if not isinstance(instance, str):
        raise ValueError('no image found; write an instance as {"b64": "<an image file in base64>"}')
    if "://" in instance[:12]:
        raise ValueError("an address, which the server does not fetch; send the file's bytes in base64")
    text = instance.partition(",")[2] if instance.startswith("data:") else instance
    text = "".join(text.split()).rstrip("=")  # `base64` wraps its lines, and some encoders do not pad
    try:
        return base64.b64decode(text + "=" * (-len(text) % 4), altchars=b"-_", validate=True)
    except ValueError:
        raise ValueError("not valid base64") from None
