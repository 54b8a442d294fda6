"""Whether the images added since the champion was trained look like those that it knows."""

import contextlib
from collections.abc import Iterator

import numpy as np

from components.datasets.new_labels import answered_ids
from components.datasets.originals import Originals
from components.evaluation.drift import Comparison, compare
from components.evaluation.outputs import Outputs
from components.evaluation.prediction_cache import cache_file, stamp_of
from components.records.champion import dataset_of
from components.records.registry import Version
from components.records.run_plan import RunPlan
from trainer.data.dataset import SPLITS, Dataset
from trainer.data.sampling import Subset, index_column, subset_at, whole_of
from trainer.errors import CorruptDataError, InputError
from trainer.prediction.calibration import Calibration, decoding_for
from trainer.storage.documents import Document
from trainer.tasks.task import task_named
from trainer.workspace.model_folder import ModelFolder

MOST_IMAGES = 300
IDS_AT_ONCE = 1 << 20


class NewImages(Document):
    """How the new images look to the champion. It is kept in the prediction cache."""

    FORMAT = "shardline.new-images"

    made_by: str
    added: int
    comparison: Comparison
    strangest: list[
        tuple[int, float]
    ]  # rows of the whole dataset's images, over all splits, with their strangeness


def new_images(plan: RunPlan, champion: Version, originals: Originals) -> NewImages | None:
    """Checks the new images for drift. Returns None if there are none, or the champion is uncalibrated or damaged."""
    with contextlib.suppress(InputError):
        model = ModelFolder.open(champion.model)
        if calibration := Calibration.of(model.location):
            location = cache_file(plan, model, originals.dataset, "new.json")
            with contextlib.suppress(CorruptDataError):
                if (stored := NewImages.find(location)) and stored.made_by == stamp_of(plan, model):
                    return stored
            if found := _look(plan, model, calibration, originals, dataset_of(champion)):
                found.save(location)
            return found
    return None


def _known_ids(plan: RunPlan, model: ModelFolder, earlier: Dataset | None) -> Iterator[np.ndarray]:
    yield answered_ids(plan.workspace)  # they were chosen for being strange, so they would pass for drift
    yield model.trained_on()
    yield model.validated_on()
    if earlier:
        yield from (index_column(earlier, split, "image_id") for split in SPLITS)


def _look(
    plan: RunPlan, model: ModelFolder, calibration: Calibration, originals: Originals, earlier: Dataset | None
) -> NewImages | None:
    dataset, as_stored = whole_of(originals.dataset), not calibration.header.on_originals
    # Without the champion's dataset, its test images cannot be told from new ones.
    splits = SPLITS if earlier else SPLITS[:2]
    ids = np.concatenate([index_column(dataset, split, "image_id") for split in splits])
    is_new = np.ones(len(ids), bool)
    for known in map(np.sort, _known_ids(plan, model, earlier)):
        for start in range(0, len(ids) if len(known) else 0, IDS_AT_ONCE):
            some = slice(start, start + IDS_AT_ONCE)
            is_new[some] &= known.take(np.searchsorted(known, ids[some]), mode="clip") != ids[some]
    added = np.flatnonzero(is_new)
    if not len(added):
        return None
    rows = shown = np.sort(added[np.argsort(ids[added])[:MOST_IMAGES]])
    if isinstance(originals.dataset, Subset):  # few of the new images are in the sample
        dataset = subset_at(dataset, rows)
        originals, shown = Originals(dataset), np.arange(len(rows))
    outputs, predicted, strangeness, start = Outputs(model, originals, plan.workspace), [], [], 0
    task = task_named(outputs.config.task)
    for split in splits:
        inside = shown[(shown >= start) & (shown < start + dataset.count(split))] - start
        for logits, features in outputs.of(split, "Looking at the new images", inside, as_stored):
            probabilities = task.probabilities(
                logits, outputs.config.untrained_classes, calibration.header.temperature
            )
            predicted.append(task.decide(probabilities, calibration.header)[0].ids)
            strangeness.append(calibration.detector.strangeness(features))
        start += dataset.count(split)
    strange = np.concatenate(strangeness)
    if not np.isfinite(strange).all():
        return None
    return NewImages(
        made_by=stamp_of(plan, model),
        added=len(added),
        comparison=compare(
            calibration,
            task.answers(decoding_for(outputs.config, calibration)),
            np.concatenate(predicted),
            strange,
        ),
        strangest=[
            (rows[place], strange[place]) for place in np.argsort(-strange)[:16] if strange[place] > 1
        ],
    )
