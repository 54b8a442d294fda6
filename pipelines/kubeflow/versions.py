"""Templates on a Kubeflow server. Each is a version of a pipeline, and a version never changes."""

import hashlib
import re
from dataclasses import dataclass
from datetime import datetime, timezone
from pathlib import Path
from typing import Any

import yaml

from pipelines.kubeflow.server import Server, named
from pipelines.remote.reporting import Changes
from pipelines.template import Template
from trainer.errors import InputError
from trainer.host.temporary import TemporaryFolder

LATEST = "latest"


@dataclass
class Versions:
    server: Server
    pipeline_name: str

    def publish(self, text: str, name: str, changes: Changes) -> Any:
        """The version. Uploads nothing when the one of that name, or else the newest, is the same template.

        A dry run that would upload gets None.
        """
        server, checksum = self.server, hashlib.sha256(text.encode()).hexdigest()
        description = f"sha256:{checksum}"
        if (found := self.find(name)) and (name != LATEST or found.description == description):
            return _holding(found, description)
        called = "a version" if name == LATEST else f"the version {name}"
        if not changes.allows(f"Upload {called} of the pipeline {self.pipeline_name}."):
            return None
        pipeline = server.ensure(
            self._pipeline,
            server.client.pipelines.pipeline_service_create_pipeline,
            server.client.api_models.V2beta1Pipeline(
                display_name=self.pipeline_name, namespace=server.namespace
            ),
        )
        if name == LATEST:
            name = f"{self.pipeline_name}-{datetime.now(timezone.utc):%Y%m%d-%H%M%S}-{checksum[:6]}"
        with TemporaryFolder() as folder:
            file = Path(folder, "pipeline.yaml")
            file.write_text(text)
            version = server.ensure(
                lambda: self.find(name),
                server.client.pipeline_uploads.upload_pipeline_version,
                str(file),
                name=name,
                pipelineid=pipeline.pipeline_id,
                description=description,
            )
        return _holding(version, description)

    def find(self, name: str) -> Any:
        """The version with this name, or None if there is none."""
        if (pipeline := self._pipeline()) is None:
            return None
        if name == LATEST:
            return newest(self.server, pipeline.pipeline_id)
        return _first(self.server, pipeline.pipeline_id, filter=named(name))

    def _pipeline(self) -> Any:
        listing = self.server.client.pipelines.pipeline_service_list_pipelines
        return next(
            self.server.every(
                listing, "pipelines", namespace=self.server.namespace, filter=named(self.pipeline_name)
            ),
            None,
        )


def newest(server: Server, pipeline_id: str) -> Any:
    return _first(server, pipeline_id, sort_by="created_at desc")


def is_untagged(version: Any) -> bool:
    """Whether `publish` made up its name."""
    return bool(re.search(r"-\d{8}-\d{6}-[0-9a-f]{6}$", version.display_name))


def fetch(server: Server, pipeline_id: str, version_id: str) -> Any:
    """Reads a version with its template, which a list may leave out. Returns None if it has been deleted."""
    return server.call(server.client.pipelines.pipeline_service_get_pipeline_version, pipeline_id, version_id)


def template_of(server: Server, version: Any) -> Template:
    stored = fetch(server, version.pipeline_id, version.pipeline_version_id).pipeline_spec
    documents = (
        [stored["pipeline_spec"], stored.get("platform_spec", {})] if "pipeline_spec" in stored else [stored]
    )
    template = Template.parse(yaml.safe_dump_all(documents), f"The version {version.display_name}")
    template.uri = f"{version.pipeline_id}/{version.pipeline_version_id}"
    return template


def _holding(version: Any, description: str) -> Any:
    if version.description != description:
        raise InputError(
            f"The version {version.display_name} holds another template, and Kubeflow cannot move a name. Give a "
            "new --tag, or none."
        )
    return version


def _first(server: Server, pipeline_id: str, **which: str) -> Any:
    listing = server.client.pipelines.pipeline_service_list_pipeline_versions
    return next(server.every(listing, "pipeline_versions", pipeline_id, **which), None)
