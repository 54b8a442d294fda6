"""Two towers, each a table with a row for every item. The rows are divided among the ranks."""

import torch
import torch.nn.functional as F
from torch import nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Partial, Shard, empty

WIDTH = 64
HISTORY = 20  # a user is described by this many of their latest items


class ShardedTable(nn.Module):
    """An embedding table of which each rank makes, holds and updates only its own rows.

    `fully_shard` would not do here, since it gathers the whole table for each forward pass.
    """

    weight: DTensor

    def __init__(self, rows: int, mesh: DeviceMesh, generator: torch.Generator) -> None:
        super().__init__()
        table = empty(rows, WIDTH, device_mesh=mesh, placements=[Shard(0)])
        nn.init.normal_(table.to_local(), std=0.01, generator=generator)
        self.register_parameter("weight", nn.Parameter(table))
        self.first_row = -(-rows // mesh.size()) * mesh.get_local_rank()

    def forward(self, bags: torch.Tensor) -> torch.Tensor:
        """The mean of each bag's rows, where -1 is padding. Every rank passes the same bags."""
        own, rows = self.weight.to_local(), bags - self.first_row
        is_own = (rows >= 0) & (rows < len(own))
        sizes = is_own.sum(dim=1)
        part = F.embedding_bag(rows[is_own], own, sizes.cumsum(0) - sizes, mode="sum")
        total = DTensor.from_local(part, self.weight.device_mesh, [Partial()]).full_tensor()
        return total / (bags >= 0).sum(dim=1, keepdim=True).clamp(min=1)


class TwoTower(nn.Module):
    """The user tower reads a history and not an id, so it also serves users who came after the training."""

    def __init__(self, items: int, mesh: DeviceMesh, seed: int) -> None:
        super().__init__()
        generator = torch.Generator(mesh.device_type).manual_seed(seed * mesh.size() + mesh.get_local_rank())
        self.user_tower = ShardedTable(items, mesh, generator)
        self.item_tower = ShardedTable(items, mesh, generator)

    def forward(self, histories: torch.Tensor, chosen: torch.Tensor) -> torch.Tensor:
        """The loss of telling each user's item from the batch's other items.

        Those come as often as they are popular, so a score says how much more than others this user wants an item.
        """
        scores = self.user_tower(histories) @ self.item_tower(chosen[:, None]).T
        return F.cross_entropy(scores, torch.arange(len(chosen), device=chosen.device))
