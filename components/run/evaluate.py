"""The evaluate step: the new model and the champion on the same test images, the gate and the report."""

import dataclasses
from collections.abc import Callable
from typing import Any, TypeVar

import numpy as np

from components.audit.auditing import Audit, audit
from components.audit.vectors import known_leaks, space_for, vectors_of
from components.datasets import data_report
from components.datasets.browsing import Images
from components.datasets.listing import Listing
from components.datasets.originals import Originals
from components.evaluation import calibrating, limits, run_report, slice_columns, slices
from components.evaluation.exporting import copy_threshold, ensure_export
from components.evaluation.judging import Judgement, judge, seen_by
from components.evaluation.mistake_maps import MistakeMaps
from components.evaluation.new_images import new_images
from components.evaluation.outputs import Outputs
from components.evaluation.prediction_cache import scores_of
from components.evaluation.predictions_csv import write_predictions
from components.evaluation.scoring import SPLIT
from components.evaluation.topped_up import counted
from components.jobs.auto_job import wants_backbone
from components.platforms.platform import registry_of_run
from components.records import trials
from components.records.champion import standing_champion
from components.records.gate_result import Check, GateResult
from components.records.run_plan import RunPlan
from components.records.run_record import Evaluation, Leaks, Trust
from components.records.sample_sizes import SampleSizes
from trainer import storage
from trainer.data import sampling
from trainer.data.dataset import Dataset
from trainer.data.groups import Sample, rows_of, with_copy_in_train
from trainer.embeddings import EmbeddingSpec
from trainer.errors import InputError
from trainer.export import onnx_folder
from trainer.export.footprint import fields_of
from trainer.host import progress
from trainer.host.temporary import TemporaryFolder
from trainer.prediction.calibration import Calibration
from trainer.tasks.costs import CostTable
from trainer.tasks.judged import Judged
from trainer.tasks.label_numbers import numbers_of, ranges_of
from trainer.tasks.metric import Metric
from trainer.tasks.metrics import LONGEST_IN_METADATA, Slice, shortened, small_confusion
from trainer.tasks.scores import Scores
from trainer.workspace import EVALUATION, LISTING, PREDICTIONS, REPORT
from trainer.workspace.model_folder import ModelFolder

T = TypeVar("T")
# Artifact metadata counts toward the 131,072 bytes that Vertex allows a step's outputs.
CLASSES_IN_METADATA = 30


class _Extras:
    """Runs optional work, whose failure must not keep a trained model from the gate. The next run tries it again."""

    def __init__(self) -> None:
        self.warnings: list[str] = []
        self.notes: list[str] = []  # warnings that another try would not change

    def attempt(self, name: str, work: Callable[..., T], *arguments: Any) -> T | None:
        try:
            return work(*arguments)
        except (InputError, FileNotFoundError, MemoryError, np.linalg.LinAlgError) as error:
            self.warnings.append(f"This run has no {name}. {str(error) or 'Memory ran out.'}")
            progress.warn(self.warnings[-1])
            return None


def evaluate_run(
    plan: RunPlan, metrics: Any, confusion: Any, data: str = "", model: str = "", origin: str = ""
) -> str:
    """Fills kfp's Metrics and ClassificationMetrics artifacts, and returns the report's location.

    `data` and `model` are folders of the workspace, by default the job's. `origin` is where a given model came from.
    """
    job = plan.job()
    data, folder = data or job.data, ModelFolder.open(model or job.model)
    is_given = (data, folder.location) != (job.data, job.model)
    # Every model and the thumbnails read the test shards, which are fetched once.
    with TemporaryFolder() as downloads:
        dataset = sampling.sample_of(_opened(data, downloads, plan))
        images, originals = Images(dataset), Originals(dataset)
        extras = _Extras()
        split = trials.SPLIT if plan.settings.trial else SPLIT
        space = extras.attempt("embeddings", _space, plan, folder, dataset)
        audited = extras.attempt("audit", _audit, plan, space, images)
        leaked = audited.leaked if audited else _leaks_without_audit(plan, folder, dataset, extras)
        notes = [f"This run did not train the model. The pipeline gave it, from {origin}."] if origin else []
        if is_given:  # its training did not follow this dataset's splits
            seen = seen_by(folder, dataset) & ~leaked
            leaked = leaked | seen
            if count := int(seen[rows_of(dataset, split)].sum()):
                notes.append(
                    f"{count:,} {split} images do not count, because the model has seen them or a copy."
                )
        outputs = Outputs(folder, originals, plan.workspace)
        metric = dataset.metric(plan.settings, CostTable.at(plan.costs))
        calibration, by_split = _calibrate_and_score(plan, outputs, split, metric, leaked, extras)
        write_predictions(plan.file(PREDICTIONS), images, by_split, leaked)
        sample = Sample.of(dataset, split, leaked)
        scores = counted(by_split[split], dataset, sample, metric)
        if sizes := SampleSizes.of(dataset, originals.uses_stored):
            notes.append(sizes.summary)
        calibration_result, warnings = _set_threshold(plan, folder, calibration, scores.scores, split)
        if not scores.standing.unanswered:
            warnings += extras.attempt("export", ensure_export, folder, dataset, outputs) or []
        del outputs  # its network is freed before any other is built
        footprint = extras.attempt(
            "size and latency", limits.footprint_of_export, folder, plan.settings.max_latency_ms
        )
        if plan.settings.trial:  # no gate, no champion and no test image
            champion, (verdict, best_version, rival) = None, Judgement(GateResult(checks=[]))
            if footprint and (excess := footprint.exceeds(plan.settings)):
                warnings.append(f"The model does not fit: {excess}.")
        else:
            registry = registry_of_run(plan)
            champion = standing_champion(registry)
            verdict, best_version, rival = judge(
                plan, registry, champion, folder, originals, scores, sample, is_given, footprint
            )
            verdict.checks += limits.checks_of(footprint, plan.settings)
            verdict = _on_the_users_files(verdict, originals, sample)
        sliced = _slices(plan, scores, images, originals, sample, rival)
        verdict.checks += slices.checks_of(sliced, scores, plan.settings.max_class_drop)
        verdict.checks += [Check(passed=True, reason=note) for note in notes]
        added = (
            extras.attempt("look at the new images", new_images, plan, champion, originals)
            if champion
            else None
        )
        if champion:
            extras.attempt(
                "new threshold for the champion", _retarget, champion.model, plan.settings.target_precision
            )
        evaluation = Evaluation(
            dataset=dataset.location,
            dataset_fingerprint=dataset.manifest.fingerprint,
            model=folder.location,
            weights_sha256=folder.weights_sha256,
            origin=origin,
            report=plan.file(REPORT),
            metrics=scores.metrics().model_copy(update={"slices": sliced}),
            split=split,
            training=folder.completion.training,
            champion_version=champion.version if champion else None,
            is_champion=champion is not None and champion.holds(folder.location, folder.weights_sha256),
            verdict=verdict,
            best_version=best_version,
            class_counts=sampling.class_counts(dataset),
            warnings=[
                *plan.warnings,
                *plan.preparation().warnings,
                *originals.warnings,
                *warnings,
                *extras.warnings,
                *extras.notes,
                *verdict.warnings,
            ],
            new_labels=plan.preparation().new_labels,
            data_report=storage.join(dataset.location, data_report.REPORT),
            predictions=plan.file(PREDICTIONS),
            review=audited.review if audited else "",
            audit=audited.findings.summary if audited else "",
            sample=sizes,
            leaks=Leaks(
                count=dataset.count(split) - len(sample.rows),
                accuracy_without=scores.figure.value,
            ),
            incomplete=bool(extras.warnings or originals.stand_ins),
            lacks_backbone=space is None and wants_backbone(plan.settings),
            calibration=calibration_result,
            drift=added.comparison.summary if added else "",
            export=onnx_folder.folder_in(folder.location) if onnx_folder.has_export(folder.location) else "",
            **fields_of(footprint),
        )
        maps = MistakeMaps(plan, Outputs(folder, originals, plan.workspace), split, sample.rows)
        page = run_report.render_report(plan, evaluation, scores, images, sample.rows, added, maps)
    storage.write_bytes(evaluation.report, page.encode(errors="backslashreplace"))
    evaluation.save(plan.file(EVALUATION))
    _log(evaluation, metric, metrics, confusion)
    return evaluation.report


def _opened(data: str, downloads: str, plan: RunPlan) -> Dataset:
    """disk_cache_gb may be meant for a training machine, so here it can only lower what this step's disk allows."""
    dataset, limit = Dataset.open(data, downloads), plan.settings.disk_cache_gb
    if limit != "auto" and limit * 1e9 < dataset.cache_bytes:
        return dataclasses.replace(dataset, disk_cache_gb=limit)
    return dataset


def _calibrate_and_score(
    plan: RunPlan, outputs: Outputs, split: str, metric: Metric, leaked: np.ndarray, extras: _Extras
) -> tuple[Calibration | None, dict[str, Scores]]:
    """Calibrates, and scores validation and `split`."""
    sample = Sample.of(outputs.dataset, trials.SPLIT, leaked)
    calibration = extras.attempt("calibration", calibrating.calibrate, outputs, sample, metric)
    if metric.costs and (
        not calibration or calibration.header.costs != metric.costs.entries(outputs.config.classes)
    ):
        extras.notes.append(
            "The model does not decide by these costs, because it was calibrated without them or has no validation "
            "images. The gate judges what it does predict."
        )
    splits = dict.fromkeys((trials.SPLIT, split))
    return calibration, {name: scores_of(plan, outputs, name, metric) for name in splits}


def _slices(
    plan: RunPlan,
    scores: Judged,
    images: Images,
    originals: Originals,
    sample: Sample,
    rival: slices.Rival | None,
) -> list[Slice]:
    labels = [scores.scores.named(image)[0] for image in range(len(scores.groups))]
    if images.dataset.task.is_numeric:  # every column would seem to repeat labels that are all different
        labels = list(map(str, ranges_of(numbers_of(labels))))
    listing = Listing.load(plan.file(LISTING))
    columns = slice_columns.columns_of(plan.settings, listing, images, originals, sample, labels)
    return slices.slices_of(scores, columns, rival, plan.settings.max_class_drop)


def _space(plan: RunPlan, model: ModelFolder, dataset: Dataset) -> EmbeddingSpec | None:
    """The embeddings that the model's training used or, if its backbone could not be fetched then, can use now."""
    if (space := EmbeddingSpec.of_model(model)) or not wants_backbone(plan.settings):
        return space
    from trainer.networks.backbones import is_available_offline

    if is_available_offline(plan.settings.embedding_model, plan.workspace.inputs):
        return space_for(plan.settings, dataset, plan.workspace)
    return None


def _audit(plan: RunPlan, space: EmbeddingSpec | None, images: Images) -> Audit:
    vectors = vectors_of(images, space, plan.workspace, plan.settings) if space else None
    return audit(images, vectors, plan.corrections(), plan.folder)


def _leaks_without_audit(plan: RunPlan, model: ModelFolder, dataset: Dataset, extras: _Extras) -> np.ndarray:
    leaked = extras.attempt("search for near copies", known_leaks, model, dataset, plan.workspace)
    return with_copy_in_train(dataset) if leaked is None else leaked


def _on_the_users_files(verdict: GateResult, originals: Originals, sample: Sample) -> GateResult:
    ids = originals.dataset.index(sample.split)["image_id"][sample.rows]
    if 2 * len(originals.stand_ins.intersection(ids.tolist())) > len(ids):
        reason = (
            "Most test files have been changed or removed since this run began, so what `predict` makes of them is "
            "unknown. Run it again when the data is in place."
        )
        verdict.checks.append(Check(passed=False, inconclusive=True, reason=reason))
    return verdict


def _set_threshold(
    plan: RunPlan, model: ModelFolder, calibration: Calibration | None, scores: Scores, split: str
) -> tuple[Trust | None, list[str]]:
    """Sets the threshold for unsure predictions, and warns if the user's target_precision cannot be promised."""
    if calibration is None:
        return None, []
    if not calibration.has_scores:
        unused = "target_precision has no effect, since this model gives an interval and no score."
        return None, [unused] if "target_precision" in plan.settings.model_fields_set else []
    target = plan.settings.target_precision
    threshold = calibrating.set_threshold(
        model.location, calibration, target, replace=not plan.settings.trial
    )
    calibration_result = calibrating.calibration_summary(calibration, threshold, scores, split)
    if threshold.promised or "target_precision" not in plan.settings.model_fields_set:
        return calibration_result, []
    progress.warn(warning := calibrating.shortfall(calibration, threshold))
    return calibration_result, [warning]


def _retarget(model: str, target: float) -> None:
    if (calibration := Calibration.of(model)) and calibration.has_scores:
        calibrating.set_threshold(model, calibration, target)
        copy_threshold(model)


def _log(evaluation: Evaluation, metric: Metric, metrics: Any, confusion: Any) -> None:
    measured, comparison = evaluation.metrics, evaluation.verdict.comparison
    measure, figures = metric.key, measured.figures()
    if measured.HAS_CONFUSION:
        confusion.log_confusion_matrix(*small_confusion(measured, CLASSES_IN_METADATA))
    if comparison:
        figures[f"champion_{measure}"] = comparison.champion_accuracy
        figures["gain_over_champion"] = metric.gain(comparison.accuracy, comparison.champion_accuracy)
    if len(measured.per_class) <= CLASSES_IN_METADATA:
        names = (shortened(name, LONGEST_IN_METADATA) for name in measured.per_class)
        for name, of_class in zip(names, measured.per_class.values(), strict=True):
            figures |= {f"{kind}/{name}": getattr(of_class, kind) for kind in ("precision", "recall", "f1")}
    if evaluation.is_trial:  # an Experiment compares runs by these names
        figures = {f"validation_{name}": value for name, value in figures.items()}
    else:
        figures[f"validation_{measure}"] = evaluation.training.validation_accuracy
        figures["passed_gate"] = int(evaluation.verdict.passed)
    figures |= {
        f"{evaluation.split}_images": measured.count,
        "images_per_second": evaluation.training.images_per_second,
        "gpu_hours": evaluation.training.gpu_hours,
        "model_mb": evaluation.model_mb,
        "latency_ms": evaluation.latency_ms,
    }
    if evaluation.sample:
        figures[f"{evaluation.split}_images_sampled_from"] = getattr(
            evaluation.sample, evaluation.split
        ).images
    for name, value in figures.items():
        if value is not None and np.isfinite(value):
            metrics.log_metric(name, value)
