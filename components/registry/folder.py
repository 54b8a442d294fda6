"""The registry of a laptop: one file in the workspace."""

from collections.abc import Callable

from pydantic import Field

from components.deployment import Deployment
from components.registry.base import Lineage, Registry, Version
from components.verdict.metrics import Metrics
from trainer import storage
from trainer.storage.documents import Document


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
        """Read when the file is gone, so that removing a damaged one loses nothing."""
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

    def add(self, lineage: Lineage, metrics: Metrics, deployment: Deployment) -> Version:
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
        """The folder may have been moved or copied since the version was made."""
        moved = {
            name: getattr(lineage, name).replace(lineage.workspace, self.workspace.location, 1)
            for name in ("model", "dataset", "report", "workspace")
        }
        return lineage.model_copy(update=moved)
