"""The steps as KFP sees them. KFP copies each function's source into the template, hence the inner imports.

`shardline.components()` gives them their image, and makes tasks of them as the shipped pipeline does.
"""

from typing import NamedTuple

from kfp import dsl
from kfp.dsl import HTML, ClassificationMetrics, Dataset, Input, Metrics, Model, Output

from components import parameters
from components.platforms.vertex import job_spec
from components.template_config import UNPUBLISHED_IMAGE
from trainer.settings import Settings

# For a preview, KFP would import torch in every step that gives a Model.
step = dsl.component(base_image=UNPUBLISHED_IMAGE, install_kfp_package=False, artifact_previews=False)


# The local runner can test only an output that is named Output.
@step
def plan(
    data: str,
    root: str = "auto",
    overrides: str = "none",
    deployment: str = "{}",
    custom_loop: bool = False,
    judges_given: bool = False,
    run_id: str = "",
    pipeline_root: str = "",
    project: str = "",
    region: str = "",
    # The settings that have a field in a form. Left out, each has its own default.
    model_name: str | None = None,
    epochs: int | None = None,
    batch_size: str | None = None,
    learning_rate: str | None = None,
    hardware: str | None = None,
    replicas: int | None = None,
    strategy: str | None = None,
    max_hours: float | None = None,
    force: bool | None = None,
    model: str | None = None,
    image_size: int | None = None,
    min_accuracy: float | None = None,
    entry_point: str | None = None,
    code: str | None = None,
    scorer: str | None = None,
    predictor: str | None = None,
) -> NamedTuple(  # type: ignore[valid-type]
    "Outputs",
    [
        ("Output", bool),
        ("run", str),
        ("cpu", str),
        ("memory", str),
        ("has_workers", bool),
        ("workers", list),
    ],
):
    """Checks the settings and the champion, lists the data, and says whether anything has changed."""
    arguments = dict(locals())
    try:
        from components.run import entries
    except ImportError as error:
        raise SystemExit(
            f"The image is older than this template ({error}). Run `shardline publish`."
        ) from None

    return entries.plan(steps_version=7, **arguments)


PLACEHOLDERS = {
    # Every later step is given this run's folder, so none repeats even when caching is forced on.
    "run_id": dsl.PIPELINE_JOB_NAME_PLACEHOLDER,
    "pipeline_root": dsl.PIPELINE_ROOT_PLACEHOLDER,
    "project": job_spec.PROJECT_PLACEHOLDER,
    "region": job_spec.REGION_PLACEHOLDER,
}
# The real defaults. The copied source cannot refer to them, and a runner would fill in placeholders there.
for _name, _input in plan.component_spec.inputs.items():
    _input.default = (
        parameters.default_of(_name)
        if _name in Settings.model_fields
        else PLACEHOLDERS.get(_name, _input.default)
    )


# `cpu` and `memory` are inputs because the compiler cannot otherwise use them as limits inside a condition.
@step
def convert(run: str, worker: str, cpu: str = "", memory: str = "") -> None:
    """Converts one worker's share of the new images, for the prepare step to pick up."""
    from components.run import entries

    entries.convert(run, worker)


@step
def prepare(
    run: str, data_report: Output[HTML], dataset: Output[Dataset], cpu: str = "", memory: str = ""
) -> NamedTuple(  # type: ignore[valid-type]
    "Outputs",
    [
        ("display_name", str),
        ("worker_pool_specs", list),
        ("timeout", str),
        ("strategy", str),
        ("labels", dict),
        ("base_output_directory", str),
        ("enable_web_access", bool),
        ("tensorboard", str),
    ],
):
    """Converts new images to shards, and settles the training job."""
    from components.run import entries

    return entries.prepare(run, data_report, dataset)


@step
def train(run: str, dataset: Input[Dataset]) -> str:
    """Runs the replicas as a Kubernetes Job, and shows their logs. Gives the job's name."""
    from components.run import entries

    return entries.train(run)


@step
def weigh(run: str, training_job: str = "") -> NamedTuple(  # type: ignore[valid-type]
    "Outputs",
    [("Output", bool), ("run", str), ("cpu", str), ("memory", str)],
):
    """Says whether a custom loop's model is to be judged, and on how large a machine."""
    from components.run import entries

    return entries.weigh(run)


@step
def evaluate(
    run: str,
    metrics: Output[Metrics],
    confusion_matrix: Output[ClassificationMetrics],
    report: Output[HTML],
    model: Output[Model],
    cpu: str = "",
    memory: str = "",
    dataset: Input[Dataset] = None,
    training_job: str = "",  # Google's op gives no artifact, so its one output is what this step waits for
    given_model: Input[Model] = None,
) -> None:
    """Scores the given or else the trained model, and the champion, and applies the gate."""
    from components.run import entries

    entries.evaluate(run, dataset, model, metrics, confusion_matrix, report, given_model)


@step
def register(run: str, model: Input[Model] = None, objection: str = "") -> str:
    """Makes the model the default version, if the gate passed and there is no objection."""
    from components.run import entries

    return entries.register(run, model, objection)


@step
def result(run: str, model: Output[Model]) -> NamedTuple(  # type: ignore[valid-type]
    "Outputs",
    [("outcome", str), ("version", int), ("Output", bool)],
):
    """How the run ended, the champion after it (version 0 when there is none), and whether to deploy it."""
    from components.run import entries

    return entries.result(run, model)


@step
def deploy(run: str) -> str:
    """Brings the run's endpoint to the default version. Gives the endpoint's name, or nothing without one."""
    from components.run import entries

    return entries.deploy(run)
