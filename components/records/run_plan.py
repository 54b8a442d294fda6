"""plan.json: what the plan step decided, for every later step of the run."""

from typing import TYPE_CHECKING, Any

from pydantic import model_validator

from components.template_config import TemplateConfig
from trainer import migrations, storage
from trainer.settings import Settings
from trainer.storage.documents import Document
from trainer.workspace import CORRECTIONS, JOB, PLAN, PREPARATION, Workspace
from trainer.workspace.job import Job

if TYPE_CHECKING:
    from components.datasets.corrections import Corrections


class Preparation(Document):
    """preparation.json: what the prepare step has to say."""

    FORMAT = "shardline.preparation"

    warnings: list[str] = []
    unread: list[str] = []  # some of the files that could not be opened, and may be there another day
    new_labels: int = 0  # training images that come from that setting
    untested_classes: list[str] = []  # those that only they have


class RunPlan(Document):
    FORMAT = "shardline.plan"
    FORMAT_VERSION = 3  # each holds settings that the one before lacks; 3 adds `typed`

    run_id: str
    started: str  # ISO 8601, UTC
    data: str
    source: str = ""  # how it was read, in a sentence
    root: str
    settings: Settings
    typed: list[str] | None = None  # the settings that were given, which may equal their defaults
    deployment: TemplateConfig
    project: str  # blank on a laptop and on Kubeflow, where the registry is a folder
    region: str
    code_version: str
    training_code: str = ""  # the training version; blank in plans that were stored without one
    libraries: dict[str, str] = {}  # their versions in the steps
    data_fingerprint: str  # of the frozen listing
    records_fingerprint: str = ""  # of a custom loop's TFRecord files alone
    data_count: int = 0  # with the unlabelled images, like the bytes, since both size the steps
    data_bytes: int = 0
    workers: int = 0  # of the convert step; 0 when the prepare step converts alone
    code: str = ""  # the user's package, zipped when the run began
    costs: str = ""  # the cost table, as it was when the run began
    signature: str  # of data, settings and code: a finished run with the same one makes this run needless
    recipe: str = ""  # of all but the images that shapes a model
    force_token: str = ""
    repeats: int = 0  # how many runs in a row, this one included, have made up for an incomplete one
    warnings: list[str] = []

    @classmethod
    def migrated(cls, fields: dict[str, Any], version: int) -> dict[str, Any]:
        fields = migrations.job(fields, version)
        if version < 3:  # this needs the defaults of Settings, which migrations.py does not import
            fields["typed"] = list(Settings(**fields["settings"]).model_dump(exclude_defaults=True))
        return fields

    @model_validator(mode="after")
    def _remember_given_settings(self) -> "RunPlan":
        self.typed = sorted(self.settings.model_fields_set if self.typed is None else self.typed)
        self.settings = Settings.model_construct(set(self.typed), **dict(self.settings))
        return self

    @property
    def workspace(self) -> Workspace:
        return Workspace.of(self.root, self.settings.model_name)

    @property
    def folder(self) -> str:
        return self.workspace.run(self.run_id)

    def file(self, name: str) -> str:
        return storage.join(self.folder, name)

    def job(self) -> Job:
        """The training job, once the prepare step has settled it."""
        return Job.load(self.file(JOB))

    def corrections(self) -> "Corrections":
        from components.datasets.corrections import Corrections  # not every step needs the readers of tables

        return Corrections.find(self.file(CORRECTIONS)) or Corrections()

    def preparation(self) -> Preparation:
        return Preparation.find(self.file(PREPARATION)) or Preparation()

    @classmethod
    def of_run(cls, folder: str) -> "RunPlan":
        return cls.load(storage.join(folder, PLAN))
