"""The network with its loss and optimizer: how one batch changes the weights."""

import contextlib
import math
from collections import Counter
from typing import Any

import numpy as np
import torch
from torch import nn

from trainer.data.order import share
from trainer.errors import InputError
from trainer.host import gpu_faults, progress
from trainer.networks import layers, models
from trainer.session import Session, unchanged
from trainer.tasks.objective import Loss, Objective
from trainer.training import batch_norm, compiling
from trainer.training.recipe import LAYER_DECAY, Recipe, early_size_for, rate_factor
from trainer.workspace.model_folder import ModelConfig

# A new head starts from nothing, and has further to go than the pretrained layers under it.
HEAD_RATE_FACTOR = 10
AUXILIARY_WEIGHT = 0.4


class Learner:
    def __init__(
        self,
        session: Session,
        network: nn.Module,
        config: ModelConfig,
        recipe: Recipe,
        objective: Objective,
        total_steps: int,
        loss: Loss | None = None,
    ) -> None:
        self._session, self._config, self._recipe, self._total_steps = session, config, recipe, total_steps
        self._accelerator = accelerator = session.accelerator
        settings = session.settings
        self.network = network.to(session.device)
        layout = models.layout_for(config, accelerator.layout_for(network))
        if layout == torch.channels_last:
            network.to(memory_format=layout)
        self._normalise = models.Normalise(config.preprocessing, layout).to(session.device)

        self.objective, self._loss = objective, loss or objective
        self._head = models.head_parameters(network, config.num_classes)
        self._frozen = layers.freeze(network, settings.freeze, set(self._head))
        self.train()

        self.statistics: batch_norm.Statistics = "own"
        self._largest_share = math.ceil(recipe.batch_size / session.world_size)
        self.pass_size = self._largest_pass(self._largest_share)
        self._choose_statistics()
        self._try_a_lone_image()
        self._early_size, self._early_steps = self._early_stage()
        self._distributed = session.distribute(
            network,
            self._rehearse,
            find_unused_parameters=self._has_unused,
            # timm's buffers take no part in a training pass, and rank 0's are handed out before each validation.
            broadcast_buffers=models.is_custom(config.architecture),
        )
        self._compiled: dict[int, nn.Module] = {}
        self.optimizer = torch.optim.AdamW(
            self._parameter_groups(), fused=accelerator.fused_optimizer or None
        )
        self.scaler = torch.amp.GradScaler(
            session.device.type, enabled=accelerator.half_type == torch.float16
        )
        self._guard = (
            batch_norm.OverflowGuard(network) if self.scaler.is_enabled() else contextlib.nullcontext()
        )

    def image_size_at(self, step: int) -> int:
        return self._early_size if step < self._early_steps else self._config.preprocessing.image_size

    def get_ready(self, start: int) -> None:
        """Compiles for the image sizes at which the steps from `start` on will repay it."""
        session = self._session
        steps_left = Counter(map(self.image_size_at, range(start, self._total_steps)))
        passes_left = {size: steps * self._passes(self._largest_share) for size, steps in steps_left.items()}
        # Shared statistics stop at every layer for the other ranks, which leaves nothing to fuse.
        if self.statistics != "shared":
            sizes = compiling.sizes_to_compile(session, self.network, passes_left, self._rehearse_both_ways)
            faster = (
                compiling.compiled(session, self._distributed, sizes, self._rehearse_both_ways)
                if sizes
                else None
            )
            self._compiled = {} if faster is None else dict.fromkeys(sizes, faster)
            if isinstance(self._distributed, nn.parallel.DistributedDataParallel):
                # A rehearsal that fails on one rank alone leaves the ranks at odds over this.
                self._distributed.require_forward_param_sync = True
        self._accelerator.reset_memory_stats()

    def train(self) -> None:
        self.network.train()
        for layer in self._frozen:
            layer.eval()

    def learn(self, step: int, images: torch.Tensor, labels: torch.Tensor) -> torch.Tensor:
        """One optimizer step. Returns this rank's part of the global batch's mean loss, still on the device."""
        session = self._session
        images, labels = self._accelerator.put(images), self._accelerator.put(self._loss.targets(labels))
        forward, passes = self._compiled.get(images.shape[-1], self._distributed), self._passes(len(images))
        total = torch.zeros((), device=session.device)
        parts = zip(images.tensor_split(passes), labels.tensor_split(passes), strict=True)
        with self._guard:
            for number, part in enumerate(parts, 1):
                with self._keeping_gradients(number < passes):
                    # DDP averages over ranks, whose shares may differ by one image.
                    loss = self._summed_loss(forward, *part) / self._recipe.batch_size
                    self.scaler.scale(loss * session.world_size).backward()
                total += loss.detach()
        factor = rate_factor(step, self._total_steps)
        if self.statistics == "frozen" and session.settings.learning_rate == "auto":
            factor *= batch_norm.FROZEN_RATE_FACTOR
        for group in self.optimizer.param_groups:
            group["lr"] = group["peak"] * factor
        self.scaler.step(self.optimizer)
        self.scaler.update()
        self.optimizer.zero_grad()
        return total

    @torch.no_grad()
    def score(self, images: torch.Tensor, labels: torch.Tensor) -> torch.Tensor:
        """The objective's tally for a validation batch.

        It bypasses DDP, since ranks score different numbers of batches.
        """
        images, labels = self._accelerator.put(images), self._accelerator.put(self.objective.targets(labels))
        with self._accelerator.autocast():
            logits = torch.cat(
                [
                    models.main_and_auxiliary(self.network(self._normalise(part)))[0]
                    for part in images.split(self.pass_size)
                ]
            ).float()
        return self.objective.tally(logits, labels)

    def _summed_loss(self, network: nn.Module, images: torch.Tensor, labels: torch.Tensor) -> torch.Tensor:
        settings = self._session.settings
        inputs = self._normalise(images)
        targets = [(1.0, labels)]
        if settings.mixup:
            kept = float(np.random.beta(settings.mixup, settings.mixup))
            inputs = inputs.flip(0).lerp_(inputs, kept)
            targets = [(kept, labels), (1 - kept, labels.flip(0))]
        sharing = batch_norm.SharedStatistics() if self.statistics == "shared" else contextlib.nullcontext()
        with self._accelerator.autocast(), sharing:
            main, *auxiliary = models.main_and_auxiliary(network(inputs))
        losses = [
            share * weight * self._loss.losses(logits.float(), target, settings.label_smoothing)
            for share, target in targets
            for weight, logits in [(1.0, main), *((AUXILIARY_WEIGHT, logits) for logits in auxiliary)]
        ]
        return torch.stack(losses).sum()

    def _passes(self, images: int) -> int:
        """The number of forward passes for this many images. Ranks that share statistics must take the same number."""
        return math.ceil((self._largest_share if self.statistics == "shared" else images) / self.pass_size)

    def _keeping_gradients(self, keeps: bool = True) -> contextlib.AbstractContextManager[Any]:
        """A context in which a backward pass does not synchronise gradients with other ranks."""
        if keeps and self._session.shares_gradients:
            return self._distributed.no_sync()  # type: ignore[operator]
        return contextlib.nullcontext()

    def _rehearse_both_ways(self, network: nn.Module, size: int) -> None:
        """Runs a forward and a backward pass for each number of images that a pass of this rank can have."""
        session = self._session
        own = len(share(np.arange(self._recipe.batch_size), session.rank, session.world_size))
        for count in sorted({own // self._passes(own), math.ceil(own / self._passes(own))}):
            with unchanged(self.network), self._keeping_gradients():
                self._rehearse(network, count, size).backward()

    def _rehearse(self, network: nn.Module, count: int = 0, size: int = 0) -> torch.Tensor:
        """The loss on blank images: by default, a whole pass of them."""
        count, size = count or self.pass_size, size or self._config.preprocessing.image_size
        images = torch.zeros(count, size, size, 3, dtype=torch.uint8).permute(0, 3, 1, 2)
        labels = self._loss.targets(torch.zeros(count, dtype=torch.int64))
        return self._summed_loss(network, self._accelerator.put(images), self._accelerator.put(labels))

    def _largest_pass(self, images: int) -> int:
        """The most images that fit in one pass on every rank, found by trying."""
        limit = self._session.settings.device_batch_size
        self.pass_size = images if limit == "auto" else min(images, limit)
        while not self._fits():
            self.pass_size = math.ceil(self.pass_size / 2)
            self._accelerator.reset_memory_stats()
        smallest = int(min(self._session.gather(self.pass_size)))
        if smallest < images:
            self._session.say(f"Accumulating gradients over passes of up to {smallest} images")
        return smallest

    def _choose_statistics(self) -> None:
        session, job = self._session, self._session.job
        learning = [layer for layer in batch_norm.layers_of(self.network) if layer.training]
        if not learning:
            return
        # XLA computes no float64 on a TPU.
        ranks = 1 if job.accelerator == "tpu" else session.world_size
        images = self._recipe.batch_size * ranks // session.world_size
        self.statistics = batch_norm.statistics_for(
            images, self.pass_size, ranks, bool(job.weights or job.champion)
        )
        if self.statistics == "shared":
            session.say("Each device has few images, so BatchNorm takes its statistics over all devices")
        elif self.statistics == "frozen":
            session.say("A pass has few images, so BatchNorm keeps the statistics that it came with")
            self._frozen = [*self._frozen, *learning]
            self.train()
        elif self.pass_size < batch_norm.TOO_FEW_IMAGES and session.rank == 0:
            progress.warn(
                f"BatchNorm sees only {self.pass_size} images at a time, which costs accuracy. "
                "Raise batch_size or device_batch_size, or start from pretrained weights."
            )

    def _early_stage(self) -> tuple[int, int]:
        """The smaller image size of the first steps, and their number."""
        size, epochs = early_size_for(self._session.settings)
        if not epochs or not models.takes_any_size(self._config):
            return size, 0
        try:
            with (
                unchanged(self.network),
                models.reporting_model_errors(self._config, images=2),
                torch.no_grad(),
            ):
                self._rehearse(self.network, 2, size)
        except InputError:
            return size, 0
        return size, epochs * self._total_steps // self._session.settings.epochs

    def _try_a_lone_image(self) -> None:
        """A batch that divides unevenly may leave a pass of one, which BatchNorm can refuse."""
        batch_size, ranks = self._recipe.batch_size, self._session.world_size
        shares = batch_size // ranks, math.ceil(batch_size / ranks)
        if any(images // self._passes(images) == 1 for images in shares):
            with unchanged(self.network), models.reporting_model_errors(self._config, images=1):
                self._rehearse(self.network, count=1)

    def _fits(self) -> bool:
        trained = [parameter for parameter in self.network.parameters() if parameter.requires_grad]
        try:
            with unchanged(self.network), models.reporting_model_errors(self._config, self.pass_size):
                # For AdamW's two moments, DDP's buckets, and the gradients of an earlier pass.
                room = [torch.empty_like(parameter) for parameter in trained * 4]
                room.append(
                    torch.empty(self._accelerator.spare_bytes, dtype=torch.uint8, device=self._session.device)
                )
                self._rehearse(self.network).backward()
                self._has_unused = any(parameter.grad is None for parameter in trained)
                del room
        except RuntimeError as error:
            if self.pass_size <= 2 or not gpu_faults.is_out_of_memory(error):
                raise
            return False
        finally:
            self._session.heartbeat()
        self._accelerator.end_step()
        return True

    def _parameter_groups(self) -> list[dict[str, object]]:
        job = self._session.job
        fine_tuning = job.weights or job.champion
        depths = layers.depths(self.network) if job.from_linear_head else {}
        top = max(depths.values(), default=0)
        groups: dict[tuple[float, bool], list[nn.Parameter]] = {}
        for name, parameter in self.network.named_parameters():
            if parameter.requires_grad:
                factor = LAYER_DECAY ** (top - depths.get(name, top))
                factor = HEAD_RATE_FACTOR if fine_tuning and name in self._head else factor
                groups.setdefault((factor, parameter.dim() > 1), []).append(parameter)
        return [
            {
                "params": parameters,
                "peak": self._recipe.learning_rate * factor,
                "weight_decay": job.settings.weight_decay if decays else 0.0,
            }
            for (factor, decays), parameters in groups.items()
        ]
