"""A model's versions: in Vertex Model Registry, or in a folder. The champion is the `default` alias."""

from components.registry.base import Lineage, Registry, Version
from components.registry.folder import FolderRegistry
from trainer.workspace import Workspace

__all__ = ["Lineage", "Registry", "Version", "open_registry"]


def open_registry(workspace: Workspace, project: str, region: str) -> Registry:
    if not project:
        return FolderRegistry(workspace)
    from components.registry.vertex import VertexRegistry  # Google's client is slow to import

    return VertexRegistry(workspace, project, region)
