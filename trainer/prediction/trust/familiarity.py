"""How unlike the training data an image is: the Mahalanobis distance of its unit-length features to a class's mean."""

import math
from typing import NamedTuple

import numpy as np

SHRINKAGE = 0.1  # of the covariance, towards a sphere, since there may be fewer images than features
FAMILIAR_SHARE = 0.95


class Familiarity(NamedTuple):
    whitening: np.ndarray  # features x features
    centres: np.ndarray  # whitened
    usual: np.ndarray  # the validation images' distances, sorted

    @classmethod
    def fit(cls, features: np.ndarray, groups: np.ndarray, held_out: np.ndarray) -> "Familiarity":
        """From training images' features and their classes, and validation images' features."""
        unit = _unit(features)
        group_of = np.unique(groups, return_inverse=True)[1]
        means = np.zeros((group_of.max() + 1, unit.shape[1]), np.float32)
        np.add.at(means, group_of, unit)
        means /= np.bincount(group_of)[:, None]
        spread = unit - means[group_of]
        covariance = (spread.T @ spread).astype(float) / len(unit)
        sphere = np.eye(len(covariance)) * max(1e-9, covariance.diagonal().mean())
        root = np.linalg.cholesky((1 - SHRINKAGE) * covariance + SHRINKAGE * sphere)
        whitening = np.linalg.inv(root).T.astype(np.float32)
        fitted = cls(whitening, means @ whitening, np.empty(0))
        return fitted._replace(usual=np.sort(fitted.distances(held_out)))

    def distances(self, features: np.ndarray) -> np.ndarray:
        points, centres = (_unit(features) @ self.whitening).astype(float), self.centres.astype(float)
        nearest = ((centres**2).sum(axis=1) - 2 * points @ centres.T).argmin(axis=1)
        return np.linalg.norm(points - centres[nearest], axis=1)

    @property
    def limit(self) -> float:
        """A further image like the validation ones passes it about once in twenty times."""
        rank = min(len(self.usual), math.ceil(FAMILIAR_SHARE * (len(self.usual) + 1)))
        return max(1e-3, float(self.usual[rank - 1]))

    def strangeness(self, features: np.ndarray) -> np.ndarray:
        """Above 1 an image is unfamiliar."""
        return self.distances(features) / self.limit


def _unit(features: np.ndarray) -> np.ndarray:
    features = features.astype(np.float32)
    return features / np.maximum(1e-12, np.linalg.norm(features, axis=1, keepdims=True))
