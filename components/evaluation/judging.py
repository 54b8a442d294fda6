"""Gathers what the gate needs: each model's scores, the images that it has seen, and the champion's past."""

from typing import NamedTuple

import numpy as np

from components.datasets.originals import Originals
from components.datasets.state import State
from components.evaluation import gate, limits
from components.evaluation.outputs import Outputs
from components.evaluation.prediction_cache import scores_of
from components.evaluation.scoring import SPLIT, decoding_of
from components.evaluation.slices import Rival
from components.records.champion import (
    dataset_of,
    grown_since,
    has_new_data,
    other_task,
    promotions_since,
    rollback_block_reason,
    shrunk_since,
    tested_counts,
    unscorable,
)
from components.records.gate_result import BY_HAND, Check, GateResult
from components.records.registry import Registry, Version
from components.records.run_plan import RunPlan
from trainer import storage
from trainer.data.dataset import SPLITS, Dataset
from trainer.data.groups import Sample, groups_or_singletons, rows_of
from trainer.data.sampling import Subset, class_counts, index_column, whole_of
from trainer.errors import InputError
from trainer.export.footprint import Footprint
from trainer.host import progress
from trainer.tasks.judged import Judged
from trainer.tasks.metric import Metric
from trainer.tasks.scores import Scores
from trainer.workspace.model_folder import VALIDATED_ON, ModelFolder, damage


class Judgement(NamedTuple):
    verdict: GateResult
    best_version: int | None = None  # the version that stays the best so far if this model is promoted
    rival: Rival | None = None  # where the two were compared


class Exposure:
    """Which of a sample's test images a model has seen, in these bytes, before an edit, or through their group."""

    def __init__(self, dataset: Dataset, sample: Sample) -> None:
        self.sample = sample
        self._state = State.read_relatives(storage.parent(dataset.location))
        self._tested = self._state.originals(dataset.index(SPLIT)["image_id"][sample.rows])

    def of(self, folder: ModelFolder, version: Version | None = None) -> np.ndarray:
        ids = [folder.trained_on(), folder.validated_on()]
        # Model folders of format version 1 do not list their validation images.
        if VALIDATED_ON not in folder.completion.sha256 and version and (own := dataset_of(version)):
            ids.append(own.index("validation")["image_id"])
        return np.isin(self._tested, _with_group_mates(self._state, np.concatenate(ids)))


def _with_group_mates(state: State, image_ids: np.ndarray) -> np.ndarray:
    """The originals of these images and of all that share a group with one, even one that has since been removed."""
    grouped, originals = state.names[state.names["group"] > 0], state.originals(image_ids)
    members, groups = state.originals(grouped["image_id"]), grouped["group"]
    return np.concatenate([originals, members[np.isin(groups, groups[np.isin(members, originals)])]])


def seen_by(folder: ModelFolder, dataset: Dataset) -> np.ndarray:
    """A mask over all images. It marks the held-out ones that the model, wherever it was trained, cannot be scored on.

    Those are the images that it trained on, the test images that chose its epoch, and their copies and group mates.
    """
    if isinstance(dataset, Subset):  # a copy outside it counts too
        return seen_by(folder, dataset.whole)[dataset.places]
    state, copies = (
        State.read_relatives(storage.parent(dataset.location)),
        groups_or_singletons(dataset).copies,
    )
    ids = state.originals(np.concatenate([dataset.index(split)["image_id"] for split in SPLITS]))
    trained, validated = (
        np.isin(ids, _with_group_mates(state, listed))
        for listed in (folder.trained_on(), folder.validated_on())
    )
    seen, test = np.isin(copies, copies[trained]), rows_of(dataset, SPLIT)
    seen[test] |= np.isin(copies[test], copies[test][validated[test]])
    seen[rows_of(dataset, "train")] = False
    return seen


def judge(
    plan: RunPlan,
    registry: Registry,
    champion: Version | None,
    folder: ModelFolder,
    originals: Originals,
    scores: Judged,
    sample: Sample,
    is_given: bool = False,
    footprint: Footprint | None = None,
) -> Judgement:
    """Puts the model through the gate. `scores` are those of the `sample` of test images.

    Networks are loaded one at a time, since each may bring its own version of a user's package.
    """
    dataset = whole_of(originals.dataset)
    if champion is None:
        return Judgement(gate.decide(scores, None, np.zeros(0, bool), plan.settings))
    alone = gate.judge_alone(scores, plan.settings)
    if champion.holds(folder.location, folder.weights_sha256):
        alone.checks.append(Check(passed=True, reason="The model is the champion itself."))
        return Judgement(alone)
    if fault := damage(champion.model):
        reason = f"{unscorable(champion, fault)} To replace it unseen, use {BY_HAND}."
        alone.checks.append(Check(passed=False, reason=reason))
        return Judgement(alone)

    if fault := other_task(champion, dataset.task.name):
        alone.checks.append(Check(passed=False, reason=fault))
        return Judgement(alone)

    exposure, rival = Exposure(originals.dataset, sample), ModelFolder.open(champion.model)
    seen = exposure.of(folder) | sample.repeats
    # Only a model that learnt from today's training images can be a refresh on new data.
    knows_data = not is_given or bool(
        np.isin(index_column(dataset, "train", "image_id"), folder.trained_on()).all()
    )
    misfit = limits.replaceable(champion, footprint, plan.settings)
    counts = class_counts(dataset)
    past = gate.Past(
        shrunk_since(champion, counts),
        knows_data and (has_new_data(champion, dataset) or _has_other_costs(rival, folder)),
        None if misfit else _best(plan, registry, champion, originals, exposure, seen, scores.metric),
        tested_counts(champion),
        grown_since(champion, counts).intersection(plan.preparation().untested_classes),
    )
    rival_scores = _score_version(plan, champion, originals, sample, scores.metric)
    seen = seen | exposure.of(rival, champion)
    verdict = gate.decide(scores, rival_scores, seen, plan.settings, past, misfit)
    if bar := rollback_block_reason(registry, folder, plan.settings):
        verdict.checks.insert(0, Check(passed=False, reason=bar))
    best_version = past.best.version if past.best else champion.version
    retired = gate.retired_classes(scores, rival_scores, past, plan.settings)
    compared = Rival(rival_scores, seen, retired) if verdict.comparison and not misfit else None
    return Judgement(verdict, None if verdict.is_best else best_version, compared)


def _has_other_costs(champion: ModelFolder, model: ModelFolder) -> bool:
    """A new cost table is news, as new images are: the champion decides by what no longer holds."""
    theirs, ours = (decoding_of(folder).decision for folder in (champion, model))
    return bool(ours.label_weights) and (ours.costs != theirs.costs or not theirs.label_weights)


def _best(
    plan: RunPlan,
    registry: Registry,
    champion: Version,
    originals: Originals,
    exposure: Exposure,
    seen: np.ndarray,
    metric: Metric,
) -> gate.Best | None:
    number = champion.lineage.best_version if champion.lineage else None
    if number is None:
        return None
    try:
        best = registry.get(number)
        if limits.misfit_of(best, plan.settings):  # a model that fits is not held to one that does not
            return None
        seen = seen | exposure.of(ModelFolder.open(best.model), best)
        promotions = promotions_since(registry, number, champion)
        return gate.Best(
            number, _score_version(plan, best, originals, exposure.sample, metric), seen, promotions
        )
    except InputError as error:
        progress.warn(f"The champion stands in for version {number} as the best so far. {error}")
        return None


def _score_version(
    plan: RunPlan, version: Version, originals: Originals, sample: Sample, metric: Metric
) -> Scores:
    outputs = Outputs(ModelFolder.open(version.model), originals, plan.workspace)
    title = f"Evaluating version {version.version}"
    return scores_of(plan, outputs, SPLIT, metric, title).take(sample.rows)
