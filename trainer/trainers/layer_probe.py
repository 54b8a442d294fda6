"""A linear head on several layers of frozen networks. A smaller probe reads some of a larger one's embeddings."""

from typing import cast

import numpy as np
import torch

from trainer import embeddings
from trainer.data.dataset import TRAINING_SPLITS, Dataset
from trainer.data.sampling import sample_of
from trainer.embeddings import EmbeddingSpec
from trainer.networks import models
from trainer.networks.layer_probe import LayerProbe
from trainer.networks.weights import load_starting_weights
from trainer.session import Session
from trainer.trainers import near_copies, stacked_ridge
from trainer.trainers.embedding import Embedded, embed, image_ids
from trainer.trainers.linear_probe import Rows, export_head
from trainer.trainers.logistic_regression import device_for
from trainer.trainers.teaching import keep_answers
from trainer.training.loop import described, objective_for
from trainer.workspace import Workspace
from trainer.workspace.job import Job


def train(session: Session) -> None:
    whole, search = session.dataset(), session.whole_job
    dataset, candidate = sample_of(whole), search.candidate(session.job.key)
    space = _backbones_space(search, dataset)
    store = space.folder(Workspace(search.output).embeddings)
    if candidate.sources:
        with session.part(search.job_of(search.candidate(candidate.sources[0])), session.logs) as source:
            embedded = _own_columns(session, dataset, _embed(source, dataset, store))
    else:
        embedded = _embed(session, dataset, store)
    network = cast(LayerProbe, embedded.network)
    if candidate == search.lineup[0]:
        plain = embedded.vectors[:, : network.embedding_width]
        if session.rank == 0:  # for the audit
            embeddings.save_missing(store, image_ids(dataset), plain)
        near_copies.find(session, dataset, plain)
    rows = Rows.of(dataset, near_copies.stored(search))
    session.say("Fitting a linear head")
    # One rank solves it all, so the result does not depend on their number.
    if session.rank == 0:
        session.callback(torch.set_num_threads, torch.get_num_threads())
        torch.set_num_threads(session.threads)
        objective = objective_for(session, dataset, device_for(session))
        labels = np.concatenate([dataset.index(split)["label"] for split in TRAINING_SPLITS])
        views = _views(network)
        head, alone = stacked_ridge.fit_head(
            embedded.vectors,
            list(views.values()),
            labels,
            *rows,
            objective,
            device_for(session),
            session.worked,
        )
        keep_answers(session, dataset, embedded.vectors, head.weight, head.bias)
    session.barrier_with_heartbeat()
    if session.rank != 0:
        return export_head(session, whole, embedded, None, space, len(rows.validation))
    of_view = dict(zip(views, alone, strict=True))
    frozen = {part.model: of_view[part.model] for part in candidate.parts if part.model in of_view}
    export_head(session, whole, embedded, head, space, len(rows.validation), frozen_accuracy=frozen)


def _views(network: LayerProbe) -> dict[str, stacked_ridge.View]:
    """Each network's deepest features, all of each network's, and everything. Which is best depends on the images."""
    views: dict[str, stacked_ridge.View] = {}
    for blocks in network.blocks_of_parts:
        model, columns = next(iter(blocks))[0], list(blocks.values())
        views[model] = columns
        if len(columns) > 1:
            views[f"the deepest of {model}"] = columns[:1]
    if len(network.blocks_of_parts) > 1:
        views["all"] = [columns for blocks in network.blocks_of_parts for columns in blocks.values()]
    return views


def _backbones_space(search: Job, dataset: Dataset) -> EmbeddingSpec:
    first = search.job_of(search.lineup[0])
    return EmbeddingSpec.of(first.weights, models.describe_for(first.settings, dataset))


def _embed(session: Session, dataset: Dataset, store: str) -> Embedded:
    return embed(session, dataset, embeddings.probe_folder(store, described(session, dataset)))


def _own_columns(session: Session, dataset: Dataset, larger: Embedded) -> Embedded:
    config = described(session, dataset)
    network = cast(LayerProbe, models.build(config))
    load_starting_weights(network, config, session.job)
    theirs = {
        block: columns
        for blocks in cast(LayerProbe, larger.network).blocks_of_parts
        for block, columns in blocks.items()
    }
    own = [larger.vectors[:, theirs[block]] for blocks in network.blocks_of_parts for block in blocks]
    return larger._replace(network=network, vectors=np.hstack(own))
