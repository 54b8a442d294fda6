"""Small messages between all ranks. Every rank must make the same calls, in the same order."""

import datetime
from typing import Any, TypeVar

import torch
import torch.distributed as dist

from trainer.host import gpu_faults

T = TypeVar("T")


class Ranks:
    """All ranks, in a CPU group of their own, so that a message never waits for an accelerator's queue."""

    def __init__(self, timeout: datetime.timedelta | None = None) -> None:
        """Without a timeout, it is this process alone."""
        self._timeout = timeout
        self.rank, self.count = (dist.get_rank(), dist.get_world_size()) if timeout else (0, 1)
        self.group: Any = dist.new_group(backend="gloo", timeout=timeout) if self.count > 1 else None

    def another(self) -> "Ranks":
        """Returns the same ranks in a new group, for another thread."""
        return Ranks(self._timeout)

    def sum(self, *numbers: float) -> list[float]:
        totals = torch.tensor(numbers, dtype=torch.float64)
        if self.group:
            dist.all_reduce(totals, group=self.group)
        return totals.tolist()

    def gather(self, value: T) -> list[T]:
        gathered = [value] * self.count
        if self.group:
            dist.all_gather_object(gathered, value, group=self.group)
        return gathered

    def share_bytes(self, data: bytes | None) -> bytes | None:
        """Returns rank 0's bytes. The other ranks pass None."""
        size = int(self.sum(0 if data is None else len(data) + 1)[0]) - 1
        if not self.group or size <= 0:
            return b"" if size == 0 else data
        buffer = bytearray(data or size)
        dist.broadcast(torch.frombuffer(buffer, dtype=torch.uint8), 0, group=self.group)
        return data or bytes(buffer)


def is_lost_peer(error: BaseException) -> bool:
    """Whether the error only says that another rank has gone. Recording it would hide that rank's own error."""
    if gpu_faults.is_nccl_fault(error):
        return False
    return isinstance(error, dist.DistError) or "gloo/transport" in str(error)
