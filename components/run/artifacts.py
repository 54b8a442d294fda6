"""Finds the dataset version and the model that a step's input artifacts stand for.

An artifact's metadata is the fallback for its address, since a runner may keep the address that it first gave out.
"""

import hashlib
from typing import NamedTuple

from kfp import dsl

from components.platforms.platform import platform_of_run, registry_of_run
from components.records.run_plan import RunPlan
from components.records.run_record import Evaluation, RunRecord
from trainer import storage
from trainer.data.dataset import MANIFEST, Dataset, Manifest
from trainer.embeddings import SPACE
from trainer.errors import InputError
from trainer.host import gpu_faults
from trainer.host.temporary import TemporaryFolder
from trainer.settings import digest
from trainer.trainers.trainer import trainer_for
from trainer.workspace import model_folder
from trainer.workspace.model_folder import CONFIG, MARKER, TRAINED_ON, WEIGHTS, ModelFolder


class Subject(NamedTuple):
    """What an evaluation is about. The first two are folders of the workspace."""

    dataset: str
    model: str
    origin: str  # where a given model came from; blank for the run's own

    def is_of(self, found: Evaluation | RunRecord) -> bool:
        return (found.dataset, found.model) == (self.dataset, self.model)


def subject_of(plan: RunPlan, model: dsl.Model | None, dataset: dsl.Dataset | None) -> Subject:
    if not trainer_for(plan.settings).uses_dataset:  # the plan step has refused any but the run's own
        return Subject(plan.data, plan.job().model, "")
    data = _dataset_of(plan, dataset)
    return Subject(data, *_model_of(plan, model, data))


def subject_to_register(plan: RunPlan, model: dsl.Model) -> Subject:
    """An evaluate step's output also says which dataset it was judged on, and where the model came from."""
    fingerprint = model.metadata.get("dataset")
    subject = subject_of(
        plan, model, dsl.Dataset(metadata={"fingerprint": fingerprint}) if fingerprint else None
    )
    is_evaluated = storage.name(subject.model) == model.metadata.get("key")
    return subject._replace(origin=model.metadata.get("origin", "")) if is_evaluated else subject


def _dataset_of(plan: RunPlan, artifact: dsl.Dataset | None) -> str:
    """The location of the artifact's dataset version, which must be in the workspace. The default is the run's own."""
    if artifact is None:
        return plan.job().data
    folder, datasets = _folder_of(plan, artifact), plan.workspace.datasets
    manifest = Manifest.find(storage.join(folder, MANIFEST)) if folder else None
    fingerprint = manifest.fingerprint if manifest else artifact.metadata.get("fingerprint")
    if not fingerprint or not storage.exists(storage.join(datasets, fingerprint, MANIFEST)):
        raise InputError(
            f"{folder or artifact.uri} is not a dataset version in {datasets}, and the gate knows only those. Pass the "
            "prepare step's dataset, or one that an earlier run of this model_name prepared."
        )
    return storage.join(datasets, fingerprint)


def _model_of(plan: RunPlan, artifact: dsl.Model | None, dataset: str) -> tuple[str, str]:
    """The artifact's model as a folder of the workspace, and where it came from: "" for the run's own training.

    A model from elsewhere is copied in, so that nothing registered depends on a folder that may change or go.
    """
    own = plan.job().model
    if artifact is None:
        return own, ""
    # Weights at its own address come first, because a task may have copied the metadata of its input.
    key = artifact.metadata.get("key")
    places = (_address_of(plan, artifact), _folder_of(plan, artifact), key and plan.workspace.model(key))
    source = next(
        (place for place in places if place and storage.exists(storage.join(place, WEIGHTS))),
        _folder_of(plan, artifact),
    )
    if source == own:
        return own, ""
    try:
        folder = _opened(source)
        config, data = folder.config(), Dataset.open(dataset)
        if config.task != data.task.name or not set(config.classes) & set(data.classes):
            raise InputError("it was trained for another task, or for none of this data's classes")
        if source == plan.workspace.model(storage.name(source)) and not model_folder.damage(source):
            return source, source
        champion = registry_of_run(plan).champion()
        known = _same_model(folder, [champion.model, own] if champion else [own])
        return known or _copied_in(plan, folder), source
    except InputError as error:
        raise InputError(
            f"The model at {source or artifact.uri} cannot be evaluated: {str(error).rstrip('.')}. Give a whole model "
            f"folder that Shardline trained for this data's classes. Only its {WEIGHTS} may have been changed."
        ) from None


def _address_of(plan: RunPlan, artifact: dsl.Artifact) -> str:
    address = platform_of_run(plan).address_of(artifact)
    return storage.absolute(address) if address else ""


def _folder_of(plan: RunPlan, artifact: dsl.Artifact) -> str:
    folder = artifact.metadata.get("folder")
    return storage.absolute(folder) if folder else _address_of(plan, artifact)


def _same_model(folder: ModelFolder, locations: list[str]) -> str:
    """The first of these whole models of which `folder` is an exact copy, or ""."""
    weights = hashlib.sha256(storage.read_bytes(storage.join(folder.location, WEIGHTS))).hexdigest()
    hashes = folder.completion.sha256 | {WEIGHTS: weights}
    for location in locations:
        if not model_folder.damage(location) and ModelFolder.open(location).completion.sha256 == hashes:
            return location
    return ""


def _opened(source: str) -> ModelFolder:
    for name in (MARKER, CONFIG, WEIGHTS, TRAINED_ON):
        if not source or not storage.exists(storage.join(source, name)):
            raise InputError(f"it is not a model folder, since it has no {name}")
    folder = ModelFolder.open(source)
    for name in folder.completion.sha256.keys() - {WEIGHTS} | {CONFIG, TRAINED_ON}:
        if "/" in name or folder.read_if_whole(name) is None:
            raise InputError(f"its {name} is missing or differs from what training wrote")
    return folder


def _copied_in(plan: RunPlan, folder: ModelFolder) -> str:
    """Stores the model under a key made from its content.

    Its calibration, export and embeddings are left behind, since they may describe other weights.
    """
    from safetensors import SafetensorError

    from trainer.prediction.classifier import Classifier

    files = {name: folder.read(name) for name in folder.completion.sha256.keys() - {WEIGHTS, SPACE}}
    files[WEIGHTS] = storage.read_bytes(storage.join(folder.location, WEIGHTS))
    key = digest({name: hashlib.sha256(data).hexdigest() for name, data in files.items()})
    while model_folder.is_complete(plan.workspace.model(key)):
        if not model_folder.damage(plan.workspace.model(key)):
            return plan.workspace.model(key)
        key = digest(key, "again")
    with TemporaryFolder() as scratch:  # so that a bad model leaves nothing behind
        model_folder.write_model_folder(scratch, files, folder.completion.training)
        try:
            Classifier(scratch)
        except (RuntimeError, SafetensorError) as error:
            if gpu_faults.is_out_of_memory(error):
                raise
            raise InputError(
                f"its weights do not fit its network ({' '.join(str(error).split())[:200]})"
            ) from None
    model_folder.write_model_folder(plan.workspace.model(key), files, folder.completion.training)
    return plan.workspace.model(key)
