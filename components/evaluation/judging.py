"""Gathers what the gate needs: each model's answers, the images that it has seen, and the champion's past."""

import contextlib
from typing import NamedTuple

import numpy as np

from components.data.versions.state import State
from components.evaluation.answers import outputs_of
from components.evaluation.scoring import SPLIT, stored_differently
from components.evaluation.tasks import AnyScores, assessor_for
from components.history import champion as champions
from components.history.run_plan import RunPlan
from components.registry import Registry, Version
from components.verdict import gate
from components.verdict.comparison import Comparison
from trainer import storage
from trainer.data.dataset import Dataset
from trainer.errors import InputError
from trainer.host import progress
from trainer.workspace.model_folder import VALIDATED_ON, ModelFolder, damage


class Judgement(NamedTuple):
    verdict: gate.Verdict
    best_version: int | None = None  # the version that stays the best so far if this model is promoted


class Exposure:
    """Which test images a model has seen, in these bytes or before their files were edited."""

    def __init__(self, dataset: Dataset) -> None:
        self._state = State.read(storage.parent(dataset.location))[0]
        self._tested = self._state.originals(dataset.index(SPLIT)["image_id"])

    def of(self, folder: ModelFolder, version: Version | None = None) -> np.ndarray:
        ids = [folder.trained_on(), folder.validated_on()]
        # The first model folders did not list their validation images.
        if (
            VALIDATED_ON not in folder.completion.sha256
            and version
            and (own := champions.dataset_of(version))
        ):
            ids.append(own.index("validation")["image_id"])
        return np.isin(self._tested, self._state.originals(np.concatenate(ids)))


def judge(
    plan: RunPlan,
    registry: Registry,
    champion: Version | None,
    folder: ModelFolder,
    dataset: Dataset,
    scores: AnyScores,
    leaked: np.ndarray,
) -> Judgement:
    """`leaked` marks the test images that have a near copy in train.

    Networks are loaded one at a time, since each may bring its own version of a user's package.
    """
    if champion is None:
        return Judgement(gate.decide(scores, None, np.zeros(0, bool), plan.settings))
    alone = gate.judge_alone(scores, plan.settings)
    if champion.holds(folder.location, folder.weights_sha256):
        alone.checks.append(gate.Check(passed=True, reason="The model is the champion itself."))
        return Judgement(alone)
    if fault := damage(champion.model):
        reason = f"{champions.unscorable(champion, fault)} To replace it unseen, use {gate.BY_HAND}."
        alone.checks.append(gate.Check(passed=False, reason=reason))
        return Judgement(alone)

    if fault := champions.other_task(champion, dataset.task.name):
        alone.checks.append(gate.Check(passed=False, reason=fault))
        return Judgement(alone)

    exposure, rival = Exposure(dataset), ModelFolder.open(champion.model)
    seen = exposure.of(folder) | leaked
    past = gate.Past(
        champions.shrunk_since(champion, dataset.class_counts()),
        champions.has_new_data(champion, dataset),
        _best(plan, registry, champion, dataset, exposure, seen),
        champions.tested_counts(champion),
    )
    rival_scores = _score_version(plan, champion, dataset)
    verdict = gate.decide(
        scores,
        rival_scores,
        seen | exposure.of(rival, champion),
        plan.settings,
        past,
        assessor_for(dataset).compare,
    )
    if bar := champions.bar_on_return(registry, folder):
        verdict.checks.insert(0, gate.Check(passed=False, reason=bar))
    if verdict.comparison and (difference := stored_differently(rival.config(), dataset)):
        verdict.checks.append(
            _storage_check(verdict.comparison, _handicap(plan, champion, dataset), difference)
        )
    best_version = past.best.version if past.best else champion.version
    return Judgement(verdict, None if verdict.is_best else best_version)


def _handicap(plan: RunPlan, champion: Version, dataset: Dataset) -> float:
    """What the champion loses on today's stored images, against the same files stored in its own way."""
    today = _score_version(plan, champion, dataset)
    if own := champions.dataset_of(champion):
        with contextlib.suppress(InputError, FileNotFoundError):
            ids, own_ids = dataset.index(SPLIT)["image_id"], own.index(SPLIT)["image_id"]
            if (shared := np.isin(ids, own_ids)).sum() >= gate.FEWEST_COMPARED:
                then = _score_version(plan, champion, own).measure_without(~np.isin(own_ids, ids))
                return then - today.measure_without(~shared)
    return (champion.lineage.accuracy if champion.lineage else 1.0) - today.standing.value


def _storage_check(comparison: Comparison, handicap: float, difference: str) -> gate.Check:
    """A lead that comes from the champion's handicap is no lead."""
    note, lead = f"The champion {difference}", comparison.accuracy - comparison.champion_accuracy
    if handicap <= max(0.0, lead) + 1e-9:
        return gate.Check(passed=True, reason=f"{note} The gate has allowed for that.")
    return gate.Check(
        passed=False,
        reason=f"{note} It loses {100 * handicap:.2f} points there, which the model does not make up. Set "
        f"stored_size and background as they were, or promote the model with {gate.BY_HAND}.",
    )


def _best(
    plan: RunPlan,
    registry: Registry,
    champion: Version,
    dataset: Dataset,
    exposure: Exposure,
    seen: np.ndarray,
) -> gate.Best | None:
    number = champion.lineage.best_version if champion.lineage else None
    if number is None:
        return None
    try:
        best = registry.get(number)
        seen = seen | exposure.of(ModelFolder.open(best.model), best)
        promotions = champions.promotions_since(registry, number, champion)
        return gate.Best(number, _score_version(plan, best, dataset), seen, promotions)
    except InputError as error:
        progress.warn(f"The champion stands in for version {number} as the best so far. {error}")
        return None


def _score_version(plan: RunPlan, version: Version, dataset: Dataset) -> AnyScores:
    outputs = outputs_of(plan, ModelFolder.open(version.model), dataset)
    return assessor_for(dataset).scores_in_run(plan, outputs, SPLIT, f"Evaluating version {version.version}")
