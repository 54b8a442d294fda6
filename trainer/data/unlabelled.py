"""A dataset together with its unlabelled images, which the prepare step stores as a train split of their own."""

import functools
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from trainer.data.dataset import Dataset
from trainer.settings import digest

LEAST_CACHE_SHARE = 0.25


@dataclass(frozen=True, eq=False, kw_only=True)
class WithUnlabelled(Dataset):
    """Its train split is the labelled training images, in their order, followed by the unlabelled ones.

    An unlabelled row's `label` is 0, and means nothing. The index is not sorted by id, so it cannot be sampled.
    """

    labelled: Dataset
    unlabelled: Dataset

    __eq__, __hash__ = object.__eq__, object.__hash__

    @functools.cached_property
    def cache_bytes(self) -> int:
        """If only the labelled shards fit, they are on the disk already, and streaming gets what they leave."""
        whole = super().cache_bytes
        if self.fits(whole) or not self.labelled.fits(whole):
            return whole
        return max(whole - self.labelled.size, round(LEAST_CACHE_SHARE * whole))

    def shared(self, name: str, make: Callable[[], np.ndarray]) -> np.ndarray:
        return super().shared(f"{name} with {self.unlabelled.manifest.fingerprint}", make)

    def count(self, split: str) -> int:
        return self.labelled.count(split) + self.unlabelled.count(split)

    def shard_locations(self, split: str) -> list[str]:
        return self.labelled.shard_locations(split) + self.unlabelled.shard_locations(split)

    def _read_index(self, split: str) -> np.ndarray:
        index = np.concatenate([self.labelled.index(split), self.unlabelled.index(split)])
        index["shard"][self.labelled.count(split) :] += len(self.labelled.shard_locations(split))
        return index


def with_unlabelled(dataset: Dataset, location: str) -> Dataset:
    """Adds the unlabelled images at `location`, a job's `unlabelled`, to the train split. A blank one adds none."""
    if not location:
        return dataset
    added = Dataset.open(location, dataset.downloads, dataset.disk_cache_gb)
    splits = {
        name: split.model_copy(update={"shards": split.shards + added.manifest.splits[name].shards})
        for name, split in dataset.manifest.splits.items()
    }
    fingerprint = digest(dataset.manifest.fingerprint, added.manifest.fingerprint)
    manifest = dataset.manifest.model_copy(update={"fingerprint": fingerprint, "splits": splits})
    return WithUnlabelled(
        dataset.location,
        manifest,
        dataset.downloads,
        dataset.disk_cache_gb,
        labelled=dataset,
        unlabelled=added,
    )


def unlabelled_rows(dataset: Dataset) -> range:
    """The rows of the train split that have no label."""
    end = dataset.count("train")
    return range(dataset.labelled.count("train") if isinstance(dataset, WithUnlabelled) else end, end)
