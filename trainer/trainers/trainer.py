"""The table of trainers: what each kind of job checks, needs and does. docs/architecture.md says how to add one."""

import importlib
from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any

from trainer.errors import InputError, remedy
from trainer.settings import CandidateKind, Settings, group_of

if TYPE_CHECKING:
    from trainer.session import Session

# A loop may read any other setting from its session, and one shardline.toml may serve it and a classifier.
ONLY_FOR_IMAGES = ("positive_class", "costs", "slices", "new_labels")
NEED_A_SCORER = ("metric", "min_accuracy", "confidence", "refresh_margin", "predictor")


@dataclass(frozen=True)
class Trainer:
    name: str  # also its module in this package, which has `train(session)` and is imported only to train
    is_chosen_by: Callable[[Settings], bool] = lambda _: False
    check: Callable[[Settings], None] = lambda _: None  # refuses settings before any data is read
    uses_dataset: bool = True  # it trains on prepared images; otherwise on the user's files as they are
    is_judged: bool = (
        True  # its model goes to the gate and the registry; otherwise the run ends with the folder
    )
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


def _refuse(settings: Settings, names: Iterable[str], reason: str) -> None:
    """Refuses those of these settings that differ from their defaults."""
    defaults = {name: Settings.model_fields[name].default for name in names}
    if unused := {name: value for name, value in defaults.items() if getattr(settings, name) != value}:
        listed = ", ".join(unused)
        raise InputError(
            f"{reason} Leave out {listed}.", remedies=[remedy(f"Do without {listed}.", **unused)]
        )


def _refuse_what_needs_a_loop(settings: Settings) -> None:
    _refuse(settings, ("scorer", "predictor"), "No entry_point is set, so there is no custom loop's model.")


def _check_named_model(settings: Settings) -> None:
    _refuse_what_needs_a_loop(settings)
    _refuse_what_needs_a_search(settings, f"model={settings.model}", model="auto")
    check_model(settings.model)


def _check_search(settings: Settings) -> None:
    _refuse_what_needs_a_loop(settings)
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
    _refuse(settings, ("trial",), "A custom loop has no validation split to try settings on.")
    _refuse(
        settings, ONLY_FOR_IMAGES, "A custom loop reads its own data, and its model is not judged on images."
    )
    _refuse(
        settings, ("max_model_mb", "max_latency_ms"), "A custom loop's model is not exported or measured."
    )


def _check_scored_loop(settings: Settings) -> None:
    _check_custom_loop(settings)
    _refuse(settings, ("warm_start",), "A custom loop makes its own starting weights.")
    _refuse(
        settings,
        (name for name in Settings.model_fields if group_of(name) == "serving"),
        "Shardline deploys only image models to an endpoint. `shardline serve` answers for a custom loop's model.",
    )


def _check_unscored_loop(settings: Settings) -> None:
    _check_custom_loop(settings)
    _refuse(
        settings,
        NEED_A_SCORER,
        "Without scorer=package.module:function, a custom loop's model is not judged or registered.",
    )


CUSTOM = Trainer(
    "custom",
    lambda settings: settings.entry_point != "none",
    _check_unscored_loop,
    uses_dataset=False,
    is_judged=False,
    is_users_loop=True,
)
SCORED_CUSTOM = replace(
    CUSTOM,
    is_chosen_by=lambda settings: "none" not in (settings.entry_point, settings.scorer),
    check=_check_scored_loop,
    is_judged=True,
)
MODEL_SEARCH = Trainer(
    "model_search", lambda settings: settings.model == "auto", _check_search, searches=True
)
FINE_TUNE = Trainer("fine_tune", lambda _: True, _check_named_model)
TRAINERS = (SCORED_CUSTOM, CUSTOM, MODEL_SEARCH, FINE_TUNE)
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
