"""What works with Google Cloud: init, doctor, publish, submit and schedules."""

import contextlib
from collections.abc import Iterable, Iterator, Mapping
from typing import TYPE_CHECKING, Any

from pipelines.api import calls, results
from pipelines.api.calls import Location, Pipeline, public
from trainer.errors import PermanentError

if TYPE_CHECKING:
    from pipelines.config import Config


@contextlib.contextmanager
def connected(config_file: Location | None) -> Iterator["Config"]:
    """Yields the configuration, and words whatever Google Cloud refuses."""
    config = calls.configuration(config_file).require_cloud()
    from components.platforms.vertex import clients
    from pipelines.cloud.calls import explained

    with explained():
        clients.count_calls_against(config.project)
        yield config


@public()
def init(
    *,
    project: str | None = None,
    region: str | None = None,
    bucket: str | None = None,
    service_account: str | None = None,
    member: str | None = None,
    config: Location | None = None,
) -> results.SetUp:
    """Writes the configuration if there is none, and returns the gcloud set-up. It runs none of that."""
    from pipelines.cloud.project.project_setup import guarded_script, setup_script, write_config

    given = {"project": project, "region": region, "bucket": bucket, "service_account": service_account}
    written = write_config(calls.optional_text(config), {key: value for key, value in given.items() if value})
    commands = [line for line in setup_script(written, member) if not line.startswith("#")]
    return results.SetUp(root=written.root, commands=commands, script=guarded_script(written, member))


@public()
def doctor(
    data: Location | None = None,
    *,
    template: Location = "latest",
    custom_loop: bool = False,
    config: Location | None = None,
    **settings: Any,
) -> results.Diagnosis:
    """Checks the project for whatever would stop a run. Problems are returned, not raised."""
    with connected(config) as project:
        from pipelines.cloud.project.doctor import Doctor

        typed, source = calls.typed(project, settings), calls.optional_text(data)
        found = Doctor(project, typed, source, calls.text(template), custom_loop).examine()
    findings = [results.Finding(**finding) for finding in found]
    return results.Diagnosis(problems=sum(item.status == "problem" for item in findings), findings=findings)


@public()
def publish(
    *,
    tags: str | Iterable[str] = "latest",
    pipeline: Pipeline = None,
    custom_loop: bool = False,
    tpu: bool = False,
    package: bool = False,
    cpu_image: str | None = None,
    gpu_image: str | None = None,
    tpu_image: str | None = None,
    serving_image: str | None = None,
    package_uri: str | None = None,
    prebuilt_image: str | None = None,
    email: str | Iterable[str] = (),
    config: Location | None = None,
    **settings: Any,
) -> results.Published:
    """Builds the images that are not named, and uploads the template. Settings become its defaults."""
    with connected(config) as project:
        deployment = project.deployment(
            calls.several(email),
            cpu_image=cpu_image,
            gpu_image=gpu_image,
            tpu_image=tpu_image,
            serving_image=serving_image,
            package_uri=package_uri,
            prebuilt_image=prebuilt_image,
        )
        typed = calls.typed(project, settings)
        from pipelines.cloud.publish import publish_template

        published = publish_template(
            project,
            deployment,
            typed,
            calls.several(tags) or ["latest"],
            custom_loop=custom_loop,
            package=package,
            tpu=tpu,
            pipeline=pipeline,
        )
    return results.Published(**published)


@public()
def submit(
    data: Location,
    *,
    wait: bool = False,
    template: Location = "latest",
    pipeline: Pipeline = None,
    parameters: Mapping[str, Any] | None = None,
    custom_loop: bool = False,
    package: bool = False,
    prebuilt_image: str | None = None,
    config: Location | None = None,
    **settings: Any,
) -> results.Submitted:
    """Starts a run on Vertex AI. With `wait`, follows its steps and returns its result too."""
    with connected(config) as project:
        from pipelines.cloud import runs
        from pipelines.cloud.follow import wait_for_result
        from pipelines.cloud.templates import load_template
        from trainer.host import progress

        typed = calls.typed(project, settings)
        loaded = load_template(project, calls.text(template), custom_loop, pipeline=pipeline)
        runs.use_package(project, loaded, package, prebuilt_image)
        job = runs.pipeline_job(project, loaded, calls.text(data), typed, calls.plain(parameters) or None)
        result = runs.start_run(project, job)
        if wait:
            progress.say(f"Started {result['run_id']}\nConsole: {result['console']}")
            try:
                result |= wait_for_result(project, result["run_id"], job.labels[runs.MODEL_LABEL])
            except KeyboardInterrupt:
                raise PermanentError(f"Stopped waiting. The run goes on: {result['console']}") from None
    return results.Submitted(**result)


@public()
def apply_schedule(
    data: Location,
    cron: str,
    *,
    time_zone: str | None = None,
    name: str | None = None,
    template: Location = "latest",
    pipeline: Pipeline = None,
    parameters: Mapping[str, Any] | None = None,
    custom_loop: bool = False,
    config: Location | None = None,
    **settings: Any,
) -> results.AppliedSchedule:
    """Creates the schedule, or brings it up to date. Its name is the model_name unless one is given."""
    from pipelines.cloud.scheduling.cron import zoned_cron

    cron = zoned_cron(cron, time_zone)
    with connected(config) as project:
        from pipelines.cloud.runs import pipeline_job
        from pipelines.cloud.scheduling.schedules import Schedules
        from pipelines.cloud.templates import load_template

        typed = calls.typed(project, settings)
        loaded = load_template(project, calls.text(template), custom_loop, pipeline=pipeline)
        job = pipeline_job(project, loaded, calls.text(data), typed, calls.plain(parameters) or None)
        applied = Schedules(project).apply(name or job.display_name, cron, job, loaded.tag)
    return results.AppliedSchedule(**applied)


@public()
def list_schedules(*, config: Location | None = None) -> results.Schedules:
    """The schedules, and whether their tags have moved on."""
    with connected(config) as project:
        from pipelines.cloud.scheduling.schedules import Schedules

        found = Schedules(project).describe_all()
    return results.Schedules(region=project.region, schedules=[results.Schedule(**item) for item in found])


def pause_schedule(name: str, *, config: Location | None = None) -> results.ScheduleState:
    """Starts no more runs until resumed."""
    return _change_schedule(name, "paused", config)


def resume_schedule(name: str, *, config: Location | None = None) -> results.ScheduleState:
    """Starts runs again; missed ones are not made up."""
    return _change_schedule(name, "active", config)


def delete_schedule(name: str, *, config: Location | None = None) -> results.ScheduleState:
    """A run under way goes on."""
    return _change_schedule(name, "deleted", config)


@public()
def _change_schedule(name: str, state: str, config: Location | None) -> results.ScheduleState:
    with connected(config) as project:
        from pipelines.cloud.scheduling.schedules import Schedules

        if state == "deleted":
            Schedules(project).delete(name)
        else:
            Schedules(project).set_paused(name, state == "paused")
    return results.ScheduleState(name=name, state=state)
