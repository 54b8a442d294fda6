"""The network with its loss and optimizer: how one batch changes the weights."""

import contextlib
import math

import numpy as np
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn

from trainer.host import progress
from trainer.networks import layers, models
from trainer.session import Session, unchanged
from trainer.training.recipe import LAYER_DECAY, Recipe, class_weights_for, rate_factor
from trainer.workspace.model_folder import ModelConfig

# A new head starts from nothing, and has further to go than the pretrained layers under it.
HEAD_RATE_FACTOR = 10
AUXILIARY_WEIGHT = 0.4
# torch.compile takes a minute or two, and repays that over about this many steps.
STEPS_TO_REPAY_COMPILING = 5000


class Learner:
    def __init__(
        self,
        session: Session,
        network: nn.Module,
        config: ModelConfig,
        recipe: Recipe,
        class_counts: np.ndarray,
        total_steps: int,
    ) -> None:
        self._session, self._config, self._recipe, self._total_steps = session, config, recipe, total_steps
        self._accelerator = accelerator = session.accelerator
        settings = session.settings
        self.network = network.to(session.device)
        layout = models.layout_for(config, accelerator.layout_for(network))
        if layout == torch.channels_last:
            network.to(memory_format=layout)
        self._normalise = models.Normalise(config.preprocessing, layout).to(session.device)

        weights = class_weights_for(settings, class_counts)
        self._class_weights = torch.tensor(weights, dtype=torch.float32).to(session.device)
        self._untrained = torch.tensor(class_counts == 0).to(session.device)

        self._head = models.head_parameters(network, config.num_classes)
        self._frozen = layers.freeze(network, settings.freeze, set(self._head))
        self.train()

        self.pass_size = self._largest_pass(math.ceil(recipe.batch_size / session.world_size))
        self._try_a_lone_image()
        self._distributed = session.distribute(
            network, self._rehearse, find_unused_parameters=self._has_unused
        )
        self._forward = self._compiled() if self._should_compile() else self._distributed
        self.optimizer = torch.optim.AdamW(
            self._parameter_groups(), fused=accelerator.fused_optimizer or None
        )
        self.scaler = torch.amp.GradScaler(
            session.device.type, enabled=accelerator.half_type == torch.float16
        )

    def train(self) -> None:
        self.network.train()
        for layer in self._frozen:
            layer.eval()

    def learn(self, step: int, images: torch.Tensor, labels: torch.Tensor) -> torch.Tensor:
        """One optimizer step on this rank's share. Returns the global batch's mean loss, still on the device."""
        session = self._session
        images, labels = self._accelerator.put(images), self._accelerator.put(labels)
        passes = math.ceil(len(images) / self.pass_size)
        total = torch.zeros((), device=session.device)
        for number, part in enumerate(
            zip(images.tensor_split(passes), labels.tensor_split(passes), strict=True)
        ):
            accumulating = number < passes - 1 and session.world_size > 1
            with self._distributed.no_sync() if accumulating else contextlib.nullcontext():  # type: ignore[operator]
                # DDP averages over ranks, whose shares may differ by one image.
                loss = self._summed_loss(self._forward, *part) / self._recipe.batch_size
                self.scaler.scale(loss * session.world_size).backward()
            total += loss.detach()
        for group in self.optimizer.param_groups:
            group["lr"] = group["peak"] * rate_factor(step, self._total_steps)
        self.scaler.step(self.optimizer)
        self.scaler.update()
        self.optimizer.zero_grad()
        if session.world_size > 1:
            dist.all_reduce(total)
        return total

    @torch.no_grad()
    def score(self, images: torch.Tensor, labels: torch.Tensor) -> torch.Tensor:
        """Summed loss and correct answers. Bypasses DDP, since ranks score different numbers of batches."""
        images, labels = self._accelerator.put(images), self._accelerator.put(labels)
        with self._accelerator.autocast():
            logits = torch.cat(
                [
                    models.main_and_auxiliary(self.network(self._normalise(part)))[0]
                    for part in images.split(self.pass_size)
                ]
            ).float()
        correct = (logits.masked_fill(self._untrained, -torch.inf).argmax(dim=1) == labels).sum()
        return torch.stack([F.cross_entropy(logits, labels, reduction="sum"), correct.float()])

    def _summed_loss(self, network: nn.Module, images: torch.Tensor, labels: torch.Tensor) -> torch.Tensor:
        settings = self._session.settings
        inputs = self._normalise(images)
        targets = [(1.0, labels)]
        if settings.mixup:
            kept = float(np.random.beta(settings.mixup, settings.mixup))
            inputs = inputs.flip(0).lerp_(inputs, kept)
            targets = [(kept, labels), (1 - kept, labels.flip(0))]
        with self._accelerator.autocast():
            main, *auxiliary = models.main_and_auxiliary(network(inputs))
        losses = [
            share
            * weight
            * self._class_weights[target]
            * F.cross_entropy(
                logits.float(), target, reduction="none", label_smoothing=settings.label_smoothing
            )
            for share, target in targets
            for weight, logits in [(1.0, main), *((AUXILIARY_WEIGHT, logits) for logits in auxiliary)]
        ]
        return torch.stack(losses).sum()

    def _rehearse(self, network: nn.Module, count: int = 0) -> torch.Tensor:
        """The loss on blank images: by default, a whole pass of them."""
        count, size = count or self.pass_size, self._config.preprocessing.image_size
        images = torch.zeros(count, size, size, 3, dtype=torch.uint8).permute(0, 3, 1, 2)
        labels = torch.zeros(count, dtype=torch.int64)
        return self._summed_loss(network, self._accelerator.put(images), self._accelerator.put(labels))

    def _largest_pass(self, share: int) -> int:
        """The most images that fit in one pass on every rank, found by trying."""
        limit = self._session.settings.device_batch_size
        self.pass_size = share if limit == "auto" else min(share, limit)
        while not self._fits():
            self.pass_size = math.ceil(self.pass_size / 2)
            torch.cuda.empty_cache()
        smallest = int(min(self._session.gather(self.pass_size)))
        if smallest < share:
            self._session.say(f"Accumulating gradients over passes of up to {smallest} images")
        return smallest

    def _try_a_lone_image(self) -> None:
        """A batch that divides unevenly may leave a pass of one, which BatchNorm can refuse."""
        batch_size, ranks = self._recipe.batch_size, self._session.world_size
        shares = batch_size // ranks, math.ceil(batch_size / ranks)
        if any(share // math.ceil(share / self.pass_size) == 1 for share in shares):
            with unchanged(self.network), models.blaming_the_model(self._config, images=1):
                self._rehearse(self.network, count=1)

    def _fits(self) -> bool:
        trained = [parameter for parameter in self.network.parameters() if parameter.requires_grad]
        try:
            with unchanged(self.network), models.blaming_the_model(self._config, self.pass_size):
                # For AdamW's two moments and DDP's buckets.
                room = [torch.empty_like(parameter) for parameter in trained * 3]
                self._rehearse(self.network).backward()
                self._has_unused = any(parameter.grad is None for parameter in trained)
                del room
        except torch.cuda.OutOfMemoryError:
            if self.pass_size <= 2:
                raise
            return False
        finally:
            self._session.heartbeat()
        self._accelerator.end_step()
        return True

    def _should_compile(self) -> bool:
        wanted = self._session.settings.compile
        if wanted == "auto":
            return self._session.job.accelerator == "gpu" and self._total_steps >= STEPS_TO_REPAY_COMPILING
        return wanted and self._session.job.accelerator != "tpu"

    def _compiled(self) -> nn.Module:
        # An image with no C compiler, or a GPU that Triton has dropped, then trains uncompiled.
        torch._dynamo.config.suppress_errors = True
        if self._session.rank == 0:
            progress.say("Compiling the model, so the first step takes a while")
        return torch.compile(self._distributed)  # type: ignore[return-value]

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
