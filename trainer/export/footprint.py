"""How large and how fast a model's export is. Results use this, so it imports no large library until it measures."""

import time
from decimal import Decimal
from typing import TYPE_CHECKING, Any

from pydantic import BaseModel, ConfigDict

if TYPE_CHECKING:
    from trainer.settings import Settings
    from trainer.workspace.model_folder import ModelConfig

# A measurement ends after the most timings, or once it has the fewest and has spent its time.
FEWEST_TIMINGS, MOST_TIMINGS, SECONDS_OF_TIMING = 2, 10, 0.3
SPARE_BYTES = 1000  # for names and constants that differ in a trained model's graph


class Footprint(BaseModel):
    mb: float  # of model.onnx, in millions of bytes
    latency_ms: float  # for one image, on one thread, in ONNX Runtime
    cpu: str

    @property
    def size(self) -> str:
        return f"{_figure(self.mb)} MB"

    @property
    def latency(self) -> str:
        return f"{_figure(self.latency_ms)} ms"

    @property
    def brief(self) -> str:
        return f"{self.size} and {self.latency}"

    @property
    def summary(self) -> str:
        return (
            f"The ONNX file has {self.size}, and one image takes {self.latency} on one thread of {self.cpu}."
        )

    def exceeds(self, settings: "Settings", latency_tolerance: float = 1.0) -> str:
        """Says which limits this breaks, as in "44.7 MB is over max_model_mb=20", or returns "" when it fits."""
        broken = []
        if 0 < settings.max_model_mb < self.mb:
            size = _figure(self.mb, above=settings.max_model_mb)
            broken.append(f"{size} MB is over max_model_mb={settings.max_model_mb:g}")
        if 0 < settings.max_latency_ms * latency_tolerance < self.latency_ms:
            latency = _figure(self.latency_ms, above=settings.max_latency_ms)
            broken.append(f"{latency} ms on {self.cpu} is over max_latency_ms={settings.max_latency_ms:g}")
        return ", and ".join(broken)


class WithFootprint(BaseModel):
    """A footprint under the names that records and results give it. A model without an export has none."""

    model_config = ConfigDict(protected_namespaces=())

    model_mb: float | None = None
    latency_ms: float | None = None
    latency_cpu: str | None = None

    @property
    def footprint(self) -> Footprint | None:
        if self.model_mb is None or self.latency_ms is None or self.latency_cpu is None:
            return None
        return Footprint(mb=self.model_mb, latency_ms=self.latency_ms, cpu=self.latency_cpu)


def fields_of(footprint: Footprint | None) -> dict[str, Any]:
    """The fields of `WithFootprint` for this footprint."""
    values = (footprint.mb, footprint.latency_ms, footprint.cpu) if footprint else (None, None, None)
    return dict(zip(WithFootprint.model_fields, values, strict=True))


def limits_of(settings: "Settings") -> dict[str, float]:
    """The limits that are set, by the names of their settings."""
    return {name: limit for name in ("max_model_mb", "max_latency_ms") if (limit := getattr(settings, name))}


def has_limits(settings: "Settings") -> bool:
    return bool(limits_of(settings))


def measure(graph: bytes, image_size: int) -> Footprint:
    """Takes the best of a few timings by the thread's own CPU clock, which other programs hardly disturb."""
    import numpy as np

    from trainer.export.runtime import Runtime
    from trainer.host import machine

    runtime = Runtime(graph, image_size, threads=1)
    image = np.random.default_rng(0).integers(0, 256, (1, image_size, image_size, 3), np.uint8)
    runtime.outputs(image)  # the first pass allocates memory
    timings: list[float] = []
    while len(timings) < FEWEST_TIMINGS or (len(timings) < MOST_TIMINGS and sum(timings) < SECONDS_OF_TIMING):
        started = time.thread_time()
        runtime.outputs(image)
        timings.append(time.thread_time() - started)
    return Footprint(mb=len(graph) / 1e6, latency_ms=round(1000 * min(timings), 3), cpu=machine.cpu_name())


def footprint_of(config: "ModelConfig", code: bytes | None = None) -> Footprint:
    """Measures the export of such a model before it is trained. The real file is never larger."""
    import torch

    from trainer.export.graph import EndToEnd, graph_of
    from trainer.export.int8_weights import round_weights, with_int8_weights
    from trainer.networks import models

    with torch.random.fork_rng(devices=[]), torch.no_grad():
        torch.default_generator.manual_seed(0)
        network = models.build(config, code)
        # The exporter stores equal tensors once, and a new network has many of zeros or ones.
        for tensor in network.state_dict().values():
            if tensor.is_floating_point() and tensor.numel() and tensor.min() == tensor.max():
                tensor.add_(torch.rand_like(tensor), alpha=0.01)
    if config.int8_weights:
        round_weights(network)
    size = config.preprocessing.image_size
    graph = graph_of(EndToEnd(network, config, temperature=1.5), size)
    measured = measure(with_int8_weights(graph) if config.int8_weights else graph, size)
    return measured.model_copy(update={"mb": round(measured.mb + SPARE_BYTES / 1e6, 6)})


def _figure(value: float, above: float = 0.0) -> str:
    """Writes three digits, or as many as show that the value is above a limit."""
    digits = next((digits for digits in range(3, 12) if float(f"{value:.{digits}g}") > above), 3)
    return format(Decimal(f"{value:.{digits}g}"), "f")
