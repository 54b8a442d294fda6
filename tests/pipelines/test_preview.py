"""`shardline plan`: the likely hours, and Kubeflow."""

from pathlib import Path

import pytest

import shardline
from components.jobs.auto_job import Machines
from components.jobs.duration import START_SECONDS, likely_duration
from tests.components.test_searches import WORKSPACE, whole_run
from tests.support.colours import draw
from trainer.errors import InputError
from trainer.settings import Settings


def seconds(images=1_000_000, **typed):
    hours = likely_duration(Settings(pretrained=False, **typed), images, images, Machines(0)).hours
    return hours * 3600 - START_SECONDS


def test_the_estimate_follows_the_arithmetic_and_the_devices():
    one = seconds(model="resnet50", hardware="t4x1", epochs=2)
    assert one == pytest.approx(2e6 * 3 * 4.1 / 4500, rel=0.01)
    assert seconds(model="resnet50", hardware="t4x4", replicas=2, epochs=2) == pytest.approx(one / 8)
    # ResNet-34 is published with 3.66 billion multiply-adds.
    assert seconds(model="resnet34", hardware="t4x1", epochs=2) == pytest.approx(one * 3.66 / 4.1, rel=0.01)


def test_a_fast_card_is_held_to_what_its_machine_can_decode():
    small = {"model": "resnet18", "hardware": "h100x1", "epochs": 1}
    assert seconds(image_size=64, **small) == seconds(image_size=32, **small) == pytest.approx(125)


def test_the_likely_hours_stand_beside_the_most_and_are_called_an_estimate(shapes):
    plan = shardline.plan(shapes, price_per_hour=2, replicas=2)
    assert 0 < plan.likely_hours < plan.max_hours == 6
    assert plan.likely_cost == pytest.approx(4 * plan.likely_hours) and plan.max_cost == 24
    assert "The rate of t4x1 is an estimate" in plan.summary
    assert "over max_hours" in shardline.plan(shapes, model="resnet50", epochs=100_000, max_hours=1).summary


def test_the_rate_of_the_last_run_is_used_only_for_the_same_network_and_hardware():
    typed = {"model": "resnet18", "pretrained": False, "epochs": 2, "image_size": 32, "hardware": "cpu"}
    images, out = draw("images", per_class=30), Path(WORKSPACE).parent
    rate = whole_run(**typed).training.images_per_second
    plan = shardline.plan(images, out, **typed | {"epochs": 50})
    assert "was measured" in plan.likely_basis
    assert plan.likely_hours == pytest.approx(50 * 0.8 * plan.images / rate / 3600, rel=0.15)
    assert "is an estimate" in shardline.plan(images, out, **typed | {"image_size": 64}).likely_basis


def test_on_kubeflow_it_shows_the_pods_and_refuses_what_the_cluster_lacks(shapes):
    Path("shardline.toml").write_text(
        '[kubeflow]\nvolume = "images"\nmount = "/photos"\ncpus = 6\nmemory = "20Gi"'
    )
    plan = shardline.plan(shapes, hardware="gpux2", replicas=3)
    assert "3 x a pod that asks for cpu 6, memory 20Gi, nvidia.com/gpu 2, 6 GPUs in all" in plan.summary
    assert plan.kubernetes_job["spec"]["completions"] == 3 and "custom_job" not in plan.to_dict()
    assert plan.likely_hours > 0
    with pytest.raises(InputError, match="Only Vertex AI has strategy"):
        shardline.plan(shapes, strategy="spot")
    with pytest.raises(InputError, match="notebook that mounts the volume images at /photos"):
        shardline.plan("/photos/birds")
