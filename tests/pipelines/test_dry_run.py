"""A dry run lists what the real command then does, and only reads."""

import copy
from pathlib import Path

import pytest

from tests.pipelines.test_cloud_runs import DATA
from tests.pipelines.test_kubeflow_server import configure, server  # noqa: F401

pytest_plugins = ["tests.support.services.project"]


def commands(data):
    """Each with words of its changes, in the order that a user might run them."""
    Path("fixes.csv").write_text("path,action\n")
    schedule = ("schedule", "apply", data, "--cron")
    return [
        (("publish", "--set", "hardware=cpu"), "Upload"),
        (("publish", "--set", "hardware=cpu"), ""),
        (("submit", data, "--set", "max_hours=2"), "1 x cpu for at most 2 hours"),
        ((*schedule, "0 2 * * 1"), "Create the schedule image-classifier"),
        ((*schedule, "0 2 * * 1"), ""),
        ((*schedule, "0 3 * * 1"), "0 3 * * 1"),
        ((*schedule, "0 3 * * 1", "--set", "seed=1"), "Delete the earlier schedule"),
    ]


def assert_each_is_foretold(cli, steps, writes):
    for arguments, words in steps:
        before = writes()
        dry = cli(*arguments, "--dry-run")
        printed = cli(*arguments, "--dry-run", as_json=False)
        assert writes() == before, arguments
        real = cli(*arguments)
        assert (dry["dry_run"], real["dry_run"]) == (True, False)
        assert (dry["changes"], dry.get("action")) == (real["changes"], real.get("action"))
        assert (writes() != before) == bool(words) == bool(dry["changes"]), arguments
        assert (words or "nothing would change") in printed and printed.startswith("Dry run")


def test_on_vertex(project, hub, cli):
    def writes():
        sent = [*project.storage.requests, *((each.method, each.path) for each in project.api.requests)]
        return [request for request in sent if request[0] != "GET"]

    steps = commands(DATA)
    steps.append((("submit", DATA, "--package", "--set", "corrections=fixes.csv"), "corrections.csv"))
    assert sum("with Cloud Build" in line for line in cli("publish", "--dry-run")["changes"]) == 3
    assert_each_is_foretold(cli, steps, writes)


def test_on_kubeflow(server, cli):  # noqa: F811
    assert_each_is_foretold(cli, commands("/data/photos"), lambda: copy.deepcopy(server.stored))


def test_a_dry_run_fetches_no_weights_waits_for_nothing_and_names_the_endpoint(project, hub, cli):
    cli("publish")
    said = cli("submit", DATA, "--dry-run", "--wait", endpoint="shop", as_json=False)
    assert "weights of convnext_tiny" in said and "endpoint shop, which is billed all day" in said
    assert hub.requests == 0 and not project.pipelines.runs


def test_a_dry_run_refuses_what_the_command_would(project, cli):
    cli("publish")
    cli("schedule", "apply", DATA, "--cron", "0 2 * * 1", pretrained=False)
    other = cli(
        "schedule", "apply", f"{DATA}-2", "--cron", "0 2 * * 1", "--dry-run", pretrained=False, status=2
    )
    assert "--replace-data" in other["error"]


@pytest.mark.parametrize("kept", ["", 'volume = "images"'])
def test_a_key_that_was_removed_from_kubeflow_stops_applying(server, cli, kept):  # noqa: F811
    root = 'root = "gs://bucket/runs"' if not kept else ""
    configure(server, f'{kept}\n{root}\nqueue = "slow"')
    cli("publish", pretrained=False)
    configure(server, f"{kept}\n{root}")
    data = "/data/photos" if kept else "gs://bucket/photos"
    for start in (("submit", data), ("schedule", "apply", data, "--cron", "0 2 * * 1")):
        assert "another queue" in cli(*start, status=2)["error"]
    cli("publish", pretrained=False)
    cli("submit", data)
    assert "slow" not in str(server.stored["pipeline_versions"][-1])


def test_a_colleague_who_names_only_the_server_takes_the_template_as_it_is(server, cli):  # noqa: F811
    cli("publish")
    Path("shardline.toml").write_text(f'[kubeflow]\nhost = "{server.url}"\nnamespace = "team"')
    assert cli("submit", "/data/photos")["run_id"]
