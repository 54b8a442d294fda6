"""A linear head on the frozen backbone's last features, exported as an ordinary timm model."""

from typing import Any, NamedTuple

import numpy as np
import torch

from trainer.data.dataset import TRAINING_SPLITS, Dataset
from trainer.data.groups import Sample, pairs_within, units_of, with_copy_in_train
from trainer.data.sampling import sample_of, validation_note
from trainer.embeddings import SPACE, EmbeddingSpec
from trainer.networks import models
from trainer.session import Session
from trainer.trainers import near_copies
from trainer.trainers.embedding import Embedded, embed
from trainer.trainers.logistic_regression import Head, device_for, fit_head
from trainer.trainers.teaching import keep_answers
from trainer.training.loop import described, model_files, objective_for
from trainer.training.meter import peak_memory
from trainer.workspace.model_folder import Epoch

WORTH_THREADS = 50_000_000  # multiply-adds in one pass; below it, threads only wait for each other


class Rows(NamedTuple):
    """What a head is fitted and scored on, among the images of train and then validation."""

    train_count: int
    validation: np.ndarray  # those with no copy in train
    units: np.ndarray

    @classmethod
    def of(cls, dataset: Dataset, near: np.ndarray | None) -> "Rows":
        near, train_count = pairs_within(dataset, near), dataset.count("train")
        validation = Sample.of(dataset, "validation", with_copy_in_train(dataset, near)).rows
        return cls(train_count, train_count + validation, units_of(dataset, near))


def train(session: Session) -> None:
    whole = session.dataset()
    dataset = sample_of(whole)
    embedded = embed(session, dataset)
    rows = Rows.of(dataset, near_copies.find(session, dataset, embedded.vectors))
    session.say("Fitting a linear head")
    labels = np.concatenate([dataset.index(split)["label"] for split in TRAINING_SPLITS])
    objective = objective_for(session, dataset, device_for(session))
    if embedded.vectors.size * len(dataset.classes) < WORTH_THREADS:
        session.callback(torch.set_num_threads, torch.get_num_threads())
        torch.set_num_threads(1)
    head = fit_head(session, embedded.vectors, labels, *rows, objective)
    if session.rank == 0:
        keep_answers(session, dataset, embedded.vectors, head.weight, head.bias)
    session.barrier_with_heartbeat()
    space = EmbeddingSpec.of(session.job.weights, described(session, dataset))
    export_head(session, whole, embedded, head, space, len(rows.validation))


def export_head(
    session: Session,
    whole: Dataset,
    embedded: Embedded,
    head: Head | None,
    space: EmbeddingSpec,
    validated: int,
    **summary: Any,
) -> None:
    """Every rank must call it, and only rank 0 needs the `head`."""
    memory = peak_memory(session)
    if head is None or session.rank != 0:
        return session.export({})
    dataset = sample_of(whole)
    models.set_head(embedded.network, head.weight, head.bias)
    session.export(
        embedded.network.state_dict(),
        model_files(session, described(session, dataset), whole, None) | {SPACE: space.to_bytes()},
        epochs=[
            Epoch(
                epoch=1,
                loss=head.loss,
                validation_loss=head.validation_loss,
                validation_accuracy=head.validation_accuracy,
                validation_count=validated,
            )
        ],
        best_epoch=1,
        images_per_second=embedded.images_per_second,
        bottleneck="The backbone stayed frozen, so this model took only the images' embeddings and a linear head.",
        embedded=embedded.new,
        cross_validated_accuracy=head.cross_validated_accuracy,
        learning_curve=head.learning_curve,
        sample=f"{_fitting_note(dataset, whole)} {validation_note(whole)}".strip(),
        **memory,
        **summary,
    )


def _fitting_note(sample: Dataset, whole: Dataset) -> str:
    count, of = sample.count("train"), whole.count("train")
    return f"Fitted on a fixed sample of {count:,} of {of:,} training images." if count < of else ""
