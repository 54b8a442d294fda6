"""Runs of a scored custom loop, with every step in this process."""

import json

import numpy as np
import safetensors.numpy
from kfp import dsl

from components.records.run_plan import RunPlan
from components.records.run_record import RunRecord
from components.run import entries
from components.run.runtime import start_run
from components.template_config import TemplateConfig
from tests.support import CHECKOUT
from tests.support.training import run as train
from trainer import storage
from trainer.typed_text import format_overrides
from trainer.workspace import RECORD, model_folder
from trainer.workspace.failure import find_failure

LOOP = {
    "entry_point": "scored_loop:train",
    "scorer": "scored_loop:score",
    "predictor": "scored_loop:predictor",
    "code": str(CHECKOUT / "tests/support/scored_loop.py"),
    "hardware": "cpu",
}


def write_numbers(location, seed=0):
    numbers = np.random.default_rng(seed).normal(20, 1, 200)
    storage.write_bytes(location, " ".join(map(str, numbers)).encode())


class LoopRuns:
    def __init__(self, folder, project="", deployment=None, **settings):
        self.data, self.root = f"{folder}/numbers.txt", f"{folder}/out"
        self.project, self.deployment = project, deployment or TemplateConfig()
        self.settings, self.count, self.trainings = LOOP | settings, 0, 0
        write_numbers(self.data)

    def plan(self, **settings):
        self.count += 1
        overrides = format_overrides({name: str(value) for name, value in (self.settings | settings).items()})
        place = (self.project, self.project and "europe-west4")
        deployment = self.deployment.model_dump_json()
        changed, self.folder, *_ = start_run(
            self.data, self.root, overrides, deployment, True, f"run-{self.count}", "", *place
        )
        return changed

    def run(self, scored=None, meanwhile=lambda: None, **settings):
        """With `scored`, no loop runs, and the scorer `given` returns that for the model."""
        if scored is not None:
            settings = {"scorer": "scored_loop:given", "predictor": "none", "seed": self.count} | settings
        if self.plan(**settings):
            dataset, model = dsl.Dataset(uri=f"{self.folder}/dataset"), dsl.Model(uri=f"{self.folder}/model")
            self.logged = dsl.Metrics()
            self.job_inputs = entries.prepare(self.folder, dsl.HTML(uri=f"{self.folder}/data.html"), dataset)
            self._train(RunPlan.of_run(self.folder).job(), scored)
            meanwhile()
            self.weighed = entries.weigh(self.folder)
            page = dsl.HTML(uri=f"{self.folder}/page.html")
            entries.evaluate(self.folder, dataset, model, self.logged, dsl.ClassificationMetrics(), page)
            entries.register(self.folder, model, "")
        return RunRecord.load(storage.join(self.folder, RECORD))

    @property
    def failure(self):
        return find_failure(self.folder).message

    def _train(self, job, scored):
        if model_folder.is_complete(job.model):
            return
        self.trainings += 1
        if scored is None:
            train(job)
            return
        weights = safetensors.numpy.save({"run": np.array([self.count])})
        files = {model_folder.WEIGHTS: weights, "scored.json": json.dumps(scored).encode()}
        model_folder.write_model_folder(job.model, files, model_folder.TrainingSummary(steps=0))
