"""Vertex Model Registry on the loopback server: versions, aliases, evaluations and slow uploads."""

import json
import re

import pytest

from tests.support.services.google import LOCATION, Refusal

HOST = r"/[\w-]+-aiplatform\.googleapis\.com"  # of a call without a generated client
MODEL = rf"/v1/({LOCATION}/models/[^/@:]+)(?:@([^/:]+))?"
SCHEMA = "gs://google-cloud-aiplatform/schema/modelevaluation/{}_metrics_1.0.0.yaml"
SCHEMA_FIELDS = {
    SCHEMA.format("classification"): {"auPrc", "auRoc", "logLoss", "confidenceMetrics", "confusionMatrix"},
    SCHEMA.format("regression"): {"rootMeanSquaredError", "meanAbsoluteError", "rSquared"},
}
MOST_METADATA_BYTES = 204_800


class ModelRegistry:
    def __init__(self, api):
        from google.cloud import aiplatform_v1

        self.api = api
        self.types = aiplatform_v1
        self.models = {}  # resource name -> its versions, oldest first
        self.evaluations = {}  # "name@version" -> list
        self.upload_error = None  # (gRPC code, message) with which uploads end
        self.on_upload = lambda: None  # called as an upload finishes
        self._operations = {}
        api.route("POST", rf"/v1/({LOCATION})/models:upload", self._upload)
        api.route("GET", MODEL, lambda _, name, version: self.version(name, version))
        api.route("GET", rf"{MODEL}:listVersions", self._list_versions)
        api.route("POST", rf"{MODEL}:mergeVersionAliases", self._merge_aliases)
        api.route("GET", rf"{MODEL}/evaluations", self._list_evaluations)
        api.route("POST", rf"{MODEL}/evaluations:import", self._import_evaluation)
        api.route("GET", rf"{HOST}/v1/({LOCATION}/models/[^/]+/operations/\d+)", self._get_operation)

    @property
    def versions(self):
        """Those of the only model."""
        (versions,) = self.models.values() or [[]]
        return versions

    @property
    def default(self):
        return next(
            (int(model.version_id) for model in self.versions if "default" in model.version_aliases), None
        )

    def make_default(self, number):
        """As a person does in the console."""
        self._move_alias(self.versions, self.versions[number - 1], "default")

    def finish_uploads(self):
        """As time does, when nobody asks about them."""
        for state in self._operations.values():
            state["result"] = state["result"] or self._finish(state["of"], state["model"])

    def version(self, name, wanted):
        for model in self.models.get(name, []):
            if (wanted or "default") in (model.version_id, *model.version_aliases):
                return model
        raise Refusal(404, "The Model does not exist.")

    def _upload(self, request, parent):
        upload = request.parse(self.types.UploadModelRequest)
        model, container = upload.model, upload.model.container_spec
        name = upload.parent_model or f"{parent}/models/{upload.model_id or len(self.models) + 1000}"
        if upload.parent_model:
            self.version(name, None)
        elif name in self.models:
            raise Refusal(409, f"{name} already exists.")
        rules = {
            "model_id": re.fullmatch(r"([a-z_][a-z0-9_-]{0,62})?", upload.model_id),
            "display_name": 0 < len(model.display_name) <= 128,
            "container_spec.image_uri": container.image_uri,
            "container_spec.env": not any(variable.name.startswith("AIP_") for variable in container.env),
            "labels": len(model.labels) <= 64
            and all(re.fullmatch(r"[^\WA-Z\d_][^\sA-Z.:/]{0,62}", key) for key in model.labels)
            and all(re.fullmatch(r"(?:[^\WA-Z]|-){0,63}", value) for value in model.labels.values()),
        }
        for field, kept in rules.items():
            if not kept:
                raise Refusal(400, f"The field {field} is not valid.")
        operation = f"{name}/operations/{len(self._operations) + 1}"
        self._operations[operation] = {"model": model, "of": name, "polls": 0, "result": None}
        return {"name": operation}

    def _get_operation(self, request, name):
        """An upload ends at the second look, and until then its version is in no listing."""
        if name not in self._operations:
            raise Refusal(404, "The operation does not exist.")
        state = self._operations[name]
        state["polls"] += 1
        if state["polls"] < 2:
            return {"name": name, "metadata": {"@type": "type.googleapis.com/NewerThanTheClient", "step": 1}}
        state["result"] = state["result"] or self._finish(state["of"], state["model"])
        return {"name": name, "done": True, "newerThanTheClient": 1, **state["result"]}

    def _finish(self, name, model):
        if self.upload_error:
            return {"error": dict(zip(("code", "message"), self.upload_error, strict=True))}
        versions = self.models.setdefault(name, [])
        aliases = [*model.version_aliases, *([] if versions else ["default"])]
        versions.append(model)
        model.name, model.version_id = name, str(len(versions))
        for alias in aliases:
            self._move_alias(versions, model, alias)
        self.on_upload()
        kind = "type.googleapis.com/google.cloud.aiplatform.v1.UploadModelResponse"
        return {"response": {"@type": kind, "model": name, "modelVersionId": model.version_id}}

    def _list_versions(self, request, name, version):
        self.version(name, version)
        return self.api.page(request, "models", self.models[name][::-1])

    def _merge_aliases(self, request, name, version):
        if not version:
            raise Refusal(400, "The name must include a version.")
        model = self.version(name, version)
        for alias in request.parse(self.types.MergeVersionAliasesRequest).version_aliases:
            self._move_alias(self.models[name], model, alias)
        return model

    def _move_alias(self, versions, model, alias):
        if not re.fullmatch(r"[a-z][a-z0-9-]{0,126}[a-z0-9]", alias):
            raise Refusal(400, f"{alias} is not a valid alias.")
        for other in versions:
            other.version_aliases = [name for name in other.version_aliases if name != alias]
        model.version_aliases.append(alias)

    def _evaluations_of(self, name, version):
        return self.evaluations.setdefault(f"{name}@{self.version(name, version).version_id}", [])

    def _list_evaluations(self, request, name, version):
        return self.api.page(request, "modelEvaluations", self._evaluations_of(name, version))

    def _import_evaluation(self, request, name, version):
        request.parse(self.types.ImportModelEvaluationRequest)
        evaluation = json.loads(request.body)["modelEvaluation"]
        metrics = evaluation["metrics"]
        matrix = metrics.get("confusionMatrix", {"annotationSpecs": [], "rows": []})
        size = len(matrix["annotationSpecs"])
        if not set(metrics) <= SCHEMA_FIELDS.get(evaluation["metricsSchemaUri"], set()):
            raise Refusal(400, "The metrics do not match the schema.")
        if [len(row) if isinstance(row, list) else None for row in matrix["rows"]] != [size] * size:
            raise Refusal(400, "The confusion matrix needs one plain list for each annotation spec.")
        if len(json.dumps(metrics)) > MOST_METADATA_BYTES:
            raise Refusal(400, "The evaluation is too large.")
        self._evaluations_of(name, version).append(evaluation)
        return evaluation


@pytest.fixture
def model_registry(google_api):
    return ModelRegistry(google_api)
