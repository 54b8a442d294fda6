"""The scorer: how well a model foresees each user's latest ratings, beside the most popular items."""

from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from itertools import islice

import numpy as np

from trainer.errors import InputError
from trainer.own_model import OwnModel, Scored

from .ratings import Rating, by_user, read_ratings, split
from .recommending import TOP, Recommender

Recommend = Callable[[list[str]], list[str]]


def score(model: OwnModel, data: str) -> Scored:
    """The questions come from the table alone, so the champion gets the same ones, whatever it was trained on."""
    past, test = split(read_ratings(data))
    recommender = Recommender(model)
    if recommender.learned_until >= test[0].time:
        raise InputError(
            f"The model has learned from the test period of {data}, so no fair score exists. The table has lost "
            "new ratings or gained old ones. Run again when it has more new ones, or use another model_name."
        )
    return Scored(
        values=measure(recommender.recommend, past, test),
        baseline=measure(most_popular(Counter(rating.item for rating in past)), past, test),
        baseline_name="the most popular items",
    )


def measure(recommend: Recommend, past: list[Rating], test: list[Rating]) -> dict[str, np.ndarray]:
    """NDCG and recall for each user. An item that the model has never seen counts as a miss."""
    gains = 1 / np.log2(np.arange(TOP) + 2)
    ndcg, recall = [], []
    for known, hidden in questions(past, test):
        hits = [place for place, item in enumerate(recommend(known)) if item in hidden]
        ndcg.append(gains[hits].sum() / gains[: len(hidden)].sum())
        recall.append(len(hits) / len(hidden))
    return {f"ndcg_at_{TOP}": np.array(ndcg), f"recall_at_{TOP}": np.array(recall)}


def questions(past: list[Rating], test: list[Rating]) -> Iterator[tuple[list[str], set[str]]]:
    """Hides the later half of each user's ratings in the test period, and shows all that they rated before."""
    earlier = by_user(past)
    for user, items in by_user(test).items():
        half = len(items) // 2
        yield earlier.get(user, []) + items[:half], set(items[half:])


def most_popular(counts: Mapping[str, float]) -> Recommend:
    ranked = sorted(counts, key=counts.__getitem__, reverse=True)

    def recommend(rated: list[str]) -> list[str]:
        seen = set(rated)
        return list(islice((item for item in ranked if item not in seen), TOP))

    return recommend
