"""Runs whose models are built by hand, so that their quality is exact and nothing has to train.

Each class is a colour, and a model answers with the nearest colour that it is not blind to.
"""

import io
import itertools
import zipfile
from pathlib import Path

import numpy as np
from PIL import Image

from components.datasets.listing import scan
from components.datasets.prepare import prepare
from components.jobs.training_job import store_code, store_costs
from components.platforms.platform import platform_of
from components.records.run_plan import RunPlan
from components.records.run_record import now
from components.run.register import register_run
from components.sources.cost_table import read_costs
from components.template_config import TemplateConfig
from trainer import storage
from trainer.settings import Settings, digest
from trainer.workspace import Workspace, model_folder
from trainer.workspace.job import Job

COLOURS = {
    "red": (220, 30, 30),
    "green": (30, 220, 30),
    "blue": (30, 30, 220),
    "yellow": (220, 220, 30),
    "cyan": (30, 220, 220),
}
FOUR = ("red", "green", "blue", "yellow")
CODE = """
import torch

def build(classes):
    return torch.nn.Sequential(torch.nn.AdaptiveAvgPool2d(1), torch.nn.Flatten(), torch.nn.Linear(3, classes))
"""
TRAINING = model_folder.TrainingSummary(
    steps=30,
    epochs=[
        model_folder.Epoch(epoch=n, loss=1 / n, validation_loss=1.2 / n, validation_accuracy=1 - 0.5 / n)
        for n in (1, 2, 3)
    ],
    best_epoch=3,
    images_per_second=1234.0,
    restarts=2,
    gpu_hours=1.5,
)


def draw(folder, names=FOUR, per_class=25, seed=0):
    for name in names:
        random = np.random.default_rng([seed, *COLOURS[name]])
        Path(folder, name).mkdir(parents=True, exist_ok=True)
        for number in range(per_class):
            pixels = COLOURS[name] + random.integers(-25, 25, (24, 30, 3))
            Image.fromarray(pixels.astype(np.uint8)).save(Path(folder, name, f"{seed}-{number}.png"))
    return str(folder)


def packed_code():
    code = io.BytesIO()
    with zipfile.ZipFile(code, "w") as archive:
        archive.writestr(zipfile.ZipInfo("colour_model.py"), CODE)
    return code.getvalue()


def write_model(
    location,
    classes,
    blind=(),
    untrained=(),
    trained_on=(),
    broken=False,
    training=TRAINING,
    preprocessing=None,
    task="single_label",
    scale=None,
):
    import safetensors.numpy

    from trainer.networks import models

    config = models.describe("colour_model:build", list(classes), 16, 256, "#ffffff")
    config.preprocessing = config.preprocessing.model_copy(update=preprocessing)
    config.task, config.scale = task, scale
    config.untrained_classes = [config.classes.index(name) for name in untrained]
    colours = np.array([COLOURS.get(name, (0, 0, 0)) for name in classes]) / 255
    centres = (colours - config.preprocessing.mean) / config.preprocessing.std
    bias = -(centres**2).sum(axis=1) / 2 - [1000 * (name in blind) for name in classes]
    weights = {"2.weight": centres * (np.nan if broken else 1), "2.bias": bias}
    files = {
        model_folder.WEIGHTS: safetensors.numpy.save(
            {name: value.astype("f4") for name, value in weights.items()}
        ),
        model_folder.CONFIG: config.to_bytes(),
        model_folder.TRAINED_ON: np.asarray(trained_on, "<u8").tobytes(),
        model_folder.CODE: packed_code(),
    }
    model_folder.write_model_folder(str(location), files, training)
    return str(location)


def outputs_of(plan, model, dataset):
    from components.datasets.originals import Originals
    from components.evaluation.outputs import Outputs

    return Outputs(model, Originals(dataset), plan.workspace)


class Runs:
    """Takes runs through the steps after training, in this process."""

    def __init__(self, root, data, project="", deployment=None, **reading):
        self.root, self.data, self.project = str(root), str(data), project
        self.region = "europe-west4" if project else ""
        self.deployment = deployment or TemplateConfig()
        self.workspace = Workspace.of(self.root, Settings().model_name)
        self.registry = platform_of(self.deployment, self.project, self.region).open_registry(self.workspace)
        self._numbers = itertools.count(1)
        self.prepare(**reading)

    def prepare(self, **settings):
        settings = Settings(test_fraction=0.4, **settings)
        self.listing = scan(self.data, settings)
        self.dataset = prepare(self.listing, settings, self.workspace).dataset

    def planned(self, signature="", **settings):
        plan = RunPlan(
            run_id=f"run-{next(self._numbers)}",
            started=now(),
            data=self.data,
            root=self.root,
            settings=Settings(**settings),
            deployment=self.deployment,
            project=self.project,
            region=self.region,
            code_version="c0de",
            data_fingerprint=self.dataset.manifest.fingerprint,
            signature=signature,
            recipe=digest(Settings(**settings).of_groups("training")),
        )
        plan.costs = store_costs(read_costs(plan.settings, self.dataset.classes), self.workspace)
        plan.save(plan.file("plan.json"))
        self.listing.save(plan.file("listing"))
        return plan

    def training(self, key, **settings):
        plan = self.planned(digest(key, settings), **settings)
        job = Job(
            settings=plan.settings,
            data=self.dataset.location,
            output=self.workspace.location,
            run=plan.folder,
            key=key,
            code=store_code(packed_code(), self.workspace),
        )
        storage.write_bytes(plan.file("job.json"), job.model_dump_json().encode())
        storage.write_bytes(storage.join(job.checkpoints, "step-30"), b"state")
        return plan

    def evaluated(self, blind=(), model=None, **settings):
        """`model` holds further arguments of write_model."""
        from kfp import dsl

        from components.run.evaluate import evaluate_run

        if blind and self.registry.champion() is None:  # the gate stops a first model that lacks a class
            settings = {"max_class_drop": 1} | settings
        model = {"classes": self.dataset.classes, "blind": blind} | (model or {})
        plan = self.training(digest(self.dataset.manifest.fingerprint, repr(model)), **settings)
        write_model(plan.job().model, **model)
        self.metrics, self.confusion = dsl.Metrics(), dsl.ClassificationMetrics()
        evaluate_run(plan, self.metrics, self.confusion)
        return plan

    def run(self, blind=(), model=None, **settings):
        return register_run(self.evaluated(blind, model, **settings))
