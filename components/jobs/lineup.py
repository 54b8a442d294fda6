"""Turns the candidates that the budget allows into those that a search trains: with weights, and within the limits."""

import functools

from components.jobs import search_budget
from components.jobs.limits import Limits
from components.jobs.search_budget import Budget, can_join, short_name
from trainer import storage
from trainer.errors import InputError, remedy
from trainer.export.footprint import limits_of
from trainer.networks import backbones, hub, layer_probe, models, weights
from trainer.settings import Settings
from trainer.workspace.candidates import RESERVE, Candidate
from trainer.workspace.model_folder import ModelConfig

STUDENT_SIZES = (224, 160, 128, 96)


class Networks:
    """Stores the weights of a search's networks in a workspace's inputs, and remembers what could not be fetched."""

    def __init__(self, settings: Settings, inputs: str) -> None:
        self._settings, self._inputs = settings, inputs
        self.faults: list[Exception] = []
        self.backbone, self._published = (
            functools.cache(self._backbone),
            functools.cache(self._store_published),
        )

    def with_weights(self, planned: list[Candidate]) -> list[Candidate]:
        """Leaves out the candidates whose weights cannot be fetched, and those that are made from them."""
        found: dict[str, Candidate] = {}
        for candidate in planned:
            if candidate.kind == "ensemble":
                members = [found[key] for key in candidate.sources if key in found]
                ready = _ensemble_of(candidate, *members) if members[1:] else None
            elif candidate.kind in ("published", "student"):
                ready = self.tuned(candidate)
            else:
                ready = self._on_backbone(candidate)
            if ready:
                found[ready.key] = ready
        return list(found.values())

    def tuned(self, candidate: Candidate) -> Candidate | None:
        changes = {"weights": self._published(candidate.model), "licence": models.licence_of(candidate.model)}
        return candidate.model_copy(update=changes) if changes["weights"] else None

    def _on_backbone(self, candidate: Candidate) -> Candidate | None:
        if (backbone := self.backbone(candidate.model)) is None:
            return None
        ready = on_backbone(candidate, backbone)
        if candidate.kind == "layers":
            networks = {ready.model: ready.weights}
            # A convolutional network adds the colours and textures that the backbone has learnt to ignore.
            if ready.model != search_budget.SMALL and (file := self._published(search_budget.SMALL)):
                networks[search_budget.SMALL] = file
                ready.name += f" and {short_name(search_budget.SMALL)}"
            ready.parts = [
                models.part_of(model, file, ready.image_size, layer_probe.layers_of(model))
                for model, file in networks.items()
            ]
        return ready

    def _backbone(self, name: str) -> backbones.Backbone | None:
        """A backbone that the user named must be there."""
        try:
            return backbones.store_backbone(name, self._inputs)
        except (InputError, hub.HubUnavailableError) as fault:
            if name == self._settings.embedding_model != Settings().embedding_model:
                raise
            self.faults.append(fault)
            return None

    def _store_published(self, model: str) -> str:
        try:
            return storage.name(weights.store_published(headless(model, self._settings), self._inputs))
        except (InputError, hub.HubUnavailableError) as fault:
            self.faults.append(fault)
            return ""


def headless(model: str, settings: Settings) -> ModelConfig:
    """Describes a model well enough to store its published weights, which depend on the image size alone."""
    return models.describe(model, ["a", "b"], settings.image_size, settings.image_size, "#ffffff")


def on_backbone(candidate: Candidate, backbone: backbones.Backbone) -> Candidate:
    """Fills a candidate in with a stored backbone's architecture, weights and licence, and a size that fits it."""
    size = backbones.fitting_size(backbone.architecture, candidate.image_size)
    changes = {"model": backbone.architecture, "weights": backbone.weights, "licence": backbone.licence}
    return candidate.model_copy(update={**changes, "image_size": size})


def within_limits(
    fetched: list[Candidate], settings: Settings, class_count: int, budget: Budget, networks: Networks
) -> list[Candidate]:
    """Marks the candidates that may not be chosen, and adds smaller ones that may. `budget` is the student's."""
    limits = Limits(settings, class_count)
    too_large = "it is over " + " or ".join(
        f"{name}={limit:g}" for name, limit in limits_of(settings).items()
    )
    lineup = [
        item if item.unfit else limits.first_fitting([item]) or item.model_copy(update={"unfit": too_large})
        for item in fetched
    ]
    is_limited, probe = any(item.unfit == too_large for item in lineup), lineup[0]
    if probe.parts and settings.allows("layers"):
        lineup += limits.smaller_probes(probe) if probe.unfit else []
        if all(item.unfit or item.int8 for item in lineup) and (
            exact := limits.probe_in_full_precision(probe)
        ):
            lineup = [*(item for item in lineup if item.key != exact.key), exact]

    has_teacher = any(item.key != "published-small" for item in lineup)
    if has_teacher and search_budget.wants_student(settings, all_fit=not is_limited):
        lineup = _with_students(lineup, limits, students(budget), networks)
    if all(item.unfit for item in lineup):
        if limits.has_refused:
            limits.refuse()
        raise InputError(
            f"candidates={settings.candidates} leaves nothing to train on this data, in this time, with the weights "
            f"at hand. Allow more kinds. {' '.join(map(str, networks.faults))}".strip(),
            remedies=[remedy("Allow every kind.", candidates="auto")],
        )
    return lineup


def students(budget: Budget) -> list[Candidate]:
    """The largest first."""
    sizes = {search_budget.SMALL: STUDENT_SIZES[:2], search_budget.SMALLEST: STUDENT_SIZES}
    options = (
        budget.tuned(
            "student", model, budget.seconds, tuple(min(most, size) for size in search_budget.TUNING_SIZES)
        )
        for model, largest in sizes.items()
        for most in largest
    )
    return list({str(option): option for option in options}.values())


def _ensemble_of(planned: Candidate, probe: Candidate, tuned: Candidate) -> Candidate:
    part = models.part_of(tuned.model, tuned.weights, probe.image_size, layers=[])
    own = planned.model_dump(include={"name", "kind", "seconds", "sources", "unfit"})
    return probe.model_copy(update=own | {"parts": [*probe.parts, part]})


def _with_students(
    lineup: list[Candidate], limits: Limits, options: list[Candidate], networks: Networks
) -> list[Candidate]:
    """The student comes after all that could teach it, and takes the place of the same network without a teacher."""
    if (fitting := limits.first_fitting(options)) is None:
        return lineup
    if (student := networks.tuned(fitting)) is None:
        # The next run searches again for want of the small network, but it would not miss the smallest.
        if fitting.model != search_budget.SMALL or all(item.unfit for item in lineup):
            raise networks.faults[-1]
        return lineup
    ensembles = [
        item.model_copy(update={"sources": [item.sources[0], student.key]})
        for item in lineup
        if item.kind == "ensemble" and can_join(item, student)
    ]
    others = [item for item in lineup if item.kind != "ensemble" and item.key != "published-small"]
    lineup = [*others, student, *ensembles]
    if all(item.unfit or item.int8 for item in lineup) and (exact := limits.in_full_precision(options)):
        reserve = networks.tuned(
            exact.model_copy(update={"variant": RESERVE, "name": f"unrounded {exact.name}"})
        )
        lineup += [reserve] if reserve else []
    return lineup
