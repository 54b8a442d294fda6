"""Pretrained weights, through the hub's real client."""

import stat
from pathlib import Path

import pytest

import shardline
from components.jobs.search_budget import SMALL
from components.run.prepare import prepare_run
from components.run.runtime import running, start_run
from pipelines.remote.reporting import Changes
from pipelines.remote.weights import prefetch_weights
from tests.pipelines.test_cloud_runs import APPLY, DATA, ROOT, pipelines  # noqa: F401
from tests.pipelines.test_kubeflow_server import configure, server  # noqa: F401
from tests.support.colours import draw
from trainer import storage
from trainer.errors import InputError
from trainer.networks import backbones
from trainer.settings import Settings
from trainer.workspace import Workspace
from trainer.workspace.failure import find_failure

pytest_plugins = ["tests.support.services.project"]

ALWAYS = 1000


def planned(overrides, root="out"):
    return start_run(
        draw("images", per_class=12), root, f"hardware=cpu, {overrides}", "{}", False, "r", "", "", ""
    )[1]


def prepared(run):
    with running(run) as plan:
        prepare_run(plan)
        return plan.job()


@pytest.mark.parametrize("status", [429, 503])
@pytest.mark.parametrize("model", ["resnet18", "auto"])
def test_the_steps_retry_gets_past_a_hub_that_refused_its_first_attempt(hub, status, model):
    run = planned(f"model={model}, image_size=32")
    hub.refusals = [status] * ALWAYS
    with pytest.raises(OSError, match="It may pass, so try again later"):
        prepared(run)
    assert find_failure(run) is None
    hub.refusals = []
    job = prepared(run)
    assert len(job.lineup) == 3 if model == "auto" else job.weights and job.backbone


def test_a_short_refusal_costs_no_attempt(hub):
    hub.refusals = [429] * 8
    assert backbones.store_backbone("facebook/dinov2-small", "inputs").architecture == "test_vit"


def test_a_model_that_the_hub_lacks_is_the_users_to_mend(hub):
    run = planned("embedding_model=someone/typo")
    with pytest.raises(SystemExit, match="2"):
        prepared(run)
    assert "embedding_model=someone/typo" in find_failure(run).message


def test_a_backbones_folder_without_weights_is_named(tmp_path):
    with pytest.raises(InputError, match="Name a folder that holds config"):
        backbones.store_backbone(str(tmp_path), "inputs")


@pytest.mark.usefixtures("pipelines")
@pytest.mark.parametrize("start", [("submit", DATA), (*APPLY, "0 2 * * 1")])
@pytest.mark.parametrize("model", ["auto", "resnet18"])
def test_a_run_that_was_started_from_here_needs_no_hub(hub, cli, start, model):
    assert (
        sum("published weights" in line for line in cli(*start, hardware="cpu", model=model)["changes"]) == 2
    )
    hub.refusals, hub.requests = [403] * ALWAYS, 0
    job = prepared(planned(f"model={model}, image_size=32", ROOT))
    assert len(job.lineup) == 3 if model == "auto" else job.weights and job.backbone
    assert not any("weights" in line for line in cli(*start, hardware="cpu", model=model)["changes"])
    assert hub.requests == 0


@pytest.mark.usefixtures("pipelines")
def test_a_machine_that_cannot_reach_the_hub_still_starts_the_run(hub, cli):
    hub.refusals = [429] * ALWAYS
    assert cli("submit", DATA)["run_id"]
    assert "The run will have to fetch the weights of convnext_tiny.in12k_ft_in1k itself" in cli.said


@pytest.mark.usefixtures("pipelines")
def test_nothing_is_fetched_for_a_model_that_needs_no_weights(hub, cli):
    cli("submit", DATA, model="resnet18", pretrained=False)
    assert hub.requests == 0 and not list(storage.list_files(f"{ROOT}/image-classifier"))


def test_on_kubeflow_the_weights_go_to_the_volume_only_where_it_is_mounted(hub, server, tmp_path, capsys):  # noqa: F811
    mount = tmp_path / "volume"
    configure(server, f'volume = "images"\nmount = "{mount}"')
    shardline.publish(hardware="cpu")
    shardline.submit(mount / "photos")
    assert not mount.exists() and "The volume is not mounted here" in capsys.readouterr().err
    Path(mount, "photos").mkdir(parents=True)
    shardline.submit(mount / "photos")
    assert Path(mount, f"shardline/image-classifier/inputs/{SMALL}.safetensors").exists()
    assert all(
        each.stat().st_mode & stat.S_IWGRP for each in (mount / "shardline", *mount.glob("shardline/*"))
    )


def test_a_caller_who_may_not_read_the_root_leaves_the_weights_to_the_run(
    hub, storage_service, bucket, capsys
):
    storage_service.deny(bucket, "storage.objects.get", "storage.objects.list")
    changes = Changes()
    prefetch_weights(Settings(), Workspace.of(f"{bucket}/root", "model"), changes)
    assert not changes.sentences and "The run will have to fetch" in capsys.readouterr().err
