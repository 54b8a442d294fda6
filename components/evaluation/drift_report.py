"""The drift command: unlabelled files through a model, a page about them, and a page on which to label some."""

import contextlib
import heapq
import shlex
from collections import Counter
from datetime import datetime, timezone
from typing import Any, NamedTuple

import numpy as np
import simplejpeg

from components.evaluation.drift import compare
from components.evaluation.exporting import dataset_of
from components.labelling import selecting
from components.labelling.labelled import labelled_for
from components.labelling.pool import FILE, GUESSES, Guess, Pool, described
from components.reports import html
from components.sources.rows import Reject
from trainer import storage
from trainer.data import images
from trainer.errors import InputError
from trainer.host.parallel import bounded_map
from trainer.prediction.calibration import Calibration, decoding_for
from trainer.prediction.predictor import PARALLEL_READS, Answer, Input, Predictor, answer_paths
from trainer.storage import overwriting
from trainer.storage.columns import hash64
from trainer.workspace.model_folder import ModelFolder, Preprocessing

STRANGEST, TO_LABEL, CANDIDATES = 16, 48, 384
MOST_FOLDERS = 50
THUMBNAIL_SIDE, THUMBNAIL_QUALITY = 112, 80


class _Seen(NamedTuple):
    path: str
    answer: dict[str, Any]  # a label and its score, or a value and its interval
    strangeness: float

    @classmethod
    def of(cls, path: str, answer: Answer) -> "_Seen":
        said: dict[str, Any] = dict(answer.estimate or {})
        if answer.ranking:
            said["label"], said["score"] = answer.ranking[0]
        return cls(path, said, answer.strangeness or 0.0)

    def described(self) -> dict[str, Any]:
        return {"path": self.path, **self.answer, "strangeness": self.strangeness}


class _Candidate(NamedTuple):
    seen: _Seen
    guess: Guess
    features: np.ndarray


def survey(model: str, version: int | None, paths: list[str], page: str, labelling: str) -> dict[str, Any]:
    """Writes the drift page to `page`, and the labelling page to `labelling`, which lies beside it."""
    folder = ModelFolder.open(model)
    if (calibration := Calibration.of(folder.location)) is None:
        raise InputError(
            f"{model} keeps nothing of what its images looked like: it is from an earlier release, or had no "
            "validation images. Train it again."
        )
    # Files are treated as the validation images were: else the encoder's trace alone could pass for drift.
    predictor = Predictor(model, as_stored=not calibration.header.on_originals)
    every, predicted, unreadable, candidates = list[_Seen](), list[int](), list[Reject](), list[_Candidate]()
    for path, answer in answer_paths(predictor, paths, top=GUESSES):
        if isinstance(answer, str):
            unreadable.append(Reject(path, answer))
            continue
        every.append(_Seen.of(path, answer))
        predicted += answer.ids
        candidates.append(_Candidate(every[-1], Guess.of(answer, predictor.task), answer.features))
        if len(candidates) > 4 * CANDIDATES:  # so that features take no more memory with more files
            candidates = _worthiest(candidates)
    if not every:
        raise selecting.no_readable_image(unreadable)

    comparison = compare(
        calibration,
        predictor.task.answers(decoding_for(predictor.config, calibration)),
        np.array(predicted, int),
        np.array([seen.strangeness for seen in every]),
    )
    every.sort(key=lambda seen: -seen.strangeness)
    lists = {
        "strangest": every[:STRANGEST],
        "unfamiliar": [seen for seen in every if seen.strangeness > 1],
        "to_label": _put_on_page(_worthiest(candidates), folder, predictor, paths, labelling),
    }
    rules, sources = predictor.config.preprocessing, list(map(storage.absolute, paths))
    text = html.render(
        "drift.html",
        model=model,
        version=version,
        sources=sources,
        date=f"{datetime.now(timezone.utc):%Y-%m-%d %H:%M} UTC",
        comparison=comparison,
        folders=_by_folder(every),
        pictures={seen.path: _thumbnail(seen.path, rules) for seen in lists["strangest"] + lists["to_label"]},
        unreadable=unreadable,
        labelling=storage.name(labelling),
        command=shlex.join(["shardline", "select", model, *sources, "--count", "200", "--out", "to-label"]),
        **lists,
    )
    storage.write_bytes(page, overwriting.with_checksum(text.encode(), "<!-- {} -->"))
    result = {name: [seen.described() for seen in found] for name, found in lists.items()}
    result["unreadable"] = [{"path": item.path, "reason": item.reason} for item in unreadable]
    return comparison.model_dump() | result


def _worthiest(candidates: list[_Candidate]) -> list[_Candidate]:
    """Without repeats, and with as many more at random, in case the worthiest are all one burst of near copies."""
    by_hash = {hash64(candidate.features.tobytes()): candidate for candidate in candidates}
    worthiest = heapq.nlargest(CANDIDATES, by_hash, key=lambda key: by_hash[key].guess.worth)
    return [by_hash[key] for key in dict.fromkeys(worthiest + heapq.nsmallest(CANDIDATES, by_hash))]


def _put_on_page(
    candidates: list[_Candidate], model: ModelFolder, predictor: Predictor, paths: list[str], file: str
) -> list[_Seen]:
    """Chooses among the candidates as `select` does, and writes the labelling page."""
    inputs = [Input(each.seen.path, storage.absolute(each.seen.path)) for each in candidates]

    def row(item: Input) -> np.ndarray:
        with contextlib.suppress(OSError, images.UnreadableImage):  # it may have gone since
            return described(item, storage.read_bytes(item.location), predictor)
        return np.zeros((), FILE)

    files = np.array(list(bounded_map(row, inputs, PARALLEL_READS)))
    features = np.stack([each.features for each in candidates])
    pool, dataset = Pool(inputs, files, features, [each.guess for each in candidates]), dataset_of(model)
    labelled = labelled_for(model, dataset, files["image_id"], features.shape[1])
    chosen = selecting.choose(pool, labelled, predictor.task, TO_LABEL).images
    by_path = {each.seen.path: each.seen for each in candidates}
    return [
        by_path[item.path] for item in selecting.write_page(chosen, predictor, dataset, paths, file).inputs
    ]


def _by_folder(every: list[_Seen]) -> list[tuple[str, int, int]]:
    """Each folder with its numbers of images and of unfamiliar ones, those with most of the latter first."""
    counts = Counter(seen.path.rpartition("/")[0] or "." for seen in every)
    unfamiliar = Counter(seen.path.rpartition("/")[0] or "." for seen in every if seen.strangeness > 1)
    return [(folder, counts[folder], count) for folder, count in unfamiliar.most_common(MOST_FOLDERS)]


def _thumbnail(path: str, rules: Preprocessing) -> bytes:
    with contextlib.suppress(OSError, images.UnreadableImage):
        pixels = images.to_pixels(
            storage.read_bytes(storage.absolute(path)), THUMBNAIL_SIDE, rules.background, rules
        )
        return simplejpeg.encode_jpeg(pixels, THUMBNAIL_QUALITY)
    return b""
