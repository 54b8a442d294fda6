"""A recommender with sharded tables, as a loop of your own. docs/recommender.md gives the commands."""

from .recommending import predictor
from .scoring import score
from .training import train

__all__ = ["predictor", "score", "train"]
