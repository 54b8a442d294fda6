"""What to try next, from what a training and its validation show. The test split takes no part."""

from collections.abc import Iterator, Mapping

from trainer.settings import Settings
from trainer.tasks.metric import ACCURACY, Metric
from trainer.tasks.metrics import listed
from trainer.workspace.model_folder import TrainingSummary

NOTICEABLE = 0.01
LOSS_RISE = 1.1
GOOD_ENOUGH = 0.95
FEW_IMAGES = 30
CURVE_REACH = 0.25


def what_to_try(
    training: TrainingSummary, class_counts: Mapping[str, int], metric: Metric = ACCURACY
) -> list[str]:
    return [
        *(list(_from_epochs(training, metric)) or _from_score(training, metric)),
        *_from_counts(class_counts),
        *_from_curve(training, class_counts, metric),
    ]


def _from_epochs(training: TrainingSummary, metric: Metric) -> Iterator[str]:
    epochs = [
        epoch for epoch in training.epochs if epoch.validation_accuracy is not None and epoch.validation_loss
    ]
    if len(epochs) < 2:
        return
    last, earlier = epochs[-1], epochs[-max(2, len(epochs) // 3 + 1)]
    lowest = min(epochs, key=lambda epoch: epoch.validation_loss or 0.0)
    gain = metric.gain(last.validation_accuracy or 0.0, earlier.validation_accuracy or 0.0)
    if (last.validation_loss or 0.0) > LOSS_RISE * (
        lowest.validation_loss or 0.0
    ) and last.loss < lowest.loss:
        yield (
            f"It overfits: after epoch {lowest.epoch} the validation loss rose from {lowest.validation_loss:.3f} to "
            f"{last.validation_loss:.3f} while the training loss fell. Add images, or try freeze=0.5 or mixup=0.2."
        )
    elif gain >= NOTICEABLE * metric.scale:
        # model=auto may have given it only a part of the default number.
        more = 2 * max(last.epoch, Settings().epochs if training.candidates else 0)
        change = (
            f"{'rose' if metric.higher_is_better else 'fell'} {metric.difference(gain, 1)[1:]}{metric.unit}"
        )
        yield (
            f"It was still improving: its validation score {change} from epoch {earlier.epoch} to the last. "
            f"Try epochs={more}."
        )


def _from_score(training: TrainingSummary, metric: Metric) -> Iterator[str]:
    """For a model with room to improve, whose curves suggest nothing."""
    scores = [epoch.validation_accuracy for epoch in training.epochs if epoch.validation_accuracy is not None]
    best = (max if metric.higher_is_better else min)(scores, default=None)
    if best is None or metric.merit(best) >= GOOD_ENOUGH:
        return
    score = metric.text(best, 1)
    if training.candidates:
        yield (
            f"The chosen candidate has a validation score of {score}. Look for wrong labels among the mistakes "
            "below, and on the review page. If small details decide, raise image_size."
        )
    elif len(scores) == 1 and training.steps:
        yield f"It trained for only one epoch, to a validation score of {score}. Try epochs={Settings().epochs}."
    else:
        yield (
            f"Its validation score levelled off at {score}. Try model=auto, which compares several networks, and "
            "look for wrong labels among the mistakes below."
        )


def _from_counts(class_counts: Mapping[str, int]) -> Iterator[str]:
    if few := sorted(
        (name for name, count in class_counts.items() if count < FEW_IMAGES), key=class_counts.__getitem__
    ):
        yield f"Add images of {listed(few)}: fewer than {FEW_IMAGES} are too few to learn a class well, or to test it."


def _from_curve(training: TrainingSummary, class_counts: Mapping[str, int], metric: Metric) -> Iterator[str]:
    """A curve that ends far short of the dataset's size says nothing of still more images."""
    curve = training.learning_curve
    if len(curve) < 2 or curve[-1].images < CURVE_REACH * sum(class_counts.values()):
        return
    half, whole = training.learning_curve[-2:]
    gain = metric.gain(whole.accuracy, half.accuracy)
    figures = (
        f"the linear head went from {metric.text(half.accuracy, 1)} on {half.images:,} images "
        f"to {metric.text(whole.accuracy, 1)} on {whole.images:,}"
    )
    if gain >= NOTICEABLE * metric.scale:
        yield f"More labelled images should help: {figures}. The select command chooses those worth labelling."
    else:
        yield f"More images of the same kind will help little: {figures}. Look for wrong labels, and add hard cases."
