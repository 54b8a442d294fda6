"""Training against a bare loop on one batch in memory, and against the usual ImageFolder script.

On a GPU: ResNet-50 at 224 px. On a CPU: ResNet-18 at 64 px. Needs no network, and draws its photos if given none.
"""

import argparse
import io
import itertools
import signal
import statistics
import tempfile
import time
from pathlib import Path

import numpy as np
import psutil
import timm
import torch
from PIL import Image
from torch.utils.data import DataLoader
from torchvision.datasets import ImageFolder

from benchmarks.loader_peers import usual_transform
from benchmarks.timed_prepare import photos_in, write_copies
from tests.support.image_sets import prepared
from tests.support.training import job_for, train
from trainer.data import loader_worker
from trainer.data.dataset import Dataset
from trainer.host import machine, processes
from trainer.launch import rank
from trainer.session.devices import open_device

ON_GPU = torch.cuda.is_available()
MODEL, SIZE, BATCH, IMAGES = ("resnet50", 224, 128, 16_000) if ON_GPU else ("resnet18", 64, 32, 2400)
CLASSES = 10
# On a GPU, enough steps to use up what the loader made ready at the start.
TURN_STEPS, EPOCHS = (20, 4) if ON_GPU else (2, 1)
SETTINGS = {"model": MODEL, "code": "none", "pretrained": False, "image_size": SIZE, "batch_size": BATCH}
SETTINGS |= {"epochs": 1, "workers": "auto", "hardware": "t4x1" if ON_GPU else "cpu"}
SETTINGS |= {"progressive": False, "compile": False}  # the peers have neither


def drawn_photos() -> list[bytes]:
    """Smoothed noise, about as costly to decode as a photograph of that size."""
    files = [io.BytesIO() for _ in range(100)]
    for seed, file in enumerate(files):
        noise = np.random.default_rng(seed).integers(0, 256, (94, 125, 3), np.uint8)
        Image.fromarray(noise).resize((500, 375)).save(file, "JPEG", quality=90)
    return [file.getvalue() for file in files]


class PlainLoop:
    def __init__(self, layout: torch.memory_format) -> None:
        self.device = open_device("gpu" if ON_GPU else "cpu", mixed_precision=True)
        network = timm.create_model(MODEL, num_classes=CLASSES)
        self._network = network.to(self.device.torch, memory_format=layout)
        self._optimizer = torch.optim.AdamW(network.parameters(), fused=True)
        self._scaler = torch.amp.GradScaler(enabled=self.device.half_type == torch.float16)

    def seconds_for(self, batches) -> float:
        begun = time.perf_counter()
        for batch in batches:
            images, labels = (tensor.to(self.device.torch, non_blocking=True) for tensor in batch)
            with self.device.autocast():
                loss = torch.nn.functional.cross_entropy(self._network(images), labels)
            self._scaler.scale(loss).backward()
            self._scaler.step(self._optimizer)
            self._scaler.update()
            self._optimizer.zero_grad()
        self.device.finish_work()
        return time.perf_counter() - begun


def against_a_bare_loop(dataset: Dataset, out: Path) -> None:
    """The two take turns, from the trainer's heartbeat, so that a noisy neighbour slows both alike.

    Our loader is frozen during the other's turn: if it filled its queue then, it could never be seen to starve.
    """
    bare, steps = PlainLoop(torch.channels_last), dataset.count("train") // BATCH
    images = torch.randn(BATCH, 3, SIZE, SIZE).to(bare.device.torch, memory_format=torch.channels_last)
    batch = images, torch.zeros(BATCH, dtype=torch.int64, device=bare.device.torch)
    beats, ratios, resumed = itertools.count(), [], 0.0

    def take_turns() -> None:
        nonlocal resumed
        beat = next(beats)
        if beat % TURN_STEPS == 0 and 0 < beat <= EPOCHS * steps:
            bare.device.finish_work()
            ours = time.perf_counter() - resumed
            loaders = [
                child
                for child in psutil.Process().children()
                if loader_worker.__name__ in " ".join(child.cmdline())
            ]
            assert loaders, "the loader's processes were not found"
            processes.send(loaders, signal.SIGSTOP)
            ratios.append(bare.seconds_for([batch] * TURN_STEPS) / ours)
            processes.send(loaders, signal.SIGCONT)
            resumed = time.perf_counter()

    rank.train(job_for(dataset, out, **SETTINGS | {"epochs": EPOCHS}), take_turns)
    lower, median, upper = statistics.quantiles(ratios[1:])  # the first turn starts everything up
    print(f"Against a bare loop: {median:.3f} (quartiles {lower:.3f}, {upper:.3f}; target 0.95)")


def against_the_usual_script(dataset: Dataset, originals: Path, out: Path) -> None:
    ours = train(dataset, out, **SETTINGS).completion.training
    options = {"shuffle": True, "pin_memory": True, "drop_last": True}
    files = ImageFolder(originals, usual_transform())
    batches = iter(DataLoader(files, BATCH, num_workers=machine.cpu_count() - 1, **options))
    usual = PlainLoop(torch.contiguous_format)
    usual.seconds_for(itertools.islice(batches, 2))
    rate = ours.steps * BATCH / usual.seconds_for(itertools.islice(batches, ours.steps))
    print(
        f"{ours.device}: {ours.images_per_second:,.0f} images/s, data wait {ours.data_wait_fraction:.1%} "
        f"(target 3%); {ours.images_per_second / rate:.2f} x the ImageFolder script"
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("photos", type=Path, nargs="?", help="a folder of JPEGs")
    photos = parser.parse_args().photos
    with tempfile.TemporaryDirectory() as name:
        scratch = Path(name)
        originals = scratch / "originals"
        write_copies(photos_in(photos) if photos else drawn_photos(), originals, range(IMAGES), CLASSES)
        dataset = prepared(originals, scratch / "data").dataset
        against_a_bare_loop(dataset, scratch / "turns")
        if ON_GPU:
            against_the_usual_script(dataset, originals, scratch / "epoch")


if __name__ == "__main__":
    main()
