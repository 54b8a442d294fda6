"""Reads a model folder's weights a tensor or a few rows at a time, so that the model need not fit in memory."""

import json
import math
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import torch

from trainer import storage
from trainer.errors import InputError
from trainer.workspace.model_folder import PARTS, WEIGHTS, ModelFolder
from trainer.workspace.tensor_index import Block, StoredTensor

DTYPES = {
    "F64": torch.float64,
    "F32": torch.float32,
    "F16": torch.float16,
    "BF16": torch.bfloat16,
    "F8_E4M3": torch.float8_e4m3fn,
    "F8_E5M2": torch.float8_e5m2,
    "C64": torch.complex64,
    "I64": torch.int64,
    "I32": torch.int32,
    "I16": torch.int16,
    "I8": torch.int8,
    "U64": torch.uint64,
    "U32": torch.uint32,
    "U16": torch.uint16,
    "U8": torch.uint8,
    "BOOL": torch.bool,
}
LONGEST_READ = 32 << 20
# Rows that lie closer than this are read together, since a request costs more than the bytes between them.
GAP_ON_DISK, GAP_IN_A_BUCKET = 64 << 10, 4 << 20


class StoredWeights(Mapping[str, torch.Tensor]):
    """The weights of one model.safetensors, or of parts. A file's checksum is verified when it is first used."""

    def __init__(self, folder: ModelFolder) -> None:
        self._folder = folder
        self._headers: dict[str, tuple[int, dict[str, Any]]] = {}
        self._tensors = folder.tensor_index().tensors if folder.is_sharded else self._of_one_file()

    def __iter__(self) -> Iterator[str]:
        return iter(self._tensors)

    def __len__(self) -> int:
        return len(self._tensors)

    def __contains__(self, name: object) -> bool:
        return name in self._tensors

    def __getitem__(self, name: str) -> torch.Tensor:
        stored = self._tensors[name]
        whole = torch.empty(stored.shape, dtype=DTYPES[stored.dtype])
        for block in _filled(stored):
            box = torch.atleast_1d(whole[_slices(block)])
            at_once = max(1, LONGEST_READ // _row_bytes(block, whole.dtype))
            for first in range(0, len(box), at_once):
                rows = box[first : first + at_once]
                rows.copy_(self._read(block, whole.dtype, first, len(rows)))
        return whole

    def shape(self, name: str) -> torch.Size:
        return torch.Size(self._tensors[name].shape)

    def rows(self, name: str, ids: Any) -> torch.Tensor:
        """Returns what `weights[name][ids]` would. `ids` is a list, array or tensor of row numbers, from 0."""
        stored = self._tensors[name]
        asked = np.asarray(ids.cpu() if isinstance(ids, torch.Tensor) else ids)
        count, dtype = stored.shape[0] if stored.shape else 0, DTYPES[stored.dtype]
        if asked.size and (asked.dtype.kind not in "iu" or asked.min() < 0 or asked.max() >= count):
            raise IndexError(
                f"{name} has {count:,} rows, so ids must be whole numbers from 0 and below that."
            )
        wanted, places = np.unique(asked.astype(np.int64).ravel(), return_inverse=True)
        found = torch.empty([len(wanted), *stored.shape[1:]], dtype=dtype)
        gap = GAP_IN_A_BUCKET if storage.is_bucket(self._folder.location) else GAP_ON_DISK
        for block in _filled(stored):
            at, end = np.searchsorted(wanted, [block.offsets[0], block.offsets[0] + block.sizes[0]])
            for run in _runs(wanted[at:end] - block.offsets[0], _row_bytes(block, dtype), gap):
                span = self._read(block, dtype, int(run[0]), int(run[-1] - run[0]) + 1)
                found[(slice(at, at + len(run)), *_slices(block)[1:])] = span[torch.from_numpy(run - run[0])]
                at += len(run)
        return found[torch.from_numpy(places)].reshape([*asked.shape, *stored.shape[1:]])

    def _read(self, block: Block, dtype: torch.dtype, first: int, count: int) -> torch.Tensor:
        file = f"{PARTS}/{block.part}" if self._folder.is_sharded else block.part
        start, header = self._header(file)
        row = _row_bytes(block, dtype)
        start += header[block.key]["data_offsets"][0] + first * row
        data = storage.read_range(storage.join(self._folder.location, file), start, count * row)
        return torch.frombuffer(bytearray(data), dtype=dtype).reshape(count, *block.sizes[1:])

    def _header(self, file: str) -> tuple[int, dict[str, Any]]:
        """Returns where a safetensors file's data begins, and its table of contents."""
        if file not in self._headers:
            self._folder.require_whole(file)
            location = storage.join(self._folder.location, file)
            size = int.from_bytes(storage.read_start(location, 8), "little")
            try:
                self._headers[file] = 8 + size, json.loads(storage.read_range(location, 8, min(size, 10**8)))
            except ValueError:
                raise InputError(f"{location} is not a safetensors file. Export the model again.") from None
        return self._headers[file]

    def _of_one_file(self) -> dict[str, StoredTensor]:
        return {
            name: StoredTensor(
                dtype=entry["dtype"],
                shape=entry["shape"],
                blocks=[
                    Block(part=WEIGHTS, key=name, offsets=[0] * len(entry["shape"]), sizes=entry["shape"])
                ],
            )
            for name, entry in self._header(WEIGHTS)[1].items()
            if name != "__metadata__"
        }


def _filled(tensor: StoredTensor) -> list[Block]:
    return [block for block in tensor.blocks if all(block.sizes)]


def _slices(block: Block) -> tuple[slice, ...]:
    return tuple(slice(start, start + size) for start, size in zip(block.offsets, block.sizes, strict=True))


def _row_bytes(block: Block, dtype: torch.dtype) -> int:
    return math.prod(block.sizes[1:]) * dtype.itemsize


def _runs(rows: np.ndarray, row_bytes: int, gap: int) -> list[np.ndarray]:
    """Cuts sorted row numbers into runs, each of which is worth one read."""
    starts = rows * row_bytes
    cuts = (np.diff(starts) > gap + row_bytes) | (np.diff(starts // LONGEST_READ) > 0)
    return np.split(rows, np.flatnonzero(cuts) + 1) if len(rows) else []
