"""Runs one arm of the benchmark on one split, as a whole process."""

import csv
import ctypes
import json
import os
import shlex
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from tests.support import CHECKOUT, command

HERE = Path(__file__).parent
SET_CHILD_SUBREAPER = 36


def run(arm: str, images: Path, seed: int, seconds: float) -> dict:
    """`seconds` is AutoGluon's time limit. The result's `right` marks the test images with the right answer."""
    with tempfile.TemporaryDirectory() as out:
        if arm == "timm":
            words = [sys.executable, HERE / "plain_timm.py", images, seed]
        elif arm == "autogluon":
            words = [
                CHECKOUT / ".envs/autogluon/bin/python",
                HERE / "autogluon_peer.py",
                images,
                seed,
                seconds,
            ]
        else:
            words = [*_shardline(arm), "run", images, "--out", out, "--json", "--set", f"seed={seed}"]
            words += [word for setting in arm.split(",") if "=" in setting for word in ("--set", setting)]
        printed, result = _timed(list(map(str, words)), out)
        if arm in ("timm", "autogluon"):
            answers = json.loads(printed.splitlines()[-1])
        else:
            answers, result = _answers(Path(out)), result | _details(json.loads(printed))
    # An image that Shardline refused or left out counts as a mistake.
    files = sorted(images.glob("test/*/*"))
    right = [answers.get(str(file)) == file.parent.name for file in files]
    return result | {"unanswered": sum(str(file) not in answers for file in files), "right": right}


def _shardline(arm: str) -> list[str]:
    return shlex.split(os.environ["RIVAL"]) if arm == "rival" else command()


def _timed(words: list[str], folder: str) -> tuple[str, dict]:
    if sys.platform == "linux":  # so that the CPU time of orphaned workers counts too
        ctypes.CDLL(None).prctl(SET_CHILD_SUBREAPER, 1)
    environment = {"PYTHONPATH": str(CHECKOUT)} | os.environ | {"OMP_WAIT_POLICY": "PASSIVE"}
    before = os.times()
    done = subprocess.run(words, cwd=folder, env=environment, capture_output=True, text=True)
    seconds = os.times().elapsed - before.elapsed
    if done.returncode:
        sys.exit(f"{shlex.join(words)} failed:\n{done.stderr[-3000:]}")
    _reap()
    after = os.times()
    cpu = after.children_user + after.children_system - before.children_user - before.children_system
    return done.stdout, {"seconds": seconds, "cpu_seconds": cpu}


def _reap() -> None:
    for _ in range(20):
        try:
            if not os.waitpid(-1, os.WNOHANG)[0]:
                time.sleep(0.1)
        except ChildProcessError:
            return


def _answers(out: Path) -> dict[str, str]:
    (file,) = out.glob("*/runs/*/predictions.csv")
    with file.open(encoding="utf-8-sig", newline="") as table:
        return {row["path"]: row["predicted"] for row in csv.DictReader(table)}


def _details(result: dict) -> dict:
    return {"candidates": result["training"]["candidates"], "mb": result.get("model_mb")}
