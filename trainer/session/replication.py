"""Keeps state equal on all ranks with DDP, and finds the values in which the ranks of a user's loop differ.

A checkpoint stores those for each rank. A model is exported only once, so weights that differ are refused.
"""

import warnings
import zlib
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel

from trainer.errors import InputError
from trainer.session.ranks import Ranks
from trainer.session.state import Stateful, is_dtensor, leaves


class _Summary(NamedTuple):
    """What the ranks compare of one value."""

    checksum: int
    is_dtensor: bool = False
    is_blank: bool = False  # all zeros or no weight at all, so that an equal checksum elsewhere means nothing


class ReplicationCheck:
    """Compares checksums between the ranks. Every rank must call each check, and all of them raise together."""

    def __init__(self, ranks: Ranks) -> None:
        self._ranks = ranks
        self._wrappers: list[DistributedDataParallel] = []
        self._per_rank: list[nn.Module] = []

    def allow_to_differ(self, module: nn.Module) -> None:
        self._per_rank.append(module)

    def add_wrapper(self, module: object) -> None:
        """Exempts a DDP module's buffers from the checks, since DDP overwrites them with rank 0's before each pass."""
        if isinstance(module, DistributedDataParallel) and module.broadcast_buffers:
            self._wrappers.append(module)

    def begin(self, state: Mapping[str, Stateful]) -> None:
        for item in state.values():
            self.add_wrapper(item)

    def differing(self, state: Mapping[str, Stateful], step: int) -> set[str]:
        """Returns the paths of the values that a checkpoint must hold for each rank.

        Raises if one is a parameter that every rank trains. Those may begin apart, since DDP makes them equal.
        """
        found: set[str] = set()
        values = {name: item.state_dict() for name, item in state.items()}
        exempt = {
            path
            for name, item in state.items()
            for path in (*_statistics(values[name], name), *self._broadcast_buffers(item, name))
        }
        own = {name: _summaries(values[name], name) for name in state}
        by_rank, exemptions, trained = zip(
            *self._ranks.gather((own, exempt, self._parameters(state))), strict=True
        )
        for name in sorted(set().union(*by_rank)):
            paths = _differences([each.get(name, {}) for each in by_rank], "session.restore").keys()
            # Rank 0's statistics serve all ranks, unless each has a model of its own.
            if paths - set.intersection(*exemptions):
                found |= paths
        if drifted := min(found.intersection(*trained), default=""):
            raise InputError(
                f"The parameter {drifted}, of session.restore({drifted.partition('[')[0]}=...), differs between "
                f"the ranks at step {step}, so each rank is training a model of its own. Train the module "
                "that session.distribute returns, or shard it. If it is meant to differ, pass it to "
                "session.per_rank before session.restore."
            )
        return found

    def check_weights(self, weights: Mapping[str, torch.Tensor], state: Mapping[str, Stateful]) -> None:
        """Raises if rank 0's copy of a weight would stand for others that differ. They may leave plain ones out."""
        modules = [module for wrapper in self._wrappers for module in (wrapper, wrapper.module)]
        skipped = {path for module in modules for path in self._broadcast_buffers(module, "weights")}
        skipped.update(_statistics(weights, "weights"))
        by_rank = self._ranks.gather(_summaries(weights, "weights"))
        plain = {path: summary for path, summary in by_rank[0].items() if not summary.is_dtensor}
        for path, rank in _differences([plain | each for each in by_rank], "session.export").items():
            if path not in skipped:
                raise InputError(
                    f"The weights given to session.export differ between ranks 0 and {rank}, in {path}, and only "
                    "rank 0's would be written. Keep them equal with session.distribute, or make them DTensors, or "
                    "gather them on rank 0 and leave them out on the other ranks."
                )
        if alone := {
            plain[path]: path for path in plain.keys() - by_rank[1].keys() if not plain[path].is_blank
        }:
            self._refuse_own_copy(alone, state)

    def _refuse_own_copy(self, exported: dict[_Summary, str], state: Mapping[str, Stateful]) -> None:
        """Raises if a weight that only rank 0 exports is just its own copy of a parameter that differs by rank."""
        paths = self._parameters(state)
        own: dict[str, _Summary] = {}
        for name, item in state.items():
            if isinstance(item, nn.Module):
                own |= _summaries(item.state_dict(), name)
        first, *others = self._ranks.gather({path: own[path] for path in sorted(paths & own.keys())})
        for path, summary in first.items():
            if summary in exported and any(each.get(path) != summary for each in others):
                raise InputError(
                    f"session.export was given only rank 0's copy of {path}, which differs between the ranks. "
                    "Train the module that session.distribute returns, or shard it. If rank 0's copy is the "
                    "model, pass the module to session.per_rank."
                )

    def _parameters(self, state: Mapping[str, Stateful]) -> set[str]:
        """Returns the paths of the plain parameters that are trained, and are not meant to differ."""
        exempt = {id(weight) for module in self._per_rank for weight in module.parameters()}
        return {
            f"{name}[{key!r}]"
            for name, item in state.items()
            if isinstance(item, nn.Module)
            for key, weight in item.named_parameters()
            if weight.requires_grad and not is_dtensor(weight) and id(weight) not in exempt
        }

    def _broadcast_buffers(self, item: object, path: str) -> set[str]:
        if not isinstance(item, nn.Module):
            return set()
        broadcast = {
            id(buffer)
            for wrapper in self._wrappers
            for name, buffer in wrapper.module.named_buffers()
            if name not in wrapper.parameters_to_ignore
        }
        return {
            f"{path}[{name!r}]"
            for name, buffer in item.named_buffers(remove_duplicate=False)
            if id(buffer) in broadcast
        }


def _differences(by_rank: list[dict[str, _Summary]], call: str) -> dict[str, int]:
    """Returns each path at which a rank differs from rank 0, with the first such rank."""
    found: dict[str, int] = {}
    for rank, summaries in enumerate(by_rank):
        for path, summary in (by_rank[0] | summaries).items():
            if summaries.get(path) == by_rank[0].get(path):
                continue
            if summary.is_dtensor or by_rank[0].get(path, summary).is_dtensor:
                raise InputError(
                    f"Ranks 0 and {rank} disagree about the DTensor {path}, given to {call}. Every rank must pass "
                    "it, with one shape, and with equal values if it is replicated."
                )
            found.setdefault(path, rank)
    return found


def _summaries(values: Any, name: str) -> dict[str, _Summary]:
    return {path: _summary(value) for path, value in leaves(values, name)}


def _summary(value: Any) -> _Summary:
    if not isinstance(value, torch.Tensor):
        is_storable = value is None or isinstance(value, str | int | float)  # a checkpoint refuses the others
        return _Summary(zlib.crc32(repr(value).encode()) if is_storable else 0, is_blank=True)
    tensor: Any = value.detach()
    checksum = zlib.crc32(f"{tensor.dtype} {tensor.shape}".encode())
    if is_dtensor(tensor):
        is_copy = tensor.device_mesh.size() == dist.get_world_size() and all(
            placement.is_replicate() for placement in tensor.placements
        )
        return _Summary(_summary(tensor.to_local()).checksum if is_copy else checksum, is_dtensor=True)
    data = tensor.cpu().to_dense().contiguous().reshape(-1)
    if not data.numel():
        return _Summary(checksum, is_blank=True)
    content = data.view(torch.uint8).numpy()
    return _Summary(zlib.crc32(content.data, checksum), is_blank=not content.any())


def _statistics(value: Any, path: str) -> Iterator[str]:
    """Yields the paths of BatchNorm's statistics."""
    if isinstance(value, Mapping | list | tuple):
        for key, item in value.items() if isinstance(value, Mapping) else enumerate(value):
            if isinstance(value, Mapping) and _is_batch_norm_statistic(key, value):
                yield f"{path}[{key!r}]"
            yield from _statistics(item, f"{path}[{key!r}]")


def _is_batch_norm_statistic(key: object, state: Mapping[Any, Any]) -> bool:
    """Such statistics may differ between ranks: all estimate the same values, so rank 0's serve them all."""
    layer, dot, name = str(key).rpartition(".")
    return name in ("running_mean", "running_var") and f"{layer}{dot}num_batches_tracked" in state


def wrap_in_ddp(module: nn.Module, options: dict[str, Any], wire_type: torch.dtype | None) -> nn.Module:
    """Wraps a module in DDP. With `wire_type`, the ranks exchange gradients in that half-precision type.

    DDP's default bucket sizes are kept: its last bucket is small, so most of the exchange overlaps the backward
    pass.
    """
    options = {"gradient_as_bucket_view": True} | options
    with warnings.catch_warnings():
        # The name that newer releases prefer does not exist in torch 2.4.
        warnings.filterwarnings("ignore", "`broadcast_buffers` is deprecated")
        wrapped = nn.parallel.DistributedDataParallel(module, **options)
    if wire_type:
        wrapped.register_comm_hook(wire_type, _average_in_half_precision)
    return wrapped


def _average_in_half_precision(
    wire_type: torch.dtype, bucket: dist.GradBucket
) -> torch.futures.Future[torch.Tensor]:
    """Averages a bucket over the ranks. All of them see an fp16 overflow, so all skip that step together."""
    gradients = bucket.buffer()
    sent = (gradients / dist.get_world_size()).to(wire_type)
    arrival = dist.all_reduce(sent, async_op=True).get_future()
    return arrival.then(lambda _: gradients.copy_(sent))
