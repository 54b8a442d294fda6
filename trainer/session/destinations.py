"""Chooses the tensor that each saved one is loaded into, which decides how it is sharded from then on."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import nn

from trainer.session.state import Misfit, Stateful, is_dtensor, leaves

try:
    from torch.distributed.tensor import Replicate, Shard, distribute_tensor, empty
except ImportError:  # torch 2.4
    from torch.distributed._tensor import Replicate, Shard, distribute_tensor, empty

Layout = list[int | None]  # for each dimension of a mesh, the tensor's dimension that it shards, if any


def layout_of(tensor: Any) -> Layout:
    return [getattr(placement, "dim", None) for placement in tensor.placements]


class Destinations:
    """Tensors that exist are loaded in place, so that resuming needs no more memory than training."""

    def __init__(self, state: Mapping[str, Stateful], mesh: Callable[[], Any]) -> None:
        self._mesh = mesh
        self._existing: dict[str, torch.Tensor] = {}
        self._weights: dict[str, Any] = {}  # by the path of an optimizer's state for each
        for name, item in state.items():
            for path, value in leaves(item.state_dict(), name):
                # Another object's plain tensors may be anything, even two views of one.
                is_own = isinstance(item, nn.Module | torch.optim.Optimizer) and type(value) is torch.Tensor
                if is_own or is_dtensor(value):
                    self._existing[path] = value.detach()
            if isinstance(item, torch.optim.Optimizer):
                weights = (weight for group in item.param_groups for weight in group["params"])
                self._weights |= {f"{name}['state'][{at}]": weight for at, weight in enumerate(weights)}

    def of(self, path: str, shape: Sequence[int], dtype: torch.dtype, layout: Layout | None) -> torch.Tensor:
        """`layout` says how the saved tensor was sharded, if it was."""
        shape, existing = torch.Size(shape), self._existing.get(path)
        if existing is not None and (layout is not None or is_dtensor(existing)):
            if existing.shape != shape:
                raise Misfit(
                    f"{path} was saved with the shape {list(shape)}, and now has {list(existing.shape)}"
                )
            return existing
        if existing is not None and (existing.shape, existing.dtype) == (shape, dtype):
            return existing
        # An optimizer makes its state at its first step, so that follows the weight which it belongs to.
        weight = self._weights.get(path.rpartition("[")[0])
        if weight is not None and shape and weight.shape == shape:
            return torch.empty_like(weight, dtype=dtype)
        if layout is None or (weight is not None and not is_dtensor(weight)):
            return torch.empty(shape, dtype=dtype)
        mesh = self._mesh() if weight is None else weight.device_mesh
        if mesh.ndim != len(layout):
            raise Misfit(
                f"{path} was sharded over a mesh of its own, and does not exist before session.restore"
            )
        placements = [Replicate() if dim is None else Shard(dim) for dim in layout]
        return empty(shape, dtype=dtype, device_mesh=mesh, placements=placements)

    def spread(self, path: str, whole: torch.Tensor) -> torch.Tensor:
        """Shards a tensor that was saved whole, if its destination is sharded."""
        like: Any = self.of(path, whole.shape, whole.dtype, None)
        return distribute_tensor(whole, like.device_mesh, like.placements) if is_dtensor(like) else whole
