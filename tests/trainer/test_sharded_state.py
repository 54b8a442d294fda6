"""Sharded state survives kills, damage and another number of ranks, on every store."""

import json
import os
import pickle
import shutil
from pathlib import Path

import pytest
import safetensors.torch
import torch
from hypothesis import given
from hypothesis import strategies as st

from tests.support import CHECKOUT
from tests.support.sharding import changed, notes, on_ranks, sharded_job
from tests.support.training import assert_same_weights, run
from trainer import storage
from trainer.errors import CorruptDataError, InputError
from trainer.session import Session, sharded_checkpoints, stored_weights, tensor_parts
from trainer.session.stored_weights import StoredWeights
from trainer.workspace import model_folder, run_lock
from trainer.workspace.failure import find_failure
from trainer.workspace.model_folder import ModelFolder

FIXTURES = CHECKOUT / "tests/fixtures/v3"


@pytest.fixture
def plan(monkeypatch):
    def use(**plan):
        monkeypatch.setenv("PLAN", json.dumps({"notes": "notes"} | plan))

    use()
    return use


@pytest.fixture
def small_parts(monkeypatch):
    """Many parts, of which the first are staged in memory and the rest on disk."""
    monkeypatch.setattr(tensor_parts, "PART_BYTES", 100)
    monkeypatch.setattr(sharded_checkpoints, "STAGED_IN_MEMORY", 300)


def saves(job):
    return sorted(Path(job.checkpoints).glob("step-*"))


def again(job):
    """Trains from the newest checkpoint in this process, and writes no more of them."""
    storage.delete_folder(job.model)
    return run(changed(job, checkpoint_every_steps=100))


def test_a_kill_changes_nothing_and_other_numbers_of_ranks_load_exactly(plan):
    unbroken = sharded_job("unbroken", checkpoint_every_steps=4)
    assert on_ranks(unbroken, 3) == 0
    expected = notes()
    plan(SIGKILL=3)
    killed = sharded_job(checkpoint_every_steps=1)
    assert on_ranks(killed, 3) == 0
    model = ModelFolder.open(killed.model)
    assert model.completion.training.resumed_from_step in (2, 3)
    assert model.weights_sha256 == ModelFolder.open(unbroken.model).weights_sha256
    assert notes()["after-6"] == expected["after-6"]
    assert [folder.name[:14] for folder in saves(killed)] == ["step-000000005", "step-000000006"]
    assert {part.split("-")[1] for part in model.tensor_index().parts} == {"0", "1", "2"}

    plan()
    shutil.rmtree(unbroken.model)
    assert on_ranks(unbroken, 2) == 0
    assert notes()["began-4"] == expected["after-4"]
    exported = dict(StoredWeights(model))
    alone = StoredWeights(again(killed))
    assert notes()["began-6"] == expected["after-6"]
    torch.testing.assert_close(dict(alone), exported, rtol=0, atol=0)


def test_sigterm_to_one_rank_saves_on_all(plan):
    plan(SIGTERM=2)
    job = sharded_job()
    assert on_ranks(job, 2) == 0
    seen = notes()
    assert seen["began-4"] == seen["after-4"]


def test_nan_on_one_rank_is_never_saved(plan):
    plan(nan_at=2)
    job = sharded_job(checkpoint_every_steps=1)
    assert on_ranks(job, 2) == 1 and find_failure(job.run).kind == "diverged"
    assert [folder.name[:14] for folder in saves(job)] == ["step-000000001", "step-000000002"]


def test_one_ranks_file_resumes_sharded_and_back(plan):
    plan(is_plain=True, is_bare=True, steps=2)
    job = sharded_job(checkpoint_every_steps=2)
    run(job)
    assert [file.suffix for file in saves(job)] == [".safetensors"]
    plan(is_bare=True, steps=4)
    shutil.rmtree(job.model)
    assert on_ranks(job, 2) == 0
    plan(is_plain=True, is_bare=True, steps=6)
    shutil.rmtree(job.model)
    run(job)
    seen = notes()
    assert (seen["began-2"], seen["began-4"]) == (seen["after-2"], seen["after-4"])
    assert [file.name[:14] for file in saves(job)] == ["step-000000004", "step-000000006"]


@pytest.mark.parametrize("store", ["tmp_path", "bucket", "s3_bucket"])
def test_every_store_resumes_and_nothing_is_unpickled(store, request, plan, small_parts, monkeypatch):
    job = sharded_job(f"{request.getfixturevalue(store)}/out", checkpoint_every_steps=4)
    expected = dict(StoredWeights(run(job)))
    files = [entry.path for entry in storage.list_files(job.checkpoints)]
    assert len(files) > 10 and all(
        file.endswith((".safetensors", "/checkpoint.json", "/run.txt")) for file in files
    )
    for module, name in ((pickle, "load"), (pickle, "loads"), (torch, "load")):
        monkeypatch.setattr(module, name, lambda *_, **__: pytest.fail("unpickled"))
    model = again(job)
    assert model.completion.training.resumed_from_step == 4
    assert (model.other_files, model_folder.damage(model.location)) == (["notes.txt"], "")
    torch.testing.assert_close(dict(StoredWeights(model)), expected, rtol=0, atol=0)


def test_an_optimizer_that_has_no_state_yet_resumes(plan):
    plan(idle_steps=4)
    job = sharded_job(checkpoint_every_steps=4)
    assert run(job).weights_sha256 == again(job).weights_sha256
    assert "began-4" in notes()


def test_a_loop_and_a_checkpoint_of_release_e2cf6b3_resume():
    then = FIXTURES / "loop_of_e2cf6b3"
    job = sharded_job(entry_point=f"{then.name}:train", code=f"{then}.py")
    job = job.model_copy(update={"key": "ffb12eadfbd06295"})
    shutil.copytree(then, job.checkpoints)
    assert on_ranks(job, 2) == 0
    assert ModelFolder.open(job.model).completion.training.resumed_from_step == 4
    assert_same_weights(job.model, then, tolerance=1e-5)  # another CPU may round otherwise


def test_a_stored_sharded_checkpoint_and_model_open(plan):
    plan(steps=2)
    job = sharded_job().model_copy(update={"key": "fixture"})
    shutil.copytree(FIXTURES / "sharded/checkpoints", job.checkpoints)
    exported = dict(StoredWeights(run(job)))
    assert notes()["began-2"] == (FIXTURES / "sharded/state.sha256").read_text()
    stored = StoredWeights(ModelFolder.open(FIXTURES / "sharded/model"))
    torch.testing.assert_close(dict(stored), exported, rtol=0, atol=0)


def flip(file):
    data = bytearray(file.read_bytes())
    data[-1] ^= 1
    file.write_bytes(data)


def change_the_rate(file):
    manifest = file.with_name("checkpoint.json")
    manifest.write_text(manifest.read_text().replace("0.999", "0.998"))


@pytest.mark.parametrize(
    ("harm", "words"),
    [
        (Path.unlink, r"its part rank-0-\S+ is missing"),
        (flip, r"its part rank-0-\S+ fails its checksum"),
        (change_the_rate, "it fails its checksum"),
        (lambda file: file.with_name("checkpoint.json").write_text("{"), "it is cut short"),
    ],
)
def test_damage_falls_back_to_the_last_whole_checkpoint(harm, words, plan, small_parts, capsys):
    job = sharded_job(checkpoint_every_steps=2)
    expected = run(job).weights_sha256
    older, newer = saves(job)
    harm(max(newer.glob("rank-*")))
    model = again(job)
    assert (model.completion.training.resumed_from_step, model.weights_sha256) == (4, expected)
    assert f"Skipped the checkpoint {newer}" in capsys.readouterr().err
    harm(max(older.glob("rank-*")))
    with pytest.raises(CorruptDataError, match=f"No checkpoint can be resumed.*{words}"):
        again(job)
    assert saves(job) == [older, newer]


def test_a_killed_save_does_not_count_and_is_cleared_away(plan):
    job = sharded_job(checkpoint_every_steps=2)
    run(job)
    older, newer = saves(job)
    (newer / "checkpoint.json").unlink()
    assert again(job).completion.training.resumed_from_step == 4
    assert saves(job) == [older]


@pytest.mark.parametrize("state", ["saving", "ended", "silent"])
def test_another_runs_save_is_left_alone_while_it_may_be_in_progress(state, plan):
    first = sharded_job(checkpoint_every_steps=2)
    plan(steps=2)
    run(first)
    (unfinished,) = saves(first)
    (unfinished / "checkpoint.json").unlink()
    storage.delete_folder(first.model)
    if state == "ended":
        with run_lock.holding(first.run):
            pass
    for file in unfinished.iterdir() if state == "silent" else ():
        os.utime(file, (0, 0))
    plan(steps=6)
    run(first.model_copy(update={"run": f"{first.run}-2"}))  # it clears up as it starts, and after each save
    assert unfinished.exists() == (state == "saving")


@pytest.mark.parametrize("is_plain", [False, True])
def test_a_changed_table_size_is_refused_and_loses_nothing(is_plain, plan):
    plan(is_plain=is_plain, is_bare=True)
    job = sharded_job(checkpoint_every_steps=2)
    run(job)
    before = saves(job)
    plan(is_plain=is_plain, is_bare=True, rows=14)
    with pytest.raises(
        InputError, match=rf"does not fit.*0\.weight.*\[13, 6\].*\[14, 6\].*{job.checkpoints}"
    ):
        again(job)
    assert saves(job) == before


@pytest.mark.parametrize("fault", [OSError, InputError])
def test_a_save_that_fails_keeps_the_earlier_ones(fault, plan, small_parts, monkeypatch, capsys):
    write = storage.write_bytes

    def failing(location, *arguments):
        if "/rank-0-3-" in location and "step-000000001" not in location:
            raise fault("no room")
        write(location, *arguments)

    monkeypatch.setattr(storage, "write_bytes", failing)
    job = sharded_job(checkpoint_every_steps=1)
    with pytest.raises(OSError, match=r"3 checkpoints in a row.*no room"):
        run(job)
    assert [folder.name[:14] for folder in saves(job)] == ["step-000000001"]


def test_without_room_to_stage_a_save_goes_straight_to_the_store(plan, small_parts, monkeypatch):
    def full(*_):
        raise OSError("no room")

    monkeypatch.setattr(safetensors.torch, "save_file", full)
    job = sharded_job(checkpoint_every_steps=4)
    assert run(job).weights_sha256 == again(job).weights_sha256
    assert "began-4" in notes()


def test_a_damaged_part_of_a_model_is_never_read(plan, small_parts):
    model = run(sharded_job())
    part = Path(model.location, "weights", model.tensor_index().tensors["0.weight"].blocks[-1].part)
    flip(part)
    assert str(part) in model_folder.damage(model.location)
    assert StoredWeights(model).rows("0.weight", [0]).shape == (1, 6)
    with pytest.raises(CorruptDataError, match=part.name):
        StoredWeights(model).rows("0.weight", [12])


@pytest.mark.parametrize("is_plain", [False, True])
def test_any_rows_are_those_of_the_whole_tensor(is_plain, small_parts, monkeypatch):
    from torch.distributed.tensor import Shard, distribute_tensor

    monkeypatch.setattr(stored_weights, "GAP_ON_DISK", 30)
    monkeypatch.setattr(stored_weights, "LONGEST_READ", 70)
    weights = {"table": torch.randn(40, 3), "one": torch.tensor(3), "none": torch.zeros(0, 2)}
    weights["tied"] = weights["table"]
    job = sharded_job()
    with Session(job, lambda: None, is_users_loop=True) as session:
        table = (
            weights["table"] if is_plain else distribute_tensor(weights["table"], session.mesh, [Shard(0)])
        )
        session.export(weights | {"table": table})
    stored = StoredWeights(ModelFolder.open(job.model))
    torch.testing.assert_close(dict(stored), weights, rtol=0, atol=0)
    with pytest.raises(IndexError, match="table has 40 rows"):
        stored.rows("table", [40])

    @given(st.lists(st.integers(0, 39)) | st.integers(0, 39))
    def check(ids):
        assert torch.equal(stored.rows("table", ids), weights["table"][ids])

    check()
