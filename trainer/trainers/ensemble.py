"""Averages the logits of a layer probe and a fine-tuned network, which make different mistakes."""

from typing import cast

import torch

from trainer.networks import models, weights
from trainer.networks.layer_probe import LayerProbe
from trainer.session import Session
from trainer.trainers.validation import validate
from trainer.training.loop import described
from trainer.workspace.model_folder import CONFIG, TRAINED_ON, VALIDATED_ON, ModelFolder


def train(session: Session) -> None:
    search = session.whole_job
    sources = (search.job_of(search.candidate(key)) for key in search.candidate(session.job.key).sources)
    of_probe, of_tuned = (ModelFolder.open(job.model) for job in sources)
    probe, tuned = cast(LayerProbe, weights.finished_network(of_probe)), weights.finished_network(of_tuned)
    config = described(session, session.dataset())
    network = cast(LayerProbe, models.build(config))

    for own, theirs in zip(network.parts, probe.parts, strict=False):
        own.load_state_dict(theirs.state_dict())
    head = models.head_parameters(tuned, config.num_classes)
    body = {name: tensor for name, tensor in tuned.state_dict().items() if name not in head}
    network.parts[-1].get_submodule("network").load_state_dict(body)
    weight, bias = head.values()
    with torch.no_grad():
        joined = torch.cat([probe.head.weight, weight.flatten(1)], dim=1)
        models.set_head(network, joined / 2, (probe.head.bias + bias) / 2)

    (result,), _ = validate(session, config, [network])
    trained = of_tuned.completion.training
    result.loss = trained.epochs[trained.best_epoch - 1].loss
    files = {CONFIG: config.to_bytes()} | {name: of_tuned.read(name) for name in (TRAINED_ON, VALIDATED_ON)}
    session.export(
        network.state_dict(), files, **trained.of_the_model() | {"epochs": [result], "best_epoch": 1}
    )
