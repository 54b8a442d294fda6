"""The steps as KFP sees them. KFP copies each function's source into the template, hence the inner imports."""

from typing import NamedTuple

from kfp import dsl
from kfp.dsl import HTML, ClassificationMetrics, Metrics, Output

from components.deployment import UNPUBLISHED_IMAGE

step = dsl.component(base_image=UNPUBLISHED_IMAGE, install_kfp_package=False)


# The local runner can test only an output that is named Output.
@step
def plan(
    data: str,
    root: str,
    overrides: str,
    deployment: str,
    custom_loop: bool,
    run_id: str,
    pipeline_root: str,
    project: str,
    region: str,
    model_name: str,
    epochs: int,
    batch_size: str,
    learning_rate: str,
    hardware: str,
    replicas: int,
    strategy: str,
    max_hours: float,
    force: bool,
    model: str,
    image_size: int,
    min_accuracy: float,
    entry_point: str,
    code: str,
) -> NamedTuple("Outputs", [("Output", bool), ("run", str), ("cpu", str), ("memory", str)]):  # type: ignore[valid-type]
    arguments = dict(locals())
    from components.run.step_runtime import start_run

    return start_run(**arguments)


# `cpu` and `memory` are inputs because the compiler cannot otherwise use them as limits inside a condition.
@step
def prepare(run: str, cpu: str, memory: str, data_report: Output[HTML]) -> NamedTuple(  # type: ignore[valid-type]
    "Outputs",
    [
        ("display_name", str),
        ("worker_pool_specs", list),
        ("timeout", str),
        ("strategy", str),
        ("labels", dict),
        ("base_output_directory", str),
        ("enable_web_access", bool),
    ],
):
    from components.run.prepare_step import prepare_run
    from components.run.step_runtime import running
    from trainer import storage

    with running(run) as run_plan:
        job_inputs, report = prepare_run(run_plan)
        storage.write_bytes(data_report.uri, report)
    return tuple(job_inputs.values())


@step
def evaluate(
    run: str,
    cpu: str,
    memory: str,
    metrics: Output[Metrics],
    confusion_matrix: Output[ClassificationMetrics],
    report: Output[HTML],
) -> None:
    from components.evaluation.evaluate import evaluate_run
    from components.run.step_runtime import running
    from trainer import storage

    with running(run) as run_plan:
        storage.write_bytes(report.uri, storage.read_bytes(evaluate_run(run_plan, metrics, confusion_matrix)))


@step
def register(run: str) -> str:
    from components.run.register import register_run
    from components.run.step_runtime import running

    with running(run) as run_plan:
        return register_run(run_plan).outcome
