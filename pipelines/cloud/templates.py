"""Compiled templates: in a file, or in Artifact Registry under a tag."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import yaml
from google.api_core import exceptions
from google.cloud.artifactregistry_v1 import ArtifactRegistryClient

from components.deployment import Deployment
from components.platforms.vertex import clients
from pipelines.cloud.calls import require_repository
from pipelines.cloud.images import require_registrable
from pipelines.config import Config
from trainer import storage
from trainer.errors import InputError
from trainer.settings import Settings, parse_overrides

CLASSIFIER, CUSTOM_LOOP = "shardline", "shardline-custom-loop"
MOST_TAGS = 8
COMPILED_IN = ("service_account", "network", "encryption_key")
ENTRY_POINT_RULE = (
    "The custom-loop template and the setting entry_point go together. Give both --custom-loop and "
    "--set entry_point=package.module:function, or neither."
)


@dataclass
class Template:
    spec: dict[str, Any]
    uri: str = ""  # by digest; blank for a file
    tag: str = ""  # the tag that it was found under

    @property
    def name(self) -> str:
        return str(self.spec["pipelineInfo"]["name"])

    @property
    def form_defaults(self) -> dict[str, Any]:
        fields = self.spec["root"]["inputDefinitions"]["parameters"]
        return {name: field.get("defaultValue") for name, field in fields.items()}

    @property
    def overrides(self) -> dict[str, str]:
        """The settings that the template was published with, where they have no field of their own."""
        return parse_overrides(self.form_defaults["overrides"])

    @property
    def settings(self) -> dict[str, Any]:
        """What a run gets when nothing is filled in."""
        fields = {name: value for name, value in self.form_defaults.items() if name in Settings.model_fields}
        return fields | self.overrides

    @property
    def deployment(self) -> Deployment:
        return Deployment.model_validate_json(self._deployment_input()["constant"])

    @deployment.setter
    def deployment(self, deployment: Deployment) -> None:
        self._deployment_input()["constant"] = deployment.model_dump_json()
        self.uri = ""  # no longer what was published

    def _deployment_input(self) -> dict[str, str]:
        # With e-mail the steps sit one level down, inside the exit handler.
        for component in (self.spec["root"], *self.spec["components"].values()):
            if plan := component.get("dag", {}).get("tasks", {}).get("plan"):
                return plan["inputs"]["parameters"]["deployment"]["runtimeValue"]
        raise KeyError("plan")


def load_template(config: Config, reference: str, custom_loop: bool) -> Template:
    """`reference` is a tag, a sha256: digest, or a compiled file."""
    if "/" in reference or reference.lower().endswith((".yaml", ".yml")):
        try:
            return _parsed(storage.read_bytes(storage.absolute(reference)), reference)
        except FileNotFoundError:
            raise InputError(
                f"There is no template file {reference}. `shardline compile` writes one."
            ) from None
    name = CUSTOM_LOOP if custom_loop else CLASSIFIER
    tags = published_tags(config, name)
    uri = f"{_address(config)}/{name}/{tags.get(reference, reference)}"
    try:
        if reference in tags or re.fullmatch(r"sha256:[0-9a-f]{64}", reference):
            template = _parsed(clients.http("GET", uri).content, uri)
            template.uri, template.tag = uri, reference if reference in tags else ""
            return template
    except exceptions.NotFound:
        pass
    require_repository(config, config.template_repository, "KFP")
    publish = f"`shardline publish{' --custom-loop' if custom_loop else ''}`"
    remedy = f"Its tags are: {', '.join(sorted(tags))}." if tags else f"Run {publish} first."
    raise InputError(f"There is no template {name}:{reference} in {config.template_repository}. {remedy}")


def require_suitable(config: Config, template: Template) -> None:
    """The training job and the model take these values from the template, whatever the run is given."""
    deployment = template.deployment
    changed = [
        f"{name} is {wanted} in the configuration and {getattr(deployment, name) or 'unset'} in the template"
        for name in COMPILED_IN
        if (wanted := getattr(config, name)) and wanted != getattr(deployment, name)
    ]
    if changed:
        raise InputError(
            f"{'; '.join(changed)}. That would reach only part of a run, so publish again "
            "(or compile again, for a file)."
        )
    if template.name == CLASSIFIER:
        require_registrable(deployment.cpu_image, config.region)


def published_tags(config: Config, name: str) -> dict[str, str]:
    """The digest under each tag."""
    package = f"{config.parent}/repositories/{config.template_repository}/packages/{name}"
    try:
        tags = clients.client(ArtifactRegistryClient).list_tags(parent=package, **clients.PATIENT)
        return {storage.name(tag.name): storage.name(tag.version) for tag in tags}
    except exceptions.NotFound:
        return {}


def check_tags(tags: Sequence[str]) -> None:
    for tag in tags:
        if not re.fullmatch(r"\w[\w.-]{0,127}", tag, re.ASCII):
            raise InputError(f"The tag {tag!r} is not valid. Use letters, digits, '.', '_' and '-'.")
    if len(tags) > MOST_TAGS:
        raise InputError(f"A template takes at most {MOST_TAGS} tags at a time.")


def upload_template(config: Config, text: str, tags: Sequence[str]) -> str:
    """Returns its address, by digest. The request is that of KFP's RegistryClient, which cannot retry."""
    reply = clients.http(
        "POST",
        _address(config),
        data={"tags": ",".join(tags)},
        files={"content": ("pipeline.yaml", text.encode())},
    )
    return f"{_address(config)}/{reply.text.strip()}"


def _address(config: Config) -> str:
    return f"https://{config.region}-kfp.pkg.dev/{config.project}/{config.template_repository}"


def _parsed(data: bytes, source: str) -> Template:
    try:
        template = Template(next(yaml.safe_load_all(data)))
        published = template.name in (CLASSIFIER, CUSTOM_LOOP) and template.deployment.published
    except (yaml.YAMLError, StopIteration, KeyError, TypeError, AttributeError, ValueError):
        raise InputError(f"{source} is not a Shardline template. `shardline compile` writes one.") from None
    if not published:
        raise InputError(
            f"{source} was compiled without images, so Vertex cannot run it. Run `shardline publish`, "
            "or compile with --cpu-image and --gpu-image."
        )
    return template
