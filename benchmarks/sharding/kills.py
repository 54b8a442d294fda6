"""Kills the ranks of a small sharded model at random moments, and checks its weights against an unbroken run.

    python -m benchmarks.sharding.kills --kills 100

It then loads a checkpoint of four ranks on three and on six, and compares all of the state.
"""

import argparse
import contextlib
import json
import os
import random
import re
import shutil
import signal
import sys
import tempfile
import time
from collections import Counter
from pathlib import Path

import psutil

from benchmarks.faults import Training, emulated_bucket
from tests.support.sharding import LOOP, notes, on_ranks, sharded_job
from trainer import storage
from trainer.host import processes
from trainer.workspace.model_folder import ModelFolder, damage

RANKS, STEPS, KILLS_IN_A_RUN = 4, 100, 25
TARGETS = {"rank": 17, "secondary": 1, "primary": 1, "everything": 1}
# For each moment: the line that announces it, and the longest delay after it.
MOMENTS = {
    "in training": ("Starting at step", 1.5),
    "in a save": ("Saving the checkpoint", 0.3),
    "in pruning": ("Saved the checkpoint", 0.01),
    "in resuming": ("", 0.1),
    "in the export": ("Exporting", 0.1),
}
WEIGHTS = (3, 4, 1, 2)  # of the moments before the export


def ranks_of(training: Training) -> list[psutil.Process]:
    pids = {int(pid) for pid in re.findall(r"Restoring in process (\d+)", "\n".join(training.lines))}
    family = processes.descendants(psutil.Process(training.process.pid))
    return [process for process in family if process.pid in pids and processes.is_alive(process)]


def train_with_kills(training: Training, count: int, chance: random.Random, tally: Counter[str]) -> dict:
    moments = [*chance.choices(list(MOMENTS)[:-1], WEIGHTS, k=count)[1:], "in the export"][:count]
    with contextlib.closing(training):
        seen = 0
        for moment in moments:
            [target] = chance.choices(list(TARGETS), list(TARGETS.values()))
            cue, longest_delay = MOMENTS[moment]
            if not training.wait_for("Restoring in process", seen):
                break
            start = next(
                at for at in range(seen, len(training.lines)) if "Restoring in" in training.lines[at]
            )
            choices = (
                [[rank] for rank in ranks_of(training)] if target == "rank" else training.victims(target)
            )
            if not training.wait_for(cue, start):
                break
            time.sleep(chance.uniform(0, longest_delay))
            victims = chance.choice(choices) if choices else []
            if victims and processes.is_alive(victims[0]):
                processes.send(victims, signal.SIGKILL)
                tally.update(("all", target, moment))
                time.sleep(0.1)  # for the last lines of the other ranks
                training.read_log()
                seen = len(training.lines)
        result = training.finish()
    log = "\n".join(training.lines)
    tally["saves cut short"] += log.count("Saving the checkpoint") - log.count("Saved the checkpoint")
    tally["checkpoints skipped"] += log.count("Skipped the checkpoint")
    folders = storage.list_folders(result["checkpoints"])
    tally["most checkpoints left"] = max(tally["most checkpoints left"], len(folders))
    return result


def weights_of(result: dict) -> str:
    return damage(result["model"]) or ModelFolder.open(result["model"]).weights_sha256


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
    with tempfile.TemporaryDirectory() as folder, emulated_bucket() as bucket:
        os.chdir(folder)
        data = sharded_job().data
        os.environ["PLAN"] = json.dumps({"steps": STEPS})

        def train(root: str, name: str, kills: int) -> str:
            training = Training(data, f"{root}/{name}", Path(folder, f"scratch-{name}"), **LOOP)
            return weights_of(train_with_kills(training, kills, chance, tally))

        expected, runs, wrong = train(folder, "unbroken", 0), 0, 0
        while tally["all"] < arguments.kills:
            kills = min(KILLS_IN_A_RUN, arguments.kills - tally["all"])
            wrong += train((folder, bucket)[runs % 2], f"run-{runs}", kills) != expected
            runs += 1
            print(f"Run {runs}: {tally['all']} kills and {wrong} wrong models so far", flush=True)
        exact = loads_exactly()
    counts = dict(sorted(tally.items()))
    print(
        json.dumps({"runs": runs, "wrong_models": wrong, "kills": counts, "loads_exactly": exact}, indent=1)
    )
    sys.exit(bool(wrong or tally["checkpoints skipped"] or not all(exact.values())))


if __name__ == "__main__":
    main()
