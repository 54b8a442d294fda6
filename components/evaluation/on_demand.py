"""The `evaluate` command: one model on data of the user's choice."""

from components.evaluation.judging import Exposure
from components.evaluation.scoring import SPLIT, score, stored_differently
from components.verdict.metrics import Metrics, measure
from trainer.data.dataset import Dataset
from trainer.errors import InputError
from trainer.host import progress
from trainer.prediction.classifier import Classifier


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
    if seen := int(Exposure(dataset).of(classifier.folder).sum()):
        progress.warn(f"the model was trained or validated on {seen:,} of these images, which flatters it.")
    if metrics.unanswered:
        progress.warn(
            f"the model's output is not a number for {metrics.unanswered:,} images, counted as wrong."
        )
    if difference := stored_differently(classifier.config, dataset):
        progress.warn(f"the model {difference}")
    return metrics
