"""The pool: the unlabelled files from which `select` chooses, each with its embedding and the model's guess.

A file goes through the model once. What comes out is stored in chunks, which are found again by the file's place and
stamp, or by the image's id after a move.
"""

import hashlib
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from components.datasets.detail_hash import details_of
from components.datasets.perceptual_hash import hashes_of, miniature
from components.labelling.copies import HASHES
from components.sources.rows import Reject
from trainer import storage
from trainer.data.images import to_pixels
from trainer.errors import CorruptDataError, InputError
from trainer.host import progress
from trainer.host.parallel import bounded_map
from trainer.prediction.predictor import Answer, Input, Predictor, answer_inputs, inputs_at
from trainer.settings import digest
from trainer.storage.arrays import pack, unpack
from trainer.storage.columns import hash64
from trainer.storage.documents import Document
from trainer.tasks.label_numbers import number_name
from trainer.tasks.task import Task

MOST_FILES = 1_000_000
GUESSES = 4
CHUNK = 256  # images; a kill loses one chunk
FILE = np.dtype([("key", "<u8"), ("image_id", "<u8"), *HASHES.descr])
_MOVED = "its embedding is stored already"


class Guess(NamedTuple):
    labels: list[tuple[str, float | None]]  # label names with their probabilities, the model's answer first
    confidence: float
    strangeness: float  # above 1 the image is unfamiliar

    @classmethod
    def of(cls, answer: Answer, task: Task) -> "Guess":
        labels: list[tuple[str, float | None]] = [(name, round(score, 4)) for name, score in answer.ranking]
        if answer.estimate:
            labels = [(number_name(float(f"{answer.estimate['value']:.5g}")), None)]
        elif answer.labels is not None:
            labels = [(task.name_of(answer.labels), round(answer.confidence, 4))]
        return cls(labels, answer.confidence, answer.strangeness or 0.0)

    @property
    def worth(self) -> float:
        """A label teaches most where the model doubts, or has seen nothing alike."""
        return 1 - self.confidence + min(1.0, self.strangeness / 2) ** 2


class Pool(NamedTuple):
    """Each field has a row for each file."""

    inputs: list[Input]
    files: np.ndarray  # of FILE
    vectors: np.ndarray
    guesses: list[Guess | None]  # None where only another model has seen the image

    def take(self, rows: Sequence[int] | np.ndarray) -> "Pool":
        inputs, guesses = [self.inputs[row] for row in rows], [self.guesses[row] for row in rows]
        return Pool(inputs, self.files[rows], self.vectors[rows], guesses)


class Chunk(Document):
    """The header of a file with the arrays `files` and `vectors`."""

    FORMAT = "shardline.pool"

    model: str  # whose guesses they are
    guesses: list[Guess | None]


class _Seen(NamedTuple):
    file: np.ndarray
    vector: np.ndarray
    guess: Guess | None


def listed(paths: Iterable[str]) -> list[Input]:
    """Each file once."""
    inputs: dict[str, Input] = {}
    for path in paths:
        inputs |= {item.location or item.path: item for item in inputs_at(path, MOST_FILES + 1)}
        if len(inputs) > MOST_FILES:
            raise InputError(
                f"With {path} there are more than {MOST_FILES:,} files to choose from, which is the limit. "
                "Name a folder with a part of them."
            )
    return list(inputs.values())


def described(item: Input, data: bytes, predictor: Predictor) -> np.ndarray:
    """The file's row of FILE, with the hashes that the prepare step would give it."""
    rules = predictor.config.preprocessing
    with predictor.decoders:
        pixels = to_pixels(data, rules.shorter_side, rules.background, rules)
    small, aspect = [miniature(pixels)], [pixels.shape[1] / pixels.shape[0]]
    hashes = hashes_of([0], small, aspect)["likeness"][0], details_of([0], small)["detail"][0]
    return np.array((_key(item), hash64(data), *hashes), FILE)


class PoolStore:
    """The chunks in `folder`, whose vectors are all of the kind that the predictor's features are."""

    def __init__(self, folder: str, predictor: Predictor, weights_sha256: str) -> None:
        self._folder, self._predictor = folder, predictor
        self._model = digest(weights_sha256, predictor.decision.model_dump(), bool(predictor.calibration))
        self.unreadable: list[Reject] = []
        self.embedded = 0

    def pool_of(self, inputs: list[Input]) -> Pool:
        """The readable ones among these files. Only those that are not stored go through the model."""
        keys = [0 if item.fault else _key(item) for item in inputs]
        by_key, stored_ids = self._stored("key", keys)
        new = [item for item, key in zip(inputs, keys, strict=True) if key not in by_key]
        moved: list[np.ndarray] = []
        by_key |= self._saved(self._through_model(new, "Embedding", stored_ids, moved))
        if moved:
            by_id = self._stored("image_id", [int(file["image_id"]) for file in moved])[0]
            by_key |= self._saved(by_id[int(file["image_id"])]._replace(file=file) for file in moved)
        seen = [by_key[key] for key in keys if key in by_key]
        return Pool(
            [item for item, key in zip(inputs, keys, strict=True) if key in by_key],
            *_arrays(seen),
            [each.guess for each in seen],
        )

    def with_guesses(self, pool: Pool) -> Pool:
        """Asks the model about the images that only another one has seen. Those that it cannot read have no guess."""
        new = [item for item, guess in zip(pool.inputs, pool.guesses, strict=True) if guess is None]
        by_key = self._saved(self._through_model(new, "Guessing the labels", set(), []))
        pairs = zip(pool.files["key"].tolist(), pool.guesses, strict=True)
        return pool._replace(guesses=[by_key[key].guess if key in by_key else guess for key, guess in pairs])

    def _through_model(
        self, inputs: list[Input], title: str, stored_ids: set[int], moved: list[np.ndarray]
    ) -> Iterator[_Seen]:
        """Files whose image has one of the `stored_ids` go into `moved` instead."""
        predictor, files = self._predictor, {}

        def render(item: Input, data: bytes) -> np.ndarray | str:
            files[item] = described(item, data, predictor)
            return _MOVED if int(files[item]["image_id"]) in stored_ids else predictor.square(data)

        with progress.bar(title, len(inputs), shown=bool(inputs)) as advance:
            for item, answer in answer_inputs(predictor, inputs, GUESSES, render):
                advance()
                if not isinstance(answer, str):
                    self.embedded += 1
                    yield _Seen(files.pop(item), _halved(answer.features), Guess.of(answer, predictor.task))
                elif answer == _MOVED:
                    moved.append(files.pop(item))
                else:
                    self.unreadable.append(Reject(item.path, answer))

    def _saved(self, made: Iterable[_Seen]) -> dict[int, _Seen]:
        seen: list[_Seen] = []
        for each in made:
            seen.append(each)
            if len(seen) % CHUNK == 0:
                self._save(seen[-CHUNK:])
        if rest := len(seen) % CHUNK:
            self._save(seen[-rest:])
        return {int(each.file["key"]): each for each in seen}

    def _save(self, seen: list[_Seen]) -> None:
        files, vectors = _arrays(seen)
        header = Chunk(model=self._model, guesses=[each.guess for each in seen])
        name = hashlib.sha256(header.to_bytes() + files.tobytes()).hexdigest()[:24]
        storage.write_bytes(
            storage.join(self._folder, f"{name}.npz"), pack(header, files=files, vectors=vectors)
        )

    def _stored(self, field: str, wanted: list[int]) -> tuple[dict[int, _Seen], set[int]]:
        """The stored images that have a wanted value in this field of FILE, and the ids of all stored images."""
        values, found, ids = set(wanted), dict[int, _Seen](), set[int]()
        names = sorted(
            entry.path for entry in storage.list_files(self._folder) if entry.path.endswith(".npz")
        )
        for header, files, vectors in filter(None, bounded_map(self._load, names, threads=8)):
            ids.update(files["image_id"].tolist())
            for row, value in enumerate(files[field].tolist()):
                if value in values and (value not in found or found[value].guess is None):
                    guess = header.guesses[row] if header.model == self._model else None
                    found[value] = _Seen(files[row], vectors[row], guess)
        return found, ids

    def _load(self, name: str) -> tuple[Chunk, np.ndarray, np.ndarray] | None:
        """None for a damaged chunk, whose images are then embedded again."""
        location = storage.join(self._folder, name)
        try:
            header, arrays = unpack(Chunk, storage.read_bytes(location), location)
            return header, arrays["files"], arrays["vectors"]
        except (FileNotFoundError, KeyError, CorruptDataError):
            return None


def _key(item: Input) -> int:
    return hash64(f"{item.location}\0{item.stamp}")


def _halved(features: np.ndarray) -> np.ndarray:
    """Only a vector's direction is used, so it is scaled to fit 16 bits."""
    return (features / max(1e-12, np.abs(features).max())).astype(np.float16)


def _arrays(seen: list[_Seen]) -> tuple[np.ndarray, np.ndarray]:
    return np.array([each.file for each in seen], FILE), np.array([each.vector for each in seen], np.float16)
