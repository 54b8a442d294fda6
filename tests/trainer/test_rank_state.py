"""No rank of a custom loop is given another's state."""

import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from tests.support import CHECKOUT
from tests.support.image_sets import put
from tests.support.training import job_for, run, weights
from trainer.data import records
from trainer.errors import InputError
from trainer.workspace import model_folder
from trainer.workspace.failure import find_failure


def on_two_ranks(loop, **settings):
    put(Path(), "records/a.tfrecord", records.frame(records.encode_example({"n": 1})))
    own = {"entry_point": f"rank_loops:{loop}", "code": str(CHECKOUT / "tests/support/rank_loops.py")}
    job = job_for("records", processes_per_replica=2, **own, **settings)
    done = subprocess.run([sys.executable, "-m", "trainer.task", *job.arguments()], capture_output=True)
    return job, done.returncode


@pytest.mark.parametrize(
    ("loop", "words"),
    [
        ("forgets_to_distribute", "network['bias'], of session.restore(network=...), differs"),
        ("begins_apart_and_forgets_to_distribute", "differs between the ranks at step 1,"),
        ("begins_apart_and_takes_no_step", "only rank 0's copy of network['bias']"),
        ("exports_a_shard", "session.export differ between ranks 0 and 1, in weights['rows']"),
    ],
)
def test_one_ranks_copy_is_never_exported_as_the_model(loop, words):
    job, status = on_two_ranks(loop, checkpoint_every_steps=1)
    assert (status, model_folder.is_complete(job.model)) == (2, False)
    assert words in find_failure(job.run).message


def test_state_that_differs_comes_back_to_its_own_rank():
    job, status = on_two_ranks("own_state", checkpoint_every_steps=4)
    assert status == 0
    assert model_folder.ModelFolder.open(job.model).completion.training.resumed_from_step == 4
    assert weights(job.model)["ends"].tolist() == [[106, 206], [6, 10], [0, 6]]
    shutil.rmtree(job.model)
    with pytest.raises(InputError, match="differs between the 2 ranks that saved it, and this run has 1"):
        run(job)


def test_ddp_with_batch_norm_resumes_on_two_ranks_and_on_one():
    job, status = on_two_ranks("replicated", checkpoint_every_steps=4)
    assert status == 0
    training = model_folder.ModelFolder.open(job.model).completion.training
    assert (training.resumed_from_step, training.world_size) == (4, 2)
    shutil.rmtree(job.model)
    training = run(job).completion.training
    assert (training.resumed_from_step, training.world_size) == (4, 1)
