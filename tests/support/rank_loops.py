"""Custom loops with state that is equal on every rank, and with state that is not."""

import os
import signal
import time
from pathlib import Path

import torch
from torch import nn


def _table(value):
    table = nn.Module()
    table.register_buffer("rows", torch.full((1,), float(value)))
    return table


def _die_once(session):
    if session.rank == session.world_size - 1 and not Path("died").exists():
        time.sleep(0.5)  # for the checkpoint in flight
        Path("died").touch()
        os.kill(os.getpid(), signal.SIGKILL)


class _Counter:
    def __init__(self, count):
        self.count = count

    def state_dict(self):
        return {"count": self.count, "seen": torch.arange(self.count)}

    def load_state_dict(self, state):
        assert len(state["seen"]) == state["count"]
        self.count = state["count"]


def own_state(session):
    """One table differs from the start, a parameter from the first step, and the counter only later."""
    table, counter = _table(100 * (session.rank + 1)), _Counter(0)
    head = session.per_rank(nn.Linear(1, 1, bias=False))
    nn.init.zeros_(head.weight)
    session.restore(table=table, counter=counter, head=head)
    for step in session.steps(6):
        table.rows += 1
        counter.count += 1 + (session.rank if step >= 2 else 0)
        head.weight.data += session.rank
        if step == 4:
            _die_once(session)
    ends = [session.gather(number) for number in (table.rows.item(), counter.count, head.weight.item())]
    session.export({"ends": torch.tensor(ends)})


def forgets_to_distribute(session, seed=0, steps=3):
    torch.manual_seed(seed)
    network = nn.Linear(3, 1)
    optimizer = torch.optim.SGD(network.parameters(), lr=0.1)
    session.restore(network=network, optimizer=optimizer)
    for _ in session.steps(steps):
        network(torch.randn(8, 3)).square().mean().backward()
        optimizer.step()
    session.export(network.state_dict() if session.rank == 0 else {})


def begins_apart_and_forgets_to_distribute(session):
    forgets_to_distribute(session, seed=session.rank)


def begins_apart_and_takes_no_step(session):
    forgets_to_distribute(session, seed=session.rank, steps=0)


def exports_a_shard(session):
    session.export(_table(session.rank).state_dict())


class _Network(nn.Sequential):
    """Besides BatchNorm's, it has a buffer of its own that follows each rank's inputs."""

    def __init__(self):
        super().__init__(nn.Linear(3, 4), nn.BatchNorm1d(4), nn.Linear(4, 1))
        self.register_buffer("last_mean", torch.zeros(()))

    def forward(self, inputs):
        self.last_mean.copy_(inputs.mean())
        return super().forward(inputs)


def replicated(session):
    network = _Network()
    average = torch.optim.swa_utils.AveragedModel(network[1], use_buffers=True)
    optimizer = torch.optim.Adam(network.parameters())
    wrapped = session.distribute(network, lambda wrapped: wrapped(torch.ones(2, 3)).sum())
    session.restore(network=network, optimizer=optimizer, average=average)
    for step in session.steps(6):
        optimizer.zero_grad()
        wrapped(torch.randn(8, 3)).square().mean().backward()
        optimizer.step()
        average.update_parameters(network[1])
        if step == 4:
            _die_once(session)
    session.export(network.state_dict())
