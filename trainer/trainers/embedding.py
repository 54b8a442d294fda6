"""Shares the images that have no embedding yet among a training job's ranks."""

import time
from typing import NamedTuple

import numpy as np
from torch import nn

from trainer import embeddings, storage
from trainer.data.dataset import TRAINING_SPLITS, Dataset
from trainer.embedder import Embedder
from trainer.errors import CorruptDataError
from trainer.host import progress
from trainer.networks import models
from trainer.networks.weights import load_starting_weights
from trainer.session import Session
from trainer.storage.documents import Document
from trainer.training.loop import described, loader_for
from trainer.workspace import Workspace


class MissingEmbeddings(Document):
    """The images that had no vector when this training began. With it, a resume forms the same batches."""

    FORMAT = "shardline.wanted-embeddings"

    image_ids: list[int]


class Embedded(NamedTuple):
    network: nn.Module
    vectors: np.ndarray  # float16, one row for each image of train and then validation
    new: int  # how many this training had to make
    images_per_second: float


def embed(session: Session, dataset: Dataset, folder: str = "") -> Embedded:
    """Embeds the images with the model of the session's job. Without a `folder`, the model's own store keeps them."""
    config = described(session, dataset)
    network, space = models.build(config), embeddings.EmbeddingSpec.of(session.job.weights, config)
    load_starting_weights(network, config, session.job)
    embedder = Embedder(config.preprocessing, network, session.accelerator, session.settings)
    folder = folder or space.folder(Workspace(session.whole_job.output).embeddings)
    rows = np.arange(sum(map(dataset.count, TRAINING_SPLITS)))
    return Embedded(network, *stored_or_made(session, dataset, rows, embedder, folder, "Embedding"))


def image_ids(dataset: Dataset) -> np.ndarray:
    return np.concatenate([dataset.index(split)["image_id"] for split in TRAINING_SPLITS])


def stored_or_made(
    session: Session, dataset: Dataset, rows: np.ndarray, embedder: Embedder, folder: str, doing: str
) -> tuple[np.ndarray, int, float]:
    """The vectors of these rows of train and validation, how many were new, and how many were made in a second.

    Each rank makes its share, and gets them all.
    """
    ids = image_ids(dataset)[rows]
    order, limit = np.argsort(ids), session.settings.device_batch_size
    batch_size = embedder.batch_size if limit == "auto" else min(embedder.batch_size, limit)

    def make_share(wanted: np.ndarray, stored: set[str]) -> int:
        share = embeddings.in_chunks(wanted)[session.rank :: session.world_size]
        chunks = [
            rows[order[np.searchsorted(ids, chunk, sorter=order)]]
            for chunk in share
            if embeddings.chunk_name(chunk) not in stored
        ]
        if total := sum(map(len, chunks)):
            with (
                loader_for(session, dataset, batch_size, embedder.rules) as loader,
                progress.bar(doing, total, shown=session.rank == 0) as advance,
            ):

                def on_batch(count: int) -> None:
                    session.worked()
                    advance(count)

                for count in embedder.embed(loader, chunks, folder, on_batch):
                    print(f"Saved the embeddings of {count} images", flush=True)
        session.barrier_with_heartbeat()
        return total

    begun, wanted = time.monotonic(), _missing_at_start(session, dataset, folder, ids)
    session.say(f"{doing} {len(wanted):,} of {len(ids):,} images")
    made = make_share(wanted, {entry.path for entry in storage.list_files(folder)})
    rate = session.sum(made)[0] / (time.monotonic() - begun)

    vectors, missing = embeddings.gather(folder, ids, session.heartbeat)
    # Damaged or deleted since the training began. Each rank sees the same files, once all have looked.
    if session.sum(len(missing))[0]:
        make_share(missing, set())
        vectors, missing = embeddings.gather(folder, ids, session.heartbeat)
    if len(missing):
        raise CorruptDataError(f"{folder} lost files during this run. Run it again.")
    return vectors, len(wanted), rate


def _missing_at_start(session: Session, dataset: Dataset, folder: str, ids: np.ndarray) -> np.ndarray:
    location = storage.join(session.job.checkpoints, "wanted.json")
    if session.rank == 0 and not storage.exists(location):
        missing = embeddings.gather(folder, ids, session.heartbeat)[1]
        if dataset.is_streamed:  # neighbours in a shard come in one request
            by_split = (
                dataset.index(split)["image_id"][dataset.storage_order(split)] for split in TRAINING_SPLITS
            )
            stored = np.concatenate(list(by_split))
            missing = stored[np.isin(stored, missing)]
        MissingEmbeddings(image_ids=missing.tolist()).save_once(location)
    session.barrier()
    missing = np.array(MissingEmbeddings.load(location).image_ids, np.uint64)
    return missing[np.isin(missing, ids)]
