"""An epoch from an emulated bucket that adds 20 ms to each request: shards, download included, against loose files."""

import argparse
import io
import os
import tempfile
import time
from pathlib import Path

from PIL import Image
from torch.utils.data import DataLoader, Dataset

from benchmarks.loader_peers import BATCH, MIN_AREA, SIZE, WORKERS, usual_transform
from benchmarks.timed_prepare import photos_in, write_copies
from tests.support.image_sets import prepared
from tests.support.services.storage import StorageService
from trainer import storage
from trainer.data.loader import batches


class LooseFiles(Dataset):
    def __init__(self, locations: list[str]) -> None:
        self.locations, self.transform = locations, usual_transform()

    def __len__(self) -> int:
        return len(self.locations)

    def __getitem__(self, index: int):
        return self.transform(
            Image.open(io.BytesIO(storage.read_bytes(self.locations[index]))).convert("RGB")
        ), 0


def rate(stream) -> float:
    begun = time.perf_counter()
    return sum(len(labels) for _, labels in stream) / (time.perf_counter() - begun)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("photos", type=Path, help="a folder of JPEGs, copied until there are enough")
    parser.add_argument("--images", type=int, default=5000)
    parser.add_argument(
        "--loose", type=int, default=512, help="the loose files' rate is steady, so fewer will do"
    )
    parser.add_argument("--rounds", type=int, default=3)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch, StorageService() as service:
        os.environ.update(STORAGE_EMULATOR_HOST=service.url, NO_GCE_CHECK="true")
        bucket, photos = service.create_bucket(), photos_in(options.photos)
        write_copies(photos, Path(scratch), range(options.images), classes=10)
        dataset = prepared(scratch, f"{bucket}/out").dataset.location
        loose = [f"{bucket}/loose/{number}.jpg" for number in range(options.loose)]
        for number, location in enumerate(loose):
            storage.write_bytes(location, photos[number % len(photos)])
        with service.faults(rate=0, latency=0.02):
            for _ in range(options.rounds):
                ours = rate(
                    batches(
                        dataset,
                        "train",
                        batch_size=BATCH,
                        image_size=SIZE,
                        workers=WORKERS,
                        min_crop_area=MIN_AREA,
                        flip=True,
                    )
                )
                peer = rate(DataLoader(LooseFiles(loose), BATCH, shuffle=True, num_workers=WORKERS))
                print(f"Shards {ours:,.0f} images/s, loose files {peer:,.0f}: {ours / peer:.1f}x (target 10)")


if __name__ == "__main__":
    main()
