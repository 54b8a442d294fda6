"""Vertex AI as a step's platform. Google's clients are slow to import, so each method imports what it needs."""

from typing import TYPE_CHECKING, Any

from components import hardware
from components.platforms.locations import is_managed
from components.platforms.platform import Platform, Scan
from components.platforms.vertex import job_spec
from components.platforms.vertex.datasets import is_gcs, refuse_other_store
from components.records.deployed import DEPLOYED, deploys
from trainer import storage
from trainer.errors import InputError
from trainer.settings import Settings
from trainer.workspace import Workspace
from trainer.workspace.job import Job

if TYPE_CHECKING:
    from kfp.dsl import Artifact

    from components.datasets.listing import Listing
    from components.records.registry import Registry
    from components.records.run_plan import RunPlan

MOST_WORKERS = 16  # with 512 vCPUs in all, they already read faster than a bucket allows at first


class VertexPlatform(Platform):
    can_deploy = True

    @property
    def parent(self) -> str:
        return f"projects/{self.project}/locations/{self.region}"

    def check_settings(self, settings: Settings) -> None:
        job_spec.training_image(hardware.machine_for(settings), self.template_config)

    def check_locations(self, **locations: str) -> None:
        for name, location in locations.items():
            refuse_other_store(location)
            if not (is_gcs(location) or (name == "data" and is_managed(location))):
                remedy = "" if name == "root" else " Copy it to a bucket."
                raise InputError(f"On Vertex AI, {name} must be a gs:// location, not {location}.{remedy}")

    def check_admission(self, plan: "RunPlan") -> None:
        from components.platforms.vertex.quota import check_quota

        check_quota(self.project, self.region, plan.settings)
        if deploys(plan.settings):
            from components.platforms.vertex.rollout import check_endpoint

            check_endpoint(self.parent, plan.settings)

    def announce(self, settings: Settings, run_id: str) -> list[str]:
        from components.platforms.vertex.tracking import join_experiment

        return join_experiment(self.project, self.region, settings.model_name, run_id)

    def list_images(self, data: str, settings: Settings, root: str, scan: Scan) -> "Listing":
        from components.platforms.vertex.managed_listing import scan_any

        with storage.refusing(refuse_other_store):  # a table's rows may name any store
            return scan_any(data, settings, (root, self.template_config.root), scan)

    def step_resources(self, count: int, total_bytes: int, held_bytes: int = 0) -> tuple[str, str]:
        from components.platforms.vertex.quota import most_step_cpus

        return hardware.step_resources(
            count, total_bytes, most_step_cpus(self.project, self.region), held_bytes
        )

    def most_workers(self, count: int, total_bytes: int) -> int:
        from components.platforms.vertex.quota import most_steps_at_once

        cpus = int(hardware.step_resources(count, total_bytes)[0])
        if cpus < hardware.STEP_CPUS[-1]:  # one machine is done before more would have started
            return 0
        return min(MOST_WORKERS, most_steps_at_once(self.project, self.region, cpus))

    def job_inputs(self, job: Job, data_bytes: int, run_id: str) -> tuple[dict[str, Any], list[str]]:
        # `check_admission` counted only the smallest disk.
        if job_spec.disk_gb(data_bytes, job.settings) > job_spec.SMALLEST_DISK_GB:
            from components.platforms.vertex.quota import check_quota

            check_quota(self.project, self.region, job.settings, data_bytes)
        config, warnings = self.template_config, []
        if config.tensorboard:
            from components.platforms.vertex.tracking import check_tensorboard

            if warnings := check_tensorboard(config, self.region, job.run):
                config = config.without_tensorboard()
        return job_spec.job_inputs(job, config, data_bytes, run_id), warnings

    def describe_job(self, job: Job, data_bytes: int, run_id: str) -> tuple[dict[str, Any], str]:
        return job_spec.describe(job, self.template_config, data_bytes, run_id)

    def give_page(self, artifact: "Artifact", page: bytes) -> None:
        storage.write_bytes(artifact.uri, page)

    def give_folder(self, artifact: "Artifact", folder: str) -> None:
        artifact.uri = folder

    def open_registry(self, workspace: Workspace) -> "Registry":
        from components.platforms.vertex.registry import VertexRegistry

        return VertexRegistry(workspace, self.project, self.region)

    def version_metadata(self, model_name: str, version: int) -> dict[str, str]:
        return {"resourceName": f"{self.parent}/models/{model_name}@{version}"}

    def sweep(self, workspace: Workspace, run_id: str) -> None:
        from components.platforms.vertex.sweep import sweep

        sweep(workspace, self.project, self.region, run_id)

    def deploy(self, plan: "RunPlan") -> str:
        from components.platforms.vertex.rollout import roll_out

        registry = self.open_registry(plan.workspace)
        if registry.champion() is None:
            return ""
        deployed = roll_out(registry, self.parent, plan.settings, self.template_config, plan.run_id)
        deployed.save(plan.file(DEPLOYED))
        return deployed.endpoint
