"""Loads the prediction server on loopback, with bad requests among the good ones.

It serves an untrained network. Fails when a reply is wrong, a server dies, or its memory keeps growing.
"""

import argparse
import base64
import contextlib
import http.client
import itertools
import json
import os
import random
import re
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

import numpy as np
import psutil
import safetensors.torch

from components.datasets.originals import Originals
from components.evaluation import calibrating, exporting
from components.evaluation.outputs import Outputs
from tests.support import CHECKOUT
from tests.support.image_sets import prepared, put
from trainer.data.groups import Sample, with_copy_in_train
from trainer.host import machine
from trainer.networks import models
from trainer.prediction.predictor import Predictor
from trainer.serve import MAX_BODY_BYTES
from trainer.tasks.metric import ACCURACY
from trainer.workspace import Workspace, model_folder

PHOTOS = 40
BAD_SHARE = 0.2
SCORE_TOLERANCE = 1e-4
MOST_GROWTH = 1.15


class Case(NamedTuple):
    kind: str
    body: bytes
    status: int
    score: float | None = None


def untrained_model(scratch: Path, architecture: str, photos: list[bytes]) -> str:
    """Writes a model with a calibration and an export, as a promoted one has."""
    config = models.describe(architecture, list("abcde"), 224, 256, "#ffffff")
    config.preprocessing.resize = "pillow"
    files = {
        model_folder.WEIGHTS: safetensors.torch.save(models.build(config).state_dict()),
        model_folder.CONFIG: config.to_bytes(),
    }
    folder = str(scratch / "model")
    model_folder.write_model_folder(folder, files, model_folder.TrainingSummary(steps=0))
    for number, photo in enumerate(photos):
        put(scratch / "photos", f"{config.classes[number % 5]}/{number}.jpg", photo)
    dataset, model = (
        prepared(scratch / "photos", scratch).dataset,
        model_folder.ModelFolder.open(folder),
    )
    calibration = calibrating.calibrate(
        Outputs(model, Originals(dataset), Workspace(str(scratch))),
        Sample.of(dataset, "validation", with_copy_in_train(dataset)),
        ACCURACY,
    )
    calibrating.set_threshold(model.location, calibration, 0.95)
    assert not exporting.ensure_export(model, dataset)
    return folder


def request_for(data: bytes) -> bytes:
    return json.dumps({"instances": [{"b64": base64.b64encode(data).decode()}]}).encode()


def client(port: int, good: list[Case], bad: list[Case], until: float, seed: int) -> list[tuple[str, float]]:
    choices, latencies = random.Random(seed), []
    connection = http.client.HTTPConnection("127.0.0.1", port, timeout=60)
    while (started := time.monotonic()) < until:
        case = choices.choice(bad if choices.random() < BAD_SHARE else good)
        connection.request("POST", "/predict", case.body)
        response = connection.getresponse()
        reply = json.load(response)
        latencies.append((case.kind, time.monotonic() - started))
        if response.status != case.status or not (
            reply["error"]
            if case.score is None
            else abs(reply["predictions"][0]["score"] - case.score) < SCORE_TOLERANCE
        ):
            raise SystemExit(f"A request of the kind '{case.kind}' got {response.status}: {reply}")
    return latencies


class LoadedServer(contextlib.ExitStack):
    def __init__(self, model: str, photos: list[bytes]) -> None:
        super().__init__()
        self.server = self.enter_context(
            subprocess.Popen(
                [sys.executable, "-m", "trainer.serve", model, "--port", "0"],
                cwd=model,
                env=os.environ | {"PYTHONPATH": str(CHECKOUT)},
                stdout=subprocess.DEVNULL,
                stderr=subprocess.PIPE,
                text=True,
            )
        )
        self.callback(self.server.terminate)
        self.port = int(
            re.findall(r":(\d+)/", next(line for line in self.server.stderr if line.startswith("Ready")))[0]
        )
        predictor = Predictor(model)
        self.good = [
            Case("good", request_for(photo), 200, predictor.rank([predictor.square(photo)])[0][0][1])
            for photo in photos
        ]
        self.bad = [
            Case("malformed", self.good[0].body[:-9], 400),
            Case("not an image", request_for(b"some text " * 5000), 400),
            Case("truncated image", request_for(photos[0][: len(photos[0]) // 2]), 400),
            Case("oversized", bytes(MAX_BODY_BYTES + 1), 413),
        ]
        self.rates, self.latencies, self.memory = [], [], []

    def take_turn(self, clients: int, seconds: float) -> None:
        begun, seeds = time.monotonic(), range(len(self.rates) * clients, (len(self.rates) + 1) * clients)
        with ThreadPoolExecutor(clients) as pool:
            done = pool.map(lambda seed: client(self.port, self.good, self.bad, begun + seconds, seed), seeds)
            good = [latency for kind, latency in itertools.chain.from_iterable(done) if kind == "good"]
        self.rates.append(len(good) / (time.monotonic() - begun))
        self.latencies += good
        self.memory.append(psutil.Process(self.server.pid).memory_info().rss / 2**20)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("photos", type=Path, help="a folder with JPEGs, at any depth")
    parser.add_argument("--architecture", default="resnet50")
    parser.add_argument("--turns", type=int, default=8, help="of four seconds each")
    parser.add_argument("--clients", type=int, default=4)
    options = parser.parse_args()
    photos = [file.read_bytes() for file in itertools.islice(options.photos.rglob("*.jpg"), PHOTOS)]
    if not photos:
        parser.error(f"{options.photos} holds no .jpg file")
    with (
        tempfile.TemporaryDirectory() as scratch,
        LoadedServer(untrained_model(Path(scratch), options.architecture, photos), photos) as server,
    ):
        for _ in range(options.turns):
            server.take_turn(options.clients, 4)

    print(f"{options.clients} clients, sharing {machine.cpu_count()} cores")
    median, p99 = 1000 * np.percentile(server.latencies, [50, 99])
    print(
        f"{np.median(server.rates):.1f} images/s, p50 {median:.0f} ms, p99 {p99:.0f} ms, "
        f"{max(server.memory):.0f} MiB"
    )
    if server.memory[-1] > MOST_GROWTH * max(server.memory[: len(server.memory) // 2 + 1]):
        raise SystemExit("The server's memory kept growing.")


if __name__ == "__main__":
    main()
