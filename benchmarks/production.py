"""A promoted model on labelled images that it has never seen: calibration, agreement of timm and the export, drift."""

import argparse
import json
import subprocess
import tempfile
from pathlib import Path

import numpy as np
import timm
import torch
from PIL import Image

from benchmarks.quality.splits import labelled
from components.evaluation.drift import compare
from shardline import load
from tests.support import shardline
from trainer.prediction.confidence import calibration_error
from trainer.prediction.predictor import Predictor, answer_paths

FOREIGN, SAMPLE, SAMPLES = 100, 100, 200


def labels_with_timms_transform(model: str, files: list[str]) -> list[str]:
    network = load(model)
    transform = timm.data.create_transform(**timm.data.resolve_model_data_config(network))
    with torch.inference_mode():
        ids = [int(network(transform(Image.open(file).convert("RGB"))[None]).argmax()) for file in files]
    return [network.pretrained_cfg["label_names"][id_] for id_ in ids]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="class folders, or a CSV of file names and classes")
    parser.add_argument("foreign", type=Path, help="a folder with JPEGs of something else")
    parser.add_argument(
        "--onnx-python", required=True, help="a Python with onnxruntime and Pillow, and no PyTorch"
    )
    parser.add_argument("--out", type=Path, help="keeps the run for another time")
    parser.add_argument("--set", action="append", default=[], help="a setting of the run, as NAME=VALUE")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        settings = {"test_fraction": 0.3, "hardware": "cpu"} | dict(text.split("=") for text in options.set)
        run = shardline("run", options.data, "--out", options.out or scratch, **settings)
        measure(run, labelled(options.data.resolve()), options)


def measure(run: dict, classes: dict[str, list[Path]], options: argparse.Namespace) -> None:
    table = Path(run["predictions"]).read_text("utf-8-sig")
    truth = {
        str(file): label for label, files in classes.items() for file in files if f"{file},test," in table
    }
    predictor, files = Predictor(run["model"]), list(truth)
    answers = [answer for _, answer in answer_paths(predictor, files, show_progress=False)]
    labels, scores = map(np.array, zip(*(answer.ranking[0] for answer in answers), strict=True))
    correct, sure = labels == list(truth.values()), np.array([not answer.unsure for answer in answers])
    print(
        f"{predictor.config.architecture} on {len(files)} test files: accuracy {correct.mean():.3f} "
        f"(the run: {run['metrics']['accuracy']:.3f})"
    )
    print(
        f"Calibration error {calibration_error(scores, correct):.3f}, "
        f"at a temperature of {run['calibration']['temperature']:.2f}"
    )
    print(
        f"Not unsure: {sure.mean():.0%}, of which {correct[sure].mean():.1%} are right; "
        f"promised: {run['calibration']['promised']}"
    )
    print(
        f"With timm's transform it agrees on {(labels == labels_with_timms_transform(run['model'], files)).mean():.1%}"
    )
    lines = subprocess.check_output(
        [options.onnx_python, "-I", f"{run['export']}/example.py", *files]
    ).splitlines()
    print(
        f"The export's example agrees on {(labels == [json.loads(line)['label'] for line in lines]).mean():.1%}"
    )

    others = map(str, sorted(options.foreign.rglob("*.jpg"))[::5][:FOREIGN])
    print(
        f"Unfamiliar to predict: {np.mean([answer.unfamiliar is True for answer in answers]):.0%} of the test files"
    )
    predictor = Predictor(run["model"], as_stored=True)  # as the drift command has it
    own = np.array([answer.strangeness for _, answer in answer_paths(predictor, files, show_progress=False)])
    foreign = np.array(
        [answer.strangeness for _, answer in answer_paths(predictor, others, show_progress=False)]
    )
    print(
        f"Unfamiliar to drift: {(own > 1).mean():.0%} of the test files, "
        f"and {(foreign > 1).mean():.0%} of the foreign ones"
    )
    random = np.random.default_rng(0)
    for count in (0, SAMPLE // 5, SAMPLE):
        samples = (
            np.r_[random.permutation(own)[count:SAMPLE], random.permutation(foreign)[:count]]
            for _ in range(SAMPLES)
        )
        fired = sum(
            compare(predictor.calibration, predictor.config.classes, np.zeros(SAMPLE, int), sample).drifted
            for sample in samples
        )
        print(f"With {count} foreign images in {SAMPLE}, drift shows in {fired} of {SAMPLES} samples")


if __name__ == "__main__":
    main()
