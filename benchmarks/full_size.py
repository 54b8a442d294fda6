"""The whole pipeline on a tenth of the images and on all of them, with two replicas and one of them killed."""

import argparse
import contextlib
import json
import signal
import subprocess
import tempfile
import time
from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import cv2
import numpy as np
import psutil
import simplejpeg

from benchmarks.timed_prepare import photos_in
from tests.support import command, shardline
from trainer.host import machine, processes

SETTINGS = {
    "model": "test_resnet",
    "pretrained": False,
    "image_size": 32,
    "epochs": 1,
    "batch_size": 128,
    "learning_rate": 0.01,
}
SETTINGS |= {"hardware": "cpu", "replicas": 2, "checkpoint_every_steps": 50}


def write_images(photos: list[np.ndarray], folder: Path, count: int, classes: int) -> None:
    """A class is a photo, and each image another 300 x 300 crop of it."""

    def write_class(label: int) -> None:
        (folder / f"class-{label:04}").mkdir(parents=True)
        places = np.random.default_rng(label).permutation(60 * 60)[: count // classes]
        for top, left in zip(*np.divmod(places, 60), strict=True):
            crop = np.ascontiguousarray(photos[label % len(photos)][top : top + 300, left : left + 300])
            file = folder / f"class-{label:04}" / f"{top}-{left}.jpg"
            file.write_bytes(simplejpeg.encode_jpeg(crop, 85 - label // len(photos), colorsubsampling="420"))

    with ThreadPoolExecutor(machine.cpu_count()) as pool:
        list(pool.map(write_class, range(classes)))


def step_of(words: list[str]) -> str | None:
    if "--function_to_execute" in words and "kfp.dsl.executor_main" in words:
        return words[words.index("--function_to_execute") + 1]
    return "train" if words[1:3] == ["-m", "trainer.task"] else None


def private_bytes(process: psutil.Process) -> int:
    memory = process.memory_info()
    return memory.rss - memory.shared


def watched_run(data: Path, out: Path) -> dict:
    """Memory leaves out shared pages. For `train` it is the largest process, and for a step all of its own."""
    seen: dict[str, list[float]] = defaultdict(list)
    peaks: dict[str, int] = defaultdict(int)
    killed = False
    with psutil.Popen(
        command("run", data, "--out", out, "--json", **SETTINGS), stdout=subprocess.PIPE
    ) as run:
        with ThreadPoolExecutor(1) as reader:
            output = reader.submit(run.stdout.read)
            while run.poll() is None:
                for process in processes.descendants(run):
                    with contextlib.suppress(psutil.Error):
                        if step := step_of(process.cmdline()):
                            family = [process, *process.children(recursive=True)]
                            memory = (max if step == "train" else sum)(map(private_bytes, family))
                            peaks[step] = max(peaks[step], memory)
                            seen[step].append(time.monotonic())
                            if step == "train" and not killed and any(out.glob("*/checkpoints/*/step-*")):
                                processes.send(family, signal.SIGKILL)
                                killed = True
                time.sleep(0.25)
        result = json.loads(output.result())
    for step, times in seen.items():
        print(f"  {step}: {times[-1] - times[0]:.0f} s, peak {peaks[step] >> 20:,} MiB", flush=True)
    return result


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("photos", type=Path, help="a folder of JPEGs, best one for each class")
    parser.add_argument("--images", type=int, default=200_000)
    parser.add_argument("--classes", type=int, default=1000)
    options = parser.parse_args()
    photos = [
        cv2.resize(simplejpeg.decode_jpeg(photo), (360, 360))
        for photo in dict.fromkeys(photos_in(options.photos))
    ]
    for count in (options.images // 10, options.images):
        with tempfile.TemporaryDirectory() as scratch:
            data, out = Path(scratch, "data"), Path(scratch, "out")
            write_images(photos, data, count, options.classes)
            print(f"{count:,} images", flush=True)
            result = watched_run(data, out)
            outcome = f"accuracy {result['metrics']['accuracy']:.3f} on {result['metrics']['count']:,}"
            print(f"  {outcome}, resumed from step {result['training']['resumed_from_step']}")
            begun = time.monotonic()
            again = shardline("run", data, "--out", out, **SETTINGS)
            print(f"  again: {again['outcome']} in {time.monotonic() - begun:.1f} s", flush=True)


if __name__ == "__main__":
    main()
