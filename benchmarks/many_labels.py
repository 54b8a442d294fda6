"""Memory with 200,000 images and 50 or 5,000 labels: preparing, then scoring and comparing two models.

The images are tiny, and the models' logits are drawn, so that what is left is the cost of the labels.
"""

import argparse
import resource
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import numpy as np

from components.evaluation import gate
from tests.support.image_sets import picture, prepared
from tests.support.scoring import judged
from trainer.data.dataset import Dataset
from trainer.settings import Settings
from trainer.tasks.decision import Decoding

BATCH = 128


def prepare(folder: Path, images: int, labels: int) -> str:
    draws = np.random.default_rng(0).integers(0, labels, (images, 3)).tolist()
    lines = (f"images/{row}.jpg,{'|'.join(f'label-{id_}' for id_ in ids)}\n" for row, ids in enumerate(draws))
    (table := folder / f"{labels}.csv").write_text("path,labels\n" + "".join(lines))
    return prepared(table, folder / f"out-{labels}").dataset.location


def evaluate(location: str) -> str:
    dataset = Dataset.open(location)
    classes, truth = dataset.classes, dataset.labels("test")
    model = Decoding(classes, [], dataset.task.default_decision(len(classes)))

    def logits(signal: int):
        random = np.random.default_rng(signal)
        for rows in np.array_split(np.arange(len(truth)), len(truth) // BATCH):
            marks = truth.take(rows).marks(len(classes))
            yield random.standard_normal(marks.shape, np.float32) + signal * marks - 4

    better, worse = (
        dataset.task.scores(logits(signal), model, dataset.targets("test"), dataset.task.metric)
        for signal in (5, 4)
    )
    verdict = gate.decide(judged(better), worse, np.zeros(len(truth), bool), Settings())
    return f"mean average precision {better.standing.value:.3f}, passed: {verdict.passed}"


def measured(work, *arguments) -> tuple[str, str]:
    begun, result = time.perf_counter(), work(*arguments)
    memory = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024
    return result, f"{time.perf_counter() - begun:.0f} s, {memory:.0f} MiB in its main process"


def in_new_process(*task) -> tuple[str, str]:
    with ProcessPoolExecutor(1) as fresh:
        return fresh.submit(measured, *task).result()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--images", type=int, default=200_000)
    parser.add_argument("--labels", type=int, nargs="+", default=[50, 5000])
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        (images := Path(scratch, "images")).mkdir()
        for row in range(options.images):
            (images / f"{row}.jpg").write_bytes(picture(row, size=(8, 8)))
        for labels in options.labels:
            location, cost = in_new_process(prepare, Path(scratch), options.images, labels)
            print(f"{labels:,} labels, prepare: {cost}", flush=True)
            print(
                "{:,} labels, evaluate: {}; {}".format(labels, *in_new_process(evaluate, location)[::-1]),
                flush=True,
            )


if __name__ == "__main__":
    main()
