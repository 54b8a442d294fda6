"""The two pipelines. Their forms follow from the plan step's declaration and from the settings."""

import inspect
import typing
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from kfp import dsl

from components import steps
from components.parameters import default_of, description_of
from components.template_config import TemplateConfig
from pipelines.tasks import Tasks
from pipelines.template import plan_arguments
from trainer.settings import Settings

ONLY_FOR_IMAGES = ("model", "image_size", "min_accuracy")
ONLY_FOR_LOOPS = ("entry_point", "code", "scorer", "predictor")

DESCRIPTIONS = {
    "data": "Where the labelled images are (gs://...): a folder with one folder for each class; a table, "
    "workbook or export of labels; a zip or tar archive; Parquet or TFRecords. Or a managed image dataset, as "
    "projects/PROJECT/locations/REGION/datasets/ID.",
    "root": "The gs:// folder for datasets, checkpoints, models and run records. Keep it the same from run to "
    "run. auto: the run's output location.",
    "overrides": "Any other settings, as name=value, name=value; for example seed=1, warm_start=true. They win "
    "over the fields of this form.",
}
CUSTOM_LOOP_DATA = (
    "The file or folder, in a bucket or on a cluster's volume, that the entry point and the scorer read."
)


class Outputs(NamedTuple):
    outcome: str
    version: int
    model: dsl.Model


def image_classifier(template_config: TemplateConfig, defaults: Mapping[str, Any] | None = None) -> Any:
    """The pipeline for labelled images. `defaults` are raw settings, and fill its form."""
    tasks = Tasks(template_config)

    def work(**form: Any) -> Any:
        plan = tasks.plan(**form)
        with tasks.if_changed(plan):
            prepare = tasks.prepare(plan)
            evaluate = tasks.evaluate(plan, prepare, tasks.train(prepare))
            tasks.register(plan, evaluate)
        return plan.outputs["run"]

    about = "Labelled images in, a registered PyTorch model out."
    return _with_result(
        tasks,
        work,
        "shardline",
        about,
        form_fields(custom_loop=False),
        defaults,
        {},
        deploying=True,
    )


def custom_loop(template_config: TemplateConfig, defaults: Mapping[str, Any] | None = None) -> Any:
    tasks = Tasks(template_config)

    def work(**form: Any) -> Any:
        plan = tasks.plan(**form, custom_loop=True)
        with tasks.if_changed(plan):
            prepare = tasks.prepare(plan)
            train = tasks.train(prepare)
            weigh = tasks.weigh(plan, train)
            with tasks.if_scored(weigh):
                tasks.register(weigh, tasks.evaluate(weigh, prepare, train))
        return plan.outputs["run"]

    about, descriptions = (
        "Your own training loop on your own data. With a scorer, a registered model out.",
        {"data": CUSTOM_LOOP_DATA},
    )
    return _with_result(
        tasks, work, "shardline-custom-loop", about, form_fields(custom_loop=True), defaults, descriptions
    )


def form_fields(custom_loop: bool) -> dict[str, type]:
    """The settings that have a field of their own, with that field's type."""
    declared = typing.get_type_hints(steps.plan.python_func)
    left_out = ONLY_FOR_IMAGES if custom_loop else ONLY_FOR_LOOPS
    return {
        name: typing.get_args(optional)[0]
        for name, optional in declared.items()
        if name in Settings.model_fields and name not in left_out
    }


def mailing(pipeline: Any, emails: list[str]) -> Any:
    """The same pipeline, and a mail when it ends in any way. An exit handler would let no output through."""
    if not emails:
        return pipeline
    from google_cloud_pipeline_components.v1.vertex_notification_email import VertexNotificationEmailOp

    signature = inspect.signature(pipeline.pipeline_func)

    def body(**arguments: Any) -> Any:
        whole = pipeline(**arguments).set_caching_options(False)
        mail = VertexNotificationEmailOp(recipients=emails).set_caching_options(False)
        mail.after(whole).ignore_upstream_failure()
        if hasattr(signature.return_annotation, "_fields"):
            return signature.return_annotation(**whole.outputs)
        return whole.output if whole.outputs else None

    inner = pipeline.pipeline_spec
    outer = _pipeline(
        body, signature, name=inner.pipeline_info.name, description=inner.pipeline_info.description
    )
    outer.pipeline_spec.root.input_definitions.CopyFrom(inner.root.input_definitions)
    outer.pipeline_spec.default_pipeline_root = inner.default_pipeline_root
    return outer


def _with_result(
    tasks: Tasks,
    work: Callable[..., Any],
    name: str,
    about: str,
    fields: Mapping[str, type],
    defaults: Mapping[str, Any] | None,
    descriptions: Mapping[str, str],
    deploying: bool = False,
) -> Any:
    """Wraps `work` in an inner pipeline and adds the result step, which then runs whether or not anything changed."""
    template_config, target = tasks.template_config, tasks.target
    fields = {field: kind for field, kind in fields.items() if field not in target.left_out}
    descriptions = {**DESCRIPTIONS, **target.descriptions, **descriptions}
    values = {"root": template_config.root or "auto"}
    values |= {field: kind(default_of(field)) for field, kind in fields.items()}
    values |= {"overrides": "none"} | plan_arguments(defaults or {}, fields)
    either = inspect.Parameter.POSITIONAL_OR_KEYWORD
    form = [inspect.Parameter("data", either, annotation=str)]
    form += [
        inspect.Parameter(key, either, default=value, annotation=type(value)) for key, value in values.items()
    ]
    inner = _pipeline(work, inspect.Signature(form, return_annotation=str), name="steps")

    def body(**arguments: Any) -> Outputs:
        # Its inputs are the same every week, so a runner that cached it would never see new images.
        whole = inner(**arguments).set_caching_options(False)
        result = tasks.result(whole.output)
        if deploying:
            with tasks.if_deploying(result):
                tasks.deploy(whole.output)
        return Outputs(*(result.outputs[name] for name in Outputs._fields))

    pipeline = _pipeline(
        body,
        inspect.Signature(form, return_annotation=Outputs),
        name=name,
        description=about if template_config.published else about + target.unpublished,
        pipeline_root=target.pipeline_root,
    )
    for field, parameter in pipeline.pipeline_spec.root.input_definitions.parameters.items():
        parameter.description = descriptions.get(field) or description_of(field)
    return mailing(pipeline, template_config.emails)


def _pipeline(body: Callable[..., Any], signature: inspect.Signature, **options: Any) -> Any:
    """Makes a KFP pipeline of `body`, with the parameters of `signature`."""

    def function(*channels: Any) -> Any:
        return body(**dict(zip(signature.parameters, channels, strict=True)))

    function.__signature__ = signature  # type: ignore[attr-defined]
    return dsl.pipeline(**options)(function)
