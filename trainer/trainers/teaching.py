"""A teacher's logits for the images that a student learns from. They are stored as embeddings are."""

import numpy as np
import torch

from trainer import embeddings, storage
from trainer.data.dataset import Dataset
from trainer.data.sampling import MOST_LOGITS, random_count
from trainer.data.unlabelled import unlabelled_rows
from trainer.embedder import Embedder
from trainer.networks import models, weights
from trainer.session import Session
from trainer.trainers.embedding import stored_or_made
from trainer.workspace.model_folder import ModelFolder

LARGEST_LOGIT = 1e4  # within float16


def taught_rows(dataset: Dataset, with_unlabelled: Dataset) -> np.ndarray:
    """The rows of the train split that the teacher answers for. Of a large dataset's own, they are a sample."""
    added = unlabelled_rows(with_unlabelled)
    room = max(0, MOST_LOGITS // len(dataset.classes) - len(added))
    return np.r_[: min(random_count(dataset, "train"), room), added.start : added.stop].astype(np.int64)


def answers(session: Session, dataset: Dataset, rows: np.ndarray) -> np.ndarray:
    """The logits of the job's teacher for these rows of the train split, as float16. Every rank must call it."""
    teacher = ModelFolder.open(session.job.teacher)
    # Building the teacher draws random numbers, which must not change the student's.
    with torch.random.fork_rng(devices=[]):
        network = weights.finished_network(teacher)
    embedder = Embedder(
        teacher.config().preprocessing,
        network,
        session.accelerator,
        session.settings,
        lambda network, images: models.main_and_auxiliary(network(images))[0].clamp(
            -LARGEST_LOGIT, LARGEST_LOGIT
        ),
    )
    folder = _folder(session, storage.name(teacher.location))
    return stored_or_made(session, dataset, rows, embedder, folder, "Labelling")[0]


def keep_answers(
    session: Session, dataset: Dataset, vectors: np.ndarray, weight: torch.Tensor, bias: torch.Tensor
) -> None:
    """Stores a probe's logits if the search has a student, which spares it a pass through the backbone."""
    if all(candidate.kind != "student" for candidate in session.whole_job.lineup):
        return
    ids = dataset.index("train")["image_id"]
    for rows in embeddings.in_chunks(taught_rows(dataset, dataset)):
        logits = (torch.from_numpy(vectors[rows]).float() @ weight.T + bias).clamp(
            -LARGEST_LOGIT, LARGEST_LOGIT
        )
        embeddings.save(_folder(session, session.job.key), ids[rows], logits.half().numpy())
        session.heartbeat()


def _folder(session: Session, teacher: str) -> str:
    return storage.join(session.whole_job.checkpoints, "logits", teacher)
