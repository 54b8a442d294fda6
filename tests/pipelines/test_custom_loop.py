"""A loop on TFRecords with no scorer, as release e2cf6b3 documented it, through the custom-loop template."""

import contextlib
import gzip
import json
import signal
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest

from benchmarks.faults import Training, weights_of
from components.jobs.own_data import OwnData
from tests.support import CHECKOUT, shardline
from tests.support.image_sets import put
from trainer.data import records
from trainer.data.record_set import RecordSet
from trainer.errors import InputError
from trainer.host import processes
from trainer.networks import user_code
from trainer.settings import parse_settings

EXAMPLE = CHECKOUT / "tests/support/tower_e2cf6b3"
SETTINGS = {
    "entry_point": "two_tower:train",
    "code": EXAMPLE / "two_tower.py",
    "hardware": "cpu",
    "replicas": 2,
    "processes_per_replica": 1,
    "batch_size": 256,
    "epochs": 3,
}


def test_it_beats_popularity_and_survives_losing_a_replica(tmp_path, request):
    subprocess.run([sys.executable, EXAMPLE / "make_interactions.py", "interactions"], check=True)
    result = shardline("run", "interactions", "--out", "unbroken", **SETTINGS)
    scores = json.loads(Path(result["model"], "scores.json").read_text())
    assert (result["outcome"], result["training"]["world_size"]) == ("trained", 2)
    assert scores["recall"] > 1.5 * scores["popularity_recall"]
    assert shardline("run", "interactions", "--out", "unbroken", **SETTINGS)["outcome"] == "unchanged"

    request.getfixturevalue("cold")
    with contextlib.closing(
        Training("interactions", f"{tmp_path}/out", tmp_path / "t", **SETTINGS)
    ) as training:
        training.wait_for("Saved the checkpoint of step 20")
        processes.send(training.victims("secondary")[0], signal.SIGKILL)
        resumed = training.finish()
    assert 0 < resumed["resumed_from_step"] < resumed["steps"]
    assert weights_of(resumed["model"]) == weights_of(result["model"])


RECORD = records.frame(records.encode_example({"n": 1}))


@pytest.mark.parametrize(
    "name, content, remedy",
    [
        ("a.tfrecord.idx", b"0 31\n31 31\n62 31\n", "move it out"),
        ("more/z.tfrecord.gz", gzip.compress(RECORD), "gunzip"),
        ("z.tfrecord", RECORD[:-1], "restore it"),
        ("z.tfrecord", b"x", "restore it"),
    ],
    ids=["index", "gzip", "cut", "tiny"],
)
def test_every_file_is_checked_before_training(tmp_path, name, content, remedy):
    put(tmp_path, "a.tfrecord", RECORD)
    put(tmp_path, "empty.tfrecord", b"")
    assert OwnData.scan(str(tmp_path)).count == 2
    put(tmp_path, name, content)
    with pytest.raises(InputError, match=f"{name}.*{remedy}"):
        OwnData.scan(str(tmp_path))


def test_a_record_whose_length_looks_like_gzip_is_read(tmp_path):
    record = records.frame(bytes(0x088B1F))
    assert record[:3] == gzip.compress(b"")[:3]
    put(tmp_path, "a.tfrecord", record)
    assert OwnData.scan(str(tmp_path)).count == len(RecordSet(str(tmp_path))) == 1


@pytest.mark.parametrize("name", ["trainer", "components", "pipelines", "shardline"])
def test_a_package_with_one_of_our_names_is_refused(tmp_path, name):
    for path in (f"{name}/task.py", f"{name}.py", f"my_{name}/{name}/task.py", f"my_{name}/{name}.py"):
        put(tmp_path, path, b"")
    with zipfile.ZipFile("two.zip", "w") as archive:
        archive.writestr("mine/task.py", "")
        archive.writestr(f"{name}/task.py", "")
    for code in (name, f"{name}/", f"{name}.py", "two.zip"):
        with pytest.raises(InputError, match=f"named {name}.*my_{name}"):
            user_code.check(parse_settings({"code": code}))
    user_code.check(parse_settings({"code": f"my_{name}"}))


def test_a_damaged_zip_is_refused(tmp_path):
    put(tmp_path, "code.zip", b"no zip")
    with pytest.raises(InputError, match="not a readable zip"):
        user_code.check(parse_settings({"code": "code.zip"}))
