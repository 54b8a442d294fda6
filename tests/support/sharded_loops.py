"""A small loop with every kind of sharded state. PLAN in the environment, as JSON, says what befalls it."""

import hashlib
import json
import os
import signal
from pathlib import Path

import torch
from torch import nn

try:
    from torch.distributed.fsdp import fully_shard
    from torch.distributed.tensor import Replicate, Shard, distribute_tensor
except ImportError:  # torch 2.4
    from torch.distributed._composable.fsdp import fully_shard
    from torch.distributed._tensor import Replicate, Shard, distribute_tensor

from trainer.session.state import is_dtensor, leaves


class Extra:
    """State that is no module: sharded by column, replicated, and made only at the first step."""

    def __init__(self, mesh):
        self.values = {
            "columns": distribute_tensor(torch.randn(3, 7).bfloat16(), mesh, [Shard(1)]),
            "copies": distribute_tensor(torch.randn(2), mesh, [Replicate()]),
            "best": float("inf"),
        }

    def step(self):
        self.values["columns"] *= 1.5 if self.values.get("is_odd") else 0.75
        self.values["copies"] += 1
        self.values["late"] = self.values.get("late", 0) * 0.5 + self.values["columns"]
        self.values["is_odd"] = not self.values.get("is_odd")

    def state_dict(self):
        return self.values

    def load_state_dict(self, values):
        self.values = values


def digest(state):
    """A checksum of all the state, whichever way it is sharded."""
    checksum = hashlib.sha256()
    for name, item in state.items():
        for path, value in leaves(item.state_dict(), name):
            whole = value.full_tensor() if is_dtensor(value) else value
            content = (whole.dtype, whole.tolist()) if isinstance(whole, torch.Tensor) else whole
            checksum.update(repr((path, content)).encode())
    return checksum.hexdigest()


def train(session):
    plan = json.loads(os.environ.get("PLAN", "{}"))
    rows = plan.get("rows", 13)  # uneven on any number of ranks, and the last layer leaves some with nothing
    model = nn.Sequential(nn.Embedding(rows, 6), nn.Linear(6, 5), nn.Dropout(0.1), nn.Tanh(), nn.Linear(5, 1))
    model.register_buffer("scale", torch.tensor(2.0))
    model.to(session.device)
    if not plan.get("is_plain"):
        for module in (model[0], model):
            fully_shard(module, mesh=session.mesh)
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.01, foreach=False)
    schedule = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.999)
    state = {"model": model, "optimizer": optimizer, "schedule": schedule}
    if not plan.get("is_bare"):
        state["extra"] = Extra(session.mesh)

    def note(event):
        checksum = digest(state) if "notes" in plan else ""
        if session.rank == 0 and checksum:
            with open(plan["notes"], "a") as notes:
                print(event, checksum, file=notes)

    os.write(1, f"Restoring in process {os.getpid()}\n".encode())
    note(f"began-{session.restore(**state)}")
    for step in session.steps(plan.get("steps", 6)):
        if step >= plan.get("idle_steps", 0):
            ids = torch.randint(rows, (8,), device=session.device)
            optimizer.zero_grad()
            (model(ids)[:, 0] * model.scale - ids % 3).square().mean().backward()
            optimizer.step()
            schedule.step()
        if "extra" in state:
            state["extra"].step()
        if step == plan.get("nan_at") and session.rank == session.world_size - 1:
            model[0].weight.detach().to_local().fill_(float("nan"))
        note(f"after-{step + 1}")
        for name in ("SIGKILL", "SIGTERM"):
            if step == plan.get(name) and session.rank == session.world_size - 1 and not Path(name).exists():
                Path(name).touch()
                os.kill(os.getpid(), getattr(signal, name))
    os.write(1, b"Exporting\n")
    session.export(model.state_dict(), {"notes.txt": b"trained"})
