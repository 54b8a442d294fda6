"""No rank of a custom loop is given another's state."""

import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from tests.support import CHECKOUT
from tests.support.image_sets import put
from tests.support.training import job_for, run
from trainer.data import records
from trainer.session.checkpoint_file import Snapshot
from trainer.workspace import model_folder
from trainer.workspace.failure import find_failure


def on_two_ranks(loop, **settings):
    put(Path(), "records/a.tfrecord", records.frame(records.encode_example({"n": 1})))
    own = {"entry_point": f"rank_loops:{loop}", "code": str(CHECKOUT / "tests/support/rank_loops.py")}
    job = job_for("records", processes_per_replica=2, **own, **settings)
    done = subprocess.run([sys.executable, "-m", "trainer.task", *job.arguments()], capture_output=True)
    return job, done.returncode


def checkpoints(job):
    return [Snapshot.parse(file.read_bytes(), "") for file in sorted(Path(job.checkpoints).glob("step-*"))]


@pytest.mark.parametrize(
    ("loop", "words"), [("sharded", "session.restore(table=...)"), ("exports_a_shard", "session.export")]
)
def test_state_that_differs_between_ranks_stops_the_run(loop, words):
    job, status = on_two_ranks(loop, checkpoint_every_steps=1)
    assert (status, model_folder.is_complete(job.model), checkpoints(job)) == (2, False, [])
    assert words in find_failure(job.run).message and "rows" in find_failure(job.run).message


def test_state_that_diverges_later_is_never_saved():
    job, status = on_two_ranks("diverges_later", checkpoint_every_seconds=0.01)
    assert status == 2 and "session.restore(table=...)" in find_failure(job.run).message
    assert 0 < checkpoints(job)[-1].step <= 10


def test_ddp_with_batch_norm_resumes_on_two_ranks_and_on_one():
    job, status = on_two_ranks("replicated", checkpoint_every_steps=4)
    assert status == 0
    training = model_folder.ModelFolder.open(job.model).completion.training
    assert (training.resumed_from_step, training.world_size) == (4, 2)
    shutil.rmtree(job.model)
    training = run(job).completion.training
    assert (training.resumed_from_step, training.world_size) == (4, 1)
