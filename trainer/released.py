"""Keeps every module of a release importable by its old path. The old and the new name give one module."""

import importlib
import sys
from importlib.abc import Loader, MetaPathFinder
from importlib.machinery import ModuleSpec
from types import ModuleType

MOVED = {
    "components.data.catalogue": "components.data.versions.catalogue",
    "components.data.convert": "components.data.versions.convert",
    "components.data.finder": "components.data.sources.finder",
    "components.data.folders": "components.data.sources.folders",
    "components.data.parallel": "trainer.host.parallel",
    "components.data.report": "components.data.data_report",
    "components.data.rows": "components.data.sources.rows",
    "components.data.selection": "components.data.versions.selection",
    "components.data.shards": "components.data.versions.shards",
    "components.data.splits": "components.data.versions.splits",
    "components.data.state": "components.data.versions.state",
    "components.data.table_layout": "components.data.sources.tables.table_layout",
    "components.data.table_text": "components.data.sources.tables.table_text",
    "components.data.tables": "components.data.sources.tables.label_table",
    "components.data.tfrecords": "components.data.sources.tfrecords",
    "components.data.usage": "components.data.versions.deletion",
    "components.evaluate": "components.evaluation.evaluate",
    "components.gate": "components.verdict.gate",
    "components.hardware": "components.platforms.vertex.hardware",
    "components.html": "components.reports.html",
    "components.job_spec": "components.platforms.vertex.job_spec",
    "components.metrics": "components.verdict.metrics",
    "components.own_records": "components.jobs.own_records",
    "components.plan": "components.run.plan",
    "components.prepare_step": "components.run.prepare_step",
    "components.register": "components.run.register",
    "components.report": "components.evaluation.run_report",
    "components.run_plan": "components.history.run_plan",
    "components.run_record": "components.history.run_record",
    "components.scoring": "components.evaluation.scoring",
    "components.step_runtime": "components.run.step_runtime",
    "components.training_job": "components.jobs.training_job",
    "components.vertex": "components.platforms.vertex.clients",
    "pipelines.cloud.cron": "pipelines.cloud.scheduling.cron",
    "pipelines.cloud.doctor": "pipelines.cloud.project.doctor",
    "pipelines.cloud.project_setup": "pipelines.cloud.project.project_setup",
    "pipelines.cloud.schedules": "pipelines.cloud.scheduling.schedules",
    "pipelines.cloud.sources": "pipelines.cloud.build.packing",
    "pipelines.demo": "pipelines.local.demo",
    "pipelines.dry_run": "pipelines.local.dry_run",
    "pipelines.job_launcher": "pipelines.local.job.launcher",
    "pipelines.kfp_process": "pipelines.local.kfp_process",
    "pipelines.local_job": "pipelines.local.job.stand_in",
    "pipelines.local_runner": "pipelines.local.runner",
    "pipelines.local_settings": "pipelines.local.settings",
    "pipelines.local_training": "pipelines.local.training",
    "pipelines.placeholders": "components.platforms.vertex.placeholders",
    "pipelines.run_result": "components.run.run_result",
    "trainer.checkpoint_file": "trainer.session.checkpoint_file",
    "trainer.checkpoints": "trainer.session.checkpoints",
    "trainer.classifier": "trainer.prediction.classifier",
    "trainer.data.cache": "trainer.data.decoding.cache",
    "trainer.data.transforms": "trainer.data.decoding.transforms",
    "trainer.data.worker": "trainer.data.decoding.filler",
    "trainer.devices": "trainer.session.devices",
    "trainer.documents": "trainer.storage.documents",
    "trainer.failure": "trainer.workspace.failure",
    "trainer.instances": "trainer.prediction.instances",
    "trainer.job": "trainer.workspace.job",
    "trainer.launch.processes": "trainer.host.processes",
    "trainer.launch.watchdog": "trainer.watch.watchdog",
    "trainer.machine": "trainer.host.machine",
    "trainer.model_folder": "trainer.workspace.model_folder",
    "trainer.models": "trainer.networks.models",
    "trainer.parallel": "trainer.host.parallel",
    "trainer.predict": "trainer.prediction.predictor",
    "trainer.progress": "trainer.host.progress",
    "trainer.recipe": "trainer.training.recipe",
    "trainer.usage": "trainer.workspace.usage",
    "trainer.user_code": "trainer.networks.user_code",
    "trainer.weights": "trainer.networks.weights",
    "trainer.worker": "trainer.launch.rank",
}


class _OldPaths(MetaPathFinder, Loader):
    def find_spec(self, name: str, path: object = None, target: object = None) -> ModuleSpec | None:
        return ModuleSpec(name, self) if name in MOVED else None

    def exec_module(self, module: ModuleType) -> None:
        sys.modules[module.__name__] = importlib.import_module(MOVED[module.__name__])


def install() -> None:
    """The finder is asked last, and answers only for the names above."""
    sys.meta_path.append(_OldPaths())
