"""What each kind of mistake costs, and the prediction that is expected to cost least."""

from collections.abc import Sequence

import numpy as np

from trainer.storage.documents import Document

Entry = tuple[int, int, float]  # the ids of a label and of a prediction, and the cost
WEIGHT_STEPS = 50


class CostTable(Document):
    """The setting `costs`, as a run stores it among its inputs. A mistake that it does not list costs 1."""

    FORMAT = "shardline.costs"

    rows: list[tuple[str, str, float]]  # label, predicted, cost

    @classmethod
    def at(cls, location: str) -> "CostTable | None":
        return cls.load(location) if location else None

    def entries(self, classes: Sequence[str]) -> list[Entry]:
        ids = {name: id_ for id_, name in enumerate(classes)}
        return [
            (ids[label], ids[said], cost) for label, said, cost in self.rows if {label, said} <= ids.keys()
        ]


def costs_of(entries: Sequence[Entry], labels: np.ndarray, predicted: np.ndarray) -> np.ndarray:
    """What each image's prediction costs."""
    listed = {(label, said): cost for label, said, cost in entries}
    pairs = zip(labels.tolist(), predicted.tolist(), strict=True)
    return np.array([listed.get(pair, pair[0] != pair[1]) for pair in pairs], float)


def expected_costs(entries: Sequence[Entry], chances: np.ndarray) -> np.ndarray:
    """The expected cost of each prediction, from each label's chance. Both are images x classes."""
    expected = chances.sum(axis=1, keepdims=True) - chances
    for label, said, cost in entries:
        expected[:, said] += chances[:, label] * (cost - (label != said))
    return expected


def usual_mistake(entries: Sequence[Entry], counts: np.ndarray) -> float:
    """What a mistake of the best constant answer costs on average, with this many images in each class.

    It is the unit in which costs are like an error rate. Where every part is flagged, it is one false alarm.
    """
    totals = expected_costs(entries, counts[None].astype(float))[0]
    return float(totals.min() / max(1, counts.sum() - counts[totals.argmin()])) or 1.0


def cheapest(entries: Sequence[Entry], probabilities: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """Each image's prediction of least expected cost. A class with a weight of zero is never predicted."""
    return np.where(weights > 0, expected_costs(entries, probabilities * weights), np.inf).argmin(axis=1)


def label_weights(probabilities: np.ndarray, labels: np.ndarray, untrained: list[int]) -> np.ndarray:
    """The factors under which a model expects each class as often as the held-out `labels` have it.

    They undo the lean towards rare classes that training gives. One image of each class is imagined, so that a class
    with few stays near 1.
    """
    weights = np.ones(probabilities.shape[1])
    counts = np.bincount(labels, minlength=len(weights))
    for _ in range(WEIGHT_STEPS):
        chances = probabilities * weights
        expected = (chances / chances.sum(axis=1, keepdims=True)).sum(axis=0)
        weights *= (counts + 1) / (expected + weights)
    weights[untrained] = 0
    return weights
