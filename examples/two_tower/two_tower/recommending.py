"""Recommends from a stored model. The predictor and the scorer share this, so the gate judges what is served."""

import json
from collections.abc import Callable
from typing import Any

import torch

from trainer.own_model import OwnModel

TOP = 10


class Recommender:
    def __init__(self, model: OwnModel) -> None:
        stored = json.loads(model.files["model.json"])
        self.items: list[str] = list(stored["popularity"])  # in the order of the rows, the most popular first
        self.history: int = stored["history"]
        self.taste: float = stored["taste"]
        self.learned_until: float = stored["learned_until"]
        self._row_of = {item: row for row, item in enumerate(self.items)}
        self._popularity = torch.tensor(list(stored["popularity"].values())).log()
        self._user_tower = model.weights["user_tower.weight"]
        self._item_tower = model.weights["item_tower.weight"]

    def recommend(self, rated: list[str], count: int = TOP) -> list[str]:
        """The best items that are not among `rated`. With no known item to go by, the most popular ones."""
        rows = [self._row_of[item] for item in rated if item in self._row_of]
        if not rows:
            return self.items[:count]
        user = self._user_tower[rows[-self.history :]].mean(dim=0)
        scores = self._popularity + self.taste * (self._item_tower @ user)
        if not scores.isfinite().all():
            raise FloatingPointError("The model's scores are not numbers. Train with a lower learning_rate.")
        scores[rows] = -torch.inf
        best = scores.topk(min(count, len(self.items) - len(set(rows)))).indices
        return [self.items[row] for row in best.tolist()]


def predictor(model: OwnModel) -> Callable[[list[Any]], list[Any]]:
    recommender, rated_by = Recommender(model), json.loads(model.files["rated.json"])

    def answer(instance: Any) -> dict[str, list[str]]:
        if not isinstance(instance, dict) or not instance or instance.keys() - {"user", "rated", "count"}:
            raise ValueError('An instance looks like {"user": "42"}, and may also have "rated" and "count".')
        user, newly, count = instance.get("user", ""), instance.get("rated", []), instance.get("count", TOP)
        if not isinstance(newly, list) or any(type(name) not in (str, int) for name in (user, *newly)):
            raise ValueError('"user" must be an id and "rated" a list of ids, as text or whole numbers.')
        if type(count) is not int or not 1 <= count <= 1000:
            raise ValueError('"count" must be a whole number from 1 to 1000.')
        return {"items": recommender.recommend([*rated_by.get(str(user), []), *map(str, newly)], count)}

    return lambda instances: [answer(instance) for instance in instances]
