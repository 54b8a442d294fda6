"""The drift command: unlabelled files through a model, and a page about them."""

import contextlib
import heapq
from collections.abc import Iterable
from typing import Any, NamedTuple

import numpy as np
import simplejpeg

from components.evaluation.drift import compare
from components.reports import html
from trainer import storage
from trainer.data import images
from trainer.errors import InputError
from trainer.prediction.calibration import Calibration, decoding_for
from trainer.prediction.predictor import Predictor, answer_paths
from trainer.workspace.model_folder import ModelFolder, Preprocessing

STRANGEST, TO_LABEL, CANDIDATES = 16, 48, 192
THUMBNAIL_SIDE, THUMBNAIL_QUALITY = 112, 80


class _Seen(NamedTuple):
    path: str
    answer: dict[str, Any]  # a label and its score, or a value and its interval
    strangeness: float
    features: np.ndarray
    confidence: float

    @property
    def worth(self) -> float:
        """A label teaches most where the model doubts, or has seen nothing alike."""
        return 1 - self.confidence + min(1.0, self.strangeness / 2) ** 2

    def described(self) -> dict[str, Any]:
        return {"path": self.path, **self.answer, "strangeness": self.strangeness}


def survey(model: str, paths: Iterable[str], page: str) -> dict[str, Any]:
    if (calibration := Calibration.of(ModelFolder.open(model).location)) is None:
        raise InputError(
            f"{model} keeps nothing of what its images looked like: it is from an earlier release, or had no "
            "validation images. Train it again."
        )
    # Files are treated as the validation images were: else the encoder's trace alone could pass for drift.
    predictor = Predictor(model, as_stored=not calibration.header.on_originals)
    predicted, strangeness, unreadable = [], [], []
    kept: list[_Seen] = []
    for path, answer in answer_paths(predictor, paths):
        if isinstance(answer, str):
            unreadable.append({"path": path, "reason": answer})
            continue
        said: dict[str, Any] = dict(answer.estimate or {})
        if answer.ranking:
            said["label"], said["score"] = answer.ranking[0]
        kept.append(_Seen(path, said, answer.strangeness or 0.0, answer.features, answer.confidence))
        predicted += answer.ids
        strangeness.append(kept[-1].strangeness)
        if len(kept) > 8 * CANDIDATES:  # so that features take no more memory with more files
            kept = list({id(seen): seen for seen in (*_strangest(kept), *_worthiest(kept))}.values())
    if not kept:
        first = "{path}: {reason}".format(**unreadable[0]) if unreadable else "no path was given"
        raise InputError(f"There is no readable image ({first}). Name image files, or folders of them.")

    comparison = compare(
        calibration,
        predictor.task.answers(decoding_for(predictor.config, calibration)),
        np.array(predicted, int),
        np.array(strangeness),
    )
    lists = {"strangest": _strangest(kept), "to_label": _spread_out(_worthiest(kept))}
    rules = predictor.config.preprocessing
    pictures = {
        path: _thumbnail(path, rules) for path in {seen.path for found in lists.values() for seen in found}
    }
    text = html.render(
        "drift.html", model=model, comparison=comparison, pictures=pictures, unreadable=unreadable, **lists
    )
    storage.write_bytes(page, text.encode(errors="backslashreplace"))
    described = {name: [seen.described() for seen in found] for name, found in lists.items()}
    return comparison.model_dump() | described | {"unreadable": unreadable}


def _strangest(kept: list[_Seen]) -> list[_Seen]:
    return heapq.nlargest(STRANGEST, kept, key=lambda seen: seen.strangeness)


def _worthiest(kept: list[_Seen]) -> list[_Seen]:
    return heapq.nlargest(CANDIDATES, kept, key=lambda seen: seen.worth)


def _spread_out(candidates: list[_Seen]) -> list[_Seen]:
    """Picks images to label that are each worth much and far from those before, so that no label is spent on a copy."""
    unit = np.stack([seen.features for seen in candidates]).astype(float)
    unit /= np.maximum(1e-12, np.linalg.norm(unit, axis=1, keepdims=True))
    worth, apart, chosen = np.array([seen.worth for seen in candidates]), np.full(len(unit), 2.0), []
    for _ in range(min(TO_LABEL, len(candidates))):
        chosen.append(best := int((worth * apart).argmax()))
        apart = np.minimum(apart, np.linalg.norm(unit - unit[best], axis=1))
        apart[best], worth[best] = -1, 1
    return [candidates[place] for place in chosen]


def _thumbnail(path: str, rules: Preprocessing) -> bytes:
    with contextlib.suppress(OSError, images.UnreadableImage):  # it may have gone since
        pixels = images.to_pixels(
            storage.read_bytes(storage.absolute(path)), THUMBNAIL_SIDE, rules.background, rules
        )
        return simplejpeg.encode_jpeg(pixels, THUMBNAIL_QUALITY)
    return b""
