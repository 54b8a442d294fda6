"""shardline.toml: where things are in Google Cloud or on a cluster, and the settings that commands start from."""

import os
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import tomli
from pydantic import BaseModel, ConfigDict, ValidationError, field_validator

from components.sources.text import decode_text
from components.template_config import FORMS, KubeflowCluster, TemplateConfig
from trainer import storage
from trainer.errors import InputError, did_you_mean
from trainer.settings import Settings, parse_settings

DEFAULT_FILE = "shardline.toml"
PATH_SETTINGS = ("code", "initial_weights", "corrections", "new_labels", "unlabelled", "costs")

_REPOSITORY = (r"[a-z]([a-z0-9-]{0,61}[a-z0-9])?", "the repository's name alone, such as shardline-images")
_FORMS = {
    "project": (r"[a-z][a-z0-9-]{4,28}[a-z0-9]", "the project's id, not its name or number"),
    "region": (r"[a-z]+-[a-z]+\d+", "a region such as us-central1, not a zone"),
    "bucket": (r"(gs://)?[a-z0-9][a-z0-9._-]+[a-z0-9](/[^\\]*)?", "gs://BUCKET or gs://BUCKET/FOLDER"),
    "build_service_account": FORMS["service_account"],
    "image_repository": _REPOSITORY,
    "template_repository": _REPOSITORY,
}


class KubeflowTable(KubeflowCluster):
    """[kubeflow]: the cluster, and what only the commands need."""

    model_config = ConfigDict(extra="forbid", coerce_numbers_to_str=True, str_strip_whitespace=True)

    host: str = ""  # blank: as kfp.Client finds it, such as from inside the cluster
    namespace: str = ""  # only where Kubeflow has several users
    service_account: str = ""
    root: str = ""

    @field_validator("host")
    @classmethod
    def _api_address(cls, host: str) -> str:
        """The API's address, without the page and the profile that a browser's address bar adds."""
        if not host.startswith(("http://", "https://")):
            raise InputError(f"kubeflow.host cannot be {host!r}. Begin it with http:// or https://.")
        return re.split(r"[?#]", host)[0].replace("/_/pipeline", "/pipeline").rstrip("/")

    @property
    def cluster(self) -> KubeflowCluster:
        return KubeflowCluster(**self.model_dump(include=set(KubeflowCluster.model_fields)))


class Config(BaseModel):
    model_config = ConfigDict(extra="forbid", coerce_numbers_to_str=True, str_strip_whitespace=True)

    project: str = ""
    region: str = ""
    bucket: str = ""
    service_account: str = ""
    build_service_account: str = ""
    image_repository: str = "shardline-images"
    template_repository: str = "shardline-templates"
    network: str = ""
    encryption_key: str = ""
    tensorboard: str = ""
    emails: list[str] = []
    cpu_image: str = ""  # images built elsewhere, which `publish` then does not build
    gpu_image: str = ""
    tpu_image: str = ""
    serving_image: str = ""
    prebuilt_image: str = ""
    labels: dict[str, str] = {}
    build: dict[str, str] = {}  # the Dockerfile's build arguments
    kubeflow: KubeflowTable | None = None
    settings: dict[str, Any] = {}

    @property
    def root(self) -> str:
        """The folder for runs on Vertex AI. A bare bucket gets a subfolder, so that it can hold the images too."""
        name, _, folder = self.bucket.removeprefix("gs://").partition("/")
        return f"gs://{name}/{folder.strip('/') or 'shardline'}" if name else ""

    @property
    def bucket_name(self) -> str:
        return self.bucket.removeprefix("gs://").partition("/")[0]

    @property
    def parent(self) -> str:
        return f"projects/{self.project}/locations/{self.region}"

    @property
    def kubeflow_root(self) -> str:
        table = self.kubeflow or KubeflowTable()
        return table.root.rstrip("/") or (f"{table.mount}/shardline" if table.volume else self.root)

    @property
    def default_platform(self) -> str:
        """Kubeflow for a file that has [kubeflow] and no project, and otherwise Vertex AI."""
        return "kubeflow" if self.kubeflow and not self.project else "vertex"

    def template_config(
        self, email: Sequence[str] = (), platform: str = "vertex", **given: str | None
    ) -> TemplateConfig:
        """What a template for `platform` is compiled with. Image options from the command line override the file's."""
        fields = self.model_dump(include=set(TemplateConfig.model_fields) - {"kubeflow"}) | {
            "root": self.root
        }
        if platform == "kubeflow":
            fields |= {"kubeflow": (self.kubeflow or KubeflowTable()).cluster, "root": self.kubeflow_root}
        fields |= {name: value for name, value in (given | {"emails": list(email)}).items() if value}
        fields["default_gpu_build"] = not fields["gpu_image"] and "GPU_TORCH_INDEX" not in self.build
        return TemplateConfig(**{name: value for name, value in fields.items() if value})

    def require_cloud(self) -> "Config":
        if self.default_platform == "kubeflow":
            raise InputError(
                "Only Vertex AI has this, and the configuration names a Kubeflow cluster but no project. Name "
                "another file with --config."
            )
        if missing := [name for name in ("project", "region", "bucket") if not getattr(self, name)]:
            raise InputError(
                f"No {' or '.join(missing)} is configured. Run `shardline init`, which writes "
                f"{DEFAULT_FILE}, or name your file with --config."
            )
        return self


def load_config(file: str | None) -> Config:
    if file is None and not os.path.exists(DEFAULT_FILE):
        return Config()
    path = Path(file or DEFAULT_FILE).expanduser()
    if not path.is_file():
        raise InputError(f"There is no configuration file {path}. `shardline init` writes one.")
    try:
        config = parse_config(_read(path))
    except InputError as error:
        raise InputError(f"{path}: {error}") from None
    for name in PATH_SETTINGS:
        if is_local_path(location := str(config.settings.get(name, ""))):
            config.settings[name] = os.path.abspath(
                path.parent / os.path.expanduser(location.replace("\\", "/"))
            )
    backbone = path.parent / str(config.settings.get("embedding_model"))
    if "embedding_model" in config.settings and backbone.is_dir():  # or else it names a model on the hub
        config.settings["embedding_model"] = os.path.abspath(backbone)
    return config


def parse_config(values: Mapping[str, Any]) -> Config:
    fields = _with_plain_keys(values)
    for name in sorted(fields.keys() - Config.model_fields.keys()):
        if name in Settings.model_fields:
            raise InputError(f"{name} is a setting. Move it below the line [settings].")
        if name in KubeflowTable.model_fields:
            raise InputError(f"{name} is for Kubeflow. Move it below the line [kubeflow].")
        raise InputError(f"Unknown key '{name}'.{did_you_mean(name, Config.model_fields)}")
    if isinstance(fields.get("kubeflow"), dict):
        fields["kubeflow"] = _kubeflow_keys(fields["kubeflow"])
    if isinstance(fields.get("emails"), str):
        fields["emails"] = fields["emails"].replace(",", " ").split()
    try:
        config = Config(**{name: value for name, value in fields.items() if value != ""})
    except ValidationError as error:
        first = error.errors()[0]
        raise InputError(
            f"{'.'.join(map(str, first['loc']))} cannot be {first['input']!r}. {first['msg']}."
        ) from None
    config.project, config.region = config.project.lower(), config.region.lower()
    config.service_account = config.service_account.lower()
    config.build = {name.upper(): value for name, value in config.build.items()}
    config.settings = _with_plain_keys(config.settings)
    _check(config)
    return config


def is_local_path(value: str) -> bool:
    return value.strip().lower() not in ("", "none") and not storage.is_bucket(value.strip())


def _read(path: Path) -> dict[str, Any]:
    text = decode_text(path.read_bytes(), "The file")
    lines = re.split(r"\r\n|\r|\n", text.replace("\N{NO-BREAK SPACE}", " "))  # as pasted from a web page
    try:
        return tomli.loads("\n".join(lines))
    except tomli.TOMLDecodeError as error:
        number = re.search(r"line (\d+)", str(error))
        line = lines[int(number[1]) - 1 if number else -1].strip()
        advice = (
            "Use / in paths." if "\\" in line else 'Write each key once, as name = "text" in straight quotes.'
        )
        raise InputError(f"Cannot read `{line[:120]}`: {error}. {advice}") from None


def _with_plain_keys(table: Mapping[str, Any]) -> dict[str, Any]:
    plain: dict[str, Any] = {}
    for given, value in table.items():
        name = given.strip().lower().replace("-", "_")
        if name in plain:
            raise InputError(f"{name} is given twice. Keep one.")
        # In double quotes, TOML reads the \n of "models\net.py" as a line break.
        if isinstance(value, str) and re.search(r"[\x00-\x1f]", value):
            raise InputError(
                f"{name} = {value!r} holds a control character. Use / in paths, not a backslash."
            )
        plain[name] = value
    return plain


def _kubeflow_keys(table: Mapping[str, Any]) -> dict[str, Any]:
    fields = _with_plain_keys(table)
    for name in sorted(fields.keys() - KubeflowTable.model_fields.keys()):
        if name in Config.model_fields or name in Settings.model_fields:
            place = "above the first [table]" if name in Config.model_fields else "below the line [settings]"
            raise InputError(f"{name} does not belong under [kubeflow]. Move it {place}.")
        raise InputError(
            f"Unknown key '{name}' under [kubeflow].{did_you_mean(name, KubeflowTable.model_fields)}"
        )
    if isinstance(fields.get("mount"), str):
        fields["mount"] = fields["mount"].rstrip("/") or "/"
    return {name: value for name, value in fields.items() if value != ""}


def _check(config: Config) -> None:
    if storage.scheme(config.bucket) == "s3":
        raise InputError(
            f"bucket is for Vertex AI, which has only gs://. Set root = {config.bucket!r} under [kubeflow]."
        )
    for name, (pattern, form) in _FORMS.items():
        if (value := getattr(config, name)) and not re.fullmatch(pattern, value):
            raise InputError(f"{name} cannot be {value!r}. Give {form}.")
    for table in ("settings", "labels", "build"):
        for name in map(str.lower, getattr(config, table)):
            if name in Config.model_fields and (table != "labels" or name == "service_account"):
                raise InputError(f"{name} does not belong under [{table}]. Move it above the first [table].")
    config.template_config()
    parse_settings(config.settings)
