"""The two pipelines. The compiler adds each parameter's default and description, from the settings."""

import contextlib
from collections.abc import Iterator
from typing import Any

from google_cloud_pipeline_components.v1.custom_job import CustomTrainingJobOp
from kfp import dsl

from components import steps
from components.deployment import Deployment
from components.platforms.vertex import placeholders
from components.platforms.vertex.job_spec import TRAINING_RETRIES
from trainer.settings import Settings

STEP_RETRIES = 1


def image_classifier(deployment: Deployment) -> Any:
    @dsl.pipeline(name="shardline", description="Labelled images in, a registered PyTorch model out.")
    def pipeline(
        data: str,
        root: str,
        model_name: str,
        model: str,
        image_size: int,
        epochs: int,
        batch_size: str,
        learning_rate: str,
        hardware: str,
        replicas: int,
        strategy: str,
        max_hours: float,
        min_accuracy: float,
        force: bool,
        overrides: str,
    ) -> None:
        form = _channels(locals())
        with _mailing(deployment):
            plan = _plan(deployment, form, custom_loop=False)
            with dsl.If(plan.outputs["Output"] == True, name="changed"):  # noqa: E712
                train = _train(deployment, _sized(steps.prepare, plan))
                evaluate = _sized(steps.evaluate, plan).after(train)
                _step(steps.register(run=plan.outputs["run"])).after(evaluate)

    return pipeline


def custom_loop(deployment: Deployment) -> Any:
    @dsl.pipeline(name="shardline-custom-loop", description="Your own training loop on your own TFRecords.")
    def pipeline(
        data: str,
        root: str,
        model_name: str,
        entry_point: str,
        code: str,
        epochs: int,
        batch_size: str,
        learning_rate: str,
        hardware: str,
        replicas: int,
        strategy: str,
        max_hours: float,
        force: bool,
        overrides: str,
    ) -> None:
        form = _channels(locals())
        with _mailing(deployment):
            plan = _plan(deployment, form, custom_loop=True)
            with dsl.If(plan.outputs["Output"] == True, name="changed"):  # noqa: E712
                _train(deployment, _sized(steps.prepare, plan))

    return pipeline


def _plan(deployment: Deployment, form: dict[str, Any], custom_loop: bool) -> dsl.PipelineTask:
    # The step takes the fields of both forms, and each form has only some of them.
    defaults = Settings().model_dump(include=set(steps.plan.component_spec.inputs))
    return _step(
        steps.plan(
            **defaults | form,
            deployment=deployment.model_dump_json(),
            custom_loop=custom_loop,
            # Every later step is given this run's folder, so none repeats even when caching is forced on.
            run_id=dsl.PIPELINE_JOB_NAME_PLACEHOLDER,
            pipeline_root=dsl.PIPELINE_ROOT_PLACEHOLDER,
            project=placeholders.PROJECT,
            region=placeholders.REGION,
        )
    )


def _train(deployment: Deployment, prepare: dsl.PipelineTask) -> dsl.PipelineTask:
    task = CustomTrainingJobOp(
        **{name: output for name, output in prepare.outputs.items() if name != "data_report"},
        restart_job_on_worker_restart=True,
        service_account=deployment.service_account or placeholders.SERVICE_ACCOUNT,
        # No placeholders for these two: one that Vertex left as text would fail every job.
        network=deployment.network,
        encryption_spec_key_name=deployment.encryption_key,
    )
    return _step(task, TRAINING_RETRIES).set_display_name("train")


def _sized(step: Any, plan: dsl.PipelineTask) -> dsl.PipelineTask:
    """A step that reads every image, on a machine that follows the data's size."""
    cpu, memory = plan.outputs["cpu"], plan.outputs["memory"]
    return (
        _step(step(run=plan.outputs["run"], cpu=cpu, memory=memory))
        .set_cpu_limit(cpu)
        .set_memory_limit(memory)
    )


def _step(task: dsl.PipelineTask, retries: int = STEP_RETRIES) -> dsl.PipelineTask:
    # KFP's cache cannot see into a bucket. Steps skip finished work by their own markers.
    return task.set_caching_options(False).set_retry(retries, backoff_duration="30s")


def _channels(names: dict[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in names.items() if name != "deployment"}


@contextlib.contextmanager
def _mailing(deployment: Deployment) -> Iterator[None]:
    """An exit handler cannot be conditional, so e-mail is chosen when compiling."""
    if not deployment.emails:
        yield
        return
    from google_cloud_pipeline_components.v1.vertex_notification_email import VertexNotificationEmailOp

    with dsl.ExitHandler(VertexNotificationEmailOp(recipients=deployment.emails).set_caching_options(False)):
        yield
