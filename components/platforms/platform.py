"""What a step asks of the platform that it runs on, and the table of platforms."""

import math
import pkgutil
from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, ClassVar

from components.template_config import TemplateConfig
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

# Named as text, so that a step imports only the platform that it runs on.
PLATFORMS = {
    "local": "components.platforms.local:LocalPlatform",
    "vertex": "components.platforms.vertex.platform:VertexPlatform",
    "kubeflow": "components.platforms.kubeflow.platform:KubeflowPlatform",
}

TRAINER_MODULE = "trainer.task"
TRAINING_RETRIES = 3  # each retry is a new job
LONGEST_JOB_SECONDS = 7 * 24 * 3600
START_UP_SECONDS = 1800  # pulling the image, installing a package, the last checkpoint
# Deploying may wait six hours for its turn, and then two for each of two deployments.
STEP_HOURS = {
    "plan": 12.0,  # it cannot know the size beforehand, and this lists 50 million files at 1,200 a second
    "convert": 24.0,
    "prepare": 24.0,
    "evaluate": 24.0,
    "weigh": 1.0,
    "register": 1.0,
    "result": 1.0,
    "deploy": 11.0,
}
# Far slower than any machine that these steps get, so only a step that hangs is stopped.
IMAGES_AN_HOUR, BYTES_AN_HOUR = 50_000, 20e9
LESS_MEMORY = {
    **dict.fromkeys(("convert", "prepare"), "Set workers=1, so that fewer images are decoded at once"),
    "evaluate": "Train a smaller model, or at a smaller image_size",
    "plan": "Use fewer images",
}

Scan = Callable[[str, Settings], "Listing"]


@dataclass
class Platform(ABC):
    """The defaults describe a platform that keeps its registry in the workspace and has no endpoints."""

    template_config: TemplateConfig
    project: str = ""  # these two are blank outside Google Cloud
    region: str = ""

    rents: ClassVar[bool] = True  # machines are billed, so training gets its own and each step has a deadline
    can_deploy: ClassVar[bool] = False
    more_memory: ClassVar[str] = ""  # how a user gives a step more memory, if there is a way

    @property
    def replica_cpus(self) -> int:
        """The CPUs of one training replica, or 0 where its machine type decides them."""
        return 0

    @property
    def queue_hours(self) -> float:
        """How long the train step allows for its jobs to wait for machines."""
        return 1

    @abstractmethod
    def check_settings(self, settings: Settings) -> None:
        """Refuses settings that cannot run here. It calls no service."""

    @abstractmethod
    def check_locations(self, **locations: str) -> None:
        """Refuses a file or folder that some step could not reach."""

    @abstractmethod
    def check_admission(self, plan: "RunPlan") -> None:
        """Refuses a run whose training job or deployment would be refused, before any image is converted."""

    @abstractmethod
    def announce(self, settings: Settings, run_id: str) -> list[str]:
        """Makes a new run known to the platform, whether or not it has work to do. Returns warnings."""

    @abstractmethod
    def list_images(self, data: str, settings: Settings, root: str, scan: Scan) -> "Listing":
        """Lists `data` with `scan`. A managed dataset is first exported to a table."""

    @abstractmethod
    def step_resources(self, count: int, total_bytes: int, held_bytes: int = 0) -> tuple[str, str]:
        """The CPU and memory limits of the steps that read every image, or that keep `held_bytes` in memory."""

    @abstractmethod
    def most_workers(self, count: int, total_bytes: int) -> int:
        """The most workers that prepare_workers=auto may start, each on a machine of `step_resources`."""

    @abstractmethod
    def job_inputs(self, job: Job, data_bytes: int, run_id: str) -> tuple[dict[str, Any], list[str]]:
        """The prepare step's outputs for the training task, and warnings."""

    @abstractmethod
    def describe_job(self, job: Job, data_bytes: int, run_id: str) -> tuple[dict[str, Any], str]:
        """For `shardline plan`: the job's request under its JSON key, and one replica's hardware in words."""

    @abstractmethod
    def give_page(self, artifact: "Artifact", page: bytes) -> None:
        """Stores an HTML page as a step's output."""

    @abstractmethod
    def give_folder(self, artifact: "Artifact", folder: str) -> None:
        """Points a step's output at a folder of the workspace. Set the artifact's metadata first."""

    def address_of(self, artifact: "Artifact") -> str:
        """Where a step reads an input artifact."""
        return artifact.uri if storage.is_bucket(artifact.uri) else artifact.path

    @classmethod
    def memory_remedy(cls, step: str) -> str:
        """What a user can do about a step that ran out of memory."""
        remedies = ", or ".join(filter(None, (LESS_MEMORY.get(step), cls.more_memory)))
        return f"{remedies[0].upper()}{remedies[1:]}. Then run it again." if remedies else "Run it again."

    def worker_settings(self, plan: "RunPlan") -> Settings:
        """The settings with which one of the run's workers converts images."""
        return plan.settings

    def open_registry(self, workspace: Workspace) -> "Registry":
        from components.records.registry import FolderRegistry

        return FolderRegistry(workspace)

    def version_metadata(self, model_name: str, version: int) -> dict[str, str]:
        """The metadata that links a model artifact to its version in the platform's registry."""
        return {}

    def sweep(self, workspace: Workspace, run_id: str) -> None:
        """Ends whatever earlier runs of this model left billed."""
        return None

    def train(self, job: Job, data_bytes: int) -> str:
        """Runs the training job to its end and returns its name, where the template has our own train step."""
        raise InputError(
            "This platform does not run Shardline's own train step. Use the template's train task."
        )

    def deploy(self, plan: "RunPlan") -> str:
        """Brings the run's endpoint to the default version. Returns its name, or "" if nothing is deployed."""
        return ""


def platform_of(template_config: TemplateConfig, project: str = "", region: str = "") -> Platform:
    """A run on this machine uses the template for Vertex AI, and differs by having no project."""
    name = "local" if template_config.platform == "vertex" and not project else template_config.platform
    platform: type[Platform] = pkgutil.resolve_name(PLATFORMS[name])
    return platform(template_config, project, region)


def platform_of_run(plan: "RunPlan") -> Platform:
    return platform_of(plan.deployment, plan.project, plan.region)


def registry_of_run(plan: "RunPlan") -> "Registry":
    return platform_of_run(plan).open_registry(plan.workspace)


def timeout_seconds(settings: Settings) -> int:
    """The platform's limit on one training job. The trainer itself keeps to max_hours over all attempts."""
    hold = settings.debug_hold_minutes * 60 if settings.debug else 0
    seconds = settings.max_hours * 3600 + settings.join_seconds + hold + START_UP_SECONDS
    return min(math.ceil(seconds), LONGEST_JOB_SECONDS)


def training_seconds(settings: Settings) -> int:
    """The longest that a training job and all of its retries can run."""
    return (1 + TRAINING_RETRIES) * timeout_seconds(settings)


def hours_for(step: str, plan: "RunPlan | None") -> float:
    """How long a step may take on a rented machine. Steps that read the data get longer for more of it."""
    if plan and step == "train":  # a job's own limit leaves out its time in a queue
        return training_seconds(plan.settings) / 3600 + platform_of_run(plan).queue_hours
    hours = STEP_HOURS.get(step, STEP_HOURS["prepare"])
    if plan and step not in ("weigh", "register", "result", "deploy"):
        return max(hours, plan.data_count / IMAGES_AN_HOUR, plan.data_bytes / BYTES_AN_HOUR)
    return hours
