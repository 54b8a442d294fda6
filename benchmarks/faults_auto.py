"""Kills a job of model=auto at each of its stages, and checks every candidate's weights against an unbroken run.

python -m benchmarks.faults_auto --runs 2
"""

import argparse
import contextlib
import os
import random
import signal
import sys
import tempfile
from pathlib import Path

from benchmarks.faults import Training, weights_of
from pipelines.local.demo import draw_images
from tests.support import shardline
from tests.support.backbones import plant_weights, tiny_backbone
from tests.support.colours import draw
from trainer.host import processes

CUES = {
    "while embedding": "Saved the embeddings",
    "in the linear fit": "Fitting a linear head",
    "after the probe": "Finished layer probe",
    "while the teacher labels": "Labelling ",
    "while distilling": "Saved the checkpoint",
    "after the student": "Finished student",
    "after the choice": "Chose ",
}
TARGETS = ("worker", "secondary", "primary", "everything")


def train(folder: Path, images: Path, backbone: str, chance: random.Random | None) -> tuple[list, list]:
    """The candidates' weights and the choice, and the kills that were made."""
    dataset = shardline("prepare", images, "--out", folder)["dataset"]  # anew, so that it has no embeddings
    plant_weights(folder / "out")
    settings = {"model": "auto", "code": "none", "embedding_model": backbone, "processes_per_replica": 1}
    # The probe may not be chosen, so the student is not skipped for being behind it.
    settings |= {"candidates": "student,ensemble", "unlabelled": images.with_name("unlabelled")}
    kills = []
    with contextlib.closing(
        Training(dataset, str(folder / "out"), folder / "tmp", epochs=2, **settings)
    ) as job:
        for moment, cue in CUES.items() if chance else ():
            if not job.wait_for(cue, len(job.lines)):
                break
            target = chance.choice(TARGETS)
            # There is no loader to find a worker by between candidates.
            if not (choices := job.victims(target)):
                choices = job.victims(target := "everything")
            processes.send(chance.choice(choices), signal.SIGKILL)
            kills.append(f"{target} {moment}")
        result = job.finish()
    folders = [result["model"], *sorted(Path(result["checkpoints"]).glob("models/*"))]
    return [*map(weights_of, folders), result["candidates"]], kills


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--runs", type=int, default=2)
    os.environ["HF_HUB_OFFLINE"] = "1"
    wrong = 0
    with tempfile.TemporaryDirectory() as name:
        scratch = Path(name)
        draw_images(scratch / "images", per_class=170)
        draw(scratch / "unlabelled", per_class=60)
        inputs = scratch / "images", tiny_backbone(scratch / "backbone")
        unbroken, _ = train(scratch / "unbroken", *inputs, None)
        for seed in range(parser.parse_args().runs):
            found, kills = train(scratch / str(seed), *inputs, random.Random(seed))
            wrong += found != unbroken
            print(
                f"{'The same' if found == unbroken else 'OTHER'} weights after: {', '.join(kills)}",
                flush=True,
            )
    sys.exit(bool(wrong))


if __name__ == "__main__":
    main()
