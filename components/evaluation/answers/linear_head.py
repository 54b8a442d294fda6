"""A linear head's answers and the embeddings come from the same pass of its backbone, so no image takes two."""

from collections.abc import Iterator

import numpy as np
import safetensors.numpy

from components.evaluation.scoring import SPLIT, score, scores_from
from components.verdict.metrics import Scores
from trainer.data.dataset import Dataset
from trainer.workspace import Workspace, embeddings
from trainer.workspace.embeddings import Space
from trainer.workspace.model_folder import WEIGHTS, ModelFolder

ROWS_AT_ONCE = 1024


def folder_of(model: ModelFolder, dataset: Dataset, workspace: Workspace) -> str | None:
    """That of the embeddings which are this model's own features, if there are such."""
    space, manifest = Space.of_model(model), dataset.manifest
    if space is None or model.completion.training.steps:
        return None
    rules = space.preprocessing
    is_stored_alike = (rules.shorter_side, rules.background) == (manifest.shorter_side, manifest.background)
    return space.folder(workspace.embeddings) if is_stored_alike else None


def scores(
    model: ModelFolder, dataset: Dataset, split: str, folder: str, mixed_precision: bool, title: str
) -> Scores:
    """The test split always goes through the exported network, since that is what the gate vouches for."""
    ids = dataset.index(split)["image_id"]
    vectors, missing = embeddings.gather(folder, ids) if len(ids) else (np.empty(0), ids)
    if split != SPLIT and not len(missing):
        return scores_from(_outputs(model, vectors), model.config(), dataset, split)

    from trainer.prediction.classifier import Classifier

    classifier = Classifier(model.location, mixed_precision)
    features = classifier.keep_features()
    found = score(classifier, dataset, title=title, split=split)
    if len(missing) and np.isfinite(vectors := np.concatenate(features)).all():
        for rows in embeddings.in_chunks(np.flatnonzero(np.isin(ids, missing))):
            embeddings.save(folder, ids[rows], vectors[rows])
    return found


def _outputs(model: ModelFolder, vectors: np.ndarray) -> Iterator[np.ndarray]:
    config, weights = model.config(), safetensors.numpy.load(model.read(WEIGHTS))
    named = config.pretrained_cfg["classifier"]
    head = named if isinstance(named, str) else named[0]
    weight, bias = weights[f"{head}.weight"].reshape(config.num_classes, -1), weights[f"{head}.bias"]
    for start in range(0, len(vectors), ROWS_AT_ONCE):
        logits = vectors[start : start + ROWS_AT_ONCE].astype(float) @ weight.T + bias
        logits[:, config.untrained_classes] = -np.inf
        yield logits - np.logaddexp.reduce(logits, axis=1, keepdims=True)
