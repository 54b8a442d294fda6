"""Trains a small network on the labels and on a teacher's logits, which unlabelled images have too."""

import numpy as np
import torch

from trainer.data.unlabelled import unlabelled_rows, with_unlabelled
from trainer.session import Session
from trainer.tasks.objective import Objective
from trainer.trainers import teaching
from trainer.trainers.fine_tune import train_candidate
from trainer.training.loop import Lessons, objective_for

LABEL_SHARE = 0.5  # of a labelled image's loss


def train(session: Session) -> None:
    dataset = session.dataset()
    images = with_unlabelled(dataset, session.job.unlabelled)
    rows = teaching.taught_rows(dataset, images)
    logits = teaching.answers(session, images, rows)
    session.accelerator.reset_memory_stats()
    objective = objective_for(session, dataset, session.device)
    loss = Distillation(
        objective, images.index("train")["label"], unlabelled_rows(images).start, rows, logits
    )
    train_candidate(session, Lessons(images, loss))


class Distillation:
    """A training loss that is given each image's row in the train split, and not its label."""

    def __init__(
        self, task: Objective, labels: np.ndarray, labelled: int, taught: np.ndarray, logits: np.ndarray
    ) -> None:
        """The first `labelled` rows have labels. `logits` are the teacher's for the sorted rows in `taught`."""
        self._task, self._labels, self._labelled = task, labels, labelled
        self._taught, self._logits = taught, logits
        self._blank = task.targets(torch.zeros(1, dtype=torch.int64))

    def targets(self, labels: torch.Tensor) -> torch.Tensor:
        """For each row, side by side: the label's share of the loss, the teacher's logits, and the task's targets."""
        rows = labels.numpy()
        places = np.searchsorted(self._taught, rows).clip(max=len(self._taught) - 1)
        share = (rows < self._labelled) * np.where(self._taught[places] == rows, LABEL_SHARE, 1)
        own = self._task.targets(torch.from_numpy(self._labels[rows].astype(np.int64)))
        return torch.from_numpy(
            np.column_stack([share, self._logits[places], own.numpy()]).astype(np.float32)
        )

    def losses(self, logits: torch.Tensor, targets: torch.Tensor, smoothing: float = 0.0) -> torch.Tensor:
        end = 1 + logits.shape[1]
        share, teacher = targets[:, 0], targets[:, 1:end]
        own = targets[:, end:].reshape(-1, *self._blank.shape[1:]).to(self._blank.dtype)
        taught = self._task.distillation_losses(logits, teacher)
        return (1 - share) * taught + share * self._task.losses(logits, own, smoothing)
