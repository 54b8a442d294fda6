"""Storage for torch.distributed.checkpoint that writes safetensors parts to any store, and pickles nothing.

DCP decides which rank writes which box of a tensor, and which boxes a rank needs when it loads. It is given only
tensors, and its metadata is rebuilt from a TensorIndex. Parts are small, so no rank ever holds a second copy.
"""

import hashlib
import os
import shutil
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from concurrent import futures
from typing import Any

import safetensors.torch
import torch
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint import metadata as dcp_metadata

from trainer import storage
from trainer.errors import InputError
from trainer.session.checkpoint_file import UnreadableCheckpoint
from trainer.session.ranks import Ranks
from trainer.session.state import is_dtensor
from trainer.session.stored_weights import DTYPES
from trainer.workspace.tensor_index import Block, StoredTensor, TensorIndex

PART_BYTES = 32 << 20
UPLOADS = 4
DTYPE_NAMES = {dtype: name for name, dtype in DTYPES.items()}
FLAT: dict[str, Any] = {"flatten_state_dict": False, "flatten_sharded_tensors": False}

Heartbeat = Callable[[], object]


class _Storage:
    """What DCP's writers and readers must have, and these have no use for."""

    def reset(self, checkpoint_id: Any = None) -> None:
        pass

    def prepare_local_plan(self, plan: Any) -> Any:
        return plan

    def prepare_global_plan(self, plans: Any) -> Any:
        return plans

    @classmethod
    def validate_checkpoint_id(cls, checkpoint_id: Any) -> bool:
        return False


class PartWriter(_Storage, dcp.StorageWriter):
    """Writes this rank's parts in two stages, of which only the first holds training up.

    `stage` copies the parts aside: into `memory` bytes while they last, and then into the local folder `staging`.
    """

    def __init__(self, folder: str, staging: str, memory: int, heartbeat: Heartbeat) -> None:
        self._folder, self._staging, self._memory, self._heartbeat = folder, staging, memory, heartbeat
        self._rank = 0
        self._index = TensorIndex()
        self._blocks: list[list[Block]] = []  # of each part
        self._staged: dict[int, dict[str, torch.Tensor] | str] = {}
        self._failure: OSError | None = None
        self.has_nan = False

    def stage(self, tensors: Mapping[str, torch.Tensor], ranks: Ranks) -> None:
        for name, tensor in tensors.items():
            _require_storable(name, tensor)
        self._rank = ranks.rank
        planner = dcp.DefaultSavePlanner(**FLAT)
        _unwrapped(dcp.save, dict(tensors), storage_writer=self, planner=planner, process_group=ranks.group)

    def store(self, ranks: Ranks) -> TensorIndex:
        """Stores the parts, and returns the index of every rank's. If one rank fails, all raise OSError."""
        with futures.ThreadPoolExecutor(UPLOADS) as pool:
            uploads = [pool.submit(self._store_staged, number) for number in list(self._staged)]
            left = None
            while (
                left != 0
            ):  # the progress of any rank counts, so a machine that is done does not look stalled
                before, left = left, ranks.sum(len(futures.wait(uploads, timeout=1).not_done))[0]
                if left != before:
                    self._heartbeat()
        shutil.rmtree(self._staging, ignore_errors=True)
        for upload in uploads:
            upload.result()
        results = ranks.gather((self._index, self._failure and str(self._failure), self.has_nan))
        if failure := next((failure for _, failure, _ in results if failure), None):
            raise self._failure or OSError(failure)
        self.has_nan = any(has_nan for _, _, has_nan in results)
        return TensorIndex.merged(index for index, _, _ in results)

    def set_up_storage_writer(self, *arguments: Any, **options: Any) -> None:
        pass

    def write_data(self, plan: Any, planner: Any) -> torch.futures.Future[Any]:
        part: list[tuple[Block, torch.Tensor]] = []
        size = 0
        for block, piece in self._pieces(plan, planner):
            if part and size + piece.nbytes > PART_BYTES:
                self._stage_part(part)
                part, size = [], 0
            part.append((block, piece))
            size += piece.nbytes
        if part:
            self._stage_part(part)
        return _finished([])

    def finish(self, metadata: Any, results: Any) -> None:
        pass

    def _pieces(self, plan: Any, planner: Any) -> Iterator[tuple[Block, torch.Tensor]]:
        """Cuts this rank's boxes into blocks of whole rows, each of which fits in a part."""
        for item in plan.items:
            name, box = item.index.fqn, planner.resolve_data(item).detach()
            stored = StoredTensor(dtype=DTYPE_NAMES[box.dtype], shape=list(item.tensor_data.size))
            stored = self._index.tensors.setdefault(name, stored)
            if not box.numel():
                continue
            offsets = list(item.tensor_data.chunk.offsets)
            for piece in box.split(max(1, PART_BYTES // box[0].nbytes)) if box.dim() else [box]:
                key = f"{name} {offsets}"
                stored.blocks.append(
                    Block(part="unstored.safetensors", key=key, offsets=offsets, sizes=list(piece.shape))
                )
                yield stored.blocks[-1], piece
                offsets = [offsets[0] + len(piece), *offsets[1:]] if offsets else []

    def _stage_part(self, part: list[tuple[Block, torch.Tensor]]) -> None:
        number, size = len(self._blocks), sum(piece.nbytes for _, piece in part)
        self._blocks.append([block for block, _ in part])
        self._heartbeat()
        in_memory = size <= self._memory
        copy = in_memory or len(part) > 1  # safetensors refuses tensors that share memory, as tied weights do
        pieces = {block.key: piece.to("cpu", copy=copy).contiguous() for block, piece in part}
        if in_memory:
            self._memory -= size
            self._staged[number] = pieces
            return
        file = os.path.join(self._staging, str(number))
        try:
            os.makedirs(self._staging, exist_ok=True)
            safetensors.torch.save_file(pieces, file)
            self._staged[number] = file
        except (OSError, safetensors.SafetensorError):  # the disk is full, so training waits for the store
            self._store_part(number, pieces)

    def _store_staged(self, number: int) -> None:
        staged = self._staged.pop(number)
        self._store_part(number, staged)
        if isinstance(staged, str):
            storage.delete(staged)

    def _store_part(self, number: int, staged: dict[str, torch.Tensor] | str) -> None:
        if self._failure:
            return
        try:
            pieces = safetensors.torch.load_file(staged) if isinstance(staged, str) else staged
            if any(piece.is_floating_point() and piece.isnan().any() for piece in pieces.values()):
                self.has_nan = True
            data = storage.read_bytes(staged) if isinstance(staged, str) else safetensors.torch.save(staged)
            checksum = hashlib.sha256(data).hexdigest()
            # With the checksum in its name, a part is never replaced by another run's.
            name = f"rank-{self._rank}-{number}-{checksum[:16]}.safetensors"
            storage.write_bytes(storage.join(self._folder, name), data)
        # Every rank must reach the gather in `store`, also one whose access is refused.
        except (OSError, InputError, safetensors.SafetensorError) as error:
            self._failure = error if isinstance(error, OSError) else OSError(str(error))
            return
        self._index.parts[name] = checksum
        for block in self._blocks[number]:
            block.part = name


class PartReader(_Storage, dcp.StorageReader):
    def __init__(self, folder: str, index: TensorIndex, heartbeat: Heartbeat) -> None:
        self._folder, self._index, self._heartbeat = folder, index, heartbeat
        self._fault = ""

    def load_into(self, tensors: dict[str, torch.Tensor], ranks: Ranks) -> None:
        """Fills the tensors in place. If one rank finds a part missing or damaged, all raise UnreadableCheckpoint."""
        planner = dcp.DefaultLoadPlanner(**FLAT)
        _unwrapped(dcp.load, tensors, storage_reader=self, planner=planner, process_group=ranks.group)
        if fault := next(filter(None, ranks.gather(self._fault)), ""):
            raise UnreadableCheckpoint(fault)

    def read_metadata(self, *arguments: Any, **options: Any) -> Any:
        return dcp_metadata.Metadata(
            {
                name: dcp_metadata.TensorStorageMetadata(
                    dcp_metadata.TensorProperties(DTYPES[tensor.dtype]),
                    torch.Size(tensor.shape),
                    [
                        dcp_metadata.ChunkStorageMetadata(torch.Size(block.offsets), torch.Size(block.sizes))
                        for block in tensor.blocks
                    ],
                )
                for name, tensor in self._index.tensors.items()
            }
        )

    def set_up_storage_reader(self, *arguments: Any, **options: Any) -> None:
        pass

    def read_data(self, plan: Any, planner: Any) -> torch.futures.Future[Any]:
        wanted = defaultdict(list)
        for item in plan.items:
            block = self._index.tensors[item.storage_index.fqn].blocks[item.storage_index.index]
            wanted[block.part].append((block.key, item))
        for part, items in wanted.items():
            self._heartbeat()
            try:
                data = storage.read_bytes(storage.join(self._folder, part))
            except FileNotFoundError:
                self._fault = f"its part {part} is missing"
                break
            if hashlib.sha256(data).hexdigest() != self._index.parts[part]:
                self._fault = f"its part {part} fails its checksum"
                break
            pieces = safetensors.torch.load(data)
            for key, item in items:
                box = zip(item.storage_offsets, item.lengths, strict=True)
                target = planner.resolve_tensor(item).detach()
                target.copy_(pieces[key][tuple(slice(start, start + size) for start, size in box)])
                planner.commit_tensor(item, target)
        return _finished(None)


def _require_storable(name: str, tensor: Any) -> None:
    if is_dtensor(tensor) and any(placement.is_partial() for placement in tensor.placements):
        raise InputError(
            f"{name} is a DTensor whose ranks have yet to add up their values, so it cannot be stored. "
            "Redistribute it to Shard or Replicate first."
        )
    if tensor.layout != torch.strided or tensor.dtype not in DTYPE_NAMES:
        raise InputError(
            f"{name} cannot be stored, as it is {tensor.layout} {tensor.dtype}. Make it a dense tensor of a usual type."
        )


def _unwrapped(function: Callable[..., object], *arguments: Any, **options: Any) -> None:
    """DCP wraps every rank's errors in one that is no Exception, which the launcher could not sort or report."""
    try:
        function(*arguments, **options)
    except dcp.CheckpointException as error:
        raise next(iter(error.failures.values()))[0] from None


def _finished(result: Any) -> torch.futures.Future[Any]:
    future: torch.futures.Future[Any] = torch.futures.Future()
    future.set_result(result)
    return future
