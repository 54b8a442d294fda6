"""Asks a deployed version about test images, and compares what it says with what the evaluation said."""

import base64
import csv
import io
import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
from PIL import Image

from components.datasets.corrections import from_text_cell, id_text
from components.platforms.vertex.endpoint import MOST_REQUEST_BYTES
from components.records.champion import dataset_of
from components.records.registry import Version
from trainer import storage
from trainer.data.dataset import Dataset, jpeg_of
from trainer.errors import CorruptDataError, PermanentError
from trainer.storage.documents import Document
from trainer.tasks.multi_label.task import MultiLabel
from trainer.workspace import PREDICTIONS

IMAGES = 40
IMAGES_A_REQUEST = 8  # well within the endpoint's 60 seconds
# The evaluation may have computed in bf16, and an older model's server encodes a stored image once more.
LEAST_AGREEMENT = 0.9
UNDECIDED_BELOW = 0.6  # the evaluation's confidence, where a near tie may fall either way
NEAR_TIE = 0.8  # of the best score
ROUNDING = 1e-6  # of the figures in predictions.csv

Said = tuple[str, float, tuple[float, float] | None]  # a `Question` without its image
Ask = Callable[[list[Any], dict[str, Any]], list[Any]]


class Passed(Document):
    """A record that a version passed its test. Versions never change, so a rollback need not repeat the test."""

    FORMAT = "shardline.try_out"

    summary: str
    warnings: list[str] = []


class Question(NamedTuple):
    jpeg: bytes
    label: str | None = None  # None: any label will do
    confidence: float = 1.0
    interval: tuple[float, float] | None = None  # where the label is a number


class Examination(NamedTuple):
    questions: list[Question]
    needed: int  # answers that must agree
    agreeing: str  # what those do, in words
    warnings: list[str]


def examination_for(version: Version) -> Examination:
    """The strictest test that the remaining files of the version's run allow."""
    try:
        if examination := _from_test_images(version):
            return examination
    except (FileNotFoundError, CorruptDataError):
        pass
    drawn = io.BytesIO()
    Image.radial_gradient("L").convert("RGB").save(drawn, "JPEG")
    warning = (
        f"Version {version.version} has no stored test images, so it was checked only for answering at all. "
        "Check its answers yourself."
    )
    return Examination([Question(drawn.getvalue())], 1, "drawn image got a label", [warning])


def try_out(version: int, examination: Examination, ask: Ask) -> Passed:
    agreed, failed = 0, f"Version {version} failed its try-out, and gets no traffic"
    remedy = "Compare `shardline serve` on that version with its image, or promote another version."
    for questions in _requests(examination.questions):
        instances = [{"b64": base64.b64encode(question.jpeg).decode()} for question in questions]
        answers = ask(instances, {"top_k": 2})
        if len(answers) != len(questions) or not all(_is_answer(answer) for answer in answers):
            said = next((answer for answer in answers if not _is_answer(answer)), answers)
            raise PermanentError(f"{failed}: it answered {str(said)[:300]}. {remedy}")
        agreed += sum(map(agrees, questions, answers))
    summary = f"{agreed} of {len(examination.questions)} {examination.agreeing}"
    if agreed < examination.needed:
        raise PermanentError(f"{failed}: {summary}, and {examination.needed} must. {remedy}")
    return Passed(summary=summary, warnings=examination.warnings)


def agrees(question: Question, answer: dict[str, Any]) -> bool:
    """Whether the server gave the expected label. Scores are not compared, because the server calibrates them."""
    if question.interval:  # the stored image differs a little from the user's file, and so does its value
        return question.interval[0] <= answer.get("value", math.nan) <= question.interval[1]
    if "labels" in answer:
        return question.label in (None, MultiLabel().name_of(answer["labels"]))
    if question.label in (None, answer.get("label")):
        return True
    return question.confidence < UNDECIDED_BELOW and any(
        other["label"] == question.label and other["score"] >= NEAR_TIE * answer["score"]
        for other in answer.get("top", [])
    )


def _is_answer(answer: Any) -> bool:
    return isinstance(answer, dict) and bool({"label", "value"} & answer.keys()) and not answer.get("error")


def _from_test_images(version: Version) -> Examination | None:
    dataset = dataset_of(version)
    if dataset is None or version.lineage is None:
        return None
    index = dataset.index("test")
    index = index[_encoded_size(index["length"].astype(np.int64)) <= MOST_REQUEST_BYTES]
    said = _evaluations_answers(storage.join(storage.parent(version.lineage.report), PREDICTIONS), dataset)
    answers = {
        row: answer
        for row, id_ in enumerate(index["image_id"].tolist())
        if (answer := said.get(id_text(id_)))
    }
    if answers:
        if dataset.task.lists_labels:
            answers = {row: answers[row] for row in _surest(answers)}
        rows = _clear_cases(answers)
        questions = [Question(jpeg, *answers[row]) for row, jpeg in _jpegs(dataset, index, rows)]
        needed = math.ceil(LEAST_AGREEMENT * len(rows))
        return Examination(questions, needed, "test images got the evaluation's answer", [])
    # The measures of the other tasks say nothing of single answers.
    if not len(index) or dataset.task.lists_labels or dataset.task.is_numeric:
        return None
    # Without stored answers there is only the accuracy, which a sample may miss by three standard errors.
    rows = np.random.default_rng(0).permutation(len(index))[:IMAGES].tolist()
    questions = [
        Question(jpeg, dataset.classes[index["label"][row]]) for row, jpeg in _jpegs(dataset, index, rows)
    ]
    accuracy = version.lineage.accuracy or 0.0
    expected = accuracy * len(rows)
    needed = math.floor(expected - 1 - 3 * math.sqrt(expected * (1 - accuracy)))
    return Examination(questions, needed, "test images got their own label", [])


def _evaluations_answers(location: str, dataset: Dataset) -> dict[str, Said]:
    try:
        text = storage.read_bytes(location).decode("utf-8-sig", errors="replace")
    except FileNotFoundError:
        return {}
    try:
        return {
            row["image_id"]: _said(row)
            for row in csv.DictReader(io.StringIO(text, newline=""))
            if row["split"] == "test" and _is_answer_of(dataset, from_text_cell(row["predicted"]))
        }
    except (KeyError, TypeError, ValueError, csv.Error):  # saved again from a spreadsheet, say
        return {}


def _said(row: dict[str, str]) -> Said:
    label = from_text_cell(row["predicted"])
    if "confidence" in row:
        return label, float(row["confidence"]), None
    return label, 1.0, (float(row["low"]) - ROUNDING, float(row["high"]) + ROUNDING)


def _is_answer_of(dataset: Dataset, name: str) -> bool:
    return all(label in dataset.classes for label in dataset.task.labels_in(name))


def _clear_cases(answers: dict[int, Said]) -> list[int]:
    """Picks rows from each class in turn, among the half of its answers that the evaluation was surer of."""
    by_label: dict[str, list[int]] = {}
    for row in sorted(answers, key=lambda row: -answers[row][1]):
        by_label.setdefault(answers[row][0], []).append(row)
    halves = (sorted(rows[: (len(rows) + 1) // 2]) for rows in by_label.values())
    in_turn = itertools.chain.from_iterable(itertools.zip_longest(*halves))
    return [row for row in in_turn if row is not None][:IMAGES]


def _surest(answers: dict[int, Said]) -> list[int]:
    """The rows of the surer half of the answers. A rare multi-label answer mostly has a label just at its threshold."""
    return sorted(answers, key=lambda row: -answers[row][1])[: (len(answers) + 1) // 2]


def _jpegs(dataset: Dataset, index: np.ndarray, rows: Sequence[int]) -> Iterator[tuple[int, bytes]]:
    shards = dataset.shard_locations("test")
    in_order = sorted(rows, key=lambda row: (index["shard"][row], index["offset"][row]))
    for shard, of_shard in itertools.groupby(in_order, key=lambda row: shards[index["shard"][row]]):
        with storage.open_read(shard) as file:
            for row in of_shard:
                file.seek(offset := int(index["offset"][row]))
                yield row, jpeg_of(file.read(int(index["length"][row])), shard, offset)


def _requests(questions: Sequence[Question]) -> Iterator[list[Question]]:
    held: list[Question] = []
    for question in questions:
        size = sum(_encoded_size(len(other.jpeg)) for other in (*held, question))
        if held and (size > MOST_REQUEST_BYTES or len(held) == IMAGES_A_REQUEST):
            yield held
            held = []
        held.append(question)
    yield held


def _encoded_size(size: Any) -> Any:
    return size * 4 // 3 + 20
