"""This machine as a platform. It runs the template for Vertex AI, so its training job is a CustomJob too."""

from typing import TYPE_CHECKING, Any

from components import hardware
from components.platforms.platform import Platform, Scan
from components.platforms.vertex import job_spec
from components.records.deployed import deploys
from trainer import storage
from trainer.host import machine
from trainer.settings import Settings
from trainer.workspace.job import Job

if TYPE_CHECKING:
    from kfp.dsl import Artifact

    from components.datasets.listing import Listing
    from components.records.run_plan import RunPlan


def workers_at_once() -> int:
    """How many workers run side by side on this machine. Each costs memory, so the others wait for their turn."""
    return max(4, machine.cpu_count())


def worker_settings(settings: Settings, count: int) -> Settings:
    """The settings for one of `count` workers that share this machine's cores."""
    cores = machine.cpu_count() if settings.workers == "auto" else min(machine.cpu_count(), settings.workers)
    return settings.model_copy(update={"workers": max(1, cores // count)})


class LocalPlatform(Platform):
    rents = False
    more_memory = "free some memory"

    def check_settings(self, settings: Settings) -> None:
        job_spec.training_image(hardware.machine_for(settings), self.template_config)

    def check_locations(self, **locations: str) -> None:
        """Every step can reach what the user can."""

    def check_admission(self, plan: "RunPlan") -> None:
        """This machine has no quota."""

    def announce(self, settings: Settings, run_id: str) -> list[str]:
        """An endpoint is only a warning, because one shardline.toml serves both this machine and the cloud."""
        if not deploys(settings):
            return []
        return [
            f"A run on this machine deploys nothing to the endpoint {settings.endpoint}. `shardline submit` "
            "does, and `shardline serve` answers requests here."
        ]

    def list_images(self, data: str, settings: Settings, root: str, scan: Scan) -> "Listing":
        from components.platforms.vertex.managed_listing import scan_any

        return scan_any(data, settings, (root, self.template_config.root), scan)

    def step_resources(self, count: int, total_bytes: int, held_bytes: int = 0) -> tuple[str, str]:
        return hardware.step_resources(count, total_bytes, held_bytes=held_bytes)

    def most_workers(self, count: int, total_bytes: int) -> int:
        return 0  # the prepare step already uses every core

    def worker_settings(self, plan: "RunPlan") -> Settings:
        return worker_settings(plan.settings, plan.workers)

    def job_inputs(self, job: Job, data_bytes: int, run_id: str) -> tuple[dict[str, Any], list[str]]:
        return job_spec.job_inputs(job, self.template_config.without_tensorboard(), data_bytes, run_id), []

    def describe_job(self, job: Job, data_bytes: int, run_id: str) -> tuple[dict[str, Any], str]:
        return job_spec.describe(job, self.template_config, data_bytes, run_id)

    def give_page(self, artifact: "Artifact", page: bytes) -> None:
        storage.write_bytes(artifact.uri, page)

    def give_folder(self, artifact: "Artifact", folder: str) -> None:
        artifact.uri = folder
