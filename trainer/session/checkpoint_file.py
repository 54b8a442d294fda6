"""One checkpoint as a safetensors file, so that loading it runs no code.

Its metadata holds the state's nesting as JSON, and a checksum of that and of every tensor.
"""

import hashlib
import json
from dataclasses import dataclass
from typing import Any

import safetensors.torch
import torch

from trainer.session.state import describe, rebuild
from trainer.storage.documents import refuse_newer

FORMAT = "shardline.checkpoint"
FORMAT_VERSION = 1


class UnreadableCheckpoint(Exception):
    pass


@dataclass(frozen=True)
class Snapshot:
    """A copy of the training state in host memory. `tree` is its nesting, and refers to `tensors` by name."""

    key: str
    step: int
    tree: Any
    tensors: dict[str, torch.Tensor]

    @classmethod
    def take(cls, key: str, step: int, state: Any, reuse: "Snapshot | None" = None) -> "Snapshot":
        """Copies the state to host memory. Tensors of `reuse` that fit are overwritten, to avoid page faults."""
        spare = reuse.tensors if reuse else {}
        tensors: dict[str, torch.Tensor] = {}

        def keep(path: str, value: torch.Tensor) -> str:
            name = str(len(tensors))
            copy = spare.get(name)
            if copy is None or (copy.shape, copy.dtype) != (value.shape, value.dtype):
                copy = torch.empty(value.shape, dtype=value.dtype)
            tensors[name] = copy.copy_(value)
            return name

        return cls(key, step, describe(state, keep), tensors)

    def state(self) -> Any:
        return rebuild(self.tree, lambda path, name: self.tensors[name].clone())

    def has_nan(self) -> bool:
        return any(
            bool(tensor.isnan().any()) for tensor in self.tensors.values() if tensor.is_floating_point()
        )

    def write(self, file: str) -> None:
        metadata = {
            "format": FORMAT,
            "format_version": str(FORMAT_VERSION),
            "key": self.key,
            "step": str(self.step),
            "tree": json.dumps(self.tree),
            "sha256": self._checksum(),
        }
        safetensors.torch.save_file(self.tensors, file, metadata)

    @classmethod
    def parse(cls, data: bytes, location: str) -> "Snapshot":
        try:
            metadata = json.loads(data[8 : 8 + int.from_bytes(data[:8], "little")])["__metadata__"]
            refuse_newer(location, int(metadata["format_version"]), FORMAT_VERSION)
            snapshot = cls(
                metadata["key"],
                int(metadata["step"]),
                json.loads(metadata["tree"]),
                safetensors.torch.load(data),
            )
            if snapshot._checksum() == metadata["sha256"]:
                return snapshot
        except (ValueError, KeyError, TypeError, safetensors.SafetensorError):
            raise UnreadableCheckpoint("it is cut short or damaged") from None
        raise UnreadableCheckpoint("it fails its checksum")

    def _checksum(self) -> str:
        checksum = hashlib.sha256(json.dumps([self.key, self.step, self.tree]).encode())
        for name, tensor in sorted(self.tensors.items()):
            checksum.update(f"{name} {tensor.dtype} {list(tensor.shape)}".encode())
            if tensor.numel():
                checksum.update(tensor.reshape(-1).view(torch.uint8).numpy().data)
        return checksum.hexdigest()
