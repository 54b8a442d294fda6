"""A model's answers on a dataset version, kept so that judging it again loads no network."""

import contextlib

import numpy as np

from components.evaluation.answers import linear_head
from components.evaluation.scoring import score
from components.history.run_plan import RunPlan
from components.verdict.metrics import Scores
from trainer import storage
from trainer.data.dataset import Dataset
from trainer.errors import CorruptDataError
from trainer.settings import digest
from trainer.storage.documents import Document
from trainer.workspace import Workspace
from trainer.workspace.model_folder import ModelFolder

COLUMNS = {"predicted": np.int64, "confidence": float, "label_probability": float, "label_in_top": bool}


class Answers(Document):
    """The columns of Scores, in the order of the split's index."""

    FORMAT = "shardline.answers"

    made_by: str  # a digest of all the model's files, and of the code that ran it
    classes: list[str]
    known: list[str]
    predicted: list[int]
    confidence: list[float]
    label_probability: list[float]
    label_in_top: list[bool]


def answers_folder(workspace: Workspace) -> str:
    """It holds a folder for each dataset version, named by its fingerprint."""
    return storage.join(workspace.location, "answers")


def scores_of(
    plan: RunPlan, model: ModelFolder, dataset: Dataset, split: str, title: str = "Evaluating"
) -> Scores:
    name = f"{model.weights_sha256[:16]}-{split}.json"
    location = storage.join(answers_folder(plan.workspace), dataset.manifest.fingerprint, name)
    precision = plan.settings.precision
    made_by = digest(model.completion.sha256, plan.code_version, plan.training_code, precision)
    with contextlib.suppress(CorruptDataError):  # they can be made again
        if (stored := Answers.find(location)) and stored.made_by == made_by:
            return Scores(
                classes=stored.classes,
                labels=dataset.index(split)["label"].astype(np.int64),
                known=frozenset(stored.known),
                **{column: np.array(getattr(stored, column), kind) for column, kind in COLUMNS.items()},
            )

    if folder := linear_head.folder_of(model, dataset, plan.workspace):
        scores = linear_head.scores(model, dataset, split, folder, precision == "auto", title)
    else:
        from trainer.prediction.classifier import Classifier

        scores = score(
            Classifier(model.location, mixed_precision=precision == "auto"), dataset, title=title, split=split
        )
    columns = {column: getattr(scores, column).tolist() for column in COLUMNS}
    Answers(made_by=made_by, classes=scores.classes, known=sorted(scores.known), **columns).save(location)
    return scores
