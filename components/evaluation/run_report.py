"""One run's HTML report: the gate's result, the curves and where the model goes wrong."""

import posixpath
from typing import NamedTuple

import markupsafe
import numpy as np
import simplejpeg

from components.datasets.browsing import Images
from components.evaluation.advice import what_to_try
from components.evaluation.mistake_maps import MistakeMaps
from components.evaluation.new_images import NewImages
from components.parameters import ZERO_IS_UNSET
from components.records.run_plan import RunPlan
from components.records.run_record import Evaluation
from components.reports import html
from components.reports.charts import BOTTOM, LEFT, RIGHT, by_epoch, calibration_charts, of_costs, of_shares
from trainer import storage
from trainer.data import records, transforms
from trainer.data.dataset import Dataset
from trainer.data.sampling import Subset, subset_at
from trainer.settings import Settings
from trainer.tasks.judged import Judged
from trainer.tasks.metrics import shortened
from trainer.workspace.model_folder import ModelFolder

THUMBNAIL_SIZE = 112
THUMBNAIL_QUALITY = 80


class Added(NamedTuple):
    found: NewImages
    strangest: list[tuple[bytes, str, float]]  # a picture, its path and its strangeness


def _with_pictures(found: NewImages | None, images: Images) -> Added | None:
    if found is None:
        return None
    strangest = found.strangest
    if strangest and isinstance(images.dataset, Subset):
        rows = sorted(row for row, _ in strangest)
        images = Images(subset_at(images.dataset.whole, np.array(rows)))
        strangest = [(rows.index(row), strangeness) for row, strangeness in strangest]
    pictures = images.thumbnails(row for row, _ in strangest)
    return Added(found, [(pictures[row], images.path(row), strangeness) for row, strangeness in strangest])


def render_report(
    plan: RunPlan,
    evaluation: Evaluation,
    scores: Judged,
    images: Images,
    rows: np.ndarray,
    added: NewImages | None,
    maps: MistakeMaps,
) -> str:
    """`scores` are those of these `rows` of the evaluated split."""
    metrics, metric, epochs = evaluation.metrics, scores.metric, evaluation.training.epochs
    charts = (
        by_epoch("Loss", epochs, {"training": "loss", "validation": "validation_loss"}, "{:.3g}"),
        by_epoch(
            metric.heading,
            epochs,
            {"validation": "validation_accuracy"},
            "{:.1%}" if metric.in_percent else "{:.3g}",
        ),
    )
    defaults = Settings().model_dump()
    set_explicitly = plan.settings.model_fields_set & set(ZERO_IS_UNSET)
    return html.render(
        "run_report.html",
        plan=plan,
        evaluation=evaluation,
        links=_links(evaluation),
        metrics=metrics,
        metric=metric,
        shortened=shortened,
        training=evaluation.training,
        comparison=evaluation.verdict.comparison,
        charts=[chart for chart in charts if chart and evaluation.training.steps],
        area=(LEFT, RIGHT, BOTTOM),
        calibration_charts=calibration_charts(scores.scores),
        added=_with_pictures(added, images),
        section=_task_section(evaluation, scores, images, rows, maps),
        advice=what_to_try(evaluation.training, evaluation.class_counts, metric),
        config=ModelFolder.open(evaluation.model).config(),
        settings={
            name: value for name, value in plan.settings if value != defaults[name] or name in set_explicitly
        },
    )


def _links(evaluation: Evaluation) -> dict[str, str]:
    """They are relative, so that they work in a workspace that has been moved, or downloaded from a bucket."""
    files = {
        "Data report": evaluation.data_report,
        "Review the labels": evaluation.review,
        "Predictions": evaluation.predictions,
    }
    here = storage.parent(evaluation.report)
    return {title: posixpath.relpath(file, here) for title, file in files.items() if file}


def _task_section(
    evaluation: Evaluation, scores: Judged, images: Images, rows: np.ndarray, maps: MistakeMaps
) -> markupsafe.Markup:
    """Renders the template that the task names, and lets it fetch pictures by their position among the scores."""
    section = scores.report(evaluation.metrics, evaluation.verdict.comparison)
    in_dataset = images.rows_of(evaluation.split)[rows].tolist()

    def thumbnails(wanted: list[int]) -> dict[int, bytes]:
        found = images.thumbnails(in_dataset[image] for image in wanted)
        return {image: found[in_dataset[image]] for image in wanted}

    page = html.render(
        section.template,
        **section.values,
        split=evaluation.split,
        metrics=evaluation.metrics,
        comparison=evaluation.verdict.comparison,
        thumbnails=thumbnails,
        heat_map=maps.of,
        centre_of=lambda image: _centre_of(images.dataset, evaluation.split, images.index[in_dataset[image]]),
        path_of=lambda image: images.short_path(in_dataset[image]),
        of_shares=of_shares,
        of_costs=of_costs,
        shortened=shortened,
        area=(LEFT, RIGHT, BOTTOM),
    )
    return markupsafe.Markup(page)


def _centre_of(dataset: Dataset, split: str, row: np.void) -> tuple[bytes, str]:
    """A JPEG of the central square of the image with this index row, and the image's file name."""
    shard, offset = dataset.shard_locations(split)[row["shard"]], int(row["offset"])
    record = storage.read_range(shard, offset, int(row["length"]))
    example = records.parse_example(records.unframe(record, shard, offset))
    square = transforms.centre_square(example["image/encoded"][0], THUMBNAIL_SIZE, 1.0)
    return simplejpeg.encode_jpeg(square, THUMBNAIL_QUALITY), example["image/filename"][0].decode(
        errors="replace"
    )
