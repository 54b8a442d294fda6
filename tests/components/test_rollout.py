"""Deployments against the loopback Vertex, with the real server behind its endpoints."""

import multiprocessing
import os
import signal
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from components.platforms.vertex import traffic, try_out
from components.platforms.vertex.endpoint import Endpoint
from components.platforms.vertex.rollout import check_endpoint, roll_out
from components.platforms.vertex.traffic import Placed, split_for
from components.records import lease
from components.run.register import promote
from components.template_config import TemplateConfig
from pipelines.clean import clean_workspace
from tests.support.colours import Runs, draw
from trainer import storage
from trainer.errors import InputError, PermanentError
from trainer.settings import Settings

GOOD, BETTER, BEST = ["blue", "red"], ["blue"], []
PARENT = "projects/acme-vision/locations/europe-west4"
KEY = f"{PARENT}/keyRings/ring/cryptoKeys/key"
DEPLOYMENT = TemplateConfig(cpu_image="images.invalid/cpu:1", labels={"team": "vision"}, encryption_key=KEY)


@pytest.fixture
def runs(tmp_path, endpoints):
    """Version 1 is serving, and version 2 has just been promoted."""
    runs = Runs(tmp_path / "out", draw(tmp_path / "images"), "acme-vision", DEPLOYMENT)
    runs.run(GOOD)
    deploy(runs)
    runs.run(BETTER)
    return runs


def deploy(runs, run_id="weekly", version=None, **settings):
    return roll_out(runs.registry, PARENT, Settings(endpoint="shop", **settings), DEPLOYMENT, run_id, version)


def serving(*shares):
    return [("shop", f"image-classifier@{version}", percent) for version, percent in shares]


def once_after(endpoints, method, ending, act):
    def hook(request):
        if request.method == method and request.path.endswith(ending):
            endpoints.after_request = lambda _: None
            act()

    endpoints.after_request = hook


def test_a_peered_endpoint_is_refused_and_keeps_its_model(runs, endpoints):
    endpoints.clear()
    endpoints.create_by_hand(PARENT, "shop", "peered")
    endpoints.add_by_hand("shop", f"{PARENT}/models/image-classifier@1", {})
    endpoints.api.requests.clear()
    for attempt in (lambda: deploy(runs), lambda: check_endpoint(PARENT, Settings(endpoint="shop"))):
        with pytest.raises(InputError) as refusal:
            attempt()
        assert endpoints.billed() == serving((1, 0))
        assert "Private Service Connect" in str(refusal.value)
    assert {request.method for request in endpoints.api.requests} == {"GET"}


def test_without_a_split_a_failure_removes_only_what_it_deployed(runs, endpoints):
    endpoints.set_split(endpoints.named("shop"), {})
    endpoints.api.fail("PATCH", "/shop$", 400, "Not now.")
    with pytest.raises(InputError, match="Not now"):
        deploy(runs)
    assert endpoints.billed() == serving((1, 0))


def test_the_old_version_stays_until_requests_have_followed_the_split(runs, endpoints):
    assert deploy(runs).removed == [1]
    assert ("shop", 1) not in endpoints.outages


def test_a_try_out_that_never_gets_requests_ends_and_is_removed(runs, endpoints):
    endpoints.lag = 10_000
    with pytest.raises(InputError, match="no traffic split"):
        deploy(runs)
    assert endpoints.billed() == serving((1, 100)) and len(endpoints.all) == 1


def test_tel_aviv_gets_a_machine_that_it_has(runs, endpoints, model_registry):
    parent = PARENT.replace("europe-west4", "me-west1")
    model_registry.models[f"{parent}/models/image-classifier"] = model_registry.versions
    roll_out(runs.registry, parent, Settings(endpoint="there"), DEPLOYMENT, version=1)
    assert ("there", "image-classifier@1", 100) in endpoints.billed()


def test_a_version_that_answers_wrongly_gets_no_traffic(runs, endpoints):
    endpoints.serves_instead[2] = runs.registry.get(1).model
    for _ in range(2):  # a failure is not remembered as a pass
        with pytest.raises(PermanentError, match=r"Version 2 failed its try-out.* of \d+ test images"):
            deploy(runs)
        assert endpoints.billed() == serving((1, 100)) and len(endpoints.all) == 1
    assert not [split for id_, split in endpoints.splits if id_ == "shop" and 2 in split]
    endpoints.serves_instead.clear()
    assert deploy(runs).removed == [1]
    shop = endpoints.named("shop")
    assert (shop.labels["team"], shop.encryption_spec.kms_key_name) == ("vision", KEY)


def test_a_failed_deployment_leaves_the_old_version_serving(runs, endpoints):
    endpoints.deploy_errors["shop"] = (9, "Model server exited unexpectedly")
    with pytest.raises(InputError, match="exited unexpectedly"):
        deploy(runs)
    endpoints.deploy_errors.clear()
    endpoints.api.fail("PATCH", "/shop$", 400, "Not now.")
    with pytest.raises(InputError, match="Not now"):
        deploy(runs)
    assert endpoints.billed() == serving((1, 100)) and len(endpoints.all) == 1


def test_a_kill_after_any_change_is_mended_by_the_next_attempt(runs, endpoints, forking):
    """The process dies before it gets the reply, so the change is in flight and it knows no operation."""
    endpoints.api.page_size, endpoints.lag = 1000, 0
    endpoints.splits.clear()
    killed_at = []
    while True:
        child = multiprocessing.get_context("fork").Process(target=deploy, args=(runs,))
        changes = []

        def kill(request, child=child, changes=changes):
            if request.method != "GET":
                changes.append(f"{request.method} {request.path.rpartition('/')[2]}")
                if len(changes) == len(killed_at) + 1:
                    os.kill(child.pid, signal.SIGKILL)

        endpoints.after_request = kill
        child.start()
        child.join()
        endpoints.after_request = lambda _: None
        if child.exitcode == 0:
            break
        assert child.exitcode == -signal.SIGKILL
        killed_at.append(changes[-1])
        assert sum(percent for id_, _, percent in endpoints.billed() if id_ == "shop") == 100
        deploy(runs)
        endpoints.finish_operations()
        assert endpoints.billed() == serving((2, 100)), killed_at

        deploy(runs, version=1)
        next(Path(runs.workspace.location, "endpoint").glob("version-2-*")).unlink()
    assert killed_at[-3:] == ["POST shop:deployModel", "PATCH shop", "POST shop:undeployModel"]
    assert {"POST", "PATCH", "DELETE"} == {change.split()[0] for change in killed_at[:-3]}
    assert list(endpoints.all) == [endpoints.named("shop").name]
    assert all(split for id_, split in endpoints.splits if id_ == "shop")


def test_a_version_in_flight_is_removed_when_another_is_wanted(runs, endpoints):
    once_after(endpoints, "POST", "shop:deployModel", lambda: os.kill(os.getpid(), signal.SIGINT))
    with pytest.raises(KeyboardInterrupt):
        deploy(runs)
    promote(runs.registry, 1)
    deploy(runs)
    endpoints.finish_operations()
    assert endpoints.billed() == serving((1, 100))


def test_lost_replies_deploy_nothing_twice(runs, endpoints):
    for method, pattern in (
        ("POST", "/endpoints$"),
        ("POST", "try-out.*:deployModel"),
        ("POST", "shop:deployModel"),
        ("PATCH", "/shop$"),
        ("POST", "shop:undeployModel"),
        ("DELETE", "/endpoints/"),
    ):
        endpoints.api.fail(method, pattern, 503, times=1, applied=True)
    endpoints.api.requests.clear()
    deploy(runs)
    assert endpoints.billed() == serving((2, 100)) and len(endpoints.all) == 1
    assert len(endpoints.api.sent("POST", ":deployModel")) == 2


def test_racing_runs_take_turns(runs, endpoints, monkeypatch):
    monkeypatch.setattr(lease, "POLL_SECONDS", 0.02)
    with ThreadPoolExecutor(2) as pool:
        results = list(pool.map(lambda run_id: deploy(runs, run_id), "ab"))
    assert sorted(result.changed for result in results) == [False, True]
    assert endpoints.billed() == serving((2, 100))


def test_a_rollback_during_a_deployment_stands(runs, endpoints, model_registry):
    once_after(endpoints, "POST", "shop:deployModel", lambda: model_registry.make_default(1))
    assert deploy(runs).version == 1
    assert endpoints.billed() == serving((1, 100))
    assert not [split for id_, split in endpoints.splits if id_ == "shop" and 2 in split]


def test_other_models_keep_their_share_even_when_it_changes_in_between(runs, endpoints, monkeypatch):
    shop = endpoints.named("shop")
    (old,) = shop.traffic_split
    namesake = "projects/777/locations/europe-west4/models/image-classifier@9"
    endpoints.add_by_hand("shop", namesake, {old: 100})

    def overtaken(*arguments):
        monkeypatch.setattr(traffic, "split_for", split_for)
        endpoints.add_by_hand("shop", f"{PARENT}/models/other@1", {old: 70, "0": 30})
        return split_for(*arguments)

    monkeypatch.setattr(traffic, "split_for", overtaken)
    deploy(runs)
    assert endpoints.billed() == [*serving((2, 70), (9, 0)), ("shop", "other@1", 30)]


def test_an_endpoint_that_other_models_fill_is_refused_before_anything_is_rented(runs, endpoints):
    endpoints.add_by_hand("shop", f"{PARENT}/models/other@1", {"0": 100})
    endpoints.api.requests.clear()
    for attempt in (lambda: check_endpoint(PARENT, Settings(endpoint="shop")), lambda: deploy(runs)):
        with pytest.raises(InputError, match="Other models have all the traffic"):
            attempt()
    assert not endpoints.api.sent("POST", ":deployModel")


def test_a_share_of_the_traffic(runs, endpoints):
    result = deploy(runs, endpoint_traffic=10)
    assert result.traffic == {"2": 10, "1": 90} and "each is billed" in result.warnings[0]
    deploy(runs, run_id="", endpoint_traffic=50)
    assert not deploy(runs, endpoint_traffic=10).changed
    assert endpoints.billed() == serving((1, 50), (2, 50))
    endpoints.api.requests.clear()
    assert "not the default" in deploy(runs, run_id="", version=1, endpoint_traffic=10).warnings[0]
    assert endpoints.billed() == serving((1, 100))
    assert not endpoints.api.sent("POST", ":deployModel")


def test_a_third_version_replaces_the_quieter_one_within_our_share():
    ours = [Placed("a", 1, 45), Placed("b", 2, 5), Placed("c", 3, 0)]
    split = split_for("shop", {"a": 45, "b": 5, "theirs": 50}, ours, ours[2], 1, may_lower=False)
    assert split == {"a": 49, "c": 1, "theirs": 50}


def test_machines_stay_as_they_are_unless_set(runs, endpoints):
    def machines():
        (model,) = endpoints.named("shop").deployed_models
        found = model.dedicated_resources
        return found.machine_spec.machine_type, found.min_replica_count, found.max_replica_count

    endpoints.named("shop").deployed_models[0].dedicated_resources.max_replica_count = 5
    deploy(runs)
    assert machines() == ("n1-standard-4", 1, 5)
    assert deploy(runs, endpoint_machine="n2-standard-8", endpoint_replicas=6).changed
    assert not deploy(runs).changed
    assert machines() == ("n2-standard-8", 6, 6)


def test_without_the_evaluations_answers_the_labels_decide(runs, endpoints):
    runs.run(BEST)
    storage.delete(storage.join(storage.parent(runs.registry.get(3).lineage.report), "predictions.csv"))
    endpoints.serves_instead[3] = runs.registry.get(2).model
    with pytest.raises(PermanentError, match="got their own label"):
        deploy(runs)
    storage.delete(storage.join(storage.parent(runs.registry.get(2).lineage.report), "predictions.csv"))
    assert "got their own label" in deploy(runs, version=2).try_out


def test_clean_keeps_the_defaults_test_images_and_a_version_without_any_is_still_asked(runs, endpoints):
    draw(runs.data, seed=1, per_class=5)
    runs.prepare()
    runs.run(BEST)
    assert "dataset" in {removal.kind for removal in clean_workspace(runs.registry, 0, 0, dry_run=False)}
    assert "evaluation's answer" in try_out.examination_for(runs.registry.champion()).agreeing
    assert "only for answering at all" in deploy(runs, version=2).warnings[0]
    assert "evaluation's answer" in deploy(runs, version=1).try_out  # as it passed earlier


def test_large_images_go_in_several_requests_and_only_near_ties_are_excused(runs, endpoints):
    red = next(Path(runs.data, "red").iterdir()).read_bytes() + bytes(400_000)
    examination = try_out.Examination([try_out.Question(red)] * 5, 5, "agree", [])
    assert (
        try_out.try_out(1, examination, Endpoint(f"{PARENT}/endpoints/shop").predict).summary
        == "5 of 5 agree"
    )

    def agrees(confidence, second):
        top = [{"label": "a", "score": 0.5}, {"label": "b", "score": second}]
        return try_out.agrees(try_out.Question(b"", "b", confidence), top[0] | {"top": top})

    assert [agrees(0.5, 0.48), agrees(0.5, 0.2), agrees(0.95, 0.48)] == [True, False, False]
