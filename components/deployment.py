"""What a template is compiled with, as opposed to the parameters that a run is given."""

import re
from collections.abc import Callable
from typing import Any

from pydantic import BaseModel, model_serializer, model_validator

from components.kubeflow_cluster import KubeflowCluster
from trainer.errors import InputError

UNPUBLISHED_IMAGE = "shardline.invalid/python-image-not-published"
STEP_OUTPUTS = "_pipeline-root"  # under the root, beside the models, whose names start with a letter
MOST_EMAILS = 3
MOST_LABELS = 56  # of Vertex's 64: it adds some, and so do we

_IMAGE = (
    r"[a-z0-9][\w.:/-]*(@sha256:[0-9a-f]{64})?",
    "HOST/PROJECT/REPOSITORY/NAME:TAG or ...@sha256:DIGEST",
)
# Several of these are pasted unescaped into the job's JSON, so each is held to its form.
FORMS = {
    "cpu_image": _IMAGE,
    "gpu_image": _IMAGE,
    "tpu_image": _IMAGE,
    "serving_image": _IMAGE,
    "prebuilt_image": _IMAGE,
    "package_uri": (r"gs://.+\.(tar\.gz|whl)", "gs://BUCKET/NAME.tar.gz"),
    "service_account": (r"[\w.-]+@[\w.-]+\.gserviceaccount\.com", "NAME@PROJECT.iam.gserviceaccount.com"),
    "tensorboard": (
        r"projects/[\w.:-]+/locations/[\w-]+/tensorboards/\d+",
        "projects/PROJECT/locations/REGION/tensorboards/NUMBER",
    ),
    "network": (r"projects/\d+/global/networks/[a-z0-9-]+", "projects/PROJECT_NUMBER/global/networks/NAME"),
    "encryption_key": (
        r"projects/[\w.:-]+/locations/[\w-]+/keyRings/[\w-]+/cryptoKeys/[\w-]+",
        "projects/PROJECT/locations/REGION/keyRings/RING/cryptoKeys/KEY",
    ),
}


class Deployment(BaseModel):
    cpu_image: str = UNPUBLISHED_IMAGE  # the steps, training on CPUs, and serving without an export
    gpu_image: str = UNPUBLISHED_IMAGE
    tpu_image: str = UNPUBLISHED_IMAGE
    serving_image: str = UNPUBLISHED_IMAGE  # serves a model's export, without PyTorch
    default_gpu_build: bool = False  # the GPU image is known to have the Dockerfile's own CUDA build
    # With a package, the job runs it on a pre-built container and not in the images above.
    package_uri: str = ""
    package_code: str = ""  # the training version of a package that Shardline built
    prebuilt_image: str = ""  # blank: Google's newest for the hardware
    root: str = ""  # the default of the template's `root` parameter
    service_account: str = ""  # blank: that of the pipeline run
    network: str = ""  # blank: the job names none, as with the key
    encryption_key: str = ""
    tensorboard: str = ""  # a Vertex AI TensorBoard, which receives the curves
    labels: dict[str, str] = {}
    emails: list[str] = []
    kubeflow: KubeflowCluster | None = None  # only in a template for open-source Kubeflow

    @property
    def published(self) -> bool:
        return self.cpu_image != UNPUBLISHED_IMAGE

    @property
    def platform(self) -> str:
        return "kubeflow" if self.kubeflow else "vertex"

    @model_serializer(mode="wrap")
    def _without_a_blank_cluster(self, serialize: Callable[["Deployment"], dict[str, Any]]) -> dict[str, Any]:
        """A Vertex template is known by its bytes, so it holds no trace of Kubeflow."""
        return {name: value for name, value in serialize(self).items() if value is not None}

    @model_validator(mode="after")
    def _check(self) -> "Deployment":
        for name, (pattern, form) in FORMS.items():
            if (value := getattr(self, name)) and not re.fullmatch(pattern, value):
                raise InputError(f"{name} cannot be {value!r}. Write it as {form}.")
        for key, value in self.labels.items():
            if not (key[:1].isalpha() and _is_label(key) and _is_label(value)):
                raise InputError(
                    f"The label {key!r} = {value!r} is not valid. Both parts take 1 to 63 lower-case "
                    "letters, digits, '-' or '_', and the name starts with a letter."
                )
        if len(self.labels) > MOST_LABELS:
            raise InputError(f"There are {len(self.labels)} labels. Keep at most {MOST_LABELS}.")
        for address in self.emails:
            if not re.fullmatch(r"[\w.+'-]+@[\w-]+(\.[\w-]+)+", address):
                raise InputError(f"{address!r} is not one e-mail address. Give each address on its own.")
        if len(self.emails) > MOST_EMAILS:
            raise InputError(f"Vertex mails at most {MOST_EMAILS} addresses. Use a group's address for more.")
        return self


def _is_label(text: str) -> bool:
    return bool(re.fullmatch(r"[\w-]{1,63}", text)) and text == text.lower()
