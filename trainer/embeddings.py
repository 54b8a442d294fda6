"""One vector for each image from a frozen backbone, made once and kept in datasets/embeddings/<space>/.

A space is one backbone, size and way of storing the images. Its files never change. Each of its subfolders holds
the wider vectors of a layer probe, or those of the unlabelled images that `select` has seen.
"""

import hashlib
from collections.abc import Callable
from typing import Any

import numpy as np

from trainer import storage
from trainer.data.dataset import Manifest
from trainer.errors import CorruptDataError
from trainer.host.parallel import bounded_map
from trainer.settings import digest
from trainer.storage.arrays import pack, unpack
from trainer.storage.documents import Document
from trainer.workspace.model_folder import ModelConfig, ModelFolder, Preprocessing

SPACE = "embeddings.json"  # in the folder of a model whose run made embeddings
# Raise this when a backbone starts to give other vectors for the same image, so that stored ones are made again.
EMBEDDING_VERSION = 1
# A kill loses one chunk on each rank. Large sets get larger ones, so that there are not too many files.
SMALLEST_CHUNK, LARGEST_CHUNK, CHUNKS = 128, 2048, 256


class EmbeddingSpec(Document):
    FORMAT = "shardline.embedding-space"

    weights: str  # a file in the workspace's inputs, by name
    architecture: str
    model_args: dict[str, Any]
    preprocessing: Preprocessing

    @classmethod
    def of(cls, weights: str, config: ModelConfig) -> "EmbeddingSpec":
        return cls(
            weights=storage.name(weights),
            architecture=config.architecture,
            model_args=config.model_args,
            preprocessing=config.preprocessing,
        )

    @classmethod
    def of_model(cls, model: ModelFolder) -> "EmbeddingSpec | None":
        has_one = SPACE in model.completion.sha256
        return cls.from_bytes(model.read(SPACE), storage.join(model.location, SPACE)) if has_one else None

    @classmethod
    def of_features(cls, model: ModelFolder) -> "EmbeddingSpec | None":
        """The space whose embeddings are the model's own features, as they are while its backbone is unchanged."""
        space, config = cls.of_model(model), model.config()
        if space is None or config.int8_weights:
            return None
        if config.parts:
            return space if config.parts[0].is_whole and config.parts[0].weights == space.weights else None
        return None if model.completion.training.steps else space

    def fits(self, manifest: Manifest) -> bool:
        """Whether a dataset stores its images as those of this space were stored."""
        rules = self.preprocessing
        is_stored_alike = (rules.shorter_side, rules.background) == (
            manifest.shorter_side,
            manifest.background,
        )
        return is_stored_alike and rules.mapping == manifest.mapping

    def folder(self, embeddings: str) -> str:
        rules = self.preprocessing.model_dump()
        return storage.join(
            embeddings, digest(EMBEDDING_VERSION, self.weights, self.architecture, self.model_args, rules)
        )


class ChunkHeader(Document):
    FORMAT = "shardline.embeddings"


def features_folder(model: ModelFolder, embeddings: str) -> str:
    """Where vectors that are this model's own features are stored."""
    space = EmbeddingSpec.of_features(model)
    return space.folder(embeddings) if space else storage.join(embeddings, model.weights_sha256[:16])


def in_chunks(items: np.ndarray) -> list[np.ndarray]:
    size = int(
        np.clip(len(items) // CHUNKS // SMALLEST_CHUNK * SMALLEST_CHUNK, SMALLEST_CHUNK, LARGEST_CHUNK)
    )
    return [items[start : start + size] for start in range(0, len(items), size)]


def chunk_name(image_ids: np.ndarray) -> str:
    return f"{hashlib.sha256(image_ids.tobytes()).hexdigest()[:24]}.npz"


def save(folder: str, image_ids: np.ndarray, vectors: np.ndarray) -> None:
    packed = pack(ChunkHeader(), image_ids=image_ids, vectors=vectors)
    storage.write_bytes(storage.join(folder, chunk_name(image_ids)), packed)


def probe_folder(backbones: str, probe: ModelConfig) -> str:
    """Where a layer probe's vectors lie: inside its backbone's folder, so that `clean` keeps or removes both."""
    return storage.join(backbones, digest(probe.model_dump(include={"parts", "preprocessing"})))


def save_missing(folder: str, ids: np.ndarray, vectors: np.ndarray) -> None:
    for rows in in_chunks(np.flatnonzero(np.isin(ids, gather(folder, ids)[1]))):
        save(folder, ids[rows], vectors[rows])


def gather(
    folder: str, ids: np.ndarray, on_progress: Callable[[], object] = lambda: None
) -> tuple[np.ndarray, np.ndarray]:
    """A float16 row for each id, and the ids whose row is blank."""
    names = (entry.path for entry in storage.list_files(folder))
    files = sorted(name for name in names if name.endswith(".npz") and "/" not in name)
    order, found = np.argsort(ids), np.zeros(len(ids), bool)
    vectors = np.zeros((len(ids), 0), np.float16)
    for chunk in bounded_map(_load, (storage.join(folder, file) for file in files), threads=16):
        on_progress()
        if chunk is None:
            continue
        chunk_ids, chunk_vectors = chunk
        if not vectors.size:
            vectors = np.zeros((len(ids), chunk_vectors.shape[1]), np.float16)
        rows = order[np.searchsorted(ids, chunk_ids, sorter=order).clip(max=len(ids) - 1)]
        used = ids[rows] == chunk_ids
        vectors[rows[used]], found[rows[used]] = chunk_vectors[used], True
    return vectors, ids[~found]


def _load(location: str) -> tuple[np.ndarray, np.ndarray] | None:
    """None for a damaged file, which the zip's own checksums show: its images are embedded again."""
    try:
        _, chunk = unpack(ChunkHeader, storage.read_bytes(location), location)
        return chunk["image_ids"], chunk["vectors"]
    except (FileNotFoundError, KeyError, CorruptDataError):
        return None
