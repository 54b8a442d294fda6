import os
import shutil
import time
from pathlib import Path

import pytest

from components.platforms.vertex.registry import VertexRegistry
from components.run.register import promote, register_run
from pipelines.clean import DAY, clean_workspace
from tests.support import refusal, shardline
from tests.support.colours import Runs, draw, write_model
from tests.support.scoring import evaluate_model
from trainer import storage
from trainer.embeddings import SPACE, EmbeddingSpec
from trainer.errors import InputError
from trainer.workspace import LISTING_PARTS, model_folder, run_lock
from trainer.workspace.failure import record_failure


@pytest.fixture
def runs(tmp_path):
    return Runs(tmp_path / "out", draw(tmp_path / "week-0"))


def new_images(runs, week):
    """None is kept, so that the old shards become needless."""
    shutil.rmtree(runs.data)
    draw(runs.data, seed=week)
    runs.prepare()


def four_weeks(runs):
    """Promoted, rejected, promoted, rejected."""
    records = []
    for week, blind in enumerate((["red"], ["red", "blue"], [], ["green"])):
        new_images(runs, week)
        records.append(runs.run(blind))
    return records


def clean(runs, keep=None, days=14):
    return {removal.location for removal in clean_workspace(runs.registry, keep, days, dry_run=False)}


def files(folder):
    return {entry.path: entry.size for entry in storage.list_files(folder)}


def still_works(record):
    return evaluate_model(record.model, record.dataset).confusion == record.metrics.confusion


def age(runs, days):
    for file in Path(runs.root).rglob("*"):
        os.utime(file, (time.time() - days * DAY,) * 2)


def test_the_parts_of_a_finished_runs_listing_are_removed(runs):
    new_images(runs, 0)
    parts = storage.join(runs.workspace.run(runs.run([]).run_id), LISTING_PARTS)
    storage.write_bytes(f"{parts}/00000.rows", b"rows")
    assert parts in clean(runs) and not files(parts)


def test_it_removes_what_the_dry_run_listed_and_nothing_that_is_needed(runs):
    first, rejected, second, last = four_weeks(runs)
    before = files(runs.root)
    listed = shardline("clean", "--out", runs.root, "--dry-run")
    assert files(runs.root) == before
    done = shardline("clean", "--out", runs.root)
    assert done["removed"] == listed["removed"]
    assert done["bytes"] == sum(before.values()) - sum(files(runs.root).values())
    assert not os.path.exists(rejected.model) and not os.path.exists(rejected.dataset)
    assert not files(f"{runs.workspace.location}/checkpoints")
    assert all(map(still_works, (first, second, last)))
    assert os.path.exists(rejected.report)
    answered = set(os.listdir(f"{runs.workspace.location}/answers"))
    assert answered == {storage.name(record.dataset) for record in (first, second, last)}
    assert clean(runs) == set()


def test_keep_frees_old_datasets_but_never_the_defaults_or_a_versions_model(runs):
    first, _, second, _ = four_weeks(runs)
    promote(runs.registry, 1)
    assert second.dataset not in clean(runs, keep=1)
    assert second.dataset in clean(runs, keep=0)
    assert still_works(first)
    assert evaluate_model(second.model, first.dataset).accuracy == 1


def test_a_run_under_way_keeps_its_files_until_it_is_abandoned(runs):
    job = runs.training("slow").job()
    new_images(runs, 1)
    assert clean(runs) == set()
    age(runs, 15)
    storage.write_bytes(f"{job.checkpoints}/step-60", b"a sign of life")
    assert clean(runs) == set()
    age(runs, 15)
    assert {job.checkpoints, job.data} <= clean(runs)


def test_a_run_about_to_register_keeps_a_model_that_was_rejected_before(runs):
    rejected = runs.run(["red"], min_accuracy=0.99)
    runs.run(["red", "blue"], min_accuracy=0.99)
    plan = runs.evaluated(["red"])
    assert rejected.model not in clean(runs)
    assert still_works(register_run(plan))


def test_a_run_that_is_still_preparing_may_need_any_dataset(runs, capsys):
    rejected = four_weeks(runs)[1]
    plan = runs.planned()
    clean(runs)
    assert still_works(rejected)
    assert plan.run_id in capsys.readouterr().err
    record_failure(plan.folder, InputError("too many unreadable images"))
    assert rejected.dataset in clean(runs)


def test_what_no_pipeline_run_judged_is_left_alone(runs):
    job = runs.training("own-loop", entry_point="mine:train").job()
    by_hand = write_model(runs.workspace.model("by-hand"), runs.dataset.classes)
    age(runs, 100)
    assert clean(runs) == set()
    assert files(job.checkpoints) and files(by_hand)


def test_embeddings_go_once_they_are_old_and_no_model_in_use_has_them(runs):
    champion = model_folder.ModelFolder.open(runs.run().model)
    space = EmbeddingSpec.of("backbone.safetensors", champion.config())
    storage.delete(storage.join(champion.location, model_folder.MARKER))
    own_files = {name: champion.read(name) for name in champion.completion.sha256}
    model_folder.write_model_folder(
        champion.location, own_files | {SPACE: space.to_bytes()}, champion.completion.training
    )
    used, idle = space.folder(runs.workspace.embeddings), f"{runs.workspace.embeddings}/another"
    own = f"{runs.workspace.embeddings}/{champion.weights_sha256[:16]}/pool"
    for folder in (used, own, idle):
        storage.write_bytes(f"{folder}/chunk.npz", b"vectors")
    assert idle not in clean(runs)
    age(runs, 15)
    runs.training("under-way")
    assert idle not in clean(runs)
    age(runs, 15)
    assert idle in clean(runs)
    assert files(used) and files(own) and not files(idle)


def test_in_the_cloud(model_registry, bucket, tmp_path):
    runs = Runs(bucket, draw(tmp_path / "images"), "acme-vision")
    first, rejected, second, last = four_weeks(runs)
    assert {rejected.model, rejected.dataset} <= clean(runs)
    assert not files(rejected.model)
    assert all(map(still_works, (first, second, last)))


def test_another_registry_than_the_runs_own_is_refused(model_registry, tmp_path):
    runs = Runs(tmp_path / "out", draw(tmp_path / "images"), "acme-vision")
    four_weeks(runs)
    before = files(runs.root)
    assert "lacks (1, 2)" in refusal("clean", "--out", runs.root)
    with pytest.raises(InputError, match="project and region"):
        clean_workspace(VertexRegistry(runs.workspace, "acme-vision", "us-central1"), None, 14, dry_run=False)
    model_registry.versions[0].version_description = "Another team's version 1"
    model_registry.versions[0].artifact_uri = "gs://theirs/model"
    with pytest.raises(InputError, match=r"lacks \(1\)"):
        clean(runs)
    assert files(runs.root) == before


def test_a_deleted_version_loses_its_dataset_but_never_its_model(runs):
    runs.run(["red"], min_accuracy=0.99)
    promoted = runs.run(["red"])  # the model that was just rejected
    new_images(runs, 1)
    runs.run(["red", "blue"])
    storage.delete_folder(storage.parent(runs.registry.location))
    removed = shardline("clean", "--out", runs.root, "--versions-deleted")["removed"]
    assert promoted.dataset in {item["location"] for item in removed}
    assert files(promoted.model)


def test_a_run_that_ended_without_a_word_holds_nothing_back(runs):
    rejected = four_weeks(runs)[1]
    plan = runs.planned()
    with run_lock.holding(plan.folder):
        storage.write_bytes(staged := f"{runs.workspace.datasets}/staging/half.pixels", b"converted")
        assert not {rejected.dataset, staged} & clean(runs)
    assert {rejected.model, rejected.dataset, staged} <= clean(runs)


def test_a_run_that_was_killed_before_it_had_a_dataset_is_waited_for_only_an_hour(runs):
    rejected = four_weeks(runs)[1]
    runs.planned()
    age(runs, 0.05)
    assert rejected.dataset in clean(runs)


def test_a_run_that_is_alive_is_not_abandoned_however_few_days_are_allowed(runs):
    plan = runs.training("slow")
    new_images(runs, 1)
    assert clean(runs, days=0) == set()
    age(runs, 1)
    with run_lock.holding(plan.folder):
        age(runs, 1)
        assert clean(runs, days=0) == set()
    assert {plan.job().checkpoints, plan.job().data} <= clean(runs, days=0)
