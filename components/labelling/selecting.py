"""The select command: from unlabelled files to the page on which the most useful of them are labelled."""

import contextlib
import itertools
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from components.datasets.new_labels import NewLabels
from components.labelling import page, ranking
from components.labelling.copies import HASHES, SAMPLE, Copies
from components.labelling.labelled import Labelled, labelled_for, workspace_of
from components.labelling.pool import Guess, Pool, PoolStore, listed
from components.reports.decision_page import PREVIEW_SIDE, preview
from components.sources.rows import Reject
from trainer import storage
from trainer.data import images
from trainer.data.dataset import Dataset
from trainer.embeddings import features_folder
from trainer.errors import InputError
from trainer.host import progress
from trainer.host.parallel import bounded_map
from trainer.prediction.predictor import PARALLEL_READS, Predictor
from trainer.storage import overwriting
from trainer.storage.columns import hash64
from trainer.tasks.task import Task
from trainer.workspace.model_folder import ModelFolder

MOST_CHOSEN = 5000  # the page holds their pictures
CHECKED_AT_ONCE = 128
SURE = 0.9
STAND_INS = 32


class Choice(NamedTuple):
    images: Pool  # the most useful first
    labelled: int  # files that were passed over, since they have a label or were skipped
    copies: int  # and those that were, since they are copies


class Selected(NamedTuple):
    choice: Choice
    readable: int
    embedded: int
    unreadable: list[Reject]


def select(model: ModelFolder, dataset: Dataset | None, paths: list[str], count: int, file: str) -> Selected:
    """Writes the page to `file`."""
    inputs, predictor = listed(paths), Predictor(model.location)
    store = PoolStore(_store_for(model, dataset, storage.parent(file)), predictor, model.weights_sha256)
    pool = store.pool_of(inputs)
    if not pool.inputs:
        raise no_readable_image(store.unreadable)
    embedded, readable = store.embedded, len(pool.inputs)
    labelled = labelled_for(model, dataset, pool.files["image_id"], pool.vectors.shape[1])
    if not len(labelled.train_labels):  # only the model itself can then say what is doubtful
        pool = store.with_guesses(pool)
    choice = choose(pool, labelled, predictor.task, count)
    shown = write_page(store.with_guesses(choice.images), predictor, dataset, paths, file)
    return Selected(choice._replace(images=shown), readable, embedded, store.unreadable)


def no_readable_image(unreadable: list[Reject]) -> InputError:
    first = "{}: {}".format(*unreadable[0]) if unreadable else "no path was given"
    return InputError(f"There is no readable image ({first}). Name image files, or folders of them.")


def choose(pool: Pool, labelled: Labelled, task: Task, count: int) -> Choice:
    """Up to `count` images, of which none is labelled or a copy. The order of the files makes no difference."""
    by_path = np.array(sorted(range(len(pool.inputs)), key=lambda row: pool.inputs[row].location))
    distinct = by_path[np.unique(pool.files["image_id"][by_path], return_index=True)[1]]
    rows, answered = distinct[~labelled.in_pool[distinct]], distinct[labelled.in_pool[distinct]]
    passed_over = int(labelled.in_pool.sum())
    repeats = len(pool.inputs) - passed_over - len(rows)
    if not len(rows):
        return Choice(pool.take(rows), passed_over, repeats)

    hashes, vectors = pool.files[list(HASHES.names or ())].astype(HASHES), pool.vectors
    copies = Copies(
        np.concatenate([labelled.hashes, hashes[answered]]),
        np.concatenate([labelled.vectors, vectors[answered]]),
        hashes[rows[:SAMPLE]],
        vectors[rows[:SAMPLE]],
    )
    order, chosen, refused = _ranked(pool, rows, answered, labelled, task, count), list[int](), list[int]()
    with progress.bar("Choosing", count) as advance:
        for is_last_resort, offered in ((False, order), (True, iter(refused))):
            while some := list(itertools.islice(offered, min(CHECKED_AT_ONCE, count - len(chosen)))):
                is_new = copies.admit(hashes[some], vectors[some], is_last_resort)
                chosen += itertools.compress(some, is_new)
                refused += [] if is_last_resort else itertools.compress(some, ~is_new)
                advance(int(is_new.sum()))
    return Choice(pool.take(chosen), passed_over, repeats + len(set(refused) - set(chosen)))


def _ranked(
    pool: Pool, rows: np.ndarray, answered: np.ndarray, labelled: Labelled, task: Task, count: int
) -> Iterator[int]:
    vectors, train = pool.vectors[rows], labelled.vectors[: len(labelled.train_labels)]
    space = ranking.Space(np.concatenate([vectors[:SAMPLE], train[:SAMPLE]]))
    if len(train):
        doubt = ranking.doubts(space, vectors, train, labelled.train_labels, task.margins)
    else:
        doubt = np.array([guess.worth if (guess := pool.guesses[row]) else 0.0 for row in rows])
        # The images that the model is surest of stand in for those that it has learnt.
        train = vectors[np.argsort(doubt, kind="stable")[: min(STAND_INS, len(rows) // 2)]]
    # Answers that no model has learnt yet cover their part of the pool too.
    covered = np.concatenate([train, pool.vectors[answered]])
    return (int(rows[place]) for place in ranking.ranked(space, vectors, doubt, covered, count))


def write_page(
    chosen: Pool, predictor: Predictor, dataset: Dataset | None, paths: list[str], file: str
) -> Pool:
    """Returns the images that are on the page. One that has changed or gone meanwhile is not."""
    previews = list(_previews(chosen, predictor))
    shown = chosen.take([row for row, jpeg in enumerate(previews) if jpeg])
    items = [
        page.ToLabel(image_id, item.location, jpeg, guess.labels if guess else [], _note(guess))
        for image_id, item, jpeg, guess in zip(
            shown.files["image_id"].tolist(), shown.inputs, filter(None, previews), shown.guesses, strict=True
        )
    ]
    # Every version of a model shares its answers in the browser, so a new page loses none.
    name = workspace_of(dataset).location if dataset else predictor.location
    classes = [] if predictor.task.is_numeric else predictor.config.classes
    known = NewLabels.of(workspace_of(dataset)) if dataset else NewLabels()
    text = page.render(items, predictor.task, classes, name, list(map(storage.absolute, paths)), known)
    storage.write_bytes(file, overwriting.with_checksum(text.encode(), "<!-- {} -->"))
    return shown


def _store_for(model: ModelFolder, dataset: Dataset | None, out: str) -> str:
    """Models on one frozen backbone share a folder. It is in their workspace, if that can be written to."""
    root = storage.join(out, "embeddings")
    if dataset and model.location.startswith(f"{(workspace := workspace_of(dataset)).location}/"):
        with contextlib.suppress(InputError):
            storage.require_writable(workspace.embeddings, "--out")
            root = workspace.embeddings
    return storage.join(features_folder(model, root), "pool")


def _previews(chosen: Pool, predictor: Predictor) -> Iterator[bytes]:
    rules = predictor.config.preprocessing

    def of_row(row: int) -> bytes:
        with contextlib.suppress(OSError, InputError, images.UnreadableImage):
            data = storage.read_bytes(chosen.inputs[row].location)
            if hash64(data) == int(chosen.files["image_id"][row]):
                with predictor.decoders:
                    return preview(images.to_pixels(data, PREVIEW_SIDE, rules.background, rules))
        return b""

    with progress.bar("Making the page", len(chosen.inputs)) as advance:
        for jpeg in bounded_map(of_row, range(len(chosen.inputs)), PARALLEL_READS):
            advance()
            yield jpeg


def _note(guess: Guess | None) -> str:
    if guess and guess.strangeness > 1:
        return "Unlike the training images"
    return "The model is unsure" if guess and guess.confidence < SURE else "Like other images without a label"
