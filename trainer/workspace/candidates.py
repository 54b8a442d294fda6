"""The candidates that a model search (model=auto) trains and compares."""

from typing import Any

from pydantic import BaseModel

from trainer.settings import CandidateKind, Settings
from trainer.storage.documents import Document

CANDIDATES_FILE = "lineup.json"
RESERVE = "reserve"  # the variant that is trained only if no other candidate may be chosen


class Part(BaseModel):
    """One of the networks under the head of a layer probe or an ensemble."""

    model: str  # a timm name
    weights: str  # its starting weights: a file in the workspace's inputs, by name
    layers: list[str] = []  # the modules whose outputs the head reads, the deepest first
    is_whole: bool = True  # the head also reads its last features. Otherwise it ends at the first of `layers`
    model_args: dict[str, Any] = {}
    mean: tuple[float, float, float]
    std: tuple[float, float, float]


class Candidate(BaseModel):
    name: str
    kind: CandidateKind
    model: str  # a timm name
    image_size: int
    epochs: int = 0
    seconds: float = 0.0  # a rough estimate of its training time
    weights: str = ""  # a file in the workspace's inputs, by name
    licence: str = ""
    variant: str = ""  # tells several candidates of one kind apart
    parts: list[Part] = []
    sources: list[str] = []  # the keys of the earlier candidates that it is made from
    freeze: float = 0.0  # as the setting, where the user has not set that
    int8: bool = False  # it fits the limits only with its weights rounded to 8 bits
    unfit: str = ""  # why it may not be chosen. It is then trained for the sake of another

    @property
    def key(self) -> str:
        """Names its checkpoints and its model folder."""
        return f"{self.kind}-{self.variant}" if self.variant else self.kind

    def settings_within(self, search: Settings) -> Settings:
        changes: dict[str, object] = {"model": self.model, "image_size": self.image_size}
        return search.model_copy(
            update=changes | {"epochs": self.epochs or 1, "freeze": search.freeze or self.freeze}
        )

    def __str__(self) -> str:
        epochs = f", up to {self.epochs} epochs" if self.epochs else ""
        return f"{self.name} at {self.image_size} px{epochs}"


class CandidateList(Document):
    """A search's candidates. They are stored with its checkpoints, so that a resume on other hardware keeps them."""

    FORMAT = "shardline.lineup"

    candidates: list[Candidate]  # in the order in which they are tried
