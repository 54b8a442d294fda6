"""The two-tower example, through the custom-loop template."""

import contextlib
import json
import signal
import subprocess
import sys
from pathlib import Path

from benchmarks.faults import Training, weights_of
from tests.support import CHECKOUT, shardline
from trainer.launch import processes

EXAMPLE = CHECKOUT / "examples/two_tower"
SETTINGS = {
    "entry_point": "two_tower:train",
    "code": EXAMPLE / "two_tower.py",
    "hardware": "cpu",
    "replicas": 2,
    "processes_per_replica": 1,
    "batch_size": 256,
    "epochs": 3,
}


def test_it_beats_popularity_and_survives_losing_a_replica(tmp_path):
    subprocess.run([sys.executable, EXAMPLE / "make_interactions.py", "interactions"], check=True)
    result = shardline("run", "interactions", "--out", "unbroken", **SETTINGS)
    scores = json.loads(Path(result["model"], "scores.json").read_text())
    assert (result["outcome"], result["training"]["world_size"]) == ("trained", 2)
    assert scores["recall"] > 1.5 * scores["popularity_recall"]
    assert shardline("run", "interactions", "--out", "unbroken", **SETTINGS)["outcome"] == "unchanged"

    with contextlib.closing(
        Training("interactions", f"{tmp_path}/out", tmp_path / "t", **SETTINGS)
    ) as training:
        training.wait_for("Saved the checkpoint of step 20")
        processes.send(training.victims("secondary")[0], signal.SIGKILL)
        resumed = training.finish()
    assert 0 < resumed["resumed_from_step"] < resumed["steps"]
    assert weights_of(resumed["model"]) == weights_of(result["model"])
