"""Each image's class ids, in memory that follows their number and not images times classes."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np

SEPARATOR, NO_LABEL = "|", "(no label)"


def set_name(labels: Iterable[str]) -> str:
    """The name of a set of labels, such as "cat|dog"."""
    return SEPARATOR.join(sorted(set(labels))) or NO_LABEL


@dataclass(frozen=True, eq=False)
class LabelSets:
    sizes: np.ndarray  # for each image
    ids: np.ndarray  # image after image, each one's in rising order

    @classmethod
    def of(cls, sets: Iterable[Sequence[int]]) -> "LabelSets":
        ordered = [sorted(ids) for ids in sets]
        return cls(
            np.array(list(map(len, ordered)), np.int64),
            np.array([id_ for ids in ordered for id_ in ids], np.int64),
        )

    @classmethod
    def one_each(cls, ids: np.ndarray) -> "LabelSets":
        return cls(np.ones(len(ids), np.int64), ids.astype(np.int64))

    @classmethod
    def marked(cls, marks: np.ndarray) -> "LabelSets":
        return cls(marks.sum(axis=1), np.nonzero(marks)[1])

    @classmethod
    def joined(cls, parts: Iterable["LabelSets"]) -> "LabelSets":
        every = [cls.of([]), *parts]
        return cls(
            np.concatenate([part.sizes for part in every]), np.concatenate([part.ids for part in every])
        )

    def __len__(self) -> int:
        return len(self.sizes)

    @cached_property
    def starts(self) -> np.ndarray:
        return np.cumsum(self.sizes) - self.sizes

    @property
    def owners(self) -> np.ndarray:
        """The image of each of `ids`."""
        return np.repeat(np.arange(len(self)), self.sizes)

    def of_image(self, image: int) -> list[int]:
        return self.ids[self.starts[image] :][: self.sizes[image]].tolist()

    def take(self, images: np.ndarray) -> "LabelSets":
        sizes = self.sizes[images]
        offsets = np.repeat(self.starts[images] - (np.cumsum(sizes) - sizes), sizes)
        return LabelSets(sizes, self.ids[offsets + np.arange(len(offsets))])

    def renumbered(self, new_ids: np.ndarray) -> "LabelSets":
        """The same sets with each id replaced by `new_ids[id]`. A class whose new id is -1 is left out."""
        ids, owners = new_ids[self.ids], self.owners
        ids, owners = ids[ids >= 0], owners[ids >= 0]
        return LabelSets(np.bincount(owners, minlength=len(self)), ids[np.lexsort((ids, owners))])

    def counts(self, class_count: int, repeats: np.ndarray | None = None) -> np.ndarray:
        """Each class's number of images. With `repeats`, each set stands for that many images."""
        weights = None if repeats is None else repeats[self.owners]
        return np.bincount(self.ids, weights, class_count).astype(np.int64)

    def marks(self, class_count: int) -> np.ndarray:
        """A boolean matrix of images by classes. It is dense, so use it only on a batch."""
        marks = np.zeros((len(self), class_count), bool)
        marks[self.owners, self.ids] = True
        return marks

    def images_by_class(self, class_count: int) -> list[np.ndarray]:
        return np.split(
            self.owners[np.argsort(self.ids, kind="stable")], np.cumsum(self.counts(class_count))[:-1]
        )

    def shared_with(self, other: "LabelSets") -> "LabelSets":
        shared = np.isin(self.owners << 32 | self.ids, other.owners << 32 | other.ids)
        return LabelSets(np.bincount(self.owners[shared], minlength=len(self)), self.ids[shared])

    def equals(self, other: "LabelSets") -> np.ndarray:
        return (self.sizes == other.sizes) & (self.shared_with(other).sizes == self.sizes)

    def rarest(self, class_count: int, repeats: np.ndarray | None = None) -> np.ndarray:
        """Each image's rarest class, or `class_count` where it has none."""
        order = np.lexsort((self.counts(class_count, repeats)[self.ids], self.owners))
        rarest = np.full(len(self), class_count)
        rarest[self.sizes > 0] = self.ids[order][self.starts[self.sizes > 0]]
        return rarest


class Targets(NamedTuple):
    """The labels of some images of a dataset."""

    classes: list[str]
    label_sets: LabelSets  # the class ids that each stored label stands for
    stored: np.ndarray  # each image's stored label, which is a position in `label_sets`
    names: Sequence[str] = ()  # the label name that each stored label stands for

    @property
    def labels(self) -> LabelSets:
        """Each image's class ids."""
        return self.label_sets.take(self.stored)
