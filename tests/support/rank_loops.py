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


def sharded(session):
    table = _table(100 * (session.rank + 1))
    session.restore(table=table)
    for step in session.steps(6):
        table.rows += 1
        if step == 4:
            _die_once(session)
    session.export(table.state_dict())


def diverges_later(session):
    table = _table(0)
    session.restore(table=table)
    for step in session.steps(100):
        table.rows += 1 + (session.rank if step >= 10 else 0)
        time.sleep(0.02)
    session.export(table.state_dict())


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
