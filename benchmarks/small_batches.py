"""ResNet-18 with a global batch of 32: on one rank, and on sixteen with two images each."""

import argparse
import statistics
import tempfile
from pathlib import Path

from tests.support import shardline

SETTINGS = {
    "model": "resnet18",
    "image_size": 64,
    "epochs": 3,
    "batch_size": 32,
    "hardware": "cpu",
    "workers": 0,
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("images", type=Path, help="class folders")
    parser.add_argument("--seeds", type=int, default=3)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        dataset = shardline("prepare", options.images, "--out", scratch)["dataset"]
        for ranks in (1, 16):
            accuracies = []
            for seed in range(options.seeds):
                out = Path(scratch, f"{ranks}-{seed}")
                model = shardline(
                    "train", dataset, "--out", out, **SETTINGS, processes_per_replica=ranks, seed=seed
                )["model"]
                accuracies.append(shardline("evaluate", model, dataset)["accuracy"])
            print(
                f"{ranks} ranks: test accuracy {accuracies}, mean {statistics.fmean(accuracies):.3f}",
                flush=True,
            )


if __name__ == "__main__":
    main()
