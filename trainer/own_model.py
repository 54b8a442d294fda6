"""The model of a custom loop, as its scorer and its predictor see it. See docs/python.md."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING

from numpy.typing import ArrayLike

from trainer.workspace.model_folder import ModelFolder

if TYPE_CHECKING:
    from trainer.session.stored_weights import StoredWeights

Values = ArrayLike | Mapping[str, ArrayLike]


@dataclass(frozen=True)
class Scored:
    """What a scorer returns. The examples must be the same, in the same order, whichever model is scored."""

    values: Values  # one number for each example, or such an array under each metric's name
    higher_is_better: bool = True
    groups: ArrayLike | None = None  # one id for each example; examples that share one are not independent
    baseline: Values | None = None  # the values of a trivial model, which must be beaten
    baseline_name: str = "the baseline"


class OwnModel:
    """A model folder that a custom loop exported. Nothing is read until it is asked for."""

    def __init__(self, folder: ModelFolder) -> None:
        self._folder = folder
        self.files: Mapping[str, bytes] = _Files(folder)

    @cached_property
    def weights(self) -> "StoredWeights":
        from trainer.session.stored_weights import StoredWeights  # imports torch

        return StoredWeights(self._folder)


class _Files(Mapping[str, bytes]):
    def __init__(self, folder: ModelFolder) -> None:
        self._folder, self._names = folder, list(folder.completion.sha256)

    def __getitem__(self, name: str) -> bytes:
        if name not in self._names:
            raise KeyError(name)
        return self._folder.read(name)

    def __contains__(self, name: object) -> bool:
        return name in self._names

    def __iter__(self) -> Iterator[str]:
        return iter(self._names)

    def __len__(self) -> int:
        return len(self._names)
