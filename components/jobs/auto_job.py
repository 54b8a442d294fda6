"""Readies a job for model=auto: the weights of its candidates, and the lineup that every attempt follows."""

from collections.abc import Callable

from components.jobs.lineup_rule import candidates_for
from trainer import storage
from trainer.data.dataset import Dataset
from trainer.errors import InputError
from trainer.settings import Settings
from trainer.workspace import Workspace
from trainer.workspace.job import Job
from trainer.workspace.lineup import LINEUP, Candidate, Lineup
from trainer.workspace.model_folder import ModelFolder

PRESUMED = "resnet50"  # the default before there was auto


def resolved(settings: Settings, champion: str | None = None) -> Settings:
    """Settings that presume one network name it, in place of auto. `champion` is a warm start's."""
    if settings.model != "auto":
        return settings
    if champion and (config := ModelFolder.open(champion).config()).architecture.startswith("resnet"):
        changes: dict[str, object] = {"model": config.architecture}
        # One that auto chose keeps the size that it chose, unless another is set.
        if (
            ModelFolder.open(champion).completion.training.candidates
            and settings.image_size == Settings().image_size
        ):
            changes["image_size"] = config.preprocessing.image_size
        return settings.model_copy(update=changes)
    if not settings.pretrained or settings.initial_weights != "none":
        return settings.model_copy(update={"model": PRESUMED})
    return settings


def with_lineup(
    job: Job,
    dataset: Dataset,
    key_for: Callable[[str], str],
    laptop_cores: int,
    warn: Callable[[str], None],
    replica_cpus: int = 0,
) -> Job:
    """`key_for` gives the training key for a description of the starting weights."""
    from trainer.networks import backbones, models, weights

    settings, inputs, faults = job.settings, Workspace(job.output).inputs, []
    try:
        backbone = backbones.store_backbone(settings.embedding_model, inputs)
    except InputError as fault:
        backbone = None
        faults.append(str(fault))

    def readied(candidate: Candidate) -> Candidate | None:
        if backbone and candidate.kind != "published":
            size = backbones.fitting_size(backbone.architecture, candidate.image_size)
            return candidate.model_copy(
                update={
                    "model": backbone.architecture,
                    "image_size": size,
                    "weights": backbone.weights,
                    "licence": backbone.licence,
                }
            )
        own = settings.model_copy(update={"model": candidate.model})
        try:
            file = weights.store_published(models.describe_for(own, dataset), inputs)
        except InputError as fault:
            faults.append(str(fault))
            return None
        return candidate.model_copy(
            update={"weights": storage.name(file), "licence": models.licence_of(candidate.model)}
        )

    job = job.model_copy(update={"key": key_for(backbone.weights if backbone else "")})
    location = storage.join(job.checkpoints, LINEUP)
    if (lineup := Lineup.find(location)) is None:
        wanted = candidates_for(
            settings, dataset.count("train"), laptop_cores, backbone is not None, replica_cpus
        )
        if not (found := list(filter(None, map(readied, wanted)))):
            raise InputError(f"model=auto has no candidate. {' '.join(faults)}")
        lineup = Lineup(candidates=found).save_once(location)
    for said in faults:
        warn(f"model=auto goes on without one of its networks. {said}")
    job.lineup = lineup.candidates
    return job
