"""Loads the prediction server on loopback, with bad requests among the good ones.

    python -m benchmarks.serve_load PHOTOS [--model FOLDER] [--seconds 60] [--clients 4]

The peer is the same model on the same photos, one at a time in this process, with no HTTP or JSON.
Fails when a reply is wrong, the server dies, or its memory keeps growing.
"""

import argparse
import base64
import collections
import http.client
import itertools
import json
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

from trainer.host import machine
from trainer.networks import models
from trainer.prediction.predictor import Predictor
from trainer.serve import MAX_BODY_BYTES
from trainer.workspace import model_folder

PHOTOS = 100
BAD_SHARE = 0.2
MOST_GROWTH = 1.15


class Case(NamedTuple):
    kind: str
    body: bytes
    status: int
    score: float | None = None


def untrained_model(folder: str, architecture: str) -> str:
    config = models.describe(architecture, list("abcde"), 224, 256, "#ffffff")
    files = {
        model_folder.WEIGHTS: safetensors.torch.save(models.build(config).state_dict()),
        model_folder.CONFIG: config.to_bytes(),
    }
    model_folder.write_model_folder(folder, files, model_folder.TrainingSummary(steps=0))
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
            else abs(reply["predictions"][0]["score"] - case.score) < 1e-5
        ):
            raise SystemExit(f"A request of the kind '{case.kind}' got {response.status}: {reply}")
    return latencies


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("photos", type=Path, help="a folder with JPEGs, at any depth")
    parser.add_argument("--model", help="a model folder; by default an untrained --architecture at 224 px")
    parser.add_argument("--architecture", default="resnet18")
    parser.add_argument("--seconds", type=int, default=60)
    parser.add_argument("--clients", type=int, default=4)
    arguments = parser.parse_args()
    photos = [file.read_bytes() for file in itertools.islice(arguments.photos.rglob("*.jpg"), PHOTOS)]
    if not photos:
        parser.error(f"{arguments.photos} holds no .jpg file")

    with tempfile.TemporaryDirectory() as scratch:
        model = arguments.model or untrained_model(scratch, arguments.architecture)
        predictor = Predictor(model)
        predictor.rank([predictor.square(photos[0])])
        started = time.monotonic()
        scores = [predictor.rank([predictor.square(photo)])[0][0][1] for photo in photos]
        peer = len(photos) / (time.monotonic() - started)
        good = [
            Case("good", request_for(photo), 200, score) for photo, score in zip(photos, scores, strict=True)
        ]
        bad = [
            Case("malformed", good[0].body[:-9], 400),
            Case("not an image", request_for(b"some text " * 5000), 400),
            Case("truncated image", request_for(photos[0][: len(photos[0]) // 2]), 400),
            Case("oversized", bytes(MAX_BODY_BYTES + 1), 413),
        ]
        command = [sys.executable, "-m", "trainer.serve", model, "--port", "0"]
        with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as server:
            try:
                latencies, memory = measure(server, good, bad, arguments.clients, arguments.seconds)
            finally:
                server.terminate()

    print(f"{arguments.clients} clients for {arguments.seconds} s, sharing {machine.cpu_count()} cores")
    for kind, times in sorted(latencies.items()):
        median, p95, p99 = 1000 * np.percentile(times, [50, 95, 99])
        print(
            f"{kind:<16}{len(times):>6} requests  p50 {median:5.0f} ms  p95 {p95:5.0f} ms  p99 {p99:5.0f} ms"
        )
    rate, total = len(latencies["good"]) / arguments.seconds, sum(map(len, latencies.values()))
    print(f"{total / arguments.seconds:.1f} requests/s, of which {rate:.1f} good")
    print(f"the peer: {peer:.1f} images/s; the server's good requests are {rate / peer:.2f} of that")
    quarters = [np.median(part) / 2**20 for part in np.array_split(memory, 4)]
    print("resident memory by quarter:", ", ".join(f"{size:.0f} MiB" for size in quarters))
    if quarters[3] > MOST_GROWTH * quarters[1]:
        raise SystemExit("The server's memory kept growing.")


def measure(
    server: subprocess.Popen, good: list[Case], bad: list[Case], clients: int, seconds: int
) -> tuple[dict[str, list[float]], list[int]]:
    ready = next(line for line in server.stderr or [] if line.startswith("Ready"))
    port = int(re.findall(r":(\d+)/", ready)[0])
    until, memory = time.monotonic() + seconds, []
    with ThreadPoolExecutor(clients) as pool:
        running = [pool.submit(client, port, good, bad, until, seed) for seed in range(clients)]
        while time.monotonic() < until:
            memory.append(psutil.Process(server.pid).memory_info().rss)
            time.sleep(0.25)
    latencies = collections.defaultdict(list)
    for kind, latency in itertools.chain.from_iterable(future.result() for future in running):
        latencies[kind].append(latency)
    return latencies, memory


if __name__ == "__main__":
    main()
