"""The cheapest candidate: a linear head on the frozen backbone, exported as an ordinary timm model."""

import numpy as np
import torch

from trainer.auto.embeddings import embed
from trainer.auto.linear import device_for, fit_head
from trainer.data.dataset import TRAINING_SPLITS, Dataset
from trainer.networks import models
from trainer.networks.weights import load_starting_weights
from trainer.session import Session
from trainer.training.loop import described, model_files
from trainer.training.meter import peak_memory
from trainer.training.objectives import objective_for
from trainer.workspace.embeddings import SPACE, Space
from trainer.workspace.model_folder import Epoch

WORTH_THREADS = 50_000_000  # multiply-adds in one pass; below it, threads only wait for each other


def train(session: Session, embeddings: str) -> None:
    job, accelerator = session.job, session.accelerator
    dataset = Dataset.open(job.data, session.scratch.downloads)
    config = described(session, dataset)
    network = models.build(config)
    load_starting_weights(network, config, job)
    network.eval().to(session.device)
    layout = accelerator.layout_for(network)
    normalise = models.Normalise(config.preprocessing, layout).to(session.device)

    @torch.no_grad()
    def features(images: torch.Tensor) -> torch.Tensor:
        with accelerator.autocast():
            found = models.features_of(network, normalise(images))
        accelerator.end_step()
        return found

    space = Space.of(job.weights, config)
    embedded = embed(session, dataset, space.folder(embeddings), config.preprocessing, features)

    session.say("Fitting a linear head")
    labels = np.concatenate([dataset.index(split)["label"] for split in TRAINING_SPLITS])
    objective = objective_for(dataset, session.settings, device_for(session))
    if embedded.vectors.size * config.num_classes < WORTH_THREADS:
        session.callback(torch.set_num_threads, torch.get_num_threads())
        torch.set_num_threads(1)
    head = fit_head(session, embedded.vectors, labels, dataset.count("train"), objective)
    models.set_head(network, head.weight, head.bias)
    session.export(
        network.state_dict(),
        model_files(session, config, dataset, None) | {SPACE: space.to_bytes()}
        if session.rank == 0
        else None,
        epochs=[
            Epoch(
                epoch=1,
                loss=head.loss,
                validation_loss=head.validation_loss,
                validation_accuracy=head.validation_accuracy,
                validation_count=dataset.count("validation"),
            )
        ],
        best_epoch=1,
        images_per_second=embedded.images_per_second,
        bottleneck="The backbone stayed frozen, so the time went to embedding the images.",
        embedded=embedded.new,
        cross_validated_accuracy=head.cross_validated_accuracy,
        learning_curve=head.learning_curve,
        **peak_memory(session),
    )
