"""Fits a model's calibration on the validation split, and says how it holds on other images."""

import numpy as np

from components.evaluation.outputs import Outputs
from components.records.run_record import Trust
from trainer import storage
from trainer.data.groups import Sample
from trainer.prediction.calibration import THRESHOLD, Calibration, Header, Threshold, decoding_for
from trainer.prediction.confidence import calibration_error, fewest_to_promise, threshold_for
from trainer.prediction.out_of_distribution import OutOfDistribution
from trainer.tasks.label_sets import Targets
from trainer.tasks.metric import Metric
from trainer.tasks.scores import Scores
from trainer.tasks.task import sets_named

MOST_IMAGES, MOST_SCORES = 5000, 1 << 23  # of validation
LOWER_TARGETS = (0.99, 0.98, 0.95, 0.9, 0.85, 0.8, 0.7, 0.6, 0.5)  # to offer when one cannot be promised
TRAINING_IMAGES, FEWEST_OF_A_CLASS, MOST_CLASSES = 300, 5, 2000


def calibrate(outputs: Outputs, sample: Sample, metric: Metric) -> Calibration | None:
    """The model's calibration, which is fitted and stored if it has none yet.

    Returns None for a model of format version 1, which keeps its raw scores, and when there is nothing to fit on.
    """
    model, dataset, config = outputs.model, outputs.dataset, outputs.config
    if stored := Calibration.of(model.location):
        return stored
    if config.preprocessing.resize != "pillow" or not len(sample.rows):
        return None

    # Rows lie in the order of their images' hashes, so the first ones are a random sample.
    count = min(dataset.count("validation"), MOST_IMAGES, MOST_SCORES // config.num_classes)
    logits, features = outputs.of_first(count, "validation", "Calibrating")
    kept = sample.rows[~sample.repeats & (sample.rows < count)]
    logits, features, labels = logits[kept], features[kept], dataset.index("validation")["label"][kept]
    groups = dataset.task.strata(dataset.targets("train"))
    rows = _some_of_each(groups, dataset.index("train")["shard"])
    known = outputs.features_in_training(rows, "Sampling the training images")
    if not len(kept) or not all(np.isfinite(values).all() for values in (logits, features, known)):
        return None
    task, names = dataset.task, dataset.label_names
    truth = Targets(config.classes, sets_named(task, names, config.classes), labels, names)
    unfitted = decoding_for(config, None)
    decision = task.fit(logits, truth, unfitted, metric)
    probabilities = task.probabilities(logits, config.untrained_classes, decision.temperature)
    predicted, confidence = task.decide(probabilities, decision)
    Calibration(
        Header(
            **decision.decision_fields,
            dataset=dataset.location,
            on_originals=not outputs.originals.uses_stored and 2 * len(outputs.originals.stand_ins) < count,
        ),
        OutOfDistribution.fit(known, groups[rows], features),
        confidence,
        task.mistakes(probabilities, decision, truth) == 0,
        predicted.counts(len(task.answers(unfitted))) / len(predicted),
    ).save_once(model.location)
    return Calibration.of(model.location)


def _some_of_each(groups: np.ndarray, shards: np.ndarray) -> np.ndarray:
    """A few rows from each of the largest classes. They come from the first shards, since each costs a download."""
    order, counts = np.lexsort((shards, groups)), np.bincount(groups)
    largest = np.argsort(-counts, kind="stable")[: min(MOST_CLASSES, np.count_nonzero(counts))]
    each, starts = max(FEWEST_OF_A_CLASS, TRAINING_IMAGES // len(largest)), np.cumsum(counts) - counts
    return np.sort(np.concatenate([order[starts[label] :][: min(each, counts[label])] for label in largest]))


def set_threshold(model: str, calibration: Calibration, target: float, replace: bool = True) -> Threshold:
    threshold = threshold_for(calibration.confidence, calibration.correct, target)
    stored = Threshold.of(model)
    if stored is None or (replace and stored != threshold):
        threshold.save(storage.join(model, THRESHOLD))
    return threshold


def calibration_summary(
    calibration: Calibration, threshold: Threshold, held_out: Scores, split: str
) -> Trust:
    confidence = held_out.details["confidence"]
    right = held_out.correct[~threshold.is_unsure(confidence)]
    answered = len(right) / max(1, len(held_out.correct))
    precision = float(right.mean()) if len(right) else None
    error = calibration_error(confidence, held_out.correct)
    sentences = [f"Calibration error {error:.3f}."]
    if threshold.target_precision and threshold.score is not None:
        sentences.append(f"Below {threshold.score:.3f} a prediction is unsure.")
        if precision is not None:
            sentences.append(
                f"That leaves {answered:.0%} of the {split} images, and {precision:.1%} of those are right."
            )
    return Trust(
        summary=" ".join([*sentences, shortfall(calibration, threshold)]).strip(),
        temperature=calibration.header.temperature,
        calibration_error=error,
        target_precision=threshold.target_precision,
        threshold=threshold.score,
        promised=threshold.promised,
        answered=answered,
        precision=precision,
    )


def shortfall(calibration: Calibration, threshold: Threshold) -> str:
    """Why the target cannot be promised, and what would change that. Blank if it is promised."""
    if threshold.promised:
        return ""
    target, count = threshold.target_precision, len(calibration.correct)
    if count < (fewest := fewest_to_promise(target)):
        cause = (
            f"Validation is too small to promise target_precision={target:g}: it has {count:,} images, and that "
            f"takes {fewest:,} answers with no mistake, or more with some."
        )
        remedy = "Add images or raise validation_fraction"
    else:
        cause = (
            f"The {count:,} validation images, of which {calibration.correct.mean():.1%} are answered rightly, "
            f"do not show that any threshold reaches target_precision={target:g}."
        )
        remedy = "Improve the model" + (" or add validation images" if count < MOST_IMAGES else "")
    for lower in LOWER_TARGETS:
        if lower < target and threshold_for(calibration.confidence, calibration.correct, lower).promised:
            remedy += f", or set target_precision={lower:g}, which can be promised"
            break
    return f"{cause} So every prediction is unsure. {remedy}."
