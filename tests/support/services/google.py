"""Google's APIs on loopback. Each service is a set of routes, added from a file of its own.

def get_model(request, name):
    return Model(name=name)  # a message, a dict, text or a Reply; or raise Refusal(404, "...")

api.route("GET", r"/v1/(projects/[^/]+/locations/[^/]+/models/[^/]+)", get_model)
"""

import re
import threading
from dataclasses import dataclass
from urllib.parse import unquote

import pytest

from tests.support.services.loopback import LoopbackServer, Refusal, Reply, Request

__all__ = ["LOCATION", "GoogleApi", "Refusal", "Reply", "Request", "google_api"]

LOCATION = r"projects/[^/]+/locations/[^/]+"


@dataclass
class _Fault:
    method: str
    pattern: str
    status: int
    message: str
    times: float
    applied: bool


class GoogleApi(LoopbackServer):
    def __init__(self):
        super().__init__()
        self.page_size = 2  # so small that every listing has several pages
        self.requests = []
        self._routes = []
        self._faults = []
        self._lock = threading.RLock()

    def route(self, method, pattern, handler):
        """The handler gets the request and the pattern's groups. A later route wins."""
        self._routes.insert(0, (method, re.compile(pattern), handler))

    def fail(self, method, pattern, status, message="An injected fault.", times=float("inf"), applied=False):
        """Answers matching requests with an error; with `applied`, after they have taken effect."""
        self._faults.append(_Fault(method, pattern, status, message, times, applied))

    def mend(self):
        self._faults.clear()

    def page(self, request, key, items):
        """One page of a listing of messages or dicts. As at Google, an empty list is left out."""
        start = int(request.query.get("pageToken", 0))
        end = start + self.page_size
        listing = {
            key: [_plain(item) for item in items[start:end]],
            "nextPageToken": end < len(items) and str(end),
        }
        return {name: value for name, value in listing.items() if value}

    def sent(self, method, pattern):
        return [r for r in self.requests if r.method == method and re.search(pattern, unquote(r.path))]

    def answer(self, request):
        with self._lock:
            self.requests.append(request)
            for fault in self._faults:
                if fault.times and fault.method == request.method and re.search(fault.pattern, request.path):
                    fault.times -= 1
                    if fault.applied:
                        self._dispatch(request)
                    raise Refusal(fault.status, fault.message)
            return self._dispatch(request)

    def _dispatch(self, request):
        for method, pattern, handler in self._routes:
            if method == request.method and (match := pattern.fullmatch(unquote(request.path))):
                result = handler(request, *match.groups())
                if isinstance(result, str):
                    return Reply(200, result.encode(), {"Content-Type": "text/plain; charset=utf-8"})
                return result if isinstance(result, Reply) else Reply.of(_plain(result))
        raise Refusal(501, f"The test server has no route for {request.method} {request.path}.")


def _plain(message):
    if isinstance(message, dict):
        return message
    from google.protobuf.json_format import MessageToDict

    return MessageToDict(type(message).pb(message) if hasattr(type(message), "pb") else message)


@pytest.fixture
def google_api(monkeypatch):
    """The server with no routes yet. Our clients reach it, in child processes too."""
    with GoogleApi() as api:
        monkeypatch.setenv("SHARDLINE_API_ENDPOINT", api.url)
        yield api
