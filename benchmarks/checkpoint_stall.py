"""How long a ResNet-50 checkpoint holds up the loop, against a plain copy of the same tensors."""

import statistics
import tempfile
import time

import timm
import torch

from trainer.session import host_copy
from trainer.session.checkpoints import Checkpoints
from trainer.settings import Settings

NOTICEABLE_SECONDS = 0.005


def main() -> None:
    network = timm.create_model("resnet50").to(memory_format=torch.channels_last)
    optimizer = torch.optim.AdamW(network.parameters())
    network(torch.zeros(2, 3, 32, 32)).sum().backward()
    optimizer.step()
    state = {
        "network": network.state_dict(),
        "optimizer": optimizer.state_dict(),
        "best": host_copy(network.state_dict()),
    }
    moments = {
        f"{key}{name}": value
        for key, entry in state["optimizer"]["state"].items()
        for name, value in entry.items()
    }
    times: dict[str, list[float]] = {"plain copy": [], "save": [], "pauses during the write": [], "write": []}
    with tempfile.TemporaryDirectory() as folder:
        checkpoints = Checkpoints(folder, "key")
        for step in range(1, 8):
            begun = time.perf_counter()
            copies = [host_copy(tensors) for tensors in (state["network"], moments, state["best"])]
            copied = time.perf_counter()
            checkpoints.save(step, state)
            saved = last = time.perf_counter()
            paused = 0.0
            while checkpoints.is_writing:  # stands for the loop, which needs the interpreter between kernels
                time.sleep(0.001)
                gap, last = time.perf_counter() - last, time.perf_counter()
                paused += gap if gap > NOTICEABLE_SECONDS else 0
            for values, value in zip(
                times.values(), (copied - begun, saved - copied, paused, last - saved), strict=True
            ):
                values.append(value)
            del copies
    medians = {name: statistics.median(values) for name, values in times.items()}
    print(", ".join(f"{name} {seconds * 1000:.0f} ms" for name, seconds in medians.items()))
    stall = medians["save"] + medians["pauses during the write"]
    interval = Settings().checkpoint_every_seconds
    print(f"Stall: {stall / medians['plain copy']:.2f} x the copy, {stall / interval:.2%} of {interval:g} s")


if __name__ == "__main__":
    main()
