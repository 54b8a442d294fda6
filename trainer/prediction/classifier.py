"""A finished model, loaded for evaluation or prediction."""

import contextlib
import os
import threading

import numpy as np
import safetensors.torch
import torch

from trainer.networks import models
from trainer.prediction.own_modules import OwnModules
from trainer.session import devices
from trainer.workspace import model_folder

PIXELS_IN_A_BATCH = 32 * 224 * 224  # bounds the activations' memory, whatever the image size
LARGEST_BATCH = 128

_building = threading.Lock()


class Classifier:
    def __init__(self, location: "str | os.PathLike[str]", mixed_precision: bool = False) -> None:
        """`mixed_precision` doubles the rate on a CPU that has bf16, and may turn an answer that was a near tie."""
        self.folder = model_folder.ModelFolder.open(location)
        self.config = self.folder.config()
        has_code = model_folder.CODE in self.folder.completion.sha256
        code = self.folder.read(model_folder.CODE) if has_code else None
        self._imports = OwnModules(self.config.architecture) if has_code else contextlib.nullcontext()
        # Building draws random weights, which must not move the caller's generator.
        with _building, torch.random.fork_rng(devices=[]), self._imports:
            network = models.build(self.config, code)
        network.load_state_dict(safetensors.torch.load(self.folder.read(model_folder.WEIGHTS)))
        self._device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
        layout = models.layout_for(self.config, torch.channels_last)
        self._network = torch.nn.Sequential(models.Normalise(self.config.preprocessing, layout), network)
        self._network.to(self._device).eval()
        is_timms_on_a_cpu = self._device.type == "cpu" and not models.is_custom(self.config.architecture)
        self._in_bf16 = mixed_precision and is_timms_on_a_cpu and devices.cpu_has_bf16()

    @property
    def batch_size(self) -> int:
        return max(1, min(LARGEST_BATCH, PIXELS_IN_A_BATCH // self.config.preprocessing.image_size**2))

    def keep_features(self) -> list[np.ndarray]:
        """A list that gains, for each batch from now on, what a timm network's last layer is given, as float16."""
        kept: list[np.ndarray] = []
        self._network[1].get_classifier().register_forward_pre_hook(  # type: ignore[operator]
            lambda _, inputs: kept.append(inputs[0].flatten(1).half().cpu().numpy())
        )
        return kept

    @torch.inference_mode()
    def logits(self, images: torch.Tensor) -> torch.Tensor:
        """uint8 N x 3 x H x W in, N x classes out."""
        with self._imports, torch.autocast("cpu", torch.bfloat16, enabled=self._in_bf16):
            return models.main_and_auxiliary(self._network(images.to(self._device)))[0].float().cpu()

    @torch.inference_mode()
    def log_probabilities(self, images: torch.Tensor | np.ndarray) -> np.ndarray:
        """Minus infinity for a class without training images; a row of NaN where the network broke down."""
        logits = self.logits(torch.as_tensor(images)).double()
        logits[~logits.isfinite().all(dim=1)] = torch.nan
        logits[:, self.config.untrained_classes] = -torch.inf
        return logits.log_softmax(dim=1).numpy()
