"""Vertex Model Registry: one model, whose id is `model_name`, with a version for each promoted run."""

import contextlib
import re
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from google.api_core import exceptions
from google.auth.exceptions import GoogleAuthError
from google.cloud import aiplatform_v1 as api

from components.platforms.vertex import clients, operations
from components.platforms.vertex.job_spec import label_value
from components.records.registry import Lineage, Registry, Version
from components.template_config import UNPUBLISHED_IMAGE, TemplateConfig
from trainer import storage
from trainer.errors import InputError
from trainer.export.onnx_folder import has_export
from trainer.host import polling, progress
from trainer.settings import digest
from trainer.storage.documents import Document
from trainer.tasks.metrics import Metrics, small_confusion
from trainer.tasks.multi_label.scores import MultiLabelMetrics
from trainer.tasks.own_scores import OwnMetrics
from trainer.tasks.regression.scores import NumberMetrics
from trainer.workspace import Workspace

DEFAULT_ALIAS = "default"
EVALUATION_NAME = "Shardline test split"
METRICS_SCHEMA = "gs://google-cloud-aiplatform/schema/modelevaluation/classification_metrics_1.0.0.yaml"
REGRESSION_SCHEMA = METRICS_SCHEMA.replace("classification", "regression")
CLASSES_IN_EVALUATION = 50
UPLOAD_SECONDS = 2 * 3600
LOST_REPLY_SECONDS = 15 * 60  # for the version of an upload whose operation is not known
EVALUATION_SECONDS = 60
# A version's description ends with the location of its lineage, which is too large for labels.
_LINEAGE = re.compile(r"Lineage: (.+\.json)")


class Upload(Document):
    """A record that is saved before an upload is sent, so that a retry waits for it and does not send another."""

    FORMAT = "shardline.upload"

    operation: str = ""  # blank until the reply has come
    sent: float = 0  # seconds since 1970


class VertexRegistry(Registry):
    def __init__(self, workspace: Workspace, project: str, region: str) -> None:
        super().__init__(workspace)
        self._model_id = storage.name(workspace.location)
        self._parent = f"projects/{project}/locations/{region}"
        self._name = f"{self._parent}/models/{self._model_id}"
        self._client = clients.client(api.ModelServiceClient, region)

    def versions(self) -> list[Version]:
        models: list[api.Model] = []
        with self._translated(), contextlib.suppress(exceptions.NotFound):
            models = list(self._client.list_model_versions(name=self._name, **clients.PATIENT))
        with ThreadPoolExecutor(16) as pool:
            return sorted(pool.map(_as_version, models), key=lambda version: version.version)

    def champion(self) -> Version | None:
        with self._translated():
            try:
                model = self._client.get_model(name=f"{self._name}@{DEFAULT_ALIAS}", **clients.PATIENT)
            except exceptions.NotFound:
                return None
        return _as_version(model)

    def add(self, lineage: Lineage, metrics: Metrics, template_config: TemplateConfig) -> Version:
        with self._translated():
            version = self.holding(lineage) or self._upload(lineage, template_config, metrics)
        if not isinstance(metrics, OwnMetrics):  # Vertex has no schema for those
            self._import_evaluation(f"{self._name}@{version.version}", metrics)
        return version

    def set_default(self, version: int) -> None:
        with self._translated():
            self._client.merge_version_aliases(
                name=f"{self._name}@{version}", version_aliases=[DEFAULT_ALIAS], **clients.PATIENT
            )

    def _upload(self, lineage: Lineage, template_config: TemplateConfig, metrics: Metrics) -> Version:
        stem = storage.join(
            self.workspace.location, "registry", digest(lineage.model, lineage.weights_sha256)
        )
        lineage_file, upload_file = f"{stem}.json", f"{stem}.upload.json"
        if (earlier := Upload.find(upload_file)) and (version := self._outcome(earlier, lineage)):
            return version
        lineage.save(lineage_file)
        request = api.UploadModelRequest(
            parent=self._parent, model=self._model(lineage, lineage_file, template_config, metrics)
        )
        if self.champion():
            request.parent_model = self._name
        else:
            request.model_id = self._model_id
        progress.say(f"Uploading the model to {self._name}")
        Upload(sent=time.time()).save(upload_file)
        try:
            # Not repeated here: a reply may be lost after the request took effect.
            operation = self._client.upload_model(request, timeout=120).operation.name
        except exceptions.ClientError:
            storage.delete(upload_file)  # refused, so there is nothing to wait for
            raise
        Upload(operation=operation).save(upload_file)
        finished = operations.wait(operation, UPLOAD_SECONDS)
        operations.raise_for_error(finished)
        number = int(finished["response"]["modelVersionId"])
        return Version(version=number, default=not request.parent_model, model=lineage.model, lineage=lineage)

    def _outcome(self, earlier: Upload, lineage: Lineage) -> Version | None:
        """The version that an earlier attempt's upload makes, if it makes one."""
        if earlier.operation:
            with contextlib.suppress(exceptions.NotFound):  # operations are forgotten after a while
                operations.wait(earlier.operation, UPLOAD_SECONDS)
            return self.holding(lineage)
        progress.say("An earlier upload got no reply. Looking for its version before sending another.")
        for _ in polling.polls(earlier.sent + LOST_REPLY_SECONDS - time.time()):
            if version := self.holding(lineage):
                return version
        return None

    def _model(
        self, lineage: Lineage, lineage_file: str, template_config: TemplateConfig, metrics: Metrics
    ) -> api.Model:
        own_labels = {
            "shardline-model": self._model_id,
            "shardline-run": lineage.run_id,
            "shardline-dataset": lineage.dataset_fingerprint,
            "shardline-code": lineage.code_version,
        }
        loop, figure = lineage.settings.get("entry_point", "none"), metrics.headline
        trained = lineage.settings["model"] if loop == "none" else loop
        model = api.Model(
            display_name=self._model_id,
            version_description=f"{trained}, {figure.title} {figure.text} on "
            f"{lineage.test_images:,} test {metrics.EXAMPLES}. Lineage: {lineage_file}",
            artifact_uri=lineage.model,
            container_spec=api.ModelContainerSpec(
                image_uri=_serving_image(lineage, template_config),
                command=["python", "-m", "trainer.serve"],
                args=["--host", "0.0.0.0"],
                ports=[api.Port(container_port=8080)],
                predict_route="/predict",
                health_route="/health",
            ),
            labels=template_config.labels | {name: label_value(value) for name, value in own_labels.items()},
        )
        if template_config.encryption_key:
            model.encryption_spec = api.EncryptionSpec(kms_key_name=template_config.encryption_key)
        return model

    def _import_evaluation(self, version_name: str, metrics: Metrics) -> None:
        schema = REGRESSION_SCHEMA if isinstance(metrics, NumberMetrics) else METRICS_SCHEMA
        evaluation = api.ModelEvaluation(
            display_name=EVALUATION_NAME, metrics_schema_uri=schema, metrics=_in_schema(metrics)
        )

        def import_once() -> None:
            imported = self._client.list_model_evaluations(parent=version_name, timeout=60)
            if not any(other.display_name == EVALUATION_NAME for other in imported):
                self._client.import_model_evaluation(
                    parent=version_name, model_evaluation=evaluation, timeout=120
                )

        try:
            clients.RETRY.with_timeout(EVALUATION_SECONDS)(import_once)()
        except (exceptions.GoogleAPIError, GoogleAuthError, OSError) as error:
            # A missing console tab must not hold back a better model.
            progress.warn(f"The evaluation of {version_name} was not imported: {error}")

    @contextlib.contextmanager
    def _translated(self) -> Iterator[None]:
        try:
            with clients.translated():
                yield
        except exceptions.Conflict as error:  # another change is in flight
            raise OSError(f"Vertex is busy with {self._name}: {clients.reason(error)}") from error
        except exceptions.ClientError as error:
            raise InputError(
                f"Vertex Model Registry refused a request about {self._name}: {clients.reason(error)} "
                "`shardline doctor` checks the project and the images."
            ) from None


def _serving_image(lineage: Lineage, template_config: TemplateConfig) -> str:
    """The image that serves this version. The small one has no PyTorch, so it needs the model's export."""
    is_small = template_config.serving_image != UNPUBLISHED_IMAGE and has_export(lineage.model)
    return template_config.serving_image if is_small else template_config.cpu_image


def _as_version(model: api.Model) -> Version:
    named = _LINEAGE.search(model.version_description)
    lineage = Lineage.find(named[1]) if named else None
    return Version(
        version=int(model.version_id),
        default=DEFAULT_ALIAS in model.version_aliases,
        model=lineage.model if lineage else model.artifact_uri.rstrip("/"),
        lineage=lineage,
    )


def _in_schema(metrics: Metrics) -> dict[str, Any]:
    """The metrics in Vertex's schema, which has no accuracy. Precision and recall at 1 both equal it."""
    if isinstance(metrics, MultiLabelMetrics):
        return _with_several_labels(metrics)
    if isinstance(metrics, NumberMetrics):
        return {"meanAbsoluteError": metrics.mean_error, "rootMeanSquaredError": metrics.rmse}
    names, rows = small_confusion(metrics, CLASSES_IN_EVALUATION)
    same_as_accuracy = ("precision", "recall", "f1Score", "precisionAt1", "recallAt1")
    at_one = dict.fromkeys(same_as_accuracy, metrics.accuracy)
    return {
        "logLoss": metrics.log_loss,
        "confidenceMetrics": [
            {"confidenceThreshold": 0.0, "maxPredictions": 1, "f1ScoreMacro": metrics.macro_f1, **at_one}
        ],
        "confusionMatrix": {
            "annotationSpecs": [{"id": str(id_), "displayName": name} for id_, name in enumerate(names)],
            "rows": rows,
        },
    }


def _with_several_labels(metrics: MultiLabelMetrics) -> dict[str, Any]:
    """Multi-label metrics in Vertex's schema: the points from which the console draws its curves."""
    return {
        "auPrc": metrics.mean_average_precision,
        "logLoss": metrics.log_loss,
        "confidenceMetrics": [
            {
                "confidenceThreshold": point.threshold,
                "precision": point.precision,
                "recall": point.recall,
                "f1Score": 2 * point.precision * point.recall / (point.precision + point.recall or 1),
            }
            for point in metrics.curve
        ],
    }
