"""Parses and answers a prediction request in JSON, as Vertex sends it online and in batch jobs."""

import base64
import json
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, NamedTuple

from trainer.server.options import Options, RequestError

if TYPE_CHECKING:
    from trainer.prediction.predictor import Predictor

MAX_INSTANCES = 1024
MAX_REQUEST_PIXELS = 400_000_000  # a few kilobytes can hold seconds of decoding
# Parsed JSON can be twenty times its size. Base64 has no commas, so they count the other values.
MAX_COMMAS = 64 * MAX_INSTANCES
IMAGE_FIELDS = ("b64", "data", "content", "image", "image_bytes")
EXAMPLE = '{"instances": [{"b64": "<an image file in base64>"}]}'


class ParsedRequest(NamedTuple):
    files: list[bytes | str]  # for each instance: its image, or why it has none
    keys: list[dict[str, Any]]
    options: Options


def answer(
    predictor: "Predictor",
    body: bytes | bytearray | ParsedRequest,
    abandoned: Callable[[], bool] = lambda: False,
) -> dict[str, Any]:
    """Predicts each instance. A bad one gets an error in its place, so that it does not fail the other images."""
    from trainer.prediction.predictor import NO_MEMORY, NOT_A_NUMBER  # loaded by now, with the model

    def stop_if_abandoned() -> None:
        if abandoned():
            raise RequestError(408, "The client has gone.")

    stop_if_abandoned()
    given, predictions, options = body if isinstance(body, ParsedRequest) else _parse(body)
    files = {}
    for place, file in enumerate(given):
        if isinstance(file, str):
            predictions[place]["error"] = file
        else:
            files[place] = file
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
        for place, found in zip(
            squares, predictor.answers(list(squares.values()), options.top or 1), strict=True
        ):
            predictions[place] |= (
                options.prediction(found, predictor.ids) if found else {"error": NOT_A_NUMBER}
            )
    if not readable:
        raise RequestError(400, f"No instance is a readable image. instances[0]: {predictions[0]['error']}.")
    return {"predictions": predictions}


def request_in(body: bytes | bytearray, example: str) -> dict[str, Any]:
    """The request, which has a list of "instances"."""
    try:
        request = json.loads(body)
    except (ValueError, RecursionError) as error:
        raise RequestError(400, f"The body is not valid JSON ({error}). Send {example}") from None
    instances = request.get("instances") if isinstance(request, dict) else None
    if not isinstance(instances, list) or not instances:
        raise RequestError(400, f'The body needs a list of one or more "instances". Send {example}')
    if len(instances) > MAX_INSTANCES:
        raise RequestError(
            413, f"There are {len(instances):,} instances. Send at most {MAX_INSTANCES:,} at once."
        )
    return request


def _parse(body: bytes | bytearray) -> ParsedRequest:
    if body.count(b",") > MAX_COMMAS:
        raise RequestError(
            413, f"The request holds too many values. Send files, not arrays of pixels: {EXAMPLE}"
        )
    request = request_in(body, EXAMPLE)
    instances = request["instances"]
    parameters = request.get("parameters") or {}
    if not isinstance(parameters, dict):
        raise RequestError(400, '"parameters" must be an object, such as {"top_k": 3}.')
    return ParsedRequest(
        list(map(_image_bytes, instances)), list(map(_key, instances)), Options.parse(parameters)
    )


def _refuse_many_pixels(files: list[bytes]) -> None:
    from trainer.data.images import pixels_to_decode

    pixels = 0
    for count, file in enumerate(files):
        pixels += pixels_to_decode(file)
        if pixels > MAX_REQUEST_PIXELS:
            raise RequestError(
                413,
                f"The images hold over {MAX_REQUEST_PIXELS:,} pixels together. "
                f"Send smaller ones, or fewer: the first {count:,} fit.",
            )


def _key(instance: Any) -> dict[str, Any]:
    key = instance.get("key") if isinstance(instance, dict) else None
    whole = isinstance(key, float) and key.is_integer()
    return {"key": key} if whole or isinstance(key, str | int) else {}


def _image_bytes(instance: Any) -> bytes | str:
    """Returns an instance's image file as bytes, or a string that says why it has none."""
    for _ in range(2):  # {"data": {"b64": ...}} is the deepest form
        if isinstance(instance, dict):
            instance = next((instance[name] for name in IMAGE_FIELDS if name in instance), None)
    if not isinstance(instance, str):
        return 'no image found; write an instance as {"b64": "<an image file in base64>"}'
    if "://" in instance[:12]:
        return "an address, which the server does not fetch; send the file's bytes in base64"
    text = instance.partition(",")[2] if instance.startswith("data:") else instance
    text = "".join(text.split()).rstrip("=")  # `base64` wraps its lines, and some encoders do not pad
    try:
        return base64.b64decode(text + "=" * (-len(text) % 4), altchars=b"-_", validate=True)
    except ValueError:
        return "not valid base64"
