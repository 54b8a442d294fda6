"""The model of a custom loop, as its scorer and its predictor see it. See docs/python.md."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING

from numpy.typing import ArrayLike

from trainer.errors import InputError
from trainer.workspace.model_folder import CODE, CONFIG, TRAINED_ON, ModelConfig, ModelFolder

if TYPE_CHECKING:
    from trainer.session.stored_weights import StoredWeights

PREDICTOR = "predictor.txt"  # in the model folder: the function, as package.module:function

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


def is_own(folder: ModelFolder) -> bool:
    """Whether a custom loop wrote the model. Such a loop may export a config.json of its own."""
    names = folder.completion.sha256
    if PREDICTOR in names or CONFIG not in names:
        return True
    config = None if TRAINED_ON in names else folder.read_if_whole(CONFIG)
    return config is not None and ModelConfig.FORMAT.encode() not in config


def require_image_model(location: str, command: str) -> None:
    if is_own(ModelFolder.open(location)):
        raise InputError(
            f"{command} is for image models, and a custom loop wrote {location}. Its scorer judges it in "
            "`shardline run`, and its predictor answers `shardline predict` and `shardline serve`."
        )


def predictor_files(predictor: str, code: bytes | None) -> dict[str, bytes]:
    """What a model folder needs to predict by itself."""
    if predictor == "none":
        return {}
    return {PREDICTOR: predictor.encode()} | ({CODE: code} if code else {})


def predictor_of(folder: ModelFolder) -> str:
    """The model's predictor, or "" if it has none."""
    return folder.read(PREDICTOR).decode() if PREDICTOR in folder.completion.sha256 else ""


class _Files(Mapping[str, bytes]):
    def __init__(self, folder: ModelFolder) -> None:
        self._folder, self._names = folder, folder.other_files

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
