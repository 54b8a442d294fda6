"""Adds a job's backbone and, for model=auto, the candidates of its model search."""

from collections.abc import Callable
from typing import TYPE_CHECKING, NamedTuple

from components.jobs.search_budget import COSTS, Budget, backbone_for, candidates_for, covers
from trainer import storage
from trainer.data.dataset import Dataset
from trainer.data.unlabelled import with_unlabelled
from trainer.errors import InputError
from trainer.export.footprint import has_limits
from trainer.settings import Settings, digest
from trainer.trainers.trainer import trainer_for
from trainer.workspace import Workspace
from trainer.workspace.candidates import CANDIDATES_FILE, Candidate, CandidateList
from trainer.workspace.job import Job
from trainer.workspace.model_folder import ModelFolder, is_complete

if TYPE_CHECKING:
    from components.jobs.lineup import Networks

FALLBACK_MODEL = "resnet50"  # stands in for model=auto where a search cannot run


def resolved(settings: Settings, champion: str | None = None) -> Settings:
    """Replaces model=auto with a named model where the settings rule a search out.

    That is so for a warm start from a `champion` that is a ResNet or one of the search's published networks, for
    pretrained=false and for initial_weights.
    """
    if not trainer_for(settings).searches:
        return settings
    # Only a search can keep to limits and kinds, or use unlabelled images.
    needs_search = has_limits(settings) or (settings.unlabelled, settings.candidates) != ("none", "auto")
    config = ModelFolder.open(champion).config() if champion and not needs_search else None
    if champion and config and (config.architecture in COSTS or config.architecture.startswith("resnet")):
        changes: dict[str, object] = {"model": config.architecture}
        # A champion that a search chose keeps its image size, unless the user set another.
        if (
            ModelFolder.open(champion).completion.training.candidates
            and "image_size" not in settings.model_fields_set
        ):
            changes["image_size"] = config.preprocessing.image_size
        return settings.model_copy(update=changes)
    if not settings.pretrained or settings.initial_weights != "none":
        return settings.model_copy(update={"model": FALLBACK_MODEL})
    return settings


class Machines(NamedTuple):
    """The facts about the hardware, beyond the settings, that decide how large a model search is."""

    laptop_cores: int  # 0 on rented machines
    replica_cpus: int = 0  # 0 if the machine type gives the number

    def candidates(self, settings: Settings, dataset: Dataset, embeds: bool = True) -> list[Candidate]:
        return candidates_for(settings, dataset.count("train"), self.laptop_cores, embeds, self.replica_cpus)

    def planned(self, settings: Settings, images: int) -> list[Candidate]:
        """The candidates for this many training images. There are none unless the trainer searches."""
        if not trainer_for(settings).searches:
            return []
        return candidates_for(settings, images, self.laptop_cores, True, self.replica_cpus)


def has_searched_enough(
    tried: list[Candidate], settings: Settings, dataset: Dataset, workspace: Workspace, machines: Machines
) -> bool:
    """Whether the candidates that were tried cover those that a search would try now.

    They may not if the budget has grown, or if weights that could not be fetched then are available.
    """
    if not tried or covers(tried, machines.candidates(settings, dataset)):
        return True
    return covers(tried, _fetched(settings, dataset, workspace.inputs, machines)[0])


def with_candidates(
    job: Job, dataset: Dataset, key_for: Callable[[str], str], machines: Machines, warn: Callable[[str], None]
) -> Job:
    """Fetches the weights of a model search's candidates, and returns the job with those candidates and its key.

    `key_for` turns a description of the starting weights into a training key.
    """
    from components.jobs.lineup import within_limits

    workspace, settings = Workspace(job.output), job.settings
    wanted, networks = _fetched(settings, dataset, workspace.inputs, machines)
    if not wanted:
        is_transient = any(isinstance(fault, OSError) for fault in networks.faults)
        message = f"model=auto has no candidate. {' '.join(map(str, networks.faults))}"
        raise OSError(message) if is_transient else InputError(message)
    explicit = sorted(settings.model_fields_set & {"epochs", "image_size", "freeze"})
    backbone = [item.weights for item in wanted[:1] if not item.epochs]
    # Searches on the same data and settings share the first half of their keys, whatever their budgets.
    family = key_for(digest(backbone, explicit, storage.name(job.unlabelled)))[:8]
    key = _earlier_search(workspace, family, wanted) or (
        family + digest(family, [item.model_dump(exclude={"seconds"}) for item in wanted])[:8]
    )
    location = storage.join(workspace.checkpoints(key), CANDIDATES_FILE)
    # Timings decide what fits, so they are taken once.
    if (stored := CandidateList.find(location)) is None:
        images = with_unlabelled(dataset, job.unlabelled).count("train")
        budget = Budget(settings, images, *machines)
        budget.spend(wanted, unlabelled=images - dataset.count("train"))
        lineup = within_limits(wanted, settings, len(dataset.classes), budget, networks)
        stored = CandidateList(candidates=lineup).save_once(location)
    for fault in networks.faults:
        warn(f"model=auto goes on without one of its networks, and the next run tries it again. {fault}")
    return job.model_copy(update={"key": key, "lineup": stored.candidates})


def starts_from_published(settings: Settings) -> bool:
    return settings.pretrained and settings.initial_weights == "none" and ":" not in settings.model


def wants_backbone(settings: Settings) -> bool:
    """Whether to fetch a backbone. A model that needs no published weights gets one only if the user names it."""
    return starts_from_published(settings) or "embedding_model" in settings.model_fields_set


def can_fetch_backbone(settings: Settings, workspace: Workspace) -> bool:
    from components.jobs.lineup import Networks

    return Networks(settings, workspace.inputs).backbone(settings.embedding_model) is not None


def with_backbone(job: Job, warn: Callable[[str], None]) -> Job:
    """Adds the backbone that embeds the images for the audit to the job of a named model."""
    if not wants_backbone(settings := job.settings):
        return job
    from components.jobs.lineup import Networks, on_backbone

    networks = Networks(settings, Workspace(job.output).inputs)
    backbone = networks.backbone(settings.embedding_model)
    for fault in networks.faults:
        warn(f"The audit can look for copies only by their hashes, and the next run tries again. {fault}")
    return job.model_copy(update={"backbone": backbone and on_backbone(backbone_for(settings), backbone)})


def _earlier_search(workspace: Workspace, family: str, wanted: list[Candidate]) -> str | None:
    """Returns the key of a search in this family that was interrupted, or that already tried all of `wanted`."""
    for key in storage.list_folders(storage.join(workspace.location, "checkpoints")):
        folder = workspace.checkpoints(key)
        if key.startswith(family) and (stored := CandidateList.find(storage.join(folder, CANDIDATES_FILE))):
            if is_complete(workspace.model(key)):
                if covers(stored.candidates, wanted):
                    return key
            elif any(file.path not in (CANDIDATES_FILE, ".lock") for file in storage.list_files(folder)):
                return key
    return None


def _fetched(
    settings: Settings, dataset: Dataset, inputs: str, machines: Machines
) -> "tuple[list[Candidate], Networks]":
    """The candidates that the budget allows and whose weights could be stored."""
    from components.jobs.lineup import Networks

    networks = Networks(settings, inputs)
    embeds = networks.backbone(settings.embedding_model) is not None
    return networks.with_weights(machines.candidates(settings, dataset, embeds)), networks
