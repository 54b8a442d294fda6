import json
import resource
import shutil
import signal
from pathlib import Path

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from tests.support.image_sets import fill, prepared
from tests.support.training import assert_same_weights, interrupt, job_for, run, train
from trainer import storage
from trainer.errors import CorruptDataError, InputError
from trainer.session.checkpoint_file import Snapshot, UnreadableCheckpoint
from trainer.session.checkpoints import Checkpoints

leaves = st.one_of(st.none(), st.booleans(), st.integers(), st.floats(allow_nan=False), st.text())
states = st.recursive(
    leaves,
    lambda inner: st.one_of(
        st.lists(inner), st.tuples(inner, inner), st.dictionaries(st.integers() | st.text(), inner)
    ),
    max_leaves=8,
)


def stored(state, folder):
    Snapshot.take("key", 7, state).write(f"{folder}/file")
    return Path(folder, "file").read_bytes()


@given(states)
def test_any_nesting_survives(tmp_path_factory, state):
    data = stored(
        {"state": state, "half": torch.ones(2, dtype=torch.bfloat16), "empty": torch.zeros(0)},
        tmp_path_factory.getbasetemp(),
    )
    restored = Snapshot.parse(data, "file").state()
    assert repr(restored["state"]) == repr(state)
    assert restored["half"].dtype == torch.bfloat16 and restored["half"].tolist() == [1, 1]


def test_no_flipped_byte_gives_another_state(tmp_path):
    data = stored({"rate": 0.25, "weights": torch.arange(4.0)}, tmp_path)
    refused = 0
    for position in range(len(data)):
        damaged = bytearray(data)
        damaged[position] ^= 0x01
        try:
            state = Snapshot.parse(bytes(damaged), "file").state()
            assert (state["rate"], state["weights"].tolist()) == (0.25, [0, 1, 2, 3])
        except UnreadableCheckpoint:
            refused += 1
    assert refused > 0.85 * len(data)


def test_a_newer_format_is_refused_and_not_skipped(tmp_path):
    data = stored({}, tmp_path).replace(b'"format_version":"1"', b'"format_version":"2"')
    with pytest.raises(InputError, match="Upgrade Shardline"):
        Snapshot.parse(data, "file")


def saved(job):
    return sorted(Path(job.checkpoints).glob("step-*"))


def test_a_truncated_checkpoint_is_skipped_with_a_warning(dataset, capsys):
    job = interrupt(job_for(dataset, checkpoint_every_steps=1), 7)
    assert [file.name for file in saved(job)] == ["step-000000004.safetensors", "step-000000005.safetensors"]
    saved(job)[-1].write_bytes(saved(job)[-1].read_bytes()[:-10])
    resumed = run(job)
    assert "Warning: Skipped the checkpoint" in capsys.readouterr().err
    assert resumed.completion.training.resumed_from_step == 4
    assert_same_weights(resumed, train(dataset, "unbroken"))


def test_unreadable_checkpoints_are_never_a_fresh_start(dataset):
    job = interrupt(job_for(dataset, checkpoint_every_steps=1), 7)
    for file in saved(job):
        file.write_bytes(b"")
    with pytest.raises(CorruptDataError, match="No checkpoint can be resumed"):
        run(job)


def test_only_the_same_data_and_training_settings_resume(dataset, tmp_path):
    job = interrupt(job_for(dataset, checkpoint_every_steps=1), 7)
    assert job_for(dataset, replicas=4, min_accuracy=0.9, checkpoint_every_steps=50).key == job.key
    other_data = prepared(fill(tmp_path / "noise", {"a": 10, "b": 10}), "noise").dataset
    others = [
        job_for(other_data),
        job_for(dataset, seed=1),
        job_for(dataset, epochs=3),
        job_for(dataset, force=True),
    ]
    assert len({job.key, *(other.key for other in others)}) == 5
    shutil.copytree(job.checkpoints, others[1].checkpoints)
    with pytest.raises(CorruptDataError, match="other data or with other settings"):
        run(others[1])


def test_checkpoints_are_also_written_by_time(dataset):
    assert saved(interrupt(job_for(dataset, checkpoint_every_seconds=1e-6), 7))
    assert not saved(interrupt(job_for(dataset, "rarely"), 7))


def save(checkpoints, *steps):
    for step in steps:
        checkpoints.save(step, {"item": {"weights": torch.full((50_000,), float(step))}})
        checkpoints.wait()


def newest(folder):
    item = torch.nn.Module()
    item.register_buffer("weights", torch.zeros(50_000))
    step = Checkpoints(str(folder), "key").resume({"item": item})
    assert item.weights.eq(step).all()
    return step


def test_a_full_disk_loses_no_earlier_checkpoint(tmp_path, capsys):
    checkpoints = Checkpoints(str(tmp_path / "saved"), "key")
    save(checkpoints, 1, 2)
    limits, handler = resource.getrlimit(resource.RLIMIT_FSIZE), signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
    resource.setrlimit(resource.RLIMIT_FSIZE, (100_000, limits[1]))
    try:
        save(checkpoints, 3, 4)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
        signal.signal(signal.SIGXFSZ, handler)
    assert capsys.readouterr().err.count("Could not save") == 2
    assert len(list((tmp_path / "saved").iterdir())) == 2
    assert newest(tmp_path / "saved") == 2


def test_a_storage_outage_loses_no_earlier_checkpoint(bucket, storage_service, monkeypatch, capsys):
    from trainer.storage import gcs as backend

    monkeypatch.setattr(backend, "RETRY", backend.RETRY.with_timeout(0.5))  # in place of minutes
    checkpoints = Checkpoints(f"{bucket}/saved", "key")
    save(checkpoints, 1, 2)
    with storage_service.faults(rate=1.0, kinds=[503]):
        save(checkpoints, 3)
    assert "Could not save the checkpoint of step 3" in capsys.readouterr().err
    assert newest(f"{bucket}/saved") == 2
    save(checkpoints, 4)
    assert [entry.path[-13] for entry in storage.list_files(f"{bucket}/saved")] == ["2", "4"]


def test_a_model_folder_of_a_newer_format_is_refused(dataset):
    from trainer.workspace.model_folder import ModelFolder

    marker = Path(train(dataset, epochs=1).location, "complete.json")
    marker.write_text(json.dumps(json.loads(marker.read_text()) | {"format_version": 2}))
    with pytest.raises(InputError, match="Upgrade Shardline"):
        ModelFolder.open(marker.parent)


def test_training_stops_when_three_saves_in_a_row_fail(tmp_path):
    folder = tmp_path / "saved"
    checkpoints = Checkpoints(str(folder), "key")
    folder.touch()  # a file in the folder's place
    save(checkpoints, 1, 2)
    folder.unlink()
    save(checkpoints, 3)
    shutil.rmtree(folder)
    folder.touch()
    save(checkpoints, 4, 5, 6)
    with pytest.raises(OSError, match=f"3 checkpoints in a row.*{folder}"):
        save(checkpoints, 7)
