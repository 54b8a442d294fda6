"""Each test with `runs` runs twice: on a folder, and on the loopback Vertex Model Registry."""

import functools
import os
import shutil
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from components.platforms.vertex import registry as vertex_registry
from components.records import lease
from components.records.registry import FolderRegistry
from components.records.run_record import RECORD, last_finished, record_unchanged
from components.run.register import promote, promote_run, register_run
from components.template_config import TemplateConfig
from tests.support import refusal, shardline
from tests.support.colours import Runs, draw
from tests.support.report_text import heading_of, text_of
from trainer import storage
from trainer.errors import InputError
from trainer.workspace import Workspace

GOOD, WORSE, BETTER, BEST = ["blue", "red"], ["blue", "red", "green"], ["blue"], []
KEY = "projects/acme-vision/locations/europe-west4/keyRings/ring/cryptoKeys/key"
DEPLOYMENT = TemplateConfig(cpu_image="images.invalid/cpu:1", labels={"team": "vision"}, encryption_key=KEY)


def without_class_checks(runs):
    """These models are made worse by being blind to a class."""
    runs.evaluated = functools.partial(runs.evaluated, max_class_drop=1)
    return runs


@pytest.fixture
def on_folder(tmp_path):
    return without_class_checks(Runs(tmp_path / "out", draw(tmp_path / "images")))


@pytest.fixture
def on_vertex(tmp_path, model_registry):
    return without_class_checks(Runs(tmp_path / "out", draw(tmp_path / "images"), "acme-vision", DEPLOYMENT))


@pytest.fixture(params=["on_folder", "on_vertex"])
def runs(request):
    return request.getfixturevalue(request.param)


def ending(record):
    return record.outcome, record.version


def test_good_same_worse_better(runs):
    assert last_finished(runs.workspace) is None
    good = runs.run(GOOD)
    same = record_unchanged(runs.planned(good.signature), last_finished(runs.workspace), runs.registry)
    assert last_finished(runs.workspace) == good
    worse = runs.run(WORSE)
    assert last_finished(runs.workspace) == worse
    better = runs.run(BETTER)
    endings = [ending(record) for record in (good, same, worse, better)]
    assert endings == [("promoted", 1), ("unchanged", 1), ("rejected", 1), ("promoted", 2)]
    assert (same.model, same.report, same.metrics) == (good.model, good.report, good.metrics)
    assert [(v.model, v.default) for v in runs.registry.versions()] == [
        (good.model, False),
        (better.model, True),
    ]
    lineage = runs.registry.champion().lineage
    assert (lineage.dataset_fingerprint, lineage.code_version) == (runs.dataset.manifest.fingerprint, "c0de")


def test_after_a_rollback_the_champion_is_the_old_version(runs):
    runs.run(GOOD)
    best = runs.run(BEST)
    assert ending(runs.run(BETTER)) == ("rejected", 2)
    assert promote(runs.registry, 1).version == 2
    assert ending(record_unchanged(runs.planned(), best, runs.registry)) == ("unchanged", 1)
    record = runs.run(BETTER)
    assert (*ending(record), record.champion_version) == ("promoted", 3, 1)
    again = runs.run(BEST)
    assert (*ending(again), again.model, again.champion_model) == ("rejected", 3, best.model, record.model)
    assert "models promote 2" in again.reasons[0]
    assert heading_of(again) == "Rejected by the gate"
    assert len(runs.registry.versions()) == 3


def test_a_reports_heading_follows_promotions_by_hand_and_rollbacks(runs):
    good, plan = runs.run(GOOD), runs.evaluated(WORSE)
    worse, again = register_run(plan), runs.run(WORSE, confidence=0.9)
    assert (heading_of(good), heading_of(worse)) == ("Promoted as version 1", "Rejected by the gate")
    promote_run(runs.registry, worse.run_id)
    register_run(plan)  # a late retry of the step
    assert heading_of(worse) == heading_of(again) == "Promoted by hand as version 2"
    assert "The gate rejected it" in text_of(worse.report) and worse.reasons[0] in text_of(worse.report)
    assert heading_of(good) == "Version 1 was replaced by hand with version 2"
    promote(runs.registry, 1)
    assert heading_of(good) == "Promoted by hand as version 1"
    assert heading_of(worse) == "Version 2 was rolled back to version 1"


def test_a_report_shows_an_objection_also_once_it_is_overruled(on_folder):
    objection = r"Too slow on </div> \1 <b>line 2"
    record = register_run(on_folder.evaluated(GOOD), objection)
    assert heading_of(record) == "Rejected by an objection" and objection in text_of(record.report)
    promote_run(on_folder.registry, record.run_id)
    assert heading_of(record) == "Promoted by hand as version 1"
    assert text_of(record.report).count(objection) == 1
    assert "Too slow" in text_of(register_run(on_folder.evaluated(trial=True), "Too slow").report)


def test_a_report_that_is_gone_or_cannot_be_read_stops_no_promotion(on_folder, capsys):
    good, better = on_folder.run(GOOD), on_folder.run(BETTER)
    os.remove(good.report)
    Path(better.report).with_name("evaluation.json").write_text("{")
    promote(on_folder.registry, 1)
    assert on_folder.registry.champion().version == 1 and not os.path.exists(good.report)
    assert f"{better.report} could not be brought up to date" in capsys.readouterr().err


def test_the_champions_own_model_ends_unchanged_and_is_remembered(runs):
    runs.run(GOOD)
    again = runs.run(GOOD, min_accuracy=0.99)
    assert ending(again) == ("unchanged", 1)
    assert "below min_accuracy" in again.reasons[1]
    assert last_finished(runs.workspace).signature == again.signature
    assert len(runs.registry.versions()) == 1


def test_a_retried_step_adds_no_version(runs):
    for version, blind in enumerate((GOOD, BETTER), 1):
        plan = runs.evaluated(blind)
        assert register_run(plan) == register_run(plan)
        storage.delete(plan.file(RECORD))  # as if it had died just after moving the alias
        assert ending(register_run(plan)) == ("promoted", version)
    assert len(runs.registry.versions()) == 2


def test_a_late_retry_does_not_turn_back_the_last_run(on_folder):
    early = on_folder.evaluated(GOOD)
    register_run(early)
    later = on_folder.run(BETTER)
    register_run(early)
    assert last_finished(on_folder.workspace) == later


@pytest.mark.parametrize("first_runs", [[], [GOOD]])
def test_of_two_racing_runs_one_wins_and_the_other_is_tried_again(runs, first_runs):
    for blind in first_runs:
        runs.run(blind)
    with ThreadPoolExecutor(2) as pool:
        records = list(pool.map(register_run, [runs.evaluated(BETTER), runs.evaluated(BEST)]))
    winner, loser = sorted(records, key=lambda record: record.outcome)
    assert (winner.outcome, loser.outcome) == ("promoted", "rejected")
    assert "not compared" in loser.reasons[0]
    assert heading_of(loser) == "Not promoted" and loser.reasons[0] in text_of(loser.report)
    assert last_finished(runs.workspace) == winner
    assert len(runs.registry.versions()) == len(first_runs) + 1
    assert runs.registry.champion().model == winner.model


def test_a_rollback_between_the_gate_and_the_registry_stands(runs):
    runs.run(GOOD)
    slow = runs.evaluated(BEST)
    runs.run(BEST)
    promote(runs.registry, 1)
    assert ending(register_run(slow)) == ("rejected", 1)


def test_a_person_promotes_a_rejected_run_and_the_lineage_says_so(runs):
    runs.run(BETTER)
    rejected = runs.run(GOOD)
    repeated = record_unchanged(runs.planned(), rejected, runs.registry)
    for run_id in (repeated.run_id, rejected.run_id):
        assert promote_run(runs.registry, run_id)[0].version == 2
    champion = runs.registry.champion()
    assert (champion.model, champion.lineage.by_hand) == (rejected.model, True)
    assert champion.lineage.reasons == [
        "A person promoted this model by hand. The gate had rejected it:",
        *rejected.reasons,
    ]
    with pytest.raises(InputError, match="Run typo has no judged model"):
        promote_run(runs.registry, "typo")


def test_classes_come_and_go(on_folder, tmp_path):
    on_folder.run()
    draw(tmp_path / "images", ["cyan"])
    on_folder.prepare()
    added = on_folder.run()
    assert ending(added) == ("promoted", 2)
    assert any("adds 'cyan'" in reason for reason in added.reasons)
    shutil.rmtree(tmp_path / "images/red")
    on_folder.prepare()
    assert ending(on_folder.run(model={"untrained": ["red"]})) == ("rejected", 2)
    removed = on_folder.run(model={"untrained": ["red"]}, retire_classes="red")
    assert ending(removed) == ("promoted", 3)
    assert "red" not in removed.metrics.per_class


def test_a_champion_that_saw_the_test_images_cannot_be_judged(on_folder):
    on_folder.run(GOOD, {"trained_on": on_folder.dataset.index("test")["image_id"]})
    record = on_folder.run(BEST)
    assert ending(record) == ("rejected", 1)
    assert "no evidence" in record.reasons[0]


def test_a_moved_folder_keeps_its_champion(on_folder, tmp_path):
    on_folder.run(GOOD)
    (tmp_path / "out").rename(tmp_path / "moved")
    workspace = Workspace.of(str(tmp_path / "moved"), "image-classifier")
    assert os.path.isdir(FolderRegistry(workspace).champion().model)
    assert os.path.isfile(last_finished(workspace).report)


def test_the_models_commands(on_folder):
    first, second = on_folder.run(GOOD), on_folder.run(BETTER, seed=7)
    out = ("--out", on_folder.root)
    listed = shardline("models", "list", *out)
    assert listed["default"] == 2
    assert [version["accuracy"] for version in listed["versions"]] == [
        first.metrics.accuracy,
        second.metrics.accuracy,
    ]
    assert shardline("models", "promote", 1, *out) == {"version": 1, "previous": 2}
    assert shardline("models", "show", *out)["model"] == first.model
    assert shardline("models", "show", 2, *out)["settings"]["seed"] == 7
    assert "versions are 1, 2" in refusal("models", "promote", 9, *out)
    assert "image-classifier" in refusal("models", "list", *out, model_name="other")
    assert "holds no runs" in refusal("models", "list", "--out", "nowhere")
    assert "--out DIR" in refusal("models", "list")


def test_a_rollback_in_the_cloud(model_registry, bucket, tmp_path):
    runs = without_class_checks(Runs(f"{bucket}/team", draw(tmp_path / "images"), "acme-vision", DEPLOYMENT))
    runs.run(GOOD)
    runs.run(BETTER)
    Path("shardline.toml").write_text(
        f'project = "acme-vision"\nregion = "europe-west4"\nbucket = "{bucket}/team"\n'
    )
    assert shardline("models", "promote", 1)["previous"] == 2
    assert model_registry.default == 1


def test_vertex_gets_a_model_that_can_be_deployed(on_vertex, model_registry):
    record = on_vertex.run(BETTER)
    (model,) = model_registry.versions
    assert model.name == "projects/acme-vision/locations/europe-west4/models/image-classifier"
    assert (model.artifact_uri, model.encryption_spec.kms_key_name) == (record.model, KEY)
    assert (model.labels["team"], model.labels["shardline-run"]) == ("vision", record.run_id)
    container = model.container_spec
    assert container.image_uri == DEPLOYMENT.cpu_image
    assert [*container.command, *container.args] == ["python", "-m", "trainer.serve", "--host", "0.0.0.0"]
    ((evaluation,),) = model_registry.evaluations.values()
    assert evaluation["metrics"]["confidenceMetrics"][0]["recallAt1"] == record.metrics.accuracy
    assert sum(map(sum, evaluation["metrics"]["confusionMatrix"]["rows"])) == record.metrics.count


@pytest.mark.parametrize("first_runs", [[], [GOOD]])
@pytest.mark.parametrize(
    ("method", "pattern", "status", "applied"),
    [
        ("POST", "models:upload", 503, False),
        ("GET", "/operations/", 409, True),
    ],
)
def test_a_fault_in_the_middle_of_an_upload_is_mended_by_a_retry(
    on_vertex, model_registry, monkeypatch, first_runs, method, pattern, status, applied
):
    monkeypatch.setattr(vertex_registry, "LOST_REPLY_SECONDS", 0.5)
    for blind in first_runs:
        on_vertex.run(blind)
    plan = on_vertex.evaluated(BEST)
    model_registry.api.fail(method, pattern, status, times=1, applied=applied)
    with pytest.raises(OSError):
        register_run(plan)
    number = len(first_runs) + 1
    assert ending(register_run(plan)) == ("promoted", number)
    assert len(model_registry.versions) == model_registry.default == number
    assert [len(imported) for imported in model_registry.evaluations.values()] == [1] * number
    assert len(model_registry.api.sent("POST", "models:upload")) == number + (pattern == "models:upload")


def test_an_upload_whose_reply_was_lost_is_not_sent_again(on_vertex, model_registry):
    on_vertex.run(GOOD)
    plan = on_vertex.evaluated(BEST)
    model_registry.api.fail("POST", "models:upload", 503, times=1, applied=True)
    with pytest.raises(OSError):
        register_run(plan)
    threading.Timer(1, model_registry.finish_uploads).start()
    assert ending(register_run(plan)) == ("promoted", 2)
    assert len(model_registry.api.sent("POST", "models:upload")) == 2


def test_a_refused_upload_is_not_waited_for(on_vertex, model_registry, capsys):
    plan = on_vertex.evaluated()
    model_registry.api.fail("POST", "models:upload", 403, times=1)
    with pytest.raises(InputError):
        register_run(plan)
    assert ending(register_run(plan)) == ("promoted", 1)
    assert "no reply" not in capsys.readouterr().err


@pytest.mark.parametrize("applied", [False, True])
def test_an_evaluation_is_imported_once_despite_a_passing_fault(on_vertex, model_registry, applied):
    model_registry.api.fail("POST", "evaluations:import", 503, times=1, applied=applied)
    on_vertex.run()
    assert [len(imported) for imported in model_registry.evaluations.values()] == [1]


@pytest.mark.parametrize(("method", "status"), [("GET", 403), ("GET", 500), ("POST", 404), ("POST", 500)])
def test_a_failed_evaluation_import_only_warns(
    on_vertex, model_registry, monkeypatch, capsys, method, status
):
    monkeypatch.setattr(vertex_registry, "EVALUATION_SECONDS", 0.1)
    on_vertex.run(GOOD)
    model_registry.api.fail(method, "/evaluations", status, "Not today")
    assert ending(on_vertex.run(BEST)) == ("promoted", 2)
    assert model_registry.default == 2
    assert "Not today" in capsys.readouterr().err


def test_a_rollback_in_the_console_during_the_upload_is_respected(on_vertex, model_registry):
    on_vertex.run(GOOD)
    last = on_vertex.run(BETTER)
    model_registry.on_upload = lambda: model_registry.make_default(1)
    assert ending(on_vertex.run(BEST)) == ("rejected", 1)
    assert (model_registry.default, last_finished(on_vertex.workspace)) == (1, last)
    assert ending(on_vertex.run(BEST)) == ("promoted", 3)


def test_vertexs_refusals_reach_the_user(on_vertex, model_registry, capsys):
    plan = on_vertex.evaluated()
    model_registry.upload_error = (9, "The image cannot be pulled")
    with pytest.raises(InputError, match="The image cannot be pulled"):
        register_run(plan)
    model_registry.upload_error = None
    model_registry.api.fail("POST", "evaluations:import", 400, "Unknown metric")
    assert ending(on_vertex.run()) == ("promoted", 1)
    assert "Unknown metric" in capsys.readouterr().err


def test_the_lease_outlives_its_term_while_its_holder_works(tmp_path):
    workspace, events = Workspace(str(tmp_path)), []

    def second():
        with lease.held(workspace, "second"):
            events.append("second")

    waiter = threading.Thread(target=second)
    with lease.held(workspace, "first", seconds=1.6):
        waiter.start()
        time.sleep(2.4)
        events.append("first")
    waiter.join()
    assert events == ["first", "second"]


def test_a_dead_holder_loses_the_lease(tmp_path):
    workspace = Workspace(str(tmp_path))
    expires = time.time() + 0.3
    lease.Lease(holder="dead", token="t", expires=expires).save(str(tmp_path / "registry/lease.json"))
    with lease.held(workspace, "run") as confirm:
        assert time.time() > expires
        with lease.held(workspace, "run"), pytest.raises(lease.LeaseLost):  # its own next attempt
            confirm()
