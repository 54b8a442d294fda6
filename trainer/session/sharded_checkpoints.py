"""The checkpoints of a user's loop, whose state may be sharded or differ by rank. See docs/sharding.md.

Every rank stores its own parts in one folder. Rank 0 then adds the manifest, without which the folder does not count.
State that is equal on all ranks goes into one file instead, as in the built-in loops.
"""

import contextlib
import functools
import hashlib
import json
import os
import time
import uuid
from collections.abc import Callable, Collection, Mapping
from typing import Any

import torch
from torch import nn

from trainer import storage
from trainer.errors import CorruptDataError, InputError
from trainer.host import machine
from trainer.host.temporary import TemporaryFolder
from trainer.session.checkpoint_file import Snapshot, UnreadableCheckpoint
from trainer.session.checkpoints import (
    ABANDONED_AFTER_SECONDS,
    MANIFEST,
    OTHER_KEY,
    Checkpoints,
    diverged,
    step_of,
)
from trainer.session.destinations import Destinations, Layout, layout_of
from trainer.session.ranks import Ranks, is_lost_peer
from trainer.session.state import Misfit, Stateful, describe, is_dtensor, leaves, load, rebuild
from trainer.session.stored_weights import DTYPES
from trainer.session.tensor_parts import Heartbeat, PartReader, PartWriter
from trainer.storage.documents import Document
from trainer.workspace import model_folder, run_lock
from trainer.workspace.job import Job
from trainer.workspace.tensor_index import TensorIndex

# State on a CPU is staged on disk beyond this, because a second copy would halve the model that fits.
STAGED_IN_MEMORY = 64 << 20
SAVED_BY = "run.txt"  # in a checkpoint's folder: the folder of the run that saves it


class Manifest(Document):
    FORMAT = "shardline.sharded-checkpoint"

    key: str
    step: int
    trees: list[str]  # the state's nesting as JSON: one for all ranks, or one for each
    differing: str = ""  # the path of a value that differs by rank
    layouts: dict[str, Layout]  # of the tensors that were DTensors
    index: TensorIndex
    sha256: str = ""  # of all the other fields

    def checksum(self) -> str:
        fields = self.model_dump(exclude={"sha256"})
        return hashlib.sha256(json.dumps(fields, sort_keys=True).encode()).hexdigest()


class ShardedCheckpoints(Checkpoints):
    """Every rank must call each method."""

    def __init__(
        self, job: Job, ranks: Ranks, mesh: Callable[[], Any], scratch: str, heartbeat: Heartbeat
    ) -> None:
        super().__init__(job.checkpoints, job.key, ranks)
        self._run, self._mesh, self._heartbeat = job.run, mesh, heartbeat
        self._shared_write: object = None
        self._scratch = TemporaryFolder("staging-", scratch)

    def resume(self, state: Mapping[str, Stateful]) -> int | None:
        step = super().resume(state)
        if self._ranks.rank == 0:
            for folder in storage.list_folders(self._folder):
                location = storage.join(self._folder, folder)
                # In this order, since another run may finish its save and end in between.
                if (
                    step_of(folder) is not None
                    and not self._may_be_saving(location)
                    and not _is_whole(location)
                ):
                    storage.delete_folder(location)  # a save that was killed
        return step

    def save(self, step: int, state: Any, differing: Collection[str] = ()) -> None:
        if not differing and not any(is_dtensor(value) for _, value in leaves(state, "")):
            super().save(step, state)
            return
        self._make_way()
        rank, tensors = self._ranks.rank, {}

        def keep(path: str, tensor: torch.Tensor) -> str:
            name = f"{path} of rank {rank}" if path in differing else path
            if rank == 0 or path in differing or is_dtensor(tensor):
                tensors[name] = tensor
            return name

        tree = json.dumps({name: describe(values, keep, name) for name, values in state.items()})
        trees, names = zip(*self._ranks.gather((tree, uuid.uuid4().hex[:8])), strict=True)
        folder = storage.join(self._folder, f"step-{step:09d}-{names[0]}")
        manifest = Manifest(
            key=self._key,
            step=step,
            trees=list(trees if differing else trees[:1]),
            differing=min(differing, default=""),
            layouts={name: layout_of(tensor) for name, tensor in tensors.items() if is_dtensor(tensor)},
            index=TensorIndex(),
        )
        self._say(f"Saving the checkpoint of step {step}")
        if rank == 0:
            with contextlib.suppress(OSError, InputError):  # storing the parts meets the same fault
                storage.write_bytes(storage.join(folder, SAVED_BY), self._run.encode())
        writer = self._staged(tensors, folder)
        self._write = self._writer.submit(self._store_parts, writer, manifest, folder, self._in_background)
        self._shared_write = self._write

    def close(self, error: BaseException | None) -> None:
        # A write of all ranks cannot finish without one of them, and those that are left could wait for each other.
        if not (error and is_lost_peer(error) and self._write is self._shared_write):
            super().close(error)
            self._scratch.remove()

    def export(self, weights: Mapping[str, torch.Tensor], model: str) -> dict[str, bytes]:
        if not any(map(is_dtensor, weights.values())):
            return super().export(weights, model)
        self.wait()
        own = {
            name: tensor for name, tensor in weights.items() if self._ranks.rank == 0 or is_dtensor(tensor)
        }
        index = self._staged(own, storage.join(model, model_folder.PARTS)).store(self._ranks)
        index.parts = dict(sorted(index.parts.items()))  # they were stored in any order
        return {model_folder.INDEX: index.to_bytes()}

    @functools.cached_property
    def _in_background(self) -> Ranks:
        return self._ranks.another()

    def _staged(self, tensors: Mapping[str, torch.Tensor], folder: str) -> PartWriter:
        memory = STAGED_IN_MEMORY
        if any(tensor.device.type != "cpu" for tensor in tensors.values()):
            ranks_here = int(os.environ.get("LOCAL_WORLD_SIZE", 1)) * machine.replicas_here()
            memory = machine.available_memory() // 2 // ranks_here
        writer = PartWriter(folder, os.path.join(self._scratch.path, "parts"), memory, self._heartbeat)
        writer.stage(tensors, self._ranks)
        return writer

    def _store_parts(self, writer: PartWriter, manifest: Manifest, folder: str, ranks: Ranks) -> None:
        failure = ""
        try:
            manifest.index = writer.store(ranks)
            if ranks.rank == 0 and not writer.has_nan:
                self._commit(manifest, folder)
        except (OSError, InputError) as error:
            failure = str(error)
        failure = next(filter(None, ranks.gather(failure)), "")
        if not failure and not writer.has_nan:
            self._succeeded(manifest.step)
            return
        if ranks.rank == 0:
            with contextlib.suppress(OSError, InputError):
                super()._delete(folder)
        if not failure:
            raise diverged(manifest.step)
        self._failed(manifest.step, OSError(failure))

    def _delete(self, folder: str) -> None:
        if _is_whole(folder) or not self._may_be_saving(folder):
            super()._delete(folder)

    def _may_be_saving(self, folder: str) -> bool:
        """Whether another run with the same training key may still be writing into this folder."""
        with contextlib.suppress(FileNotFoundError):
            run = storage.read_bytes(storage.join(folder, SAVED_BY)).decode(errors="replace")
            if run == self._run or run_lock.has_ended(run):
                return False
        last_write = max((entry.modified for entry in storage.list_files(folder)), default=0)
        return time.time() - last_write < ABANDONED_AFTER_SECONDS

    def _commit(self, manifest: Manifest, folder: str) -> None:
        if missing := manifest.index.parts.keys() - {entry.path for entry in storage.list_files(folder)}:
            raise OSError(
                f"rank 0 cannot see the part {min(missing)}, and all machines must share that folder"
            )
        manifest.sha256 = manifest.checksum()
        manifest.save(storage.join(folder, MANIFEST))

    def _load(self, location: str, state: Mapping[str, Stateful]) -> None:
        if storage.name(location) != MANIFEST:
            super()._load(location, state)
            return
        manifest = self._manifest(location)
        if manifest.differing and len(manifest.trees) != self._ranks.count:
            count = len(manifest.trees)
            raise Misfit(
                f"{manifest.differing} differs between the {count} ranks that saved it, and this run has "
                f"{self._ranks.count}. Only DTensors can be shared out anew, so it needs {count} ranks"
            )
        destinations, tensors = Destinations(state, self._mesh), {}

        def destination(path: str, name: str) -> torch.Tensor:
            stored, layout = manifest.index.tensors[name], manifest.layouts.get(name)
            tensors[name] = destinations.of(path, stored.shape, DTYPES[stored.dtype], layout)
            return tensors[name]

        tree = json.loads(manifest.trees[self._ranks.rank if manifest.differing else 0])
        saved = {name: rebuild(node, destination, name) for name, node in tree.items()}
        PartReader(storage.parent(location), manifest.index, self._heartbeat).load_into(tensors, self._ranks)
        load(state, saved)

    def _manifest(self, location: str) -> Manifest:
        try:
            manifest = Manifest.from_bytes(self._read(location), location)
        except CorruptDataError:
            raise UnreadableCheckpoint("it is cut short or damaged") from None
        if manifest.checksum() != manifest.sha256:
            raise UnreadableCheckpoint("it fails its checksum")
        if manifest.key != self._key:
            raise UnreadableCheckpoint(OTHER_KEY)
        return manifest

    def _state_in(self, snapshot: Snapshot, state: Mapping[str, Stateful]) -> dict[str, Any]:
        """A loop that shards only on several ranks may resume from the file that one rank wrote."""
        known = {
            name: item for name, item in state.items() if isinstance(item, nn.Module | torch.optim.Optimizer)
        }
        destinations = Destinations(known, self._mesh)

        def spread(path: str, name: str) -> torch.Tensor:
            return destinations.spread(path, snapshot.tensors[name].clone())

        return {name: rebuild(node, spread, name) for name, node in snapshot.tree["dict"]}


def _is_whole(folder: str) -> bool:
    return storage.exists(storage.join(folder, MANIFEST))
