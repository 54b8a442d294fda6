"""The time and memory that `shardline select` takes on a large pool that it has embedded before.

The pool is random crops of your photos. A quick backbone embeds them, whose 1,280 features are more than the default's
384. The peer is scikit-learn's k-means on the same embeddings, the usual way to spread a choice out.
"""

import argparse
import json
import os
import subprocess
import time
from pathlib import Path

import cv2
import numpy as np
from sklearn.cluster import MiniBatchKMeans

from tests.support import command, shardline

SETTINGS = {
    "embedding_model": "mobilenetv3_large_100",
    "image_size": 64,
    "candidates": "layers",
    "hardware": "cpu",
}
SIDE = 128


def write_crops(photos: Path, folder: Path, count: int) -> None:
    files, random = sorted(photos.glob("*/*.jpg")), np.random.default_rng(0)
    for number, file in enumerate(files):
        pixels = cv2.imread(str(file))
        (folder / str(number)).mkdir(parents=True)
        for crop in range(number, count, len(files)):
            side = int(min(pixels.shape[:2]) * random.uniform(0.2, 0.6))
            top, left = (random.integers(length - side) for length in pixels.shape[:2])
            square = cv2.resize(pixels[top : top + side, left : left + side], (SIDE, SIDE))
            cv2.imwrite(str(folder / str(number) / f"{crop}.jpg"), square)


def timed(*arguments: object) -> tuple[dict, str]:
    begun, process = time.monotonic(), subprocess.Popen(command(*arguments, "--json"), stdout=subprocess.PIPE)
    result, usage = json.load(process.stdout), os.wait4(process.pid, 0)[2]
    seconds = f"{time.monotonic() - begun:.1f} s, {usage.ru_utime + usage.ru_stime:.1f} CPU-seconds"
    return result, f"{seconds}, {usage.ru_maxrss / 2**20:.2f} GiB"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("photos", type=Path, help="class folders of JPEGs")
    parser.add_argument("--out", type=Path, default=Path("benchmark-selection/speed"))
    parser.add_argument("--pool", type=int, default=100_000)
    parser.add_argument("--count", type=int, default=1000)
    given = parser.parse_args()
    pool, runs = given.out / f"pool-{given.pool}", given.out / "runs"
    if not pool.exists():
        write_crops(given.photos, pool, given.pool)
    model = shardline("run", given.photos, "--out", runs, **SETTINGS)["model"]
    for count in (1, given.count):
        result, cost = timed("select", model, pool, "--count", count, "--out", runs)
        print(f"{result['summary']} Embedded {result['embedded']:,}. {cost}", flush=True)

    vectors = np.concatenate([np.load(chunk)["vectors"] for chunk in runs.glob("**/pool/*.npz")]).astype(
        np.float32
    )
    begun = time.monotonic()
    MiniBatchKMeans(given.count, n_init=1, random_state=0).fit(vectors)
    print(f"k-means alone, on {len(vectors):,} embeddings in memory: {time.monotonic() - begun:.1f} s")


if __name__ == "__main__":
    main()
