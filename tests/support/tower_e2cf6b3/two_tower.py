"""Your own loop: a two-tower recommender on Shardline's launcher, sample order, records and checkpoints.

cd examples/two_tower
python make_interactions.py interactions
shardline run interactions --out runs --set entry_point=two_tower:train --set replicas=2 --set epochs=3
"""

import json

import numpy as np
import torch
import torch.nn.functional as F
from torch import nn

from trainer.data.order import SampleOrder, share
from trainer.data.record_set import RecordSet
from trainer.session import Session

USERS, ITEMS, WIDTH = 500, 300, 16
NEGATIVES = 100
TOP = 10


class TwoTower(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.user_tower = nn.Sequential(nn.Embedding(USERS, WIDTH), nn.Dropout(0.1), nn.Linear(WIDTH, WIDTH))
        self.item_tower = nn.Sequential(nn.Embedding(ITEMS, WIDTH), nn.Linear(WIDTH, WIDTH))
        for tower in (self.user_tower, self.item_tower):
            nn.init.normal_(tower[0].weight, std=0.1)

    def forward(self, users: torch.Tensor, items: torch.Tensor) -> torch.Tensor:
        """Scores of each user's row of items: N and N x K in, N x K out."""
        return (self.item_tower(items) * self.user_tower(users)[:, None]).sum(dim=2)


def train(session: Session) -> None:
    settings = session.settings
    # Fixed numbers, not derived from the hardware, so that a resume on other machines sees the same batches.
    batch_size = 256 if settings.batch_size == "auto" else settings.batch_size
    rate = 0.01 if settings.learning_rate == "auto" else settings.learning_rate
    interactions = session.records("train")
    order = SampleOrder(len(interactions), batch_size, settings.seed)
    total = settings.epochs * order.steps_per_epoch

    model = TwoTower().to(session.device)
    optimizer = torch.optim.Adam(model.parameters(), lr=rate)
    blank = torch.zeros(2, dtype=torch.int64, device=session.device)
    distributed = session.distribute(model, rehearse=lambda wrapped: summed_loss(wrapped, blank, blank))
    start = session.restore(model=model, optimizer=optimizer)

    batches = order.steps(start, total, session.rank, session.world_size)
    for step in session.steps(total):
        users, items = read(interactions, next(batches).indices, session.device)
        loss = summed_loss(distributed, users, items) * session.world_size / batch_size
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        if (step + 1) % order.steps_per_epoch == 0:
            session.say(f"Step {step + 1}/{total}: loss {loss.item():.3f}")

    scores = evaluate(session, model.eval(), interactions)
    session.say(
        f"Recall at {TOP}: {scores['recall']:.3f}, against {scores['popularity_recall']:.3f} by popularity"
    )
    session.export(model.state_dict(), {"scores.json": json.dumps(scores).encode()})


def summed_loss(model: nn.Module, users: torch.Tensor, items: torch.Tensor) -> torch.Tensor:
    """The chosen item against random ones. Each step has its own seed, so a resume draws the same."""
    negatives = torch.randint(ITEMS, (len(users), NEGATIVES), device=users.device)
    scores = model(users, torch.cat([items[:, None], negatives], dim=1))
    return F.cross_entropy(scores, torch.zeros_like(users), reduction="sum")


@torch.no_grad()
def evaluate(session: Session, model: TwoTower, interactions: RecordSet) -> dict[str, float]:
    """Each rank takes its share, and the counts are added up."""

    def own_share(records: RecordSet) -> tuple[torch.Tensor, torch.Tensor]:
        return read(records, share(np.arange(len(records)), session.rank, session.world_size), session.device)

    popularity = session.sum(*own_share(interactions)[1].bincount(minlength=ITEMS).tolist())
    popular = torch.tensor(popularity, device=session.device).topk(TOP).indices
    users, items = own_share(session.records("test"))
    catalogue = torch.arange(ITEMS, device=session.device).expand(len(users), -1)
    recommended = model(users, catalogue).topk(TOP).indices
    hits, popular_hits, count = session.sum(
        (recommended == items[:, None]).sum().item(), torch.isin(items, popular).sum().item(), len(items)
    )
    return {"recall": hits / count, "popularity_recall": popular_hits / count}


def read(records: RecordSet, indices: np.ndarray, device: torch.device) -> tuple[torch.Tensor, torch.Tensor]:
    columns = records.columns(indices)
    return torch.tensor(columns["user"][:, 0], device=device), torch.tensor(
        columns["item"][:, 0], device=device
    )
