"""Runs the loop of sharded_loops.py."""

import subprocess
import sys
from pathlib import Path

from tests.support import CHECKOUT
from tests.support.image_sets import put
from tests.support.training import job_for
from trainer.data import records

LOOP = {"entry_point": "sharded_loops:train", "code": str(CHECKOUT / "tests/support/sharded_loops.py")}


def sharded_job(out="out", **settings):
    put(Path(), "records/a.tfrecord", records.frame(records.encode_example({"n": 1})))
    return job_for("records", out, **LOOP | settings)


def changed(job, **settings):
    return job.model_copy(update={"settings": job.settings.model_copy(update=settings)})


def command(job, ranks):
    return [sys.executable, "-m", "trainer.task", *changed(job, processes_per_replica=ranks).arguments()]


def on_ranks(job, ranks):
    return subprocess.run(command(job, ranks)).returncode


def notes():
    """The last checksum of the state at each event since the previous call."""
    lines = Path("notes").read_text().splitlines()
    Path("notes").unlink()
    return dict(line.split() for line in lines)
