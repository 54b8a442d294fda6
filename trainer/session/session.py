"""What any training loop needs to be distributed and to survive a kill. See docs/python.md."""

import contextlib
import copy
import datetime
import functools
import os
import random
import signal
import threading
import time
from collections.abc import Callable, Iterator, Mapping
from typing import Any, TypeVar

import numpy as np
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh

from trainer.data.dataset import Dataset
from trainer.data.order import derive_seed
from trainer.data.record_set import RecordSet, fingerprint, record_files
from trainer.errors import InputError
from trainer.host import machine, progress
from trainer.host.machine import Scratch
from trainer.session.checkpoints import Checkpoints
from trainer.session.devices import open_device
from trainer.session.ranks import Ranks
from trainer.session.replication import ReplicationCheck, wrap_in_ddp
from trainer.session.state import Stateful
from trainer.watch.watchdog import Stage
from trainer.workspace import model_folder, usage
from trainer.workspace.job import Job

M = TypeVar("M", bound=nn.Module)


class Terminated(BaseException):
    """Raised when training was asked to stop, as by SIGTERM, after the attempt to save a last checkpoint."""


class Session(contextlib.ExitStack):
    """One rank's view of a training: its device, its process group, the checkpoints and the final export."""

    def __init__(
        self,
        job: Job,
        heartbeat: Callable[[], bool | None],
        on_stage: Callable[[Stage], None] = lambda stage: None,
        scratch: Scratch | None = None,
        is_users_loop: bool = False,
    ) -> None:
        super().__init__()
        self.job = job
        self.whole_job = job  # in a `part`, the training that it is a part of
        self.settings = job.settings
        self.logs = job.logs
        self.heartbeat = heartbeat
        self.scratch = scratch or Scratch()
        self._on_stage = on_stage
        self.cpus = max(
            1, machine.cpu_count() // machine.replicas_here() // int(os.environ.get("LOCAL_WORLD_SIZE", 1))
        )
        self.threads = min(self.cpus, machine.thread_count())
        torch.set_num_threads(self.threads if job.accelerator == "cpu" else 1)

        # A user's own code on a CPU stays in fp32, because calls such as `.numpy()` fail on bf16.
        needs_fp32 = job.accelerator == "cpu" and (is_users_loop or ":" in job.settings.model)
        self.accelerator = open_device(job.accelerator, job.settings.precision == "auto" and not needs_fp32)
        self.device = self.accelerator.torch
        timeout = datetime.timedelta(seconds=job.settings.stall_seconds + 60)  # the watchdog fires first
        on_stage("joining")
        self.accelerator.join_group(timeout)
        self.rank, self.world_size = dist.get_rank(), dist.get_world_size()
        self._ranks = Ranks(timeout)
        self._control = self._ranks.group
        on_stage("preparing")
        # The built-in loop's state is replicated by design, so it is spared the cost of the check.
        self._replication = ReplicationCheck(self._ranks) if self.world_size > 1 and is_users_loop else None

        # A larger group ends with its processes, since tearing down a broken one can hang.
        if self.world_size == 1:
            self.callback(dist.destroy_process_group)

        self.resumed_from_step = self._step = 0
        self.exported = False
        self._state: Mapping[str, Stateful] = {}
        self._terminating = self._has_worked = False
        self._checkpoints = (
            self._sharded() if is_users_loop else Checkpoints(job.checkpoints, job.key, self._ranks)
        )
        self.push(lambda kind, error, trace: self._checkpoints.close(error))
        self._usage = usage.record_start(job.run) if self.rank == 0 else usage.Usage()
        self._seed(job.settings.seed)

    @property
    def shares_gradients(self) -> bool:
        return self.world_size > 1

    @property
    def spans_machines(self) -> bool:
        ranks_here = int(os.environ.get("LOCAL_WORLD_SIZE", self.world_size)) * machine.replicas_here()
        return self.world_size > ranks_here

    @functools.cached_property
    def mesh(self) -> DeviceMesh:
        """All ranks in one dimension, for `fully_shard` and DTensors."""
        return init_device_mesh(self.device.type, (self.world_size,))

    def part(self, job: Job, logs: str) -> "Session":
        """Returns a session with its own checkpoints, for one of several trainings that these ranks run in turn."""
        part = copy.copy(self)
        contextlib.ExitStack.__init__(part)
        part.job, part.settings, part.logs = job, job.settings, logs
        part._checkpoints = Checkpoints(job.checkpoints, job.key, self._ranks)
        part.callback(part._checkpoints.wait)
        part._usage = self._usage.model_copy(update={"seconds": 0.0, "updated": time.time()})  # its own hours
        part._seed(job.settings.seed)
        return part

    def dataset(self) -> Dataset:
        """Opens the job's prepared dataset, with the disk cache of this machine."""
        measured = self.scratch.disk_cache_gb
        size = self.settings.disk_cache_gb if measured == "auto" else measured
        return Dataset.open(self.job.data, self.scratch.downloads, size)

    def records(self, folder: str = "") -> RecordSet:
        """Opens the TFRecord files in a folder under the run's data location, for random access."""
        if fingerprint(record_files(self.job.data)) != self.job.data_fingerprint:
            raise InputError(
                f"The files in {self.job.data} have changed since this run began. Run it again to train on them."
            )
        return self.enter_context(RecordSet(self.job.data, folder, self.heartbeat, self.scratch.downloads))

    def distribute(
        self, module: nn.Module, rehearse: Callable[[nn.Module], torch.Tensor], **options: Any
    ) -> nn.Module:
        """Wraps the module in DDP. `rehearse` returns any loss of it; the pass leaves no trace.

        DDP regroups its gradients after its first backward pass, which changes the order of additions. With
        that pass thrown away, a resumed run adds in the same order as an unbroken one.
        """
        if not self.shares_gradients:
            return module
        wrapped = wrap_in_ddp(module, options, self.accelerator.half_type if self.spans_machines else None)
        if self._replication:
            self._replication.add_wrapper(wrapped)
        with unchanged(module):
            rehearse(wrapped).backward()
        self.accelerator.end_step()
        self.heartbeat()
        return wrapped

    def per_rank(self, module: M) -> M:
        """Declares that each rank trains parameters of its own in this module, and returns it."""
        if self._replication:
            self._replication.allow_to_differ(module)
        return module

    def restore(self, **state: Stateful) -> int:
        """Registers the objects to checkpoint, loads the newest checkpoint into them, and returns its step."""
        self._state = state
        if self._replication:
            self._replication.begin(state)
        if (step := self._checkpoints.resume(state)) is not None:
            self.resumed_from_step = self._step = step
            self.say(f"Resuming from step {step:,}")
        if self.rank == 0:
            print(f"Starting at step {self._step}", flush=True)
        self.heartbeat()
        return self._step

    def steps(self, total: int, until: Callable[[], bool] = lambda: False) -> Iterator[int]:
        """Yields the remaining steps. It seeds each one, and saves a checkpoint after it when one is due.

        It ends early once `until` returns True, which must happen at the same step on every rank.
        """
        every = self.settings.checkpoint_every_steps
        last_save = time.monotonic()
        votes = self._vote(save=False)
        first = self._step
        with self._deferring_sigterm():
            for step in range(first, total):
                if until():
                    break
                self._seed(self.settings.seed, step, self.rank)
                yield step
                self.accelerator.end_step()
                if step == first:
                    self._on_stage("training")
                if self.heartbeat():
                    self._terminating = True
                self._step = step + 1
                stopping, save_agreed = votes()
                overdue = (
                    self.rank == 0
                    and time.monotonic() - last_save >= self.settings.checkpoint_every_seconds
                    and not self._checkpoints.is_writing
                )
                # A user's loop saves from every rank, so there a timed save waits for the next vote.
                due = (
                    stopping
                    or (every and self._step % every == 0)
                    or (save_agreed if self._replication else overdue)
                )
                votes = self._vote(save=overdue and not due)
                differing: set[str] = set()
                if self._replication and self._state and (due or step == first):
                    differing = self._replication.differing(self._state, self._step)
                if due and self._state and (self.rank == 0 or self._replication):
                    values = {name: item.state_dict() for name, item in self._state.items()}
                    self._checkpoints.save(self._step, values, differing)
                    del values  # it may hold tensors that the next step replaces
                    last_save = time.monotonic()
                if stopping:
                    self._checkpoints.wait()
                    self.barrier()
                    raise Terminated
        votes()

    def export(
        self,
        weights: Mapping[str, torch.Tensor],
        files: Mapping[str, bytes] | None = None,
        **summary: Any,
    ) -> None:
        """Writes the model folder. Every rank must call it, as the last thing that it does."""
        if self._replication:
            self._replication.check_weights(weights, self._state)
        content = self._checkpoints.export(weights, self.job.model) | dict(files or {})
        if self.rank == 0:
            self.heartbeat()
            hours = (self._usage.seconds + time.time() - self._usage.updated) / 3600
            training = model_folder.TrainingSummary(
                device=self.accelerator.name,
                world_size=self.world_size,
                restarts=self._usage.starts - 1,
                hours=hours,
                gpu_hours=hours * self.world_size if self.job.accelerator == "gpu" else 0.0,
                **{"steps": self._step, "resumed_from_step": self.resumed_from_step} | summary,
            )
            print("Writing the model", flush=True)
            model_folder.write_model_folder(self.job.model, content, training)
        self.barrier()  # if rank 0 dies while writing, all restart
        self.exported = True

    def sum(self, *numbers: float) -> list[float]:
        """Returns each number added up over all ranks."""
        return self._ranks.sum(*numbers)

    def sum_tensor(self, tensor: torch.Tensor) -> torch.Tensor:
        """Returns the sum of every rank's tensor."""
        if not self._control:
            return tensor
        total = tensor.cpu()
        dist.all_reduce(total, group=self._control)
        return total.to(tensor.device)

    def worked(self) -> None:
        """Sends a heartbeat for work outside `steps`. If asked to stop, it raises Terminated and saves nothing."""
        if not self._has_worked:
            self._has_worked = True
            self._on_stage("training")
        if self.heartbeat():
            raise Terminated

    def barrier_with_heartbeat(self) -> None:
        """Waits for every rank and sends heartbeats meanwhile, so that a machine that is done does not look stalled."""
        if self._control:
            arrival = dist.all_reduce(torch.zeros(1), group=self._control, async_op=True)
            while not arrival.is_completed():
                self.heartbeat()
                time.sleep(0.02)
            arrival.wait()

    def gather(self, number: float) -> list[float]:
        """Returns every rank's number, in the order of the ranks."""
        return self.sum(*(number if rank == self.rank else 0 for rank in range(self.world_size)))

    def say(self, text: str) -> None:
        if self.rank == 0:
            progress.say(text)

    def barrier(self) -> None:
        self.sum(0)

    def _sharded(self) -> Checkpoints:
        from trainer.session.sharded_checkpoints import (
            ShardedCheckpoints,
        )  # only a user's loop pays for the import

        return ShardedCheckpoints(
            self.job, self._ranks, lambda: self.mesh, self.scratch.downloads, self.heartbeat
        )

    def _vote(self, save: bool) -> Callable[[], tuple[bool, bool]]:
        """Starts a vote on whether to stop and whether to save, and returns a function that gives the result.

        The result is read one step later, so that no rank waits for it.
        """
        votes = torch.tensor([int(self._terminating), int(save)])
        counting = dist.all_reduce(votes, group=self._control, async_op=True) if self._control else None

        def result() -> tuple[bool, bool]:
            if counting:
                counting.wait()
            return bool(votes[0]), bool(votes[1])

        return result

    @contextlib.contextmanager
    def _deferring_sigterm(self) -> Iterator[None]:
        if threading.current_thread() is not threading.main_thread():
            yield
            return
        previous = signal.signal(signal.SIGTERM, lambda *_: setattr(self, "_terminating", True))
        try:
            yield
        finally:
            signal.signal(signal.SIGTERM, previous)

    def _seed(self, *numbers: int) -> None:
        seed = derive_seed(*numbers)
        self.accelerator.seed(seed)
        random.seed(seed)
        np.random.seed(seed % 2**32)


@contextlib.contextmanager
def unchanged(module: nn.Module) -> Iterator[None]:
    """Undoes what a trial pass does to a module's buffers and gradients."""
    before = [buffer.clone() for buffer in module.buffers()]
    try:
        yield
    finally:
        module.zero_grad()
        for buffer, saved in zip(module.buffers(), before, strict=True):
            buffer.copy_(saved)
