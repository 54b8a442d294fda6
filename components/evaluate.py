"""The evaluate step: the new model and the champion on the same test images, the gate and the report."""

import contextlib
import os
import tempfile
from collections.abc import Iterator
from typing import Any

import numpy as np

from components import gate, report
from components.metrics import Metrics, Scores, measure, small_confusion
from components.registry import Version, open_registry
from components.run_plan import RunPlan
from components.run_record import EVALUATION, Evaluation
from components.scoring import SPLIT, score
from trainer import progress, storage
from trainer.classifier import Classifier
from trainer.data.dataset import DOWNLOADS_VARIABLE, Dataset
from trainer.errors import InputError
from trainer.model_folder import WEIGHTS, ModelConfig, ModelFolder

# Artifact metadata counts toward the 131,072 bytes that Vertex allows a step's outputs.
CLASSES_IN_METADATA = 30


def evaluate_model(model: str, dataset_location: str) -> Metrics:
    """The `evaluate` command."""
    dataset = Dataset.open(dataset_location)
    if not dataset.count(SPLIT):
        raise InputError(f"{dataset.location} has no test images. Add images and prepare the data again.")
    classifier = Classifier(model)
    if not set(dataset.classes) & set(classifier.config.classes):
        raise InputError(
            f"The model and the dataset share no class: one has '{classifier.config.classes[0]}', the other "
            f"'{dataset.classes[0]}'. Pass a dataset with the classes that the model was trained for."
        )
    scores = score(classifier, dataset)
    metrics = measure(scores)
    if unknown := [name for name, of in metrics.per_class.items() if of.count and name not in scores.known]:
        progress.warn(
            f"the model does not know {len(unknown):,} of the dataset's classes, such as '{unknown[0]}'. "
            "Their images count as wrong."
        )
    if seen := int(_seen_by(classifier.folder, dataset).sum()):
        progress.warn(f"the model trained on {seen:,} of these test images, so the figures flatter it.")
    if metrics.unanswered:
        progress.warn(
            f"the model's output is not a number for {metrics.unanswered:,} images, counted as wrong."
        )
    if difference := _stored_differently(classifier.config, dataset):
        progress.warn(f"the model {difference}")
    return metrics


def evaluate_run(plan: RunPlan, metrics: Any, confusion: Any) -> str:
    """Fills kfp's Metrics and ClassificationMetrics artifacts, and returns the report's location."""
    job = plan.job()
    folder = ModelFolder.open(job.model)
    dataset = Dataset.open(job.data)
    weights_sha256 = folder.completion.sha256[WEIGHTS]
    champion = open_registry(plan.workspace, plan.project, plan.region).champion()
    is_champion = champion is not None and champion.holds(folder.location, weights_sha256)
    with _one_download():
        scores, verdict = _judge(plan, folder, dataset, champion, is_champion)
        evaluation = Evaluation(
            dataset=dataset.location,
            dataset_fingerprint=dataset.manifest.fingerprint,
            model=folder.location,
            weights_sha256=weights_sha256,
            report=plan.file("report.html"),
            metrics=measure(scores),
            training=folder.completion.training,
            champion_version=champion.version if champion else None,
            is_champion=is_champion,
            verdict=verdict,
        )
        page = report.render_report(plan, evaluation, report.confident_mistakes(scores, dataset, SPLIT))
    storage.write_bytes(evaluation.report, page.encode(errors="backslashreplace"))
    evaluation.save(plan.file(EVALUATION))
    _log(evaluation, metrics, confusion)
    return evaluation.report


def _judge(
    plan: RunPlan, folder: ModelFolder, dataset: Dataset, champion: Version | None, is_champion: bool
) -> tuple[Scores, gate.Verdict]:
    seen = _seen_by(folder, dataset)
    if champion is None or is_champion:
        scores = score(Classifier(folder.location), dataset)
        verdict = gate.decide(scores, None, seen, plan.settings)
        if is_champion:
            verdict.checks[1:] = [gate.Check(passed=True, reason="The model is the champion itself.")]
        return scores, verdict
    try:
        # One network at a time: each may bring its own version of a user's package.
        rival = Classifier(champion.model)
    except InputError as error:
        raise InputError(
            f"The champion, version {champion.version}, cannot be scored. Restore its folder, or make "
            f"another version the default with `shardline models promote`. The cause: {error}"
        ) from None
    champion_scores = score(rival, dataset, folder.config(), f"Evaluating version {champion.version}")
    seen |= _seen_by(rival.folder, dataset)
    rival_config = rival.config
    del rival
    scores = score(Classifier(folder.location), dataset, rival_config)
    verdict = gate.decide(scores, champion_scores, seen, plan.settings)
    if difference := _stored_differently(rival_config, dataset):
        verdict.checks.append(gate.Check(passed=True, reason=f"Note that the champion {difference}"))
    return scores, verdict


def _seen_by(folder: ModelFolder, dataset: Dataset) -> np.ndarray:
    return np.isin(dataset.index(SPLIT)["image_id"], folder.trained_on())


def _stored_differently(config: ModelConfig, dataset: Dataset) -> str:
    then, today = config.preprocessing, dataset.manifest
    if (then.shorter_side, then.background.lower()) == (today.shorter_side, today.background.lower()):
        return ""
    return (
        f"was trained on images stored at {then.shorter_side} px on {then.background}, and was scored on "
        f"images stored at {today.shorter_side} px on {today.background}, which may cost it a little."
    )


@contextlib.contextmanager
def _one_download() -> Iterator[None]:
    """Both models and the thumbnails read the test shards, which are fetched once."""
    if os.environ.get(DOWNLOADS_VARIABLE):
        yield
        return
    with tempfile.TemporaryDirectory(prefix="shardline-") as folder:
        os.environ[DOWNLOADS_VARIABLE] = folder
        try:
            yield
        finally:
            del os.environ[DOWNLOADS_VARIABLE]


def _log(evaluation: Evaluation, metrics: Any, confusion: Any) -> None:
    measured, comparison = evaluation.metrics, evaluation.verdict.comparison
    figures = {
        "accuracy": measured.accuracy,
        "top5_accuracy": measured.top5_accuracy,
        "macro_f1": measured.macro_f1,
        "log_loss": measured.log_loss,
        "test_images": measured.count,
        "passed_gate": int(evaluation.verdict.passed),
        "images_per_second": evaluation.training.images_per_second,
        "gpu_hours": evaluation.training.gpu_hours,
    }
    if comparison:
        figures["champion_accuracy"] = comparison.champion_accuracy
        figures["gain_over_champion"] = comparison.accuracy - comparison.champion_accuracy
    if len(measured.per_class) <= CLASSES_IN_METADATA:
        names = small_confusion(measured, CLASSES_IN_METADATA)[0]
        for name, of_class in zip(names, measured.per_class.values(), strict=True):
            figures |= {f"{kind}/{name}": getattr(of_class, kind) for kind in ("precision", "recall", "f1")}
    for name, value in figures.items():
        if value is not None and np.isfinite(value):
            metrics.log_metric(name, value)
    confusion.log_confusion_matrix(*small_confusion(measured, CLASSES_IN_METADATA))
