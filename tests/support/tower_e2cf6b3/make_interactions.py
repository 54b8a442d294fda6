"""Writes generated user-item interactions as TFRecords: python make_interactions.py FOLDER"""

import sys

import numpy as np

from trainer import storage
from trainer.data import records

USERS, ITEMS, TASTES = 500, 300, 4
COUNTS = {"train": 20_000, "test": 2_000}
SHARDS = 4


def main(folder: str) -> None:
    chance = np.random.default_rng(0)
    # Each user likes items near their taste, and everybody likes the popular ones a little more.
    liking = chance.normal(size=(USERS, TASTES)) @ chance.normal(size=(TASTES, ITEMS)) + chance.normal(
        size=ITEMS
    )
    for split, count in COUNTS.items():
        users = chance.integers(USERS, size=count)
        items = (liking[users] + chance.gumbel(size=(count, ITEMS))).argmax(axis=1)
        rows = [
            records.frame(records.encode_example({"user": int(user), "item": int(item)}))
            for user, item in zip(users, items, strict=True)
        ]
        for shard in range(SHARDS):
            storage.write_bytes(
                storage.join(folder, split, f"{shard}.tfrecord"), b"".join(rows[shard::SHARDS])
            )


if __name__ == "__main__":
    main(storage.absolute(sys.argv[1]))
