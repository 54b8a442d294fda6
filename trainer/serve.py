"""The prediction server, which follows Vertex's container contract. Run it with `python -m trainer.serve`.

The port must open before the model loads, or Vertex would restart the container, so nothing here imports torch.
"""

import argparse
import asyncio
import contextlib
import json
import os
import socket
import sys
import threading
from collections.abc import Awaitable, Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import uvicorn
from fastapi import FastAPI, Request, Response
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect
from uvicorn.protocols.http.h11_impl import H11Protocol

from trainer.errors import InputError, PermanentError
from trainer.host import machine, progress
from trainer.server import own_instances
from trainer.server.instances import answer
from trainer.server.monitor import Monitor
from trainer.server.options import RequestError
from trainer.server.uploads import parse_upload

MAX_BODY_BYTES = 32 << 20  # Vertex passes on 10 MB online; a batch job's requests are larger
MAX_HELD_BYTES = 4 * MAX_BODY_BYTES  # of all requests together
MAX_REQUESTS = 64  # being received, waiting or being answered
MAX_DISCARDED_BYTES = 8 * MAX_BODY_BYTES
RECEIVE_SECONDS = 30
HEADER_SECONDS = 10
BATCHED_REQUESTS = 8  # at least so many can wait for the network together
METRICS_ROUTE = "/metrics"

Answered = tuple[list[Any], list[dict[str, Any]]]  # the predictions, and what the monitor counts of each
Answering = Callable[[Request, bytearray], Awaitable[Answered]]


class Connection(H11Protocol):
    """A connection that closes when a request's headers are late. uvicorn would wait until descriptors ran out."""

    _deadline: asyncio.TimerHandle

    def connection_made(self, transport: Any) -> None:
        super().connection_made(transport)
        self._await_headers()

    def on_response_complete(self) -> None:
        self._deadline.cancel()
        self._await_headers()
        super().on_response_complete()

    def connection_lost(self, exc: Exception | None) -> None:
        self._deadline.cancel()
        super().connection_lost(exc)

    def _await_headers(self) -> None:
        self._deadline = self.loop.call_later(HEADER_SECONDS, self._close_if_no_request, self.cycle)

    def _close_if_no_request(self, previous: object) -> None:
        if self.cycle is previous:  # each request's headers begin a new cycle
            self.transport.close()


class Service:
    """Handles the server's routes. Its counters are touched only from the event loop, so they need no lock."""

    def __init__(self) -> None:
        self.predictor: Any = None  # set last, since it makes the server ready
        self._answer: Answering = self._answer_images
        self.health_route = os.environ.get("AIP_HEALTH_ROUTE") or "/health"
        self.predict_route = os.environ.get("AIP_PREDICT_ROUTE") or "/predict"
        self._requests = 0
        self._held_bytes = 0
        self._threads = ThreadPoolExecutor(machine.cpu_count() + BATCHED_REQUESTS)
        self._monitor = Monitor(
            {self.predict_route: "predict", self.health_route: "health", METRICS_ROUTE: "metrics"}
        )

    def load(self, model: str) -> None:
        from trainer.own_model import is_own
        from trainer.workspace.model_folder import ModelFolder

        if is_own(ModelFolder.open(model)):
            from trainer.prediction.own_predictor import OwnPredictor

            self._answer = self._answer_own
            self.predictor = OwnPredictor(model)
        else:
            from trainer.prediction.predictor import Predictor

            self.predictor = Predictor(model)

    def app(self) -> FastAPI:
        app = FastAPI(openapi_url=None)
        app.add_route(self.health_route, self._health, methods=["GET"])
        app.add_route(self.predict_route, self._predict, methods=["POST"])
        app.add_route(METRICS_ROUTE, self._monitor.metrics, methods=["GET"])
        app.add_middleware(self._monitor.middleware)
        app.add_exception_handler(HTTPException, self._wrong_route)
        return app

    async def _health(self, request: Request) -> Response:
        return _reply(200, {"status": "ready"}) if self.predictor else _reply(503, {"status": "loading"})

    async def _wrong_route(self, request: Request, error: Any) -> Response:
        routes = f"Use POST {self.predict_route} or GET {self.health_route}."
        return _reply(error.status_code, {"error": f"{error.detail}. {routes}"})

    async def _predict(self, request: Request) -> Response:
        body = bytearray()
        self._requests += 1
        try:
            await asyncio.wait_for(self._receive(request, body), RECEIVE_SECONDS)
            if self.predictor is None:
                raise RequestError(503, "The model is still loading. Try again in a moment.")
            predictions, counted = await self._answer(request, body)
            self._monitor.count(request, counted)
            return _reply(200, {"predictions": predictions})
        except RequestError as refusal:
            return _reply(refusal.status, {"error": str(refusal)})
        except (asyncio.TimeoutError, ClientDisconnect):
            return _reply(408, {"error": f"The body did not arrive within {RECEIVE_SECONDS} seconds."})
        finally:
            self._requests -= 1
            self._held_bytes -= len(body)
            body.clear()  # an exception's traceback would keep it until the next garbage collection

    async def _answer_own(self, request: Request, body: bytearray) -> Answered:
        loop = asyncio.get_running_loop()
        return await loop.run_in_executor(self._threads, own_instances.answer, self.predictor, body)

    async def _answer_images(self, request: Request, body: bytearray) -> Answered:
        hang_up = asyncio.ensure_future(request.receive())  # after the body, the only message is a disconnect
        try:
            loop, parsed = asyncio.get_running_loop(), await parse_upload(request, body) or body
            found = await loop.run_in_executor(self._threads, answer, self.predictor, parsed, hang_up.done)
            return found["predictions"], found["predictions"]
        finally:
            hang_up.cancel()

    async def _receive(self, request: Request, body: bytearray) -> None:
        """Reads the request into `body`.

        A refused one is read and dropped, as many clients read no reply before that.
        """
        declared = int(request.headers.get("content-length", 0))
        busy = self._requests > MAX_REQUESTS
        size = 0
        if declared <= (MAX_BODY_BYTES if "expect" in request.headers else MAX_DISCARDED_BYTES):
            async for chunk in request.stream():
                size += len(chunk)
                busy = busy or self._held_bytes + len(chunk) > MAX_HELD_BYTES
                if not busy and max(size, declared) <= MAX_BODY_BYTES:
                    body += chunk
                    self._held_bytes += len(chunk)
                elif size > MAX_DISCARDED_BYTES:
                    break
        if max(size, declared) > MAX_BODY_BYTES:
            raise RequestError(
                413, f"The request is over {MAX_BODY_BYTES >> 20} MiB. Send fewer or smaller images."
            )
        if busy:
            raise RequestError(
                429, "The server has all the requests that it can hold. Try again in a moment."
            )


def http_server(service: Service) -> uvicorn.Server:
    config = uvicorn.Config(
        service.app(),
        http=Connection,
        ws="none",
        log_level="warning",
        lifespan="off",
        timeout_graceful_shutdown=25,
    )
    return uvicorn.Server(config)


def run_server(model: str, host: str = "127.0.0.1", port: int | None = None) -> None:
    """Serves until it is told to stop. Raises what kept the model from loading."""
    listener = _listen(host, _port_from_environment() if port is None else port)
    address = f"http://{f'[{host}]' if ':' in host else host}:{listener.getsockname()[1]}"
    service = Service()
    server = http_server(service)
    faults: list[Exception] = []

    def load() -> None:
        try:
            service.load(model)
            progress.say(f"Ready: POST {address}{service.predict_route}")
        except Exception as error:
            faults.append(error)
            server.should_exit = True

    progress.say(f"Listening on {address}, and loading {model}")
    threading.Thread(target=load, daemon=True).start()
    with listener, contextlib.suppress(KeyboardInterrupt):
        server.run([listener])
    if faults:
        raise faults[0]


def _port_from_environment() -> int:
    text = os.environ.get("AIP_HTTP_PORT") or "8080"
    if not text.isdecimal():
        raise InputError(f"AIP_HTTP_PORT is {text!r}. Set it to a port number, or unset it.")
    return int(text)


def _listen(host: str, port: int) -> socket.socket:
    try:
        family = socket.AF_INET6 if ":" in host else socket.AF_INET
        listener = socket.create_server((host, port), family=family, backlog=1024)
    except (OSError, OverflowError) as error:
        raise InputError(
            f"Cannot listen on {host}:{port}: {error}. Choose another --host or --port."
        ) from None
    # Connections inherit this option. Without it, a reply's body waits 40 ms for its headers to be acknowledged.
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return listener


def _reply(status: int, content: dict[str, Any]) -> Response:
    headers = {"Retry-After": "1"} if status in (429, 503) else None
    return Response(json.dumps(content), status, headers, media_type="application/json")


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m trainer.serve", description="Serves a model folder.")
    parser.add_argument("model", nargs="?", help="by default $AIP_STORAGE_URI")
    parser.add_argument("--trust-code", action="store_true", help="run the model's own code, whoever made it")
    parser.add_argument("--host", default="127.0.0.1", help="0.0.0.0 in a container")
    parser.add_argument("--port", type=int, help="by default $AIP_HTTP_PORT, or 8080")
    arguments = parser.parse_args()
    progress.hide_pillow_warnings()
    try:
        model = arguments.model or os.environ.get("AIP_STORAGE_URI")
        if not model:
            raise InputError("There is no model to serve. Name its folder, or set AIP_STORAGE_URI.")
        # Vertex sets the variable to its copy of a registered version, so the registry vouches for that one.
        if arguments.model and not arguments.trust_code:
            from trainer.prediction.model_code import has_own_code, refuse_foreign_code

            if has_own_code(model):
                refuse_foreign_code(model, may_use_export=True)
        run_server(model, arguments.host, arguments.port)
    except PermanentError as error:
        print(f"Error: {error}", file=sys.stderr)
        sys.exit(error.exit_status)


if __name__ == "__main__":
    main()
