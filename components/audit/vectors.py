"""A vector for every image of a dataset. Those that no training has made are made here, on this machine."""

import functools
from collections.abc import Callable
from typing import TYPE_CHECKING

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
from trainer.workspace.candidates import Candidate
from trainer.workspace.model_folder import ModelFolder

if TYPE_CHECKING:
    from trainer.embedder import Embedder

CORES_FOR_EACH_WORKER = 8


def space_for(settings: Settings, dataset: Dataset, workspace: Workspace) -> EmbeddingSpec:
    """The embeddings that a run with these settings would use on this machine, so that the run finds them made."""
    from components.jobs.lineup import on_backbone
    from components.jobs.search_budget import backbone_for
    from trainer.networks import backbones, models

    candidates = _planned(settings, dataset)
    wanted = candidates[0] if candidates else backbone_for(settings)
    ready = on_backbone(wanted, backbones.store_backbone(settings.embedding_model, workspace.inputs))
    own = settings.model_copy(update={"model": ready.model, "image_size": ready.image_size})
    return EmbeddingSpec.of(ready.weights, models.describe_for(own, dataset))


def embed_for_the_search(
    images: Images, space: EmbeddingSpec, workspace: Workspace, settings: Settings
) -> None:
    """If a run would begin with a layer probe, makes its vectors. They hold the backbone's, so one pass serves both."""
    from components.jobs.lineup import Networks
    from trainer.embedder import Embedder
    from trainer.networks import layer_probe, models, weights

    for probe in Networks(settings, workspace.inputs).with_weights(_planned(settings, images.dataset)[:1]):
        config = models.with_parts(
            models.describe_for(probe.settings_within(settings), images.dataset), probe.parts
        )
        if isinstance(network := models.build(config), layer_probe.LayerProbe):
            weights.load_parts(network, config, workspace.inputs)
            folder = space.folder(workspace.embeddings)
            load = functools.partial(Embedder.on_this_machine, config.preprocessing, network, settings)
            wide = _stored_or_made(images, embeddings.probe_folder(folder, config), load)
            embeddings.save_missing(folder, images.index["image_id"], wide[:, : network.embedding_width])


def vectors_of(images: Images, space: EmbeddingSpec, workspace: Workspace, settings: Settings) -> np.ndarray:
    def load() -> "Embedder":
        from trainer.embedder import Embedder

        return Embedder.load(space, workspace.inputs, settings)

    return _stored_or_made(images, space.folder(workspace.embeddings), load)


def _planned(settings: Settings, dataset: Dataset) -> list[Candidate]:
    from components.jobs.auto_job import Machines, resolved

    return Machines(machine.thread_count()).planned(resolved(settings), whole_of(dataset).count("train"))


def _stored_or_made(images: Images, folder: str, load: "Callable[[], Embedder]") -> np.ndarray:
    ids = images.index["image_id"]
    vectors, missing = embeddings.gather(folder, ids)
    if not len(missing):
        return vectors
    rows = np.flatnonzero(np.isin(ids, missing))
    if images.dataset.is_streamed:  # neighbours in a shard come in one request
        rows = rows[storage_order(images.index[rows])]
    _embed(images, rows, load(), folder)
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


def _embed(images: Images, rows: np.ndarray, embedder: "Embedder", folder: str) -> None:
    from trainer.data.loader import Loader

    size = embedder.rules.image_size
    workers = machine.cpu_count() // (CORES_FOR_EACH_WORKER if embedder.is_on_cpu else 1)
    splits = images.splits[rows]
    chunks = [chunk for split in np.unique(splits) for chunk in embeddings.in_chunks(rows[splits == split])]
    with (
        Loader(images.dataset, SPLITS, embedder.batch_size, size, workers, False, rows) as loader,
        progress.bar("Embedding", len(rows)) as advance,
    ):
        list(embedder.embed(loader, chunks, folder, advance))
