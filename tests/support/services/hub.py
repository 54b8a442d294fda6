"""Hugging Face's hub on loopback, for its real client."""

import hashlib
import re
import time
from pathlib import Path
from types import SimpleNamespace

import pytest

from components.jobs.search_budget import SMALL
from tests.support.services.loopback import LoopbackServer, Reply, _Handler


class Hub(LoopbackServer):
    def __init__(self):
        super().__init__()
        self._server.RequestHandlerClass = _WithHead
        self.files = {}  # by (repository, name)
        self.refusals = []  # the statuses of the next replies
        self.requests = 0

    def publish(self, repository, folder):
        self.files |= {(repository, file.name): file.read_bytes() for file in Path(folder).iterdir()}

    def answer(self, request):
        self.requests += 1
        if self.refusals:
            return Reply(self.refusals.pop(0))
        named = re.fullmatch(r"/(.+)/resolve/[^/]+/(.+)", request.path)
        if not named or named.groups() not in self.files:
            known = named and any(repository == named[1] for repository, _ in self.files)
            return Reply(404, headers={"X-Error-Code": "EntryNotFound" if known else "RepoNotFound"})
        data = self.files[named.groups()]
        return Reply(200, data, {"ETag": f'"{hashlib.sha256(data).hexdigest()}"', "X-Repo-Commit": "0" * 40})


class _WithHead(_Handler):
    def do_HEAD(self):
        reply = self.server.answer(SimpleNamespace(path=self.path))
        self.send_response(reply.status)
        for name, value in (reply.headers | {"Content-Length": len(reply.body)}).items():
            self.send_header(name, value)
        self.end_headers()


@pytest.fixture
def hub(monkeypatch, tmp_path):
    """It has the default backbone, the search's small network and ResNet-18, with random weights."""
    from huggingface_hub import constants
    from huggingface_hub.utils import _http

    from tests.support.backbones import tiny_backbone
    from trainer.networks import hub as retrying

    with Hub() as server:
        template = server.url + "/{repo_id}/resolve/{revision}/{filename}"
        chosen = {"ENDPOINT": server.url, "HUGGINGFACE_CO_URL_TEMPLATE": template, "HF_HUB_OFFLINE": False}
        for name, value in (chosen | {"HF_HUB_CACHE": str(tmp_path / "hub-cache")}).items():
            monkeypatch.setattr(constants, name, value)
        monkeypatch.setattr(_http, "time", SimpleNamespace(**vars(time) | {"sleep": lambda seconds: None}))
        monkeypatch.setattr(retrying, "PAUSES", (0, 0, 0))
        server.publish("facebook/dinov2-small", tiny_backbone(tmp_path / "hub-backbone"))
        server.publish(
            "timm/resnet18.a1_in1k", tiny_backbone(tmp_path / "hub-resnet", architecture="resnet18")
        )
        server.publish(f"timm/{SMALL}", tiny_backbone(tmp_path / "hub-small", architecture=SMALL))
        yield server
