"""A finished model, loaded for evaluation or prediction."""

import contextlib
import os
import threading

import numpy as np
import safetensors.torch
import torch

from trainer.export.graph import features_among
from trainer.networks import models
from trainer.prediction.calibration import Calibration
from trainer.prediction.own_modules import OwnModules
from trainer.tasks.task import task_named
from trainer.workspace import model_folder

PIXELS_IN_A_BATCH = 32 * 224 * 224  # bounds the activations' memory, whatever the image size
LARGEST_BATCH = 128

_building = threading.Lock()


class Classifier:
    def __init__(self, location: "str | os.PathLike[str]") -> None:
        self.folder = model_folder.ModelFolder.open(location)
        self.config = self.folder.config()
        self.calibration = Calibration.of(self.folder.location)
        self.task = task_named(self.config.task)
        has_code = model_folder.CODE in self.folder.completion.sha256
        code = self.folder.read(model_folder.CODE) if has_code else None
        self.imports = OwnModules(self.config.architecture) if has_code else contextlib.nullcontext()
        # Building draws random weights, which must not move the caller's generator.
        with _building, torch.random.fork_rng(devices=[]), self.imports:
            network = models.build(self.config, code)
        network.load_state_dict(safetensors.torch.load(self.folder.read(model_folder.WEIGHTS)))
        self._device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
        layout = models.layout_for(self.config, torch.channels_last)
        self.network = network.to(self._device).eval()
        self._normalise = models.Normalise(self.config.preprocessing, layout).to(self._device)

    @property
    def batch_size(self) -> int:
        return max(1, min(LARGEST_BATCH, PIXELS_IN_A_BATCH // self.config.preprocessing.image_size**2))

    @property
    def temperature(self) -> float:
        return self.calibration.header.temperature if self.calibration else 1.0

    @torch.inference_mode()
    def logits(self, images: torch.Tensor) -> torch.Tensor:
        """uint8 N x 3 x H x W in, N x classes out."""
        with self.imports:
            outputs = self.network(self._normalise(images.to(self._device)))
            return models.main_and_auxiliary(outputs)[0].float().cpu()

    def logits_and_features(self, images: torch.Tensor | np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        with models.head_inputs(self.network, self.config.num_classes) as given:
            logits = self.logits(torch.as_tensor(images))
        return logits.numpy(), features_among(given, logits).float().cpu().numpy()

    def outputs(self, squares: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """uint8 N x H x W x 3 in; probabilities and features out."""
        logits, features = self.logits_and_features(squares.transpose(0, 3, 1, 2))
        return self.task.probabilities(logits, self.config.untrained_classes, self.temperature), features
