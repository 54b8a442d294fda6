"""From the graph to the template's YAML, and from typed settings to the template's parameters."""

import tempfile
import warnings
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from components.deployment import STEP_OUTPUTS, UNPUBLISHED_IMAGE, Deployment
from components.run.file_uri import to_parameter
from trainer import storage
from trainer.settings import Settings, format_overrides, parse_settings

SHARED_FIELDS = (
    "model_name",
    "epochs",
    "batch_size",
    "learning_rate",
    "hardware",
    "replicas",
    "strategy",
    "max_hours",
    "force",
)
IMAGE_FIELDS = (*SHARED_FIELDS, "model", "image_size", "min_accuracy")
CUSTOM_LOOP_FIELDS = (*SHARED_FIELDS, "entry_point", "code")
TEXT_FIELDS = ("batch_size", "learning_rate")  # numbers that may be auto

DESCRIPTIONS = {
    "data": "Where the labelled images are (gs://...): a folder with one folder for each class, a CSV or JSONL "
    "table of labels, or TFRecords.",
    "root": "The gs:// folder for datasets, checkpoints, models and run records. Keep it the same from run to "
    "run. auto: the run's output location.",
    "overrides": "Any other settings, as name=value, name=value; for example seed=1, warm_start=true. They win "
    "over the fields of this form.",
}
CUSTOM_LOOP_DATA = "The folder of TFRecord files (gs://...) that the entry point reads."
UNPUBLISHED_NOTE = " Compiled without images, so it cannot run on Vertex AI: use `shardline publish`."


def compile_template(
    deployment: Deployment, defaults: Mapping[str, Any] | None = None, custom_loop: bool = False
) -> str:
    """The same arguments give the same bytes. `defaults` are typed settings, and fill the form."""
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # Google's packages announce the end dates of Python versions
        from kfp import compiler

        from pipelines import graph

    pipeline = graph.custom_loop(deployment) if custom_loop else graph.image_classifier(deployment)
    spec = pipeline.pipeline_spec
    fields = CUSTOM_LOOP_FIELDS if custom_loop else IMAGE_FIELDS
    values = {"root": deployment.root or "auto", "overrides": "none", **_form_values(Settings(), fields)}
    values |= parameters("", "", defaults or {}, custom_loop)
    descriptions = DESCRIPTIONS | ({"data": CUSTOM_LOOP_DATA} if custom_loop else {})
    for name, parameter in spec.root.input_definitions.parameters.items():
        parameter.description = descriptions.get(name) or Settings.model_fields[name].description
        if name != "data":
            parameter.is_optional = True
            _assign(parameter.default_value, values[name])
    for executor in spec.deployment_spec["executors"].values():
        if executor["container"]["image"] == UNPUBLISHED_IMAGE:
            executor["container"]["image"] = deployment.cpu_image
    if deployment.cpu_image == UNPUBLISHED_IMAGE:
        spec.pipeline_info.description += UNPUBLISHED_NOTE
        pipeline.description = spec.pipeline_info.description  # for the comment that heads the file
    if deployment.root:
        spec.default_pipeline_root = f"{deployment.root}/{STEP_OUTPUTS}"

    with tempfile.TemporaryDirectory() as folder:
        file = Path(folder, "pipeline.yaml")
        compiler.Compiler().compile(pipeline, str(file))
        return file.read_text()


def parameters(
    data: str, root: str, typed: Mapping[str, Any], custom_loop: bool | None = None
) -> dict[str, Any]:
    """Only what was typed. Settings that have no field of their own go into `overrides`."""
    for name, value in {"--out": root, **typed}.items():
        storage.require_text(name, str(value))
    settings = parse_settings(typed)
    if custom_loop is None:
        custom_loop = settings.entry_point != "none"
    fields = CUSTOM_LOOP_FIELDS if custom_loop else IMAGE_FIELDS
    data = data if custom_loop else to_parameter(data)  # a custom loop's job has to carry the name itself
    storage.require_text("The data", data)
    given = sorted(settings.model_fields_set)
    values = {"data": data} | _form_values(settings, tuple(name for name in given if name in fields))
    if others := {name: getattr(settings, name) for name in given if name not in fields}:
        values["overrides"] = format_overrides(others)
    return values | ({"root": root} if root else {})


def _form_values(settings: Settings, fields: tuple[str, ...]) -> dict[str, Any]:
    return {
        name: str(getattr(settings, name)) if name in TEXT_FIELDS else getattr(settings, name)
        for name in fields
    }


def _assign(slot: Any, value: str | float | bool) -> None:
    kind = "bool" if isinstance(value, bool) else "string" if isinstance(value, str) else "number"
    setattr(slot, f"{kind}_value", value)
