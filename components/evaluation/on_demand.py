"""The `evaluate` command: one model on data of the user's choice."""

import functools
import io
from collections.abc import Iterable
from typing import NamedTuple

import numpy as np
from PIL import Image

from components.audit.vectors import known_leaks
from components.datasets.listing import scan_for_scoring
from components.datasets.originals import Originals
from components.datasets.unsplit import is_prepared, write_as_test_split
from components.evaluation.judging import Exposure
from components.evaluation.scoring import (
    SPLIT,
    batches_for,
    batches_of_files,
    decoding_of,
    logits_of,
    stored_differently,
)
from components.evaluation.topped_up import counted
from components.platforms.locations import data_location, is_managed
from components.platforms.vertex.managed_listing import scan_any
from components.records.sample_sizes import SampleSizes
from components.sources.cost_table import read_costs
from components.sources.rows import Reject
from trainer import storage
from trainer.data.dataset import Dataset
from trainer.data.groups import Sample
from trainer.data.images import StoredImage
from trainer.data.sampling import sample_of
from trainer.errors import InputError
from trainer.host import progress
from trainer.host.temporary import TemporaryFolder
from trainer.prediction.predictor import square_of
from trainer.settings import Settings, group_of
from trainer.tasks.metric_choice import chosen_metric
from trainer.tasks.metrics import Metrics
from trainer.workspace import Workspace
from trainer.workspace.model_folder import ModelConfig, ModelFolder, Preprocessing

# These data settings say how images are split and stored. Here none are split, and the model says the rest.
NOT_ABOUT_READING = (
    "task",
    "validation_fraction",
    "test_fraction",
    "stored_size",
    "background",
    "value_range",
)


class Assessment(NamedTuple):
    metrics: Metrics
    rejected: list[Reject]
    warnings: list[str]
    source: str = ""
    sample: SampleSizes | None = None


def assess(model: str, data: str, settings: Settings, roots: Iterable[str] = ()) -> Assessment:
    """Scores the test split of a prepared dataset, and every labelled image of any other source."""
    config, data = ModelFolder.open(model).config(), data_location(data)
    if not is_managed(data) and is_prepared(data):
        found = _assess_test_split(model, sample_of(Dataset.open(data)), settings, [], [])
        return found._replace(source=f"Read the test split of the prepared dataset {data}.")
    listing = scan_any(data, settings.model_copy(update={"task": config.task}), roots, scan_for_scoring)
    _refuse_other_classes(config, list(listing.class_counts()))
    rules = config.preprocessing
    as_trained = settings.model_copy(
        update={"stored_size": rules.shorter_side, "background": rules.background}
    )
    with TemporaryFolder() as scratch:
        render = functools.partial(_square_without_loss, rules)
        dataset, rejected = write_as_test_split(listing, as_trained, scratch, rules.restart_markers, render)
        found = _assess_test_split(model, dataset, settings, rejected, listing.warnings, are_squares=True)
        return found._replace(source=listing.source)


def _square_without_loss(rules: Preprocessing, data: bytes) -> StoredImage:
    """Stores the model's input as a PNG, so that the score is that of `predict` on the same files."""
    file = io.BytesIO()
    Image.fromarray(square_of(data, rules)).save(file, "PNG", compress_level=1)
    return StoredImage(file.getvalue(), rules.image_size, rules.image_size)


def warn_of_unused(names: Iterable[str]) -> None:
    known = [
        name
        for name in names
        if name in Settings.model_fields and name not in ("model_name", "metric", "positive_class", "costs")
    ]
    if unused := [name for name in known if group_of(name) != "data" or name in NOT_ABOUT_READING]:
        progress.warn(f"evaluate ignores {', '.join(unused)}: it treats images as the model was trained.")


def _assess_test_split(
    model: str,
    dataset: Dataset,
    settings: Settings,
    rejected: list[Reject],
    said: list[str],
    are_squares: bool = False,
) -> Assessment:
    if not dataset.count("test"):
        raise InputError(f"{dataset.location} has no test images. Add images and prepare the data again.")
    config = ModelFolder.open(model).config()
    _refuse_other_classes(config, dataset.classes)
    if config.task != dataset.task.name:
        raise InputError(
            f"The model has task={config.task}, and {dataset.location} has not. Pass the data's source."
        )
    tested = [dataset.label_names[label] for label in np.unique(dataset.index(SPLIT)["label"])]
    dataset.task.check(chosen_metric(dataset.task, settings, dataset.classes), tested)
    metric = dataset.metric(
        settings, read_costs(settings, list(dict.fromkeys([*dataset.classes, *config.classes])))
    )
    # Only now, so that whatever can be refused does not wait for torch.
    from trainer.prediction.classifier import Classifier

    classifier, originals = Classifier(model), Originals(dataset)
    workspace = Workspace(storage.parent(storage.parent(dataset.location)))
    sample = Sample.of(dataset, SPLIT, known_leaks(classifier.folder, dataset, workspace))
    if not len(sample.rows):
        raise InputError(
            f"Every test image of {dataset.location} has a copy in train. Pass other labelled images."
        )
    rows = np.arange(dataset.count(SPLIT))
    if originals.are_listed:
        batches = batches_of_files(classifier, originals, SPLIT, rows)
    else:
        batches = batches_for(classifier, dataset, SPLIT, rows, are_squares)
    logits = logits_of(classifier, batches, len(rows), "Evaluating")
    scores = dataset.task.scores(logits, decoding_of(classifier.folder), dataset.targets(SPLIT), metric)
    metrics, warnings = counted(scores, dataset, sample, metric).metrics(), [*said, *originals.warnings]
    if rejected:
        first = rejected[0]
        warnings.append(f"{len(rejected):,} file(s) were not scored, such as {first.path}: {first.reason}.")
    if unknown := [name for name, of in metrics.per_class.items() if of.count and name not in scores.known]:
        warnings.append(
            f"the model does not know {len(unknown):,} of the dataset's classes, such as '{unknown[0]}'. "
            "Their images count as wrong."
        )
    if seen := int(Exposure(dataset, sample).of(classifier.folder).sum()):
        warnings.append(f"the model was trained or validated on {seen:,} of these images, which flatters it.")
    if metrics.unanswered:
        warnings.append(
            f"the model's output is not a number for {metrics.unanswered:,} images, counted as wrong."
        )
    if leaked := len(rows) - len(sample.rows):
        warnings.append(f"{leaked:,} test image(s) have a copy in train, and do not count.")
    if not (originals.are_listed or are_squares) and (
        difference := stored_differently(classifier.config, dataset)
    ):
        warnings.append(f"the model {difference}")
    if sizes := SampleSizes.of(dataset, originals.uses_stored):
        warnings.append(f"the figures come from a fixed random sample: {sizes.test.described(SPLIT)}.")
    for warning in warnings:
        progress.warn(warning)
    return Assessment(metrics, rejected, warnings, sample=sizes)


def _refuse_other_classes(config: ModelConfig, classes: list[str]) -> None:
    if not set(classes) & set(config.classes):
        raise InputError(
            f"The model and the data share no class: one has '{config.classes[0]}', the other "
            f"'{classes[0]}'. Pass data with the classes that the model was trained for."
        )
