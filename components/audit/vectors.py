"""A vector for every image of a dataset. Those that no training has made are made here, on this machine."""

import numpy as np

from components.datasets.browsing import Images
from trainer import embeddings
from trainer.data.dataset import SPLITS, Dataset, storage_order
from trainer.data.groups import ImageGroups, with_copy_in_train
from trainer.data.neighbours import near_copies, nearest, unit_length
from trainer.data.sampling import whole_of
from trainer.embeddings import EmbeddingSpec
from trainer.host import machine, progress
from trainer.settings import Settings
from trainer.workspace import Workspace
from trainer.workspace.model_folder import ModelFolder

CORES_FOR_EACH_WORKER = 8


def space_for(settings: Settings, dataset: Dataset, workspace: Workspace) -> EmbeddingSpec:
    """The embeddings that a run with these settings would use on this machine, so that the run finds them made."""
    from components.jobs.auto_job import Machines, resolved
    from components.jobs.lineup import on_backbone
    from components.jobs.search_budget import backbone_for
    from trainer.networks import backbones, models

    candidates = Machines(machine.cpu_count()).planned(resolved(settings), whole_of(dataset).count("train"))
    wanted = candidates[0] if candidates else backbone_for(settings)
    ready = on_backbone(wanted, backbones.store_backbone(settings.embedding_model, workspace.inputs))
    own = settings.model_copy(update={"model": ready.model, "image_size": ready.image_size})
    return EmbeddingSpec.of(ready.weights, models.describe_for(own, dataset))


def vectors_of(images: Images, space: EmbeddingSpec, workspace: Workspace, settings: Settings) -> np.ndarray:
    folder, ids = space.folder(workspace.embeddings), images.index["image_id"]
    vectors, missing = embeddings.gather(folder, ids)
    if not len(missing):
        return vectors
    rows = np.flatnonzero(np.isin(ids, missing))
    if images.dataset.is_streamed:  # neighbours in a shard come in one request
        rows = rows[storage_order(images.index[rows])]
    _embed(images, rows, space, workspace, settings)
    return embeddings.gather(folder, ids)[0]


def known_leaks(model: ModelFolder, dataset: Dataset, workspace: Workspace) -> np.ndarray:
    """Which images have a copy in train, by their hashes and by the embeddings that the model's workspace has."""
    if (space := EmbeddingSpec.of_model(model)) is None or ImageGroups.of(dataset) is None:
        return with_copy_in_train(dataset)
    ids = np.concatenate([dataset.index(split)["image_id"] for split in SPLITS])
    vectors, missing = embeddings.gather(space.folder(workspace.embeddings), ids)
    rows = np.flatnonzero(~np.isin(ids, missing))
    near = rows[near_copies(nearest(unit_length(vectors[rows])))] if len(rows) > 1 else None
    return with_copy_in_train(dataset, near)


def _embed(
    images: Images, rows: np.ndarray, space: EmbeddingSpec, workspace: Workspace, settings: Settings
) -> None:
    from trainer.data.loader import Loader
    from trainer.embedder import Embedder

    embedder, size = Embedder.load(space, workspace.inputs, settings), space.preprocessing.image_size
    workers = machine.cpu_count() // (CORES_FOR_EACH_WORKER if embedder.is_on_cpu else 1)
    splits = images.splits[rows]
    chunks = [chunk for split in np.unique(splits) for chunk in embeddings.in_chunks(rows[splits == split])]
    with (
        Loader(images.dataset, SPLITS, embedder.batch_size, size, workers, False, rows) as loader,
        progress.bar("Embedding", len(rows)) as advance,
    ):
        list(embedder.embed(loader, chunks, space.folder(workspace.embeddings), advance))
