"""The loop: from a user's latest items, it learns to tell which ones they rate next."""

import json

import numpy as np
import torch

from trainer.data.order import SampleOrder
from trainer.session import Session

from .model import HISTORY, TwoTower
from .ratings import by_user, read_ratings, recent_popularity, split

BATCH_SIZE, LEARNING_RATE = 512, 0.01
AHEAD = 50  # the item to find is one of this many that the user rated next
TASTE = 0.25  # the weight of the towers' score against popularity; below 1, since they overfit


def train(session: Session) -> None:
    settings = session.settings
    ratings = read_ratings(session.job.data, session.heartbeat)
    past, _ = split(ratings)
    popularity = recent_popularity(past)
    items = list(popularity)
    examples = Examples(list(by_user(past).values()), items)

    batch_size = BATCH_SIZE if settings.batch_size == "auto" else settings.batch_size
    rate = LEARNING_RATE if settings.learning_rate == "auto" else settings.learning_rate
    order = SampleOrder(len(past), batch_size, settings.seed, drop_last=False)
    total = settings.epochs * order.steps_per_epoch

    model = TwoTower(len(items), session.mesh, settings.seed)
    optimizer = torch.optim.AdamW(model.parameters(), lr=rate, weight_decay=settings.weight_decay)
    batches = order.steps(session.restore(model=model, optimizer=optimizer), total)
    for step in session.steps(total):
        # The ranks divide the tables and not the batch, so all must draw the same.
        batch = examples.draw(next(batches).indices, np.random.default_rng([settings.seed, step]))
        loss = model(*(torch.as_tensor(array, device=session.device) for array in batch))
        optimizer.param_groups[0]["lr"] = rate * (1 - step / total)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        if step % order.steps_per_epoch == 0:
            session.say(f"Step {step + 1}/{total}: loss {loss.item():.3f}")

    files = {
        "model.json": {
            "popularity": popularity,
            "history": HISTORY,
            "taste": TASTE,
            "learned_until": past[-1].time,
        },
        "rated.json": by_user(ratings),  # for the predictor alone, since it includes the test period
    }
    session.export(model.state_dict(), {name: json.dumps(value).encode() for name, value in files.items()})


class Examples:
    """All histories end to end, as rows of the tables. An example is a place in them."""

    def __init__(self, histories: list[list[str]], items: list[str]) -> None:
        row_of = {item: row for row, item in enumerate(items)}
        lengths = np.array([len(history) for history in histories])
        self.rows = np.array([row_of[item] for history in histories for item in history])
        self.ends = np.repeat(lengths.cumsum(), lengths)
        self.starts = self.ends - np.repeat(lengths, lengths)

    def draw(self, places: np.ndarray, chance: np.random.Generator) -> tuple[np.ndarray, ...]:
        """For each place, the items before it and one from there on."""
        before = places[:, None] - np.arange(1, HISTORY + 1)
        histories = np.where(before >= self.starts[places, None], self.rows[before.clip(0)], -1)
        chosen = self.rows[chance.integers(places, np.minimum(places + AHEAD, self.ends[places]))]
        return histories, chosen
