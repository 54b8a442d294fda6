"""The table of trainers: what each kind of job checks, needs and does. docs/architecture.md says how to add one."""

import importlib
from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from trainer.errors import InputError, remedy
from trainer.settings import CandidateKind, Settings

if TYPE_CHECKING:
    from trainer.session import Session


@dataclass(frozen=True)
class Trainer:
    name: str  # also its module in this package, which has `train(session)` and is imported only to train
    is_chosen_by: Callable[[Settings], bool] = lambda _: False
    check: Callable[[Settings], None] = lambda _: None  # refuses settings before any data is read
    # It trains on a prepared dataset, and its model is evaluated and registered. Otherwise it reads the user's
    # TFRecords as they are, and the run ends with the model folder.
    uses_dataset: bool = True
    searches: bool = False  # it compares several candidates, where the others train the model that is named
    is_users_loop: bool = False

    @property
    def module(self) -> str:
        return f"{__package__}.{self.name}"

    def train(self, session: "Session") -> None:
        importlib.import_module(self.module).train(session)


def check_model(name: str) -> None:
    """Refuses a name that timm does not know, unless it is auto or the user's own function."""
    if name != "auto" and ":" not in name:
        from trainer.networks import models  # imports torch, which takes seconds

        models.check_name(name)


def _refuse_what_needs_a_search(settings: Settings, cause: str, **way_out: Any) -> None:
    for name, default in (("unlabelled", "none"), ("candidates", "auto")):
        if getattr(settings, name) != default:
            ways = [remedy("Search for a model.", **way_out)] if way_out else []
            raise InputError(
                f"{name} is for the model search of model=auto, which does not run with {cause}. Leave out one of them.",
                remedies=[*ways, remedy(f"Do without {name}.", **{name: default})],
            )


def _check_named_model(settings: Settings) -> None:
    _refuse_what_needs_a_search(settings, f"model={settings.model}", model="auto")
    check_model(settings.model)


def _check_search(settings: Settings) -> None:
    if not settings.pretrained or settings.initial_weights != "none":
        cause = "initial_weights" if settings.pretrained else "pretrained=false"
        _refuse_what_needs_a_search(settings, cause, pretrained=True, initial_weights="none")
    if settings.unlabelled != "none" and not settings.allows("student"):
        raise InputError(
            f"Only a student learns from unlabelled images, and candidates={settings.candidates} has none. Add it.",
            remedies=[remedy("Allow a student.", candidates=f"{settings.candidates},student")],
        )
    if "/" not in settings.embedding_model:
        check_model(settings.embedding_model)


def _check_custom_loop(settings: Settings) -> None:
    _refuse_what_needs_a_search(settings, "a custom loop")
    for name in ("metric", "positive_class", "costs", "slices"):
        if getattr(settings, name) != (default := getattr(Settings(), name)):
            raise InputError(
                f"A custom loop's model is not judged on images, so {name} has no use. Leave it out.",
                remedies=[remedy(f"Do without {name}.", **{name: default})],
            )
    if settings.max_model_mb or settings.max_latency_ms:
        raise InputError(
            "A custom loop's model is not exported or measured. Leave out max_model_mb and max_latency_ms.",
            remedies=[remedy("Do without limits.", max_model_mb=0, max_latency_ms=0)],
        )
    if settings.trial:
        raise InputError("A custom loop uses no test split and no registry to begin with. Leave out trial.")


CUSTOM = Trainer(
    "custom",
    lambda settings: settings.entry_point != "none",
    _check_custom_loop,
    uses_dataset=False,
    is_users_loop=True,
)
MODEL_SEARCH = Trainer(
    "model_search", lambda settings: settings.model == "auto", _check_search, searches=True
)
FINE_TUNE = Trainer("fine_tune", lambda _: True, _check_named_model)
TRAINERS = (CUSTOM, MODEL_SEARCH, FINE_TUNE)
# A model search trains each kind of candidate with one of these.
OF_CANDIDATES: dict[CandidateKind, Trainer] = {
    "layers": Trainer("layer_probe"),
    "linear": Trainer("linear_probe"),
    "published": FINE_TUNE,
    "backbone": FINE_TUNE,
    "student": Trainer("distil"),
    "ensemble": Trainer("ensemble"),
}


def trainer_for(settings: Settings) -> Trainer:
    """The first trainer in the table that these settings choose."""
    return next(trainer for trainer in TRAINERS if trainer.is_chosen_by(settings))
