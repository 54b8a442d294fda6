"""The loop that memory.py measures: tables sharded by row, a head under FSDP2, and AdamW."""

import contextlib
import json
import os
import re
import shutil
import time
import zlib
from collections.abc import Iterator
from pathlib import Path

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor, Shard, empty

from trainer.session import Session
from trainer.session.checkpoints import newest_checkpoint
from trainer.session.state import leaves

TABLES, WIDTH, BATCH = 16, 64, 512


class Tables(nn.Module):
    def __init__(self, session: Session, rows: int) -> None:
        super().__init__()
        self.first = session.rank * rows // session.world_size
        shards = (empty(rows, WIDTH, device_mesh=session.mesh, placements=[Shard(0)]) for _ in range(TABLES))
        self.tables = nn.ParameterList(shards)
        generator = torch.Generator().manual_seed(session.rank)
        for table in self.tables:
            table.detach().to_local().uniform_(-0.1, 0.1, generator=generator)

    def forward(self, ids: torch.Tensor) -> torch.Tensor:
        """Every rank is given the same ids, and looks up those that it holds."""
        own = torch.zeros(len(ids), WIDTH)
        for table, column in zip(self.tables, (ids - self.first).T, strict=True):
            shard = table.to_local()
            is_here = (column >= 0) & (column < len(shard))
            own = own + nn.functional.embedding(column * is_here, shard) * is_here[:, None]
        total = own.detach().clone()
        dist.all_reduce(total)
        return total + (own - own.detach())


def train(session: Session) -> None:
    plan, report = json.loads(os.environ["PLAN"]), {"seconds": {}, "peak_bytes": {}, "steps": [], "gaps": []}

    @contextlib.contextmanager
    def phase(name: str) -> Iterator[None]:
        session.barrier()
        Path("/proc/self/clear_refs").write_text("5")  # resets the peak
        begun = time.monotonic()
        yield
        report["seconds"][name] = time.monotonic() - begun
        report["peak_bytes"][name] = 1024 * int(
            re.findall(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[0]
        )

    with phase("building"):
        tables = Tables(session, plan["rows"])
        head = fully_shard(
            nn.Sequential(nn.Linear(WIDTH, 64), nn.ReLU(), nn.Linear(64, 1)), mesh=session.mesh
        )
        model = nn.ModuleDict({"tables": tables, "head": head})
        optimizer = torch.optim.AdamW(model.parameters(), fused=True)
    with phase("resuming"):
        report["start"] = session.restore(model=model, optimizer=optimizer)

    def state() -> dict:
        return {"model": model.state_dict(), "optimizer": optimizer.state_dict()}

    def shards() -> list[torch.Tensor]:
        return [value.to_local() for _, value in leaves(state(), "") if isinstance(value, DTensor)]

    with phase("training and saving"):
        ended = time.time()
        for step in session.steps(plan["steps"]):
            begun = time.time()
            report["gaps"].append(begun - ended)
            if step and step % session.settings.checkpoint_every_steps == 0:
                save_began = ended
            ids = torch.randint(plan["rows"], (BATCH, TABLES), generator=torch.Generator().manual_seed(step))
            (head(tables(ids))[:, 0] - ids[:, 0] % 2).square().mean().backward()
            optimizer.step()
            optimizer.zero_grad()
            report["steps"].append(time.time() - begun)
            if step + 1 == plan["compared_at"]:
                report["checksums"] = [zlib.crc32(shard.numpy().data) for shard in shards() if shard.numel()]
            session.barrier()
            ended = time.time()
        while f"{plan['saved_at']:09d}" not in (newest := newest_checkpoint(session.job.checkpoints) or ""):
            time.sleep(0.5)
        report["seconds"]["until stored"] = os.path.getmtime(newest) - save_began
    report["state_bytes"] = sum(shard.nbytes for shard in shards())
    with phase("plain save"):
        dcp.save(state(), checkpoint_id="plain")
    if session.rank == 0:
        shutil.rmtree("plain")
    with phase("exporting"):
        session.export(model.state_dict())
    Path(f"report-{session.rank}.json").write_text(json.dumps(report))
