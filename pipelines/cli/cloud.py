"""The commands that work with Google Cloud."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import click

from pipelines.cli.options import config_option, finish, json_option, set_option

Command = Callable[..., Any]


def _options(*options: Callable[[Command], Command]) -> Callable[[Command], Command]:
    def decorate(command: Command) -> Command:
        for option in reversed(options):
            command = option(command)
        return command

    return decorate


custom_loop_option = click.option(
    "--custom-loop",
    is_flag=True,
    help="The template that runs your own entry point, not the image classifier.",
)
prebuilt_option = click.option(
    "--prebuilt-image",
    metavar="IMAGE",
    help="The pre-built container for the package, if not Google's newest.",
)
image_options = _options(
    click.option("--cpu-image", metavar="IMAGE", help="The image for the steps, serving and CPU training."),
    click.option("--gpu-image", metavar="IMAGE", help="The image for training on GPUs."),
    click.option("--tpu-image", metavar="IMAGE", help="The image for training on TPUs."),
    click.option(
        "--package-uri", metavar="URI", help="Train with this gs:// package on a pre-built container."
    ),
    prebuilt_option,
    click.option(
        "--email", multiple=True, metavar="ADDRESS", help="Mail this address when a run ends; up to 3."
    ),
    custom_loop_option,
)
package_option = click.option(
    "--package", is_flag=True, help="Train with a Setuptools package of the trainer on a pre-built container."
)
template_options = _options(
    click.option(
        "--template",
        "reference",
        default="latest",
        show_default=True,
        metavar="TAG|DIGEST|FILE",
        help="A published template, or a compiled file.",
    ),
    custom_loop_option,
)
common_options = _options(config_option, json_option)


@contextlib.contextmanager
def _cloud(config_file: str | None) -> Iterator[Any]:
    """Yields the configuration, and words whatever Google Cloud refuses."""
    from pipelines.config import load_config

    config = load_config(config_file).require_cloud()
    from components.platforms.vertex import clients
    from pipelines.cloud.calls import explained

    with explained():
        clients.count_calls_against(config.project)
        yield config


@click.command()
@click.option("--project", metavar="ID", help="The Google Cloud project.")
@click.option("--region", metavar="REGION", help="Where everything runs and is kept.  [default: us-central1]")
@click.option(
    "--bucket", metavar="URI", help="For datasets, checkpoints and models.  [default: PROJECT-shardline]"
)
@click.option("--service-account", metavar="EMAIL", help="Runs the pipeline.  [default: a new one]")
@click.option("--member", metavar="EMAIL", help="Who gets the roles to publish and submit.  [default: you]")
@common_options
def init(config_file: str | None, as_json: bool, member: str | None, **given: str | None) -> None:
    """Write shardline.toml and print the gcloud set-up commands.

    It runs none of them. The script stops at its first error, and can be run again. With the file already
    there, it prints the commands for that file.
    """
    from pipelines.cloud.project.project_setup import guarded_script, setup_script, write_config
    from trainer.host import progress

    config = write_config(config_file, {name: value for name, value in given.items() if value})
    script = guarded_script(config, member)
    progress.say("Run this as an owner of the project, then `shardline publish`:")
    commands = [line for line in setup_script(config, member) if not line.startswith("#")]
    finish(as_json, {"root": config.root, "commands": commands, "script": script}, script)


@click.command()
@click.argument("data", required=False)
@template_options
@set_option
@common_options
def doctor(
    data: str | None,
    reference: str,
    custom_loop: bool,
    assignments: tuple[str, ...],
    config_file: str | None,
    as_json: bool,
) -> None:
    """Check the project for whatever would stop a run.

    Exits with status 2 when it finds a problem; warnings alone do not count.
    """
    with _cloud(config_file) as config:
        from pipelines.cloud.project.doctor import Doctor
        from pipelines.config import typed_settings

        findings = Doctor(config, typed_settings(config, assignments), data, reference, custom_loop).examine()
    problems = sum(finding["status"] == "problem" for finding in findings)
    lines = ["{status:<8} {check}: {message}".format(**finding) for finding in findings]
    lines.append(f"Problems to mend: {problems}." if problems else "No problem was found.")
    finish(as_json, {"problems": problems, "findings": findings}, "\n".join(lines))
    click.get_current_context().exit(2 if problems else 0)


@click.command()
@click.option(
    "--tag", "tags", multiple=True, metavar="TAG", help="The template's tag; may repeat.  [default: latest]"
)
@click.option("--tpu", is_flag=True, help="Build the TPU image too.")
@package_option
@image_options
@set_option
@common_options
def publish(
    tags: tuple[str, ...],
    tpu: bool,
    package: bool,
    custom_loop: bool,
    assignments: tuple[str, ...],
    config_file: str | None,
    as_json: bool,
    **images: Any,
) -> None:
    """Build the images and upload the template.

    Cloud Build makes each image that is not named here and whose sources have changed. The settings become
    the defaults of the console's form.
    """
    with _cloud(config_file) as config:
        from pipelines.config import typed_settings

        deployment, typed = config.deployment(**images), typed_settings(config, assignments)
        from pipelines.cloud.publish import publish_template

        result = publish_template(
            config, deployment, typed, tags or ["latest"], custom_loop=custom_loop, package=package, tpu=tpu
        )
    text = f"Published {result['template']}\nTags: {', '.join(result['tags'])}\nConsole: {result['console']}"
    finish(as_json, result, text)


@click.command()
@click.argument("data")
@template_options
@click.option("--wait", is_flag=True, help="Follow the steps, and end with the result or the error.")
@package_option
@prebuilt_option
@set_option
@common_options
def submit(
    data: str,
    reference: str,
    custom_loop: bool,
    wait: bool,
    package: bool,
    prebuilt_image: str | None,
    assignments: tuple[str, ...],
    config_file: str | None,
    as_json: bool,
) -> None:
    """Start a run on Vertex AI, on the gs:// location DATA."""
    with _cloud(config_file) as config:
        from pipelines.cloud import runs
        from pipelines.cloud.follow import wait_for_result
        from pipelines.cloud.templates import load_template
        from pipelines.config import typed_settings
        from trainer.errors import PermanentError
        from trainer.host import progress

        typed = typed_settings(config, assignments)
        template = load_template(config, reference, custom_loop)
        runs.use_package(config, template, package, prebuilt_image)
        job = runs.pipeline_job(config, template, data, typed)
        result = runs.start_run(config, job)
        text = f"Started {result['run_id']}\nConsole: {result['console']}"
        if wait:
            progress.say(text)
            try:
                result |= wait_for_result(config, result["run_id"], job.labels[runs.MODEL_LABEL])
            except KeyboardInterrupt:
                raise PermanentError(f"Stopped waiting. The run goes on: {result['console']}") from None
            facts = [f"{name}: {result[name]}" for name in ("version", "model", "report") if result.get(name)]
            text = "\n".join([f"Outcome: {result['outcome']}", *result.get("reasons", []), *facts])
    finish(as_json, result, text)


@click.group()
def schedule() -> None:
    """Run the pipeline on a timetable."""


@schedule.command()
@click.argument("data")
@click.option("--cron", required=True, metavar="FIELDS", help='When: "0 2 * * 1" is Mondays at 02:00.')
@click.option("--time-zone", metavar="ZONE", help="Such as Europe/Amsterdam.  [default: UTC]")
@click.option("--name", metavar="NAME", help="The schedule's name.  [default: the model_name]")
@template_options
@set_option
@common_options
def apply(
    data: str,
    cron: str,
    time_zone: str | None,
    name: str | None,
    reference: str,
    custom_loop: bool,
    assignments: tuple[str, ...],
    config_file: str | None,
    as_json: bool,
) -> None:
    """Create the schedule, or bring it up to date."""
    from pipelines.cloud.scheduling.cron import zoned_cron

    cron = zoned_cron(cron, time_zone)
    with _cloud(config_file) as config:
        from pipelines.cloud.runs import pipeline_job
        from pipelines.cloud.scheduling.schedules import Schedules
        from pipelines.cloud.templates import load_template
        from pipelines.config import typed_settings

        typed = typed_settings(config, assignments)
        template = load_template(config, reference, custom_loop)
        job = pipeline_job(config, template, data, typed)
        result = Schedules(config).apply(name or job.display_name, cron, job, template.tag)
    finish(as_json, result, f"{result['action'].capitalize()}: {_line(result)}\nConsole: {result['console']}")


@schedule.command("list")
@common_options
def list_schedules(config_file: str | None, as_json: bool) -> None:
    """Show the schedules, and whether their tags have moved on."""
    with _cloud(config_file) as config:
        from pipelines.cloud.scheduling.schedules import Schedules

        found = Schedules(config).describe_all()
    finish(as_json, {"schedules": found}, "\n".join(map(_line, found)) or f"No schedules in {config.region}.")


@schedule.command()
@click.argument("name")
@common_options
def pause(name: str, config_file: str | None, as_json: bool) -> None:
    """Start no more runs until resumed."""
    _change_schedule(name, "paused", config_file, as_json)


@schedule.command()
@click.argument("name")
@common_options
def resume(name: str, config_file: str | None, as_json: bool) -> None:
    """Start runs again; missed ones are not made up."""
    _change_schedule(name, "active", config_file, as_json)


@schedule.command()
@click.argument("name")
@common_options
def delete(name: str, config_file: str | None, as_json: bool) -> None:
    """Delete the schedule; a run under way goes on."""
    _change_schedule(name, "deleted", config_file, as_json)


def _change_schedule(name: str, state: str, config_file: str | None, as_json: bool) -> None:
    with _cloud(config_file) as config:
        from pipelines.cloud.scheduling.schedules import Schedules

        if state == "deleted":
            Schedules(config).delete(name)
        else:
            Schedules(config).set_paused(name, state == "paused")
    finish(as_json, {"name": name, "state": state}, f"The schedule {name} is {state}.")


def _line(found: dict[str, Any]) -> str:
    template = found["template"].rpartition("/")[2][:19] if found["template"] else "a file"
    parts = [found["name"], found["state"], found["cron"], f"template {template}"]
    if found["tag"]:
        parts.append(
            f"({found['tag']}{' has moved on: apply again to follow it' if found['tag_moved'] else ''})"
        )
    if found["next_run"] and found["state"] == "active":
        parts.append(f"next run {found['next_run']}")
    return "  ".join(parts)
