"""Parses requests that hold image files as they are, in a raw body or a multipart form."""

import contextlib
from collections.abc import AsyncGenerator, Mapping
from typing import Any

from starlette.datastructures import UploadFile
from starlette.formparsers import MultiPartException, MultiPartParser
from starlette.requests import Request

from trainer.server.instances import MAX_INSTANCES, ParsedRequest
from trainer.server.options import Options, RequestError


class _FormParser(MultiPartParser):
    """Notes the closing boundary. Without it, Starlette drops the last part and reports nothing."""

    is_whole = False

    def on_end(self) -> None:
        self.is_whole = True


async def parse_upload(request: Request, body: bytearray) -> ParsedRequest | None:
    """Returns the images and options of an upload, or None if the request is JSON."""
    kind = request.headers.get("content-type", "").lower()
    if kind.startswith("multipart/form-data"):
        return await _form(request, body)
    # curl labels any body as a form, so the bytes count too: every image has a zero byte, and UTF-8 JSON has none.
    is_image = kind.startswith("image/") or (b"\0" in body[:4096] and b"{" not in body[:8])
    return ParsedRequest([bytes(body)], [{}], _options(request.query_params)) if is_image else None


async def _form(request: Request, body: bytearray) -> ParsedRequest:
    async def whole() -> AsyncGenerator[bytes, None]:
        yield bytes(body)

    parser = _FormParser(request.headers, whole(), max_files=MAX_INSTANCES)
    try:
        form = await parser.parse()
    except (MultiPartException, ValueError) as error:
        raise RequestError(400, f"The form cannot be read: {str(error).rstrip('.')}.") from None
    try:
        if not parser.is_whole:
            raise RequestError(400, "The form is cut off before its closing boundary. Send all of it again.")
        files = [part for _, part in form.multi_items() if isinstance(part, UploadFile)]
        if not files:
            raise RequestError(400, "The form holds no file. With curl, send one as -F image=@photo.jpg.")
        options = _options({**request.query_params, **form})
        return ParsedRequest(
            [await file.read() for file in files], [{"key": file.filename} for file in files], options
        )
    finally:
        await form.close()


def _options(texts: Mapping[str, Any]) -> Options:
    parameters = dict(texts)
    for name, text in texts.items():
        with contextlib.suppress(TypeError, ValueError):  # Options.parse refuses it by name
            parameters[name] = float(text)
    return Options.parse(parameters)
