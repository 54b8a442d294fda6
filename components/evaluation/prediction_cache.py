"""The prediction cache: a model's predictions on a dataset version, kept so that judging it again loads no network."""

import hashlib

from components.evaluation.outputs import Outputs
from components.evaluation.scoring import decoding_of
from components.records.run_plan import RunPlan
from trainer import storage
from trainer.data.dataset import Dataset
from trainer.data.sampling import Subset
from trainer.settings import digest
from trainer.tasks.logit_cache import CacheEntry
from trainer.tasks.metric import Metric
from trainer.tasks.scores import Scores
from trainer.workspace import Workspace
from trainer.workspace.model_folder import ModelFolder


def cache_folder(workspace: Workspace) -> str:
    """The cache's folder. It holds a folder for each dataset version, named by its fingerprint."""
    return storage.join(workspace.location, "answers")


def cache_file(plan: RunPlan, model: ModelFolder, dataset: Dataset, ending: str) -> str:
    name = f"{model.weights_sha256[:16]}-{ending}"
    return storage.join(cache_folder(plan.workspace), dataset.manifest.fingerprint, name)


def stamp_of(plan: RunPlan, model: ModelFolder) -> str:
    """A digest of all the model's files, and of the code that runs it."""
    code = plan.code_version, plan.training_code, *plan.libraries.values()
    return digest(model.completion.sha256, *code, plan.settings.precision)


def scores_of(
    plan: RunPlan, outputs: Outputs, split: str, metric: Metric, title: str = "Evaluating"
) -> Scores:
    """A model's scores on a split. The network runs only if the cache lacks them."""
    model, dataset = outputs.model, outputs.dataset
    made_by = stamp_of(plan, model)
    if isinstance(dataset, Subset):
        made_by = digest(made_by, hashlib.sha256(dataset.rows[split].tobytes()).hexdigest())
    # Predictions on stand-ins for missing files must not outlast the files' absence.
    cache = CacheEntry(
        cache_file(plan, model, dataset, split),
        made_by,
        lambda: not outputs.originals.stand_ins,
    )
    return dataset.task.cached_scores(
        outputs.logits(split, title), decoding_of(model), dataset.targets(split), metric, cache
    )
