"""plan.json: what the plan step decided, for every later step of the run."""

from typing import TYPE_CHECKING

from components.deployment import Deployment
from components.platforms import Platform, platform_of
from trainer import storage
from trainer.settings import Settings
from trainer.storage.documents import Document
from trainer.workspace import CORRECTIONS, JOB, PLAN, PREPARATION, Workspace
from trainer.workspace.job import Job

if TYPE_CHECKING:
    from components.data.corrections import Corrections


class Preparation(Document):
    """preparation.json: what the prepare step has to say."""

    FORMAT = "shardline.preparation"

    warnings: list[str] = []


class RunPlan(Document):
    FORMAT = "shardline.plan"
    FORMAT_VERSION = 2  # holds settings that version 1's reader refuses

    run_id: str
    started: str  # ISO 8601, UTC
    data: str
    source: str = ""  # how it was read, in a sentence
    root: str
    settings: Settings
    deployment: Deployment
    project: str  # blank on a laptop and on Kubeflow, where the registry is a folder
    region: str
    code_version: str
    training_code: str = ""  # the training version; blank in the first plans
    libraries: dict[str, str] = {}  # their versions in the steps
    data_fingerprint: str  # of the frozen listing
    data_count: int = 0
    data_bytes: int = 0
    code: str = ""  # the user's package, zipped when the run began
    signature: str  # of data, settings and code: a finished run with the same one makes this run needless
    recipe: str = ""  # of all but the images that shapes a model
    force_token: str = ""
    warnings: list[str] = []

    @property
    def workspace(self) -> Workspace:
        return Workspace.of(self.root, self.settings.model_name)

    @property
    def platform(self) -> Platform:
        return platform_of(self.deployment, self.project, self.region)

    @property
    def parent(self) -> str:
        return f"projects/{self.project}/locations/{self.region}"

    @property
    def folder(self) -> str:
        return self.workspace.run(self.run_id)

    def file(self, name: str) -> str:
        return storage.join(self.folder, name)

    def job(self) -> Job:
        """The training job, once the prepare step has settled it."""
        return Job.load(self.file(JOB))

    def corrections(self) -> "Corrections":
        from components.data.corrections import Corrections  # not every step needs the readers of tables

        return Corrections.find(self.file(CORRECTIONS)) or Corrections()

    def preparation(self) -> Preparation:
        return Preparation.find(self.file(PREPARATION)) or Preparation()

    @classmethod
    def of_run(cls, folder: str) -> "RunPlan":
        return cls.load(storage.join(folder, PLAN))
