"""A model's versions, and the registry that keeps them in a folder. The champion is the `default` alias."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Any

from pydantic import BaseModel, Field, model_validator

from components.template_config import TemplateConfig
from trainer import migrations, storage
from trainer.errors import InputError
from trainer.export.footprint import WithFootprint
from trainer.storage.documents import Document
from trainer.tasks.metrics import Figure, Metrics
from trainer.workspace import Workspace


class Lineage(Document, WithFootprint):
    """Where a version came from."""

    FORMAT = "shardline.lineage"

    run_id: str
    created: str  # ISO 8601, UTC
    workspace: str
    model: str
    weights_sha256: str
    origin: str = ""  # where a pipeline took the model from. `settings` then judged it, but did not train it
    data: str
    dataset: str
    dataset_fingerprint: str
    code_version: str
    libraries: dict[str, str] = {}
    settings: dict[str, Any]
    accuracy: float | None  # None for numbers, and for several labels where it was not recorded
    mean_average_precision: float | None = None  # only with several labels
    metric: Figure | None = None  # what the gate tested; None in versions that were stored without it
    test_images: int
    reasons: list[str]
    report: str
    class_counts: dict[str, int] = {}  # over all splits
    best_version: int | None = None  # the best so far when this one was promoted, unless that is itself
    by_hand: bool = False  # a person registered it, without the gate

    @model_validator(mode="before")
    @classmethod
    def _migrated(cls, fields: Any) -> Any:
        return migrations.lineage(fields) if isinstance(fields, dict) else fields


class Version(BaseModel):
    version: int
    default: bool
    model: str  # the model folder
    lineage: Lineage | None  # None for a version that something else uploaded

    def holds(self, model: str, weights_sha256: str) -> bool:
        return self.model == model and (self.lineage is None or self.lineage.weights_sha256 == weights_sha256)


class Registry(ABC):
    """The versions of one model. Writers hold `lease.held` around what they read and change."""

    def __init__(self, workspace: Workspace) -> None:
        self.workspace = workspace

    @abstractmethod
    def versions(self) -> list[Version]:
        """All versions, oldest first."""

    @abstractmethod
    def champion(self) -> Version | None:
        """The version with the `default` alias."""

    @abstractmethod
    def add(self, lineage: Lineage, metrics: Metrics, template_config: TemplateConfig) -> Version:
        """The version that holds this model, made if there is none. Only a first version becomes default."""

    @abstractmethod
    def set_default(self, version: int) -> None: ...

    def get(self, number: int) -> Version:
        versions = self.versions()
        for version in versions:
            if version.version == number:
                return version
        known = ", ".join(str(version.version) for version in versions[-20:])
        raise InputError(
            f"There is no version {number}. "
            + (f"The latest versions are {known}." if versions else "No run has been promoted yet.")
        )

    def holding(self, lineage: Lineage) -> Version | None:
        found = (item for item in self.versions() if item.holds(lineage.model, lineage.weights_sha256))
        return next(found, None)


class Catalogue(Document):
    FORMAT = "shardline.registry"

    default: int = 1
    versions: dict[int, Lineage] = Field(default_factory=dict)


class FolderRegistry(Registry):
    @property
    def location(self) -> str:
        return storage.join(self.workspace.location, "registry", "versions.json")

    @property
    def _backup(self) -> str:
        """A copy that is read when the main file is gone, so that removing a damaged one loses nothing."""
        return storage.join(storage.parent(self.location), "versions.backup.json")

    def versions(self) -> list[Version]:
        catalogue = Catalogue.find(self.location) or Catalogue.find(self._backup) or Catalogue()
        lineages = {number: self._relocated(lineage) for number, lineage in catalogue.versions.items()}
        return [
            Version(version=number, default=number == catalogue.default, model=lineage.model, lineage=lineage)
            for number, lineage in sorted(lineages.items())
        ]

    def champion(self) -> Version | None:
        return next((version for version in self.versions() if version.default), None)

    def add(self, lineage: Lineage, metrics: Metrics, template_config: TemplateConfig) -> Version:
        def append(catalogue: Catalogue) -> Catalogue:
            catalogue.versions[max(catalogue.versions, default=0) + 1] = lineage
            return catalogue

        return self.holding(lineage) or self.get(max(self._update(append).versions))

    def set_default(self, version: int) -> None:
        self.get(version)
        self._update(lambda catalogue: catalogue.model_copy(update={"default": version}))

    def _update(self, change: Callable[[Catalogue], Catalogue]) -> Catalogue:
        changed = Catalogue.update(
            self.location, lambda stored: change(stored or Catalogue.find(self._backup) or Catalogue())
        )
        changed.save(self._backup)
        return changed

    def _relocated(self, lineage: Lineage) -> Lineage:
        """The lineage with its paths under this workspace, which may have been moved or copied since."""
        moved = {
            name: getattr(lineage, name).replace(lineage.workspace, self.workspace.location, 1)
            for name in ("model", "dataset", "report", "workspace")
        }
        return lineage.model_copy(update=moved)
