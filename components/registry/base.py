"""What the two registries have in common."""

from abc import ABC, abstractmethod
from typing import Any

from pydantic import BaseModel

from components.deployment import Deployment
from components.verdict.metrics import Metrics
from trainer.errors import InputError
from trainer.storage.documents import Document
from trainer.workspace import Workspace


class Lineage(Document):
    """Where a version came from."""

    FORMAT = "shardline.lineage"

    run_id: str
    created: str  # ISO 8601, UTC
    workspace: str
    model: str
    weights_sha256: str
    data: str
    dataset: str
    dataset_fingerprint: str
    code_version: str
    libraries: dict[str, str] = {}
    settings: dict[str, Any]
    accuracy: float
    test_images: int
    reasons: list[str]
    report: str
    class_counts: dict[str, int] = {}  # over all splits
    best_version: int | None = None  # the best so far when this one was promoted, unless that is itself
    by_hand: bool = False  # a person registered it, without the gate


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
        """Oldest first."""

    @abstractmethod
    def champion(self) -> Version | None:
        """The version with the `default` alias."""

    @abstractmethod
    def add(self, lineage: Lineage, metrics: Metrics, deployment: Deployment) -> Version:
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
