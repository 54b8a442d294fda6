"""The one producer of embeddings. It runs a frozen backbone, and saves the vectors in the store (embeddings.py)."""

from collections.abc import Callable, Iterator, Sequence

import numpy as np
import safetensors.torch
import timm
import torch
from torch import nn

from trainer import embeddings, storage
from trainer.data.loader import Loader
from trainer.embeddings import EmbeddingSpec
from trainer.errors import InputError
from trainer.networks import models, weights
from trainer.session.devices import Device
from trainer.settings import Settings
from trainer.workspace.model_folder import Preprocessing


class Embedder:
    def __init__(
        self,
        rules: Preprocessing,
        network: nn.Module,
        device: Device,
        settings: Settings,
        vectors_of: Callable[[nn.Module, torch.Tensor], torch.Tensor] = models.features_of,
    ) -> None:
        self.rules, self._device, self._name = rules, device, settings.embedding_model
        self._vectors_of = vectors_of
        self._network = network.eval().to(device.torch)
        self._normalise = models.Normalise(self.rules, device.layout_for(network)).to(device.torch)
        self.is_on_cpu = device.torch.type == "cpu"
        self.batch_size = 16 if self.is_on_cpu else 128

    @classmethod
    def load(cls, space: EmbeddingSpec, inputs: str, settings: Settings) -> "Embedder":
        """Loads the backbone outside a training job, from the workspace's folder of `inputs`."""
        with torch.random.fork_rng(devices=[]):
            network = timm.create_model(space.architecture, num_classes=2, **space.model_args)
        stored = safetensors.torch.load(storage.read_bytes(storage.join(inputs, space.weights)))
        network.load_state_dict(weights.resampled(stored, network, head=()), strict=False)  # it has no head
        return cls.on_this_machine(space.preprocessing, network, settings)

    @classmethod
    def on_this_machine(cls, rules: Preprocessing, network: nn.Module, settings: Settings) -> "Embedder":
        device = Device(mixed_precision=settings.precision == "auto")
        if (
            torch.cuda.is_available()
        ):  # not a `Gpu`, which would change cuDNN's settings for the whole process
            device.torch, device.half_type = torch.device("cuda"), None
        return cls(rules, network, device, settings)

    def embed(
        self, loader: Loader, chunks: Sequence[np.ndarray], folder: str, on_batch: Callable[[int], None]
    ) -> Iterator[int]:
        """Saves one file in `folder` for each chunk of the loader's rows, and yields its number of images."""
        requests = [list(loader.shown(rows, self.rules)) for rows in chunks]
        batches = loader.read(request for of_chunk in requests for request in of_chunk)
        for rows, of_chunk in zip(chunks, requests, strict=True):
            parts = []
            for _ in of_chunk:
                parts.append(self._vectors(next(batches)[0]))
                on_batch(len(parts[-1]))
            embeddings.save(folder, loader.index["image_id"][rows], np.concatenate(parts))
            yield len(rows)

    @torch.no_grad()
    def _vectors(self, images: torch.Tensor) -> np.ndarray:
        """uint8 N x 3 x H x W in, float16 N x features out."""
        with self._device.autocast():
            features = self._vectors_of(self._network, self._normalise(self._device.put(images)))
        self._device.end_step()
        vectors = features.float().cpu().half()
        if not vectors.isfinite().all():
            raise InputError(
                f"embedding_model={self._name} gives numbers that are not finite. Set precision=fp32, or name another."
            )
        return vectors.numpy()
