"""groups.npz in a dataset version: which of its images belong together, and so do not count as fresh evidence."""

from typing import NamedTuple

import numpy as np

from trainer import storage
from trainer.data.dataset import SPLITS, Dataset
from trainer.storage.arrays import pack, unpack
from trainer.storage.documents import Document

GROUPS = "groups.npz"
FOLDS = 5


class GroupsHeader(Document):
    FORMAT = "shardline.groups"


class ImageGroups(NamedTuple):
    """Each has a number for every image of train, then validation, then test. Equal numbers belong together."""

    units: np.ndarray  # the user's group, with the copies of its images
    copies: np.ndarray  # saved again, resized, mirrored or cropped
    pictures: np.ndarray  # only saved again or resized

    @classmethod
    def of(cls, dataset: Dataset) -> "ImageGroups | None":
        """None for a version that was prepared without them."""
        location = storage.join(dataset.location, GROUPS)
        try:
            return cls(**unpack(GroupsHeader, storage.read_bytes(location), location)[1])
        except FileNotFoundError:
            return None

    def save(self, dataset: Dataset) -> None:
        storage.write_bytes(storage.join(dataset.location, GROUPS), pack(GroupsHeader(), **self._asdict()))


def groups_or_singles(dataset: Dataset) -> ImageGroups:
    each = np.arange(sum(map(dataset.count, SPLITS)))
    return ImageGroups.of(dataset) or ImageGroups(each, each, each)


def rows_of(dataset: Dataset, split: str) -> slice:
    """Where a split lies among all of the dataset's images."""
    start = sum(map(dataset.count, SPLITS[: SPLITS.index(split)]))
    return slice(start, start + dataset.count(split))


def with_copy_in_train(dataset: Dataset, near: np.ndarray | None = None) -> np.ndarray:
    """For each of the dataset's images; never true of one in train. `near` holds further pairs of copies."""
    copies, trained = groups_or_singles(dataset).copies, dataset.count("train")
    leaked = np.isin(copies, copies[:trained])
    for own, other in () if near is None else (near.T, near.T[::-1]):
        leaked |= np.isin(copies, copies[own[other < trained]])
    leaked[:trained] = False
    return leaked


def counted_rows(dataset: Dataset, split: str, near: np.ndarray | None = None) -> np.ndarray:
    """The rows of a held-out split that have no copy in train."""
    return Sample.of(dataset, split, with_copy_in_train(dataset, near)).rows


class Sample(NamedTuple):
    """The images of a held-out split that count in a figure."""

    split: str
    rows: np.ndarray  # of that split
    repeats: (
        np.ndarray
    )  # for each of those: whether it is an earlier one saved again, and so no further evidence

    @classmethod
    def of(cls, dataset: Dataset, split: str, leaked: np.ndarray) -> "Sample":
        """`leaked` is from `with_copy_in_train`."""
        rows = np.flatnonzero(~leaked[rows_of(dataset, split)])
        pictures, repeats = (
            groups_or_singles(dataset).pictures[rows_of(dataset, split)],
            np.zeros(len(rows), bool),
        )
        repeats[pairs_in(pictures[rows])[:, 1]] = True
        return cls(split, rows, repeats)


def units_of(dataset: Dataset, near: np.ndarray | None = None) -> np.ndarray:
    """For each of the dataset's images, the first of those that no fold or split may part it from."""
    units = groups_or_singles(dataset).units
    return units if near is None else components(len(units), np.concatenate([pairs_in(units), near]))


def folds_of(labels: np.ndarray, units: np.ndarray) -> np.ndarray:
    """Each image's fold for cross-validation. Each class is dealt out evenly, and each unit stays whole."""
    firsts, unit_of = np.unique(units, return_index=True, return_inverse=True)[1:]
    folds = np.empty(len(firsts), int)
    folds[np.argsort(labels[firsts], kind="stable")] = np.arange(len(firsts)) % FOLDS
    return folds[unit_of]


def pairs_in(groups: np.ndarray) -> np.ndarray:
    """Each row with the first one of its group, unless it is that one."""
    _, firsts, group_of = np.unique(groups, return_index=True, return_inverse=True)
    pairs = np.column_stack([firsts[group_of], np.arange(len(groups))])
    return pairs[pairs[:, 0] != pairs[:, 1]]


def components(count: int, pairs: np.ndarray) -> np.ndarray:
    """For each of `count` rows, the first row that a chain of pairs links it to."""
    first = np.arange(count)
    while len(pairs := np.sort(first[pairs[first[pairs[:, 0]] != first[pairs[:, 1]]]], axis=1)):
        np.minimum.at(first, pairs[:, 1], pairs[:, 0])
        while (first != (above := first[first])).any():
            first = above
    return first
