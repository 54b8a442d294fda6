"""How often a heat map's peak lies on a lesion of a coffee leaf, for each model that a search trains."""

import argparse
import csv
import tempfile
import time
from pathlib import Path

import cv2
import numpy as np
import torch

from tests.support import shardline
from trainer.networks import models
from trainer.prediction import heatmaps
from trainer.prediction.classifier import Classifier
from trainer.prediction.predictor import square_of
from trainer.workspace import Workspace
from trainer.workspace.model_folder import MARKER, ModelFolder

TOLERANCE = 16  # pixels of the 512 x 256 photo


class Leaves:
    """The photos that have masks, by number. The method was chosen on the first, third, fifth and so on."""

    def __init__(self, folder: Path) -> None:
        self.files = sorted(folder.glob("images/*.jpg"), key=lambda file: int(file.stem))
        masks = (
            cv2.imread(str(folder / f"masks/{file.stem}.png"), cv2.IMREAD_GRAYSCALE) for file in self.files
        )
        self.near_a_lesion = [
            cv2.distanceTransform((mask == 0).astype(np.uint8), cv2.DIST_L2, cv2.DIST_MASK_PRECISE)
            <= TOLERANCE
            for mask in masks
        ]


def train(sets: Path, leaves: Leaves, out: Path, **settings: object) -> dict:
    """Trains on the other leaves. What `out` already holds is not trained again."""
    left_out = {file.stem for file in leaves.files}
    out.mkdir(parents=True, exist_ok=True)
    with (sets / "coffee-leaves/predominant.csv").open() as source, (out / "labels.csv").open("w") as table:
        rows = [row for row in csv.DictReader(source) if Path(row["file_name"]).stem not in left_out]
        kept = [(sets / "coffee-leaves" / row["file_name"], row["label"]) for row in rows]
        csv.writer(table).writerows([("file_name", "label"), *kept])
    dataset = shardline("prepare", out / "labels.csv", "--out", out / "prepared")["dataset"]
    return shardline("train", dataset, "--out", out / "trained", **settings)


def measure(name: str, classifier: Classifier, leaves: Leaves) -> None:
    rules, hits, seconds = classifier.config.preprocessing, [], np.zeros(2)
    for file, near in zip(leaves.files, leaves.near_a_lesion, strict=True):
        square, begun = square_of(file.read_bytes(), rules), time.perf_counter()
        predicted, between = int(classifier.outputs(square[None].copy())[0].argmax()), time.perf_counter()
        heat = heatmaps.heat_of(classifier, square, predicted)
        seconds += between - begun, time.perf_counter() - between
        hits.append(heat.any() and near.flat[heatmaps.placed(heat, near.shape, rules).argmax()])
    report(name, hits, f"; a map takes {seconds[1] / seconds[0]:.1f} forward passes")


def report(name: str, hits: list, note: str = "") -> None:
    first, second, both = (np.mean(part) for part in (hits[::2], hits[1::2], hits))
    print(f"{name}: first half {first:.1%}, second half {second:.1%}, all {both:.1%}{note}", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("sets", type=Path, help="the folder that holds coffee-leaves and coffee-lesions")
    parser.add_argument("--out", type=Path, help="keeps the models, so that a second run trains nothing")
    options = parser.parse_args()
    sets = options.sets.absolute()
    leaves = Leaves(sets / "coffee-lesions")
    report("The image's centre", [near[len(near) // 2, near.shape[1] // 2] for near in leaves.near_a_lesion])
    report("A random pixel", [near.mean() for near in leaves.near_a_lesion])
    with tempfile.TemporaryDirectory() as scratch:
        search = train(sets, leaves, options.out or Path(scratch))
        summary = ModelFolder.open(search["model"]).completion.training
        for candidate, result in zip(summary.lineup, summary.candidates, strict=True):
            folder = Path(Workspace(search["checkpoints"]).model(candidate.key))
            if not (folder / MARKER).exists():
                print(f"{candidate}: {result.note}")
                continue
            classifier = Classifier(folder)
            measure(f"{candidate}{', chosen' * result.chosen}", classifier, leaves)
            if result.chosen or candidate.kind == "published":
                torch.manual_seed(0)
                classifier.network.load_state_dict(models.build(classifier.config).state_dict())
                measure("  with random weights", classifier, leaves)


if __name__ == "__main__":
    main()
