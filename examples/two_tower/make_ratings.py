"""Writes made-up ratings in the layout of MovieLens: python make_ratings.py ratings.csv"""

import sys

import numpy as np

from trainer import storage

USERS, ITEMS, TASTES = 600, 300, 4
START, DAY = 1_700_000_000, 86_400


def main(location: str) -> None:
    chance = np.random.default_rng(0)
    # Each user likes items near their taste, and everybody likes the popular ones a little more.
    liking = chance.normal(size=(USERS, TASTES)) @ chance.normal(size=(TASTES, ITEMS))
    liking += chance.normal(size=ITEMS)
    lines = ["userId,movieId,rating,timestamp"]
    for user in range(USERS):
        favourites = np.argsort(-liking[user] - chance.gumbel(size=ITEMS))[: chance.integers(10, 40)]
        joined = START + chance.integers(300 * DAY)
        lines += [f"{user},{item},5,{joined + chance.integers(100 * DAY)}" for item in favourites]
    storage.write_bytes(location, "\n".join([*lines, ""]).encode())


if __name__ == "__main__":
    main(storage.absolute(sys.argv[1]))
