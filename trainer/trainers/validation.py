"""Runs finished networks on the validation images, for candidates that are made without training."""

import math
from collections.abc import Iterator, Sequence

import numpy as np
import torch
from torch import nn

from trainer.data.groups import counted_rows
from trainer.data.order import share
from trainer.networks import models
from trainer.session import Session
from trainer.trainers import near_copies
from trainer.training.loop import loader_for, objective_for
from trainer.workspace.model_folder import Epoch, ModelConfig

BATCH_SIZE = 16


def validate(session: Session, config: ModelConfig, networks: Sequence[nn.Module]) -> tuple[list[Epoch], int]:
    """Returns each network's figures, and the number of images for which the first and the last answer differently."""
    dataset = session.dataset()
    objective = objective_for(session, dataset, session.device)
    tallies, count, changed = [objective.blank_tally() for _ in networks], 0, 0
    decision = dataset.task.default_decision(config.num_classes).model_copy(update={"scale": config.scale})
    for logits, labels in _logits(session, config, networks):
        for tally, own in zip(tallies, logits, strict=True):
            tally += objective.tally(own, session.accelerator.put(objective.targets(labels)))
        first, last = (
            dataset.task.probabilities(own.cpu().numpy(), config.untrained_classes, 1.0)
            for own in (logits[0], logits[-1])
        )
        count, changed = (
            count + len(labels),
            changed + int(np.sum(~dataset.task.agree(first, last, decision))),
        )
    count, changed = map(int, session.sum(count, changed))
    results = [Epoch(epoch=1, loss=0.0, validation_count=count) for _ in networks]
    for result, tally in zip(results, tallies if count else [], strict=False):
        result.validation_accuracy, loss = objective.figures(session.sum_tensor(tally), count)
        result.validation_loss = loss if math.isfinite(loss) else None
    return results, changed


@torch.no_grad()
def _logits(
    session: Session, config: ModelConfig, networks: Sequence[nn.Module]
) -> Iterator[tuple[list[torch.Tensor], torch.Tensor]]:
    """In full precision, since half precision would change more answers than rounded weights do."""
    dataset, rules = session.dataset(), config.preprocessing
    normalise = models.Normalise(rules, torch.contiguous_format).to(session.device)
    networks = [network.eval().to(session.device) for network in networks]
    with loader_for(session, dataset, BATCH_SIZE, rules) as loader:
        rows = loader.rows("validation")[
            counted_rows(dataset, "validation", near_copies.stored(session.whole_job))
        ]
        own = share(loader.in_storage_order(rows), session.rank, session.world_size)
        for images, labels in loader.read(loader.shown(own, rules)):
            inputs = normalise(session.accelerator.put(images))
            yield [models.main_and_auxiliary(network(inputs))[0] for network in networks], labels
            session.accelerator.end_step()
            session.worked()
