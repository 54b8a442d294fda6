"""What `select` knows of the images that have a label already."""

from typing import NamedTuple

import numpy as np

from components.datasets.engine import Engine, table_of
from components.datasets.new_labels import answered_ids
from components.datasets.state import State
from components.labelling.copies import HASHES
from trainer import embeddings, storage
from trainer.data.dataset import SPLITS, Dataset
from trainer.data.sampling import LARGEST_UNSAMPLED, sample_of
from trainer.embeddings import EmbeddingSpec
from trainer.tasks.label_sets import LabelSets
from trainer.workspace import Workspace
from trainer.workspace.model_folder import ModelFolder


class Labelled(NamedTuple):
    in_pool: np.ndarray  # for each image of the pool: whether it has a label, or was skipped
    hashes: np.ndarray  # of the workspace's images
    vectors: np.ndarray  # the stored ones of the model's dataset, those of train first
    train_labels: LabelSets


def workspace_of(dataset: Dataset) -> Workspace:
    return Workspace(storage.parent(storage.parent(dataset.location)))


def labelled_for(model: ModelFolder, dataset: Dataset | None, pool_ids: np.ndarray, width: int) -> Labelled:
    """Without its `dataset`, a model still knows the ids of the images that it was trained and validated on."""
    seen = np.isin(pool_ids, np.concatenate([model.trained_on(), model.validated_on()]))
    vectors, labels = np.empty((0, width), np.float16), LabelSets.of([])
    if dataset is None:
        return Labelled(seen, np.empty(0, HASHES), vectors, labels)
    workspace = workspace_of(dataset)
    in_data, hashes = _of_latest_data(workspace, pool_ids)
    if space := EmbeddingSpec.of_features(model):
        sample = sample_of(dataset)
        ids = np.concatenate([sample.index(split)["image_id"] for split in SPLITS])
        stored, missing = embeddings.gather(space.folder(workspace.embeddings), ids)
        if stored.size:
            rows = np.flatnonzero(~np.isin(ids, missing))
            train = sample.index("train")["label"][rows[rows < sample.count("train")]]
            vectors, labels = stored[rows], dataset.label_sets.take(train.astype(np.int64))
    return Labelled(
        seen | np.isin(pool_ids, np.r_[in_data, answered_ids(workspace)]), hashes, vectors, labels
    )


def _of_latest_data(workspace: Workspace, pool_ids: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The pool's ids that are in the latest data, which may be newer than the model, and that data's hashes."""
    state = State.read(workspace.datasets)[0]
    with Engine() as engine:
        for name in ("records", "likenesses", "details"):
            state.load(name, name, engine, workspace.datasets)
        engine.put("pool", table_of(image_id=pool_ids))
        hashed = f"""SELECT likeness, detail FROM likenesses JOIN details USING (key)
            SEMI JOIN records ON image_id = key ORDER BY key LIMIT {LARGEST_UNSAMPLED}"""
        return engine.column("FROM pool SEMI JOIN records USING (image_id)"), engine.rows(hashed, HASHES)
