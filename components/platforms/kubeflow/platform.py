"""A Kubeflow cluster as a Platform. Kubernetes' client is slow to import."""

import json
import os
from pathlib import Path, PurePosixPath
from typing import TYPE_CHECKING, Any

from components import hardware
from components.platforms.kubeflow import job_spec
from components.platforms.locations import is_managed
from components.platforms.platform import Platform, Scan
from components.template_config import UNPUBLISHED_IMAGE, KubeflowCluster, TemplateConfig
from trainer import storage
from trainer.errors import InputError
from trainer.settings import Settings
from trainer.workspace.job import Job

if TYPE_CHECKING:
    from kfp.dsl import Artifact

    from components.datasets.listing import Listing
    from components.records.run_plan import RunPlan

# Each is refused unless it is at its default.
VERTEX_SETTINGS = {
    "strategy": "For spot nodes, use node_selector and tolerations under [kubeflow].",
    **dict.fromkeys(
        ("endpoint", "endpoint_traffic", "endpoint_machine", "endpoint_replicas"),
        "`shardline serve` answers requests anywhere.",
    ),
}
VERTEX_KEYS = (
    *("tpu_image", "serving_image", "package_uri", "prebuilt_image", "service_account"),
    *("network", "encryption_key", "tensorboard", "labels", "emails"),
)
# The prepare step is declared once, with the inputs of Google's training op as its outputs.
NO_CUSTOM_JOB: dict[str, Any] = {"worker_pool_specs": [], "labels": {}, "enable_web_access": False}
NO_CUSTOM_JOB |= dict.fromkeys(
    ("display_name", "timeout", "strategy", "base_output_directory", "tensorboard"), ""
)
QUEUE_HOURS = 7 * 24
MOST_WORKERS = 8  # a step cannot see the cluster's size; a worker that finds no room waits for another to end


class KubeflowPlatform(Platform):
    more_memory = "raise step_memory under [kubeflow] and publish"

    @property
    def cluster(self) -> KubeflowCluster:
        return self.template_config.kubeflow or KubeflowCluster()

    @property
    def queue_hours(self) -> float:
        return QUEUE_HOURS if self.cluster.queue else super().queue_hours

    @property
    def replica_cpus(self) -> int:
        return job_spec.resources(self.cluster, gpus=0)[0]

    def check_settings(self, settings: Settings) -> None:
        if given := [name for name in VERTEX_KEYS if _is_set(self.template_config, name)]:
            raise InputError(f"Only Vertex AI has {', '.join(given)}. For Kubeflow, leave that out.")
        for name, remedy in VERTEX_SETTINGS.items():
            if _is_set(settings, name):
                raise InputError(
                    f"Only Vertex AI has {name}={getattr(settings, name)}. For Kubeflow, leave it out. {remedy}"
                )
        machine = hardware.machine_for(settings)
        is_machine_type = settings.hardware.startswith(machine.machine_type)
        if machine.accelerator == "tpu" or is_machine_type:
            raise InputError(
                f"Kubeflow cannot rent hardware={settings.hardware}. Use cpu, or a replica's GPUs as gpux1, "
                "gpux4 and so on. cpus, memory and node_selector go under [kubeflow]."
            )
        if (
            self.template_config.published
            and job_spec.image(settings, self.template_config) == UNPUBLISHED_IMAGE
        ):
            raise InputError(
                f"hardware={settings.hardware} needs a GPU image. Name it as gpu_image in shardline.toml and "
                "publish, or set hardware=cpu."
            )

    def check_locations(self, **locations: str) -> None:
        volume, mount = self.cluster.volume, self.cluster.mount
        for name, location in locations.items():
            if name == "data":
                _refuse_managed(location)
            on_volume = volume and PurePosixPath(os.path.normpath(location)).is_relative_to(mount)
            if not (on_volume or storage.is_bucket(location)):
                where = (
                    f"under {mount}, where the volume {volume} is mounted, or in a gs:// or s3:// bucket"
                    if volume
                    else "in a gs:// or s3:// bucket, since no volume is named under [kubeflow] in shardline.toml"
                )
                raise InputError(f"On Kubeflow, {name} must be {where}. It is {location or 'not set'}.")

    def announce(self, settings: Settings, run_id: str) -> list[str]:
        machine = hardware.machine_for(settings)
        names_a_card = _is_set(settings, "hardware") and machine.chip not in ("", hardware.ANY_CARD)
        if not names_a_card or self.cluster.node_selector:
            return []
        return [
            f"On Kubeflow, hardware={settings.hardware} takes GPUs of any kind. To choose the card, set "
            "node_selector under [kubeflow]."
        ]

    def check_admission(self, plan: "RunPlan") -> None:
        """Tries the job in a dry run.

        Also gives the run its deadline, for pods that are admitted but never scheduled.
        """
        from components.platforms.kubeflow.api import Kubernetes
        from components.platforms.kubeflow.training import limit_run

        kubernetes = Kubernetes.from_inside()
        name, step = job_spec.new_name(plan.settings), kubernetes.own_pod()
        kubernetes.try_job(job_spec.job(name, plan.settings, plan.folder, self.template_config, step))
        limit_run(kubernetes, step, plan)

    def list_images(self, data: str, settings: Settings, root: str, scan: Scan) -> "Listing":
        _refuse_managed(data)
        return scan(data, settings)

    def step_resources(self, count: int, total_bytes: int, held_bytes: int = 0) -> tuple[str, str]:
        """The limits: no more than those of a replica without GPUs, unless step_memory says so."""
        from kubernetes.utils import parse_quantity

        most_cpus, most_memory = job_spec.resources(self.cluster, gpus=0)
        cpus = min(int(hardware.step_resources(count, total_bytes)[0]), most_cpus)
        wanted = max(job_spec.GIB_FOR_A_CPU * cpus, -(-held_bytes // 2**30))
        memory = min(f"{wanted}Gi", most_memory, key=parse_quantity)
        return str(cpus), self.cluster.step_memory or memory

    def most_workers(self, count: int, total_bytes: int) -> int:
        return MOST_WORKERS

    def job_inputs(self, job: Job, data_bytes: int, run_id: str) -> tuple[dict[str, Any], list[str]]:
        return NO_CUSTOM_JOB, []

    def describe_job(self, job: Job, data_bytes: int, run_id: str) -> tuple[dict[str, Any], str]:
        step = {"metadata": {}, "spec": {"containers": [{"name": "main"}]}}
        request = job_spec.job(run_id, job.settings, job.run, self.template_config, step)
        (container,) = request["spec"]["template"]["spec"]["containers"]
        asked = job_spec.describe_requests(container["resources"]["requests"])
        return {"kubernetes_job": request}, f"a pod that asks for {asked}"

    def train(self, job: Job, data_bytes: int) -> str:
        from components.platforms.kubeflow.api import Kubernetes
        from components.platforms.kubeflow.training import TrainingJob

        return TrainingJob(Kubernetes.from_inside(), job, self.template_config, data_bytes).run()

    def address_of(self, artifact: "Artifact") -> str:
        """KFP's launcher downloads from the cluster's own S3 store, with keys that the step does not have."""
        return artifact.path if storage.scheme(artifact.uri) == "s3" else super().address_of(artifact)

    def give_page(self, artifact: "Artifact", page: bytes) -> None:
        """KFP's launcher uploads what it finds at the artifact's path."""
        Path(artifact.path).write_bytes(page)

    def give_folder(self, artifact: "Artifact", folder: str) -> None:
        """The launcher refuses an address outside its own store, so the artifact is a note of the folder."""
        artifact.metadata["folder"] = folder
        self.give_page(artifact, json.dumps(artifact.metadata, indent=2).encode())


def _refuse_managed(data: str) -> None:
    if is_managed(data):
        raise InputError(f"Only Vertex AI has managed datasets such as {data}. Give its export.")


def _is_set(values: Settings | TemplateConfig, name: str) -> bool:
    return bool(getattr(values, name) != type(values).model_fields[name].default)
