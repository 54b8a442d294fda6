"""What a workspace's past says about its champion: whether it is whole, and what it was made from."""

import contextlib
import itertools
from collections.abc import Iterator, Mapping

import numpy as np

from components.records.gate_result import BY_HAND, describe_shrinking, shrunk_classes
from components.records.registry import Registry, Version
from components.records.run_plan import RunPlan
from components.records.run_record import RunRecord, find_record, last_finished, records
from trainer import storage
from trainer.data.dataset import Dataset
from trainer.data.sampling import index_blocks
from trainer.errors import CorruptDataError, InputError, remedy
from trainer.export.footprint import limits_of
from trainer.own_model import is_own
from trainer.settings import Settings
from trainer.trainers.trainer import trainer_for
from trainer.workspace import PLAN, Workspace
from trainer.workspace.model_folder import ModelFolder, damage


def standing_champion(registry: Registry) -> Version | None:
    """The champion, if any. A registry that has lost its versions is refused, because it would let a worse model in."""
    champion = registry.champion()
    last = None if champion else last_finished(registry.workspace)
    if last is None or last.version is None:
        return champion
    ended = sorted(records(registry.workspace), key=lambda record: record.finished)
    promoted = [
        record.model for record in ended if (record.outcome, record.version) == ("promoted", last.version)
    ]
    model = last.champion_model or next(reversed(promoted), last.model)
    tested = (record for record in ended if not record.is_trial)
    made_by = next(
        record.run_id for record in tested if record.model == model or record.run_id == last.run_id
    )
    raise InputError(
        f"The registry has no version, but run {last.run_id} in {registry.workspace.location} ended with "
        f"version {last.version} as the default. Restore the registry, or check the project and region. Or "
        f"register the model again, with `shardline models promote --run {made_by}`. "
        "Another model_name starts afresh."
    )


def inspect_champion(registry: Registry, class_counts: Mapping[str, int], settings: Settings) -> list[str]:
    """Refuses, before training, a champion that could not be scored after it. Returns warnings."""
    champion = None if settings.trial else standing_champion(registry)
    if champion is None:
        return []
    if fault := damage(champion.model):
        if settings.force:
            return [f"{unscorable(champion, fault)} Only {BY_HAND} can promote this run's model."]
        raise InputError(
            f"{unscorable(champion, fault)} Restore its folder, or choose another version with `shardline "
            f"models promote VERSION`. Or train with force=true, and promote that run with {BY_HAND}."
        )
    _refuse_other_kind(champion, settings)
    _refuse_forgotten_costs(champion, settings)
    if settings.task != "auto" and (fault := other_task(champion, settings.task)):
        return [fault]
    shrunk = shrunk_since(champion, class_counts)
    if shrunk := {name: counts for name, counts in shrunk.items() if not settings.retires(name)}:
        return [
            f"{describe_shrinking(shrunk)} The gate will keep the champion. Bring the images back, or "
            "name classes that are meant to go in retire_classes."
        ]
    return []


def _refuse_other_kind(champion: Version, settings: Settings) -> None:
    if (theirs := is_own(ModelFolder.open(champion.model))) != trainer_for(settings).is_users_loop:
        kinds = ["an image model", "a custom loop's model"]
        raise InputError(
            f"The champion, version {champion.version}, is {kinds[theirs]}, and {kinds[not theirs]} cannot be "
            "compared with it. Use another model_name.",
            remedies=[remedy("Keep this model apart.", model_name=f"{settings.model_name[:61]}-2")],
        )


def _refuse_forgotten_costs(champion: Version, settings: Settings) -> None:
    """Judged by accuracy, a model that makes dear mistakes would replace one that avoids them."""
    costs = champion.lineage.settings.get("costs", "none") if champion.lineage else "none"
    if costs != "none" and "costs" not in settings.model_fields_set:
        raise InputError(
            f"The champion, version {champion.version}, decides by costs={costs}, and this run has no costs. Give them "
            "again, or set costs=none to judge without them.",
            remedies=[
                remedy("Judge by the same costs.", costs=costs),
                remedy("Do without costs.", costs="none"),
            ],
        )


def task_of(champion: Version | None) -> str:
    """The champion's task, or "auto" if there is no champion or it cannot be read. Other checks report that."""
    with contextlib.suppress(InputError):
        return ModelFolder.open(champion.model).config().task if champion else "auto"
    return "auto"


def with_champions_task(settings: Settings, registry: Registry | None) -> Settings:
    """The settings for reading the data, with the champion's task, so that a model's task never changes unasked."""
    if registry is None or settings.task != "auto":
        return settings
    return settings.model_copy(update={"task": task_of(registry.champion())})


def other_task(champion: Version, task: str) -> str:
    """Why the gate cannot compare a model of this task with the champion, if so."""
    if (theirs := task_of(champion)) in ("auto", task):
        return ""
    return (
        f"The champion, version {champion.version}, has task={theirs}, so a model with task={task} cannot be compared "
        f"with it. Promote this one with {BY_HAND}, or use another model_name."
    )


def unscorable(champion: Version, fault: str) -> str:
    return f"The champion, version {champion.version}, cannot be scored: {fault}."


def dataset_of(version: Version) -> Dataset | None:
    """The dataset of a version, or None if `clean` has removed it or another program registered the version."""
    try:
        return Dataset.open(version.lineage.dataset) if version.lineage else None
    except InputError:
        return None


def shrunk_since(champion: Version, class_counts: Mapping[str, int]) -> dict[str, tuple[int, int]]:
    then = champion.lineage.class_counts if champion.lineage else {}
    if not then and (dataset := dataset_of(champion)):  # the first lineages held no counts
        then = dataset.class_counts()
    return shrunk_classes(then, class_counts)


def grown_since(champion: Version, class_counts: Mapping[str, int]) -> frozenset[str]:
    """The classes that have more images than they had for the champion."""
    then = champion.lineage.class_counts if champion.lineage else {}
    return frozenset(name for name, count in class_counts.items() if count > then.get(name, 0))


def tested_counts(champion: Version) -> dict[str, int]:
    record = (
        find_record(Workspace(champion.lineage.workspace), champion.lineage.run_id)
        if champion.lineage
        else None
    )
    per_class = record.metrics.per_class if record and record.metrics else {}
    return {name: of.count for name, of in per_class.items()}


def has_new_data(champion: Version, dataset: Dataset) -> bool:
    """Whether the training images or their labels differ from the champion's, however they are stored."""
    if own := dataset_of(champion):
        with contextlib.suppress(CorruptDataError):
            blocks = itertools.zip_longest(_training_data(own, dataset), _training_data(dataset, dataset))
            # Every block is read, since only the last shows whether an index is damaged.
            return sum(not np.array_equal(then, now) for then, now in blocks) > 0
    return not np.isin(
        dataset.index("train")["image_id"], ModelFolder.open(champion.model).trained_on()
    ).all()


def _training_data(dataset: Dataset, today: Dataset) -> Iterator[np.ndarray]:
    """Yields the images' ids in order, and their labels as `today` numbers them, a block at a time."""
    numbers = {name: number for number, name in enumerate(today.label_names)}
    labels = np.array([numbers.get(name, -1) for name in dataset.label_names])
    for rows in index_blocks(dataset, "train"):
        yield np.stack([rows["image_id"].view(np.int64), labels.take(rows["label"], mode="clip")])


def promotions_since(registry: Registry, best: int, champion: Version) -> int:
    return sum(
        version.lineage is not None and version.lineage.best_version == best
        for version in registry.versions()
        if version.version <= champion.version
    )


def shares_recipe(plan: RunPlan, run_id: str) -> bool:
    earlier = RunPlan.find(storage.join(plan.workspace.run(run_id), PLAN))
    return earlier is not None and bool(plan.recipe) and earlier.recipe == plan.recipe


def rollback_block_reason(registry: Registry, folder: ModelFolder, settings: Settings) -> str:
    """Why no run may promote these weights: they were the default once, and were rolled back. Otherwise ""."""
    ended = list(records(registry.workspace))
    if _was_replaced_under_other_limits(registry.workspace, ended, folder, settings):
        return ""
    # A version can also be uploaded by a run that is then overtaken, and never get the alias.
    defaults = {number for record in ended for number in (record.version, record.champion_version)}
    for version in registry.versions():
        lineage = version.lineage
        if version.default or lineage is None or lineage.weights_sha256 != folder.weights_sha256:
            continue
        if lineage.by_hand or version.version in defaults:
            command = BY_HAND if damage(version.model) else f"`shardline models promote {version.version}`"
            return _only_by_hand(version.version, command)
    deleted = (record.version for record in ended if record.default_model == folder.location)
    return next((_only_by_hand(number, BY_HAND) for number in deleted if number), "")


def _was_replaced_under_other_limits(
    workspace: Workspace, ended: list[RunRecord], folder: ModelFolder, settings: Settings
) -> bool:
    """Whether a run with other limits on size or latency took the default from this model, and not a person."""
    ended = sorted(ended, key=lambda record: record.finished)
    held = [place for place, record in enumerate(ended) if record.default_model == folder.location]
    if not held:
        return False
    replacing = (
        record
        for record in ended[held[-1] + 1 :]
        if (record.outcome, record.champion_version) == ("promoted", ended[held[-1]].version)
    )
    record = next(replacing, None)
    plan = RunPlan.find(storage.join(workspace.run(record.run_id), PLAN)) if record else None
    return plan is not None and limits_of(plan.settings) != limits_of(settings)


def _only_by_hand(number: int, command: str) -> str:
    return (
        f"The model is version {number}, which was rolled back or replaced. Only a person can bring it back, "
        f"with {command}."
    )
