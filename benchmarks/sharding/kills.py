"""Kills the ranks of a small sharded model at random moments, and checks its weights against an unbroken run.

    python -m benchmarks.sharding.kills --kills 100

It then loads a checkpoint of four ranks on three and on six, and compares all of the state.
"""

import argparse
import contextlib
import json
import os
import random
import shutil
import signal
import subprocess
import sys
import tempfile
import time
from collections import Counter

import psutil

from benchmarks.faults import emulated_bucket
from tests.support import warm
from tests.support.sharding import command, notes, on_ranks, sharded_job
from trainer import storage
from trainer.host import processes
from trainer.workspace.failure import find_failure
from trainer.workspace.job import Job
from trainer.workspace.model_folder import ModelFolder, damage, is_complete

RANKS, STEPS, EVERY, KILLS_IN_A_RUN = 4, 30, 2, 25
TARGETS = {"one rank": 8, "all ranks": 1, "the launcher too": 1}
# For each moment: the line that announces it, the longest delay after it, and how often it is drawn.
MOMENTS = {
    "in training": ("Starting at step", 1.0, 3),
    "in a save": ("Saving the checkpoint", 0.2, 4),
    "in pruning": ("Saved the checkpoint", 0.01, 1),
    "in resuming": ("", 0.1, 2),
    "in the export": ("Exporting", 0.05, 0),
}


class Training:
    """The launcher, started again whenever it ends without a model, as Vertex AI would."""

    def __init__(self, job: Job) -> None:
        self.job, self.log = job, ""
        self.start()

    def start(self) -> None:
        self.ranks: list[psutil.Process] = []
        self.process = subprocess.Popen(
            command(self.job, RANKS), stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True
        )

    def wait_for(self, cue: str) -> bool:
        """Reads the log up to a line. False when the training has finished first."""
        while True:
            for line in self.process.stdout:
                self.log += line
                if "Restoring in process" in line:
                    with contextlib.suppress(psutil.NoSuchProcess):
                        self.ranks.append(psutil.Process(int(line.split()[-1])))
                if cue in line:
                    return True
            self.process.stdout.close()
            self.process.wait()
            if is_complete(self.job.model):
                return False
            if find_failure(self.job.run):
                raise RuntimeError(f"The training gave up:\n{self.log[-5000:]}")
            self.start()

    def kill(self, target: str, moment: str, chance: random.Random) -> bool:
        """Kills a new start of the ranks. False when the training has finished first."""
        cue, longest_delay, _ = MOMENTS[moment]
        self.ranks = []
        while len(self.ranks) < RANKS:
            if not self.wait_for("Restoring in process"):
                return False
        if cue and not self.wait_for(cue):
            return False
        time.sleep(chance.uniform(0, longest_delay))
        victims = [chance.choice(self.ranks)] if target == "one rank" else self.ranks
        if not all(map(processes.is_alive, victims)):
            return False
        if target == "the launcher too":
            self.process.kill()
        processes.send(victims, signal.SIGKILL)
        return True


def train_with_kills(job: Job, count: int, chance: random.Random, tally: Counter[str]) -> str:
    weights = [weight for _, _, weight in MOMENTS.values()]
    moments = [*chance.choices(list(MOMENTS), weights, k=count)[1:], "in the export"][:count]
    training = Training(job)
    try:
        for moment in moments:
            [target] = chance.choices(list(TARGETS), list(TARGETS.values()))
            if not training.kill(target, moment, chance):
                break
            tally.update(
                ("all", target, moment, "in a bucket" if storage.is_bucket(job.model) else "on disk")
            )
        if not training.process.stdout.closed:
            training.wait_for("\0")
    finally:
        training.process.kill()
    log = training.log
    tally["saves cut short"] += log.count("Saving the checkpoint") - log.count("Saved the checkpoint")
    tally["checkpoints skipped"] += log.count("Skipped the checkpoint")
    tally["ranks that hung"] += log.count("Unable to shutdown")
    folders = storage.list_folders(job.checkpoints)
    tally["most checkpoints left"] = max(tally["most checkpoints left"], len(folders))
    return damage(job.model) or ModelFolder.open(job.model).weights_sha256


def loads_exactly() -> dict[int, bool]:
    os.environ["PLAN"] = json.dumps({"notes": "notes", "steps": 4})
    job = sharded_job("resharded", checkpoint_every_steps=3)
    assert on_ranks(job, RANKS) == 0
    expected, exact = notes()["after-3"], {}
    for ranks in (3, 6):
        shutil.rmtree(job.model)
        exact[ranks] = on_ranks(job, ranks) == 0 and notes().get("began-3") == expected
    return exact


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kills", type=int, default=100)
    parser.add_argument("--seed", type=int, default=0)
    arguments = parser.parse_args()
    chance, tally = random.Random(arguments.seed), Counter[str]()
    with tempfile.TemporaryDirectory() as folder, emulated_bucket() as bucket, warm.serving():
        os.chdir(folder)
        os.environ["PLAN"] = json.dumps({"steps": STEPS})

        def train(root: str, name: str, kills: int) -> str:
            job = sharded_job(f"{root}/{name}", checkpoint_every_steps=EVERY)
            return train_with_kills(job, kills, chance, tally)

        expected, runs, wrong = train(folder, "unbroken", 0), 0, 0
        while tally["all"] < arguments.kills:
            kills = min(KILLS_IN_A_RUN, arguments.kills - tally["all"])
            wrong += train((folder, bucket)[runs % 2], f"run-{runs}", kills) != expected
            runs += 1
            print(f"Run {runs}: {wrong} wrong models so far, {dict(tally)}", flush=True)
        exact = loads_exactly()
    counts = dict(sorted(tally.items()))
    print(
        json.dumps({"runs": runs, "wrong_models": wrong, "kills": counts, "loads_exactly": exact}, indent=1)
    )
    sys.exit(bool(wrong or tally["checkpoints skipped"] or not all(exact.values())))


if __name__ == "__main__":
    main()
