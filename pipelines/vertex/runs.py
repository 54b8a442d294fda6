"""The request that starts a run, now or on a schedule."""

import secrets
from collections.abc import Mapping
from datetime import datetime, timezone
from typing import Any

from google.api_core import exceptions
from google.cloud.aiplatform_v1 import PipelineJob, PipelineServiceClient
from google.protobuf.json_format import MessageToDict, ParseDict

from components.hardware import caution, machine_for
from components.platforms.locations import data_location, is_managed
from components.platforms.vertex import clients, datasets
from components.platforms.vertex.job_spec import training_image
from components.platforms.vertex.quota import check_quota
from components.records.deployed import deploys
from components.run.plan import files_named_by, refuse_managed
from components.template_config import STEP_OUTPUTS, TemplateConfig
from pipelines.config import Config
from pipelines.remote.reporting import Changes
from pipelines.remote.uploads import upload_trainer_package, with_files_uploaded
from pipelines.remote.weights import prefetch_weights
from pipelines.template import ENTRY_POINT_RULE, Template
from pipelines.vertex.errors import console_link
from pipelines.vertex.templates import require_suitable
from trainer import storage
from trainer.errors import InputError
from trainer.host import progress
from trainer.settings import parse_settings
from trainer.storage.gcs import MissingBucketError
from trainer.trainers.trainer import trainer_for
from trainer.workspace import Workspace

MODEL_LABEL = "shardline-model"


def use_package(
    config: Config, template: Template, package: bool, prebuilt_image: str | None, changes: Changes
) -> None:
    """Makes this one run train with the trainer that is installed here. The steps keep their image."""
    fields = {
        "prebuilt_image": prebuilt_image or config.prebuilt_image or template.template_config.prebuilt_image
    }
    if package:
        fields |= upload_trainer_package(config.root, changes)
    elif not prebuilt_image:
        return
    elif not template.template_config.package_uri:
        raise InputError("--prebuilt-image runs the trainer's package. Add --package.")
    template.template_config = TemplateConfig(**template.template_config.model_dump() | fields)


def pipeline_job(
    config: Config,
    template: Template,
    data: str,
    raw_settings: Mapping[str, Any],
    parameters: Mapping[str, Any] | None,
    changes: Changes,
) -> PipelineJob:
    """The request for one run. The template goes in unchanged, so each task keeps its own caching setting."""
    data = data_location(data)
    datasets.refuse_other_store(data)
    if not (datasets.is_gcs(data) or is_managed(data)):
        raise InputError(
            f"Vertex cannot read {data}, which is on this machine. Copy it with `gcloud storage rsync "
            f"--recursive FOLDER gs://{config.bucket_name}/images`, and give the gs:// location."
        )
    require_suitable(config, template)
    _require_bucket(config.root)
    if is_managed(data):
        if template.is_custom_loop:
            refuse_managed(data)
        datasets.check(data)
    else:
        _require_bucket(data)
    raw_settings = {
        name: value for name, value in raw_settings.items() if str(value).strip()
    }  # blank: the template's
    settings, template_config = parse_settings(template.settings | raw_settings), template.template_config
    training_image(machine_for(settings), template_config)
    for location in files_named_by(settings).values():
        datasets.refuse_other_store(location)
    if storage.is_bucket(settings.unlabelled):
        _require_bucket(settings.unlabelled)
    if template.is_custom_loop != trainer_for(settings).is_users_loop:
        raise InputError(ENTRY_POINT_RULE)
    if template.is_custom_loop:  # now, or a schedule would fail at every run
        trainer_for(settings).check(settings)
    if deploys(settings) and not template.has_deploy_step:
        raise InputError(
            f"The template has no deploy step, so nothing would reach the endpoint {settings.endpoint}. Add "
            "steps.deploy to your pipeline, or set endpoint=none."
        )
    check_quota(config.project, config.region, settings)
    if doubt := caution(settings):
        progress.warn(doubt)
    values = template.start(
        data,
        config.root,
        with_files_uploaded(config.root, template.overrides | raw_settings, changes),
        parameters,
    )
    settings = template.plan_settings(values)
    model_name = settings.model_name
    prefetch_weights(settings, Workspace.of(config.root, model_name), changes)
    key = template_config.encryption_key
    fields = {
        "display_name": model_name,
        "pipeline_spec": template.spec,
        "template_uri": template.uri,
        "runtime_config": {
            "gcs_output_directory": storage.join(config.root, STEP_OUTPUTS),
            "parameter_values": values,
        },
        "labels": template_config.labels | config.labels | {MODEL_LABEL: model_name},
        "service_account": template_config.service_account,
        "network": template_config.network,
        "encryption_spec": key and {"kms_key_name": key},
    }
    return PipelineJob.wrap(
        ParseDict({name: value for name, value in fields.items() if value}, PipelineJob.pb()())
    )


def start_run(config: Config, job: PipelineJob, changes: Changes) -> dict[str, Any]:
    if not changes.allows(f"Start a run in {config.region}: {describe_run(job)}."):
        return {"run_id": "", "name": "", "console": ""}
    started = datetime.now(timezone.utc)
    run_id = f"{job.display_name.replace('_', '-')}-{started:%Y%m%d-%H%M%S}-{secrets.token_hex(2)}"
    try:
        clients.client(PipelineServiceClient, config.region).create_pipeline_job(
            parent=config.parent, pipeline_job=job, pipeline_job_id=run_id, **clients.PATIENT
        )
    except exceptions.Conflict as error:
        # The id is new, so a run that has it is this request's own earlier attempt.
        if "exist" not in error.message.lower():
            raise
    return {
        "run_id": run_id,
        "name": f"{config.parent}/pipelineJobs/{run_id}",
        "console": console_link(config, f"locations/{config.region}/pipelines/runs/{run_id}"),
    }


def describe_run(job: PipelineJob) -> str:
    fields = MessageToDict(PipelineJob.pb(job))
    return Template(fields["pipelineSpec"]).describe_run(fields["runtimeConfig"]["parameterValues"])


def _require_bucket(location: str) -> None:
    """Refuses a missing bucket, which Vertex would take minutes to notice. One that the caller may not read passes."""
    try:
        storage.stat(storage.join(location, "_"))
    except MissingBucketError:
        raise
    except InputError:
        pass
