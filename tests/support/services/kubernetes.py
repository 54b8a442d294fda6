"""Just enough of Kubernetes' API for the train step's decisions. `make check-kubernetes` uses the real one."""

import json
import re
from datetime import datetime, timedelta, timezone

import pytest
from kubernetes import client

from components.platforms.kubeflow import job_spec, training
from components.platforms.kubeflow.api import Kubernetes
from tests.support.services.loopback import LoopbackServer, Refusal, Reply

STEP = {
    "metadata": {
        "name": "step",
        "ownerReferences": [
            {
                "apiVersion": "argoproj.io/v1alpha1",
                "kind": "Workflow",
                "name": "w",
                "uid": "1",
                "controller": True,
            }
        ],
    },
    "spec": {
        "serviceAccountName": "default-editor",
        "imagePullSecrets": [{"name": "pull"}],
        "containers": [{"name": "wait"}, {"name": "main", "securityContext": {"runAsUser": 1000}}],
    },
}


@pytest.fixture
def kubernetes(monkeypatch):
    monkeypatch.setattr(training, "POLL_SECONDS", 0.01)
    with KubernetesServer() as server:
        monkeypatch.setattr(
            Kubernetes, "from_inside", lambda: Kubernetes(client.Configuration(server.url), "step", "team")
        )
        yield server


class KubernetesServer(LoopbackServer):
    def __init__(self):
        super().__init__()
        self.step, self.jobs, self.services = json.loads(json.dumps(STEP)), {}, {}
        self.created, self.pods, self.logs = [], {}, {}
        self.script = []  # one function is called after each look at the pods
        self.refusals = {}  # a message for each kind that may not be created
        self.lost_replies = self.outage = 0  # in requests

    @property
    def job(self):
        return self.created[-1]

    def pod(self, name, phase, log="", **status):
        """The name begins with the replica's position."""
        state = {key: status.pop(key) for key in ("waiting", "terminated") if key in status}
        container = {
            "name": "trainer",
            "image": "i",
            "imageID": "",
            "ready": False,
            "restartCount": 0,
            "state": state,
        }
        self.pods[name] = {
            "metadata": {
                "name": name,
                "annotations": {job_spec.INDEX: name[0]},
                "creationTimestamp": "2026-01-01T00:00:00Z",
            },
            "spec": self.job["spec"]["template"]["spec"],
            "status": {"phase": phase, "containerStatuses": [container]} | status,
        }
        lines = self.logs.setdefault(name, [])
        lines += [
            f"2026-01-01T00:00:00.{len(lines) + n:09}Z {line}\n" for n, line in enumerate(log.splitlines())
        ]

    def fail(self, reason, seconds_old=0):
        self.started(seconds_old)
        self.job["status"]["conditions"] = [
            {"type": "Failed", "status": "True", "reason": reason, "message": reason}
        ]

    def started(self, seconds_ago):
        self.job["status"]["startTime"] = (
            datetime.now(timezone.utc) - timedelta(seconds=seconds_ago)
        ).isoformat()

    def answer(self, request):
        if self.outage:
            self.outage -= 1
            return Reply(503)
        kind, name, log = re.fullmatch(r".*/namespaces/team/(\w+)(?:/([^/]+))?(/log)?", request.path).groups()
        try:
            if log:
                return Reply(body="".join(self.logs[name]).encode())
            found = (
                self._create(kind, request) if request.method == "POST" else self._find(kind, name, request)
            )
        except Refusal as refusal:
            return Reply.of({"kind": "Status", "message": str(refusal)}, refusal.status)
        if request.method == "POST" and self.lost_replies:
            self.lost_replies -= 1
            return Reply(503)
        return Reply.of(found)

    def _create(self, kind, request):
        body = json.loads(request.body)
        model = {"jobs": "V1Job", "services": "V1Service", "pods": "V1Pod"}[kind]
        api = client.ApiClient()
        if (
            api.sanitize_for_serialization(api.deserialize(type("Body", (), {"data": request.body}), model))
            != body
        ):
            raise Refusal(400, "unknown field")
        if kind in self.refusals:
            raise Refusal(403, self.refusals[kind])
        if "dryRun" not in request.query:
            if body["metadata"]["name"] in getattr(self, kind):
                raise Refusal(409, "already exists")
            body["metadata"]["uid"], body["status"] = f"uid-{len(self.created)}", {}
            getattr(self, kind)[body["metadata"]["name"]] = body
            self.created += [body] * (kind == "jobs")
        return body

    def _find(self, kind, name, request):
        if kind == "pods" and name:
            return self.step
        if name is None:
            listed = {"items": json.loads(json.dumps(list(getattr(self, kind).values())))}
            if kind == "pods" and self.script:
                self.script.pop(0)()
            return listed
        if name not in self.jobs:
            raise Refusal(404, "not found")
        if request.method == "PATCH":
            self.jobs[name]["spec"] |= json.loads(request.body)["spec"]
        if request.method == "DELETE":
            if request.query.get("propagationPolicy"):  # otherwise what the job owns is orphaned
                self.services.pop(name, None)
                self.pods.clear()
            del self.jobs[name]
            return {}
        return self.jobs[name]
