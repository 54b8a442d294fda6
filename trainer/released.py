"""Keeps every module and constant of a release importable by its old path. The old and the new name give one module."""

import functools
import importlib
import sys
from collections.abc import Sequence
from importlib.abc import Loader, MetaPathFinder
from importlib.machinery import ModuleSpec, PathFinder, SourceFileLoader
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
    "trainer.instances": "trainer.prediction.web.instances",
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

_SHARED_FIELDS = (
    "model_name",
    "epochs",
    "batch_size",
    "learning_rate",
    "hardware",
    "replicas",
    "strategy",
    "max_hours",
    "force",
)
_MONTHS = ("jan", "feb", "mar", "apr", "may", "jun", "jul", "aug", "sep", "oct", "nov", "dec")
_DAYS = ("sun", "mon", "tue", "wed", "thu", "fri", "sat")
# Constants that have left their module, by that module's present name: where each is now.
MOVED_CONSTANTS = {
    "components.data.sources": {"MOST_TABLES": "components.data.sources.beside.neighbours"},
    "pipelines.cloud.calls": dict.fromkeys(
        ("LONGEST_PAUSE_SECONDS", "pauses"), "components.platforms.polling"
    ),
    "pipelines.cloud.templates": dict.fromkeys(("CLASSIFIER", "CUSTOM_LOOP"), "pipelines.template_names")
    | {"ENTRY_POINT_RULE": "pipelines.template"},
    "pipelines.compiler": dict.fromkeys(("DESCRIPTIONS", "CUSTOM_LOOP_DATA"), "pipelines.graph")
    | {"UNPUBLISHED_NOTE": "pipelines.tasks.vertex"},
    "pipelines.graph": {"STEP_RETRIES": "pipelines.tasks"},
    "pipelines.local.job.stand_in": {"TRAINING_RETRIES": "components.platforms.vertex.job_spec"},
    "trainer.data.loader": {"PREFETCH_PER_WORKER": "trainer.data.decoding.budget"},
}

# Names that nothing reads any more, with their released values.
RETIRED_CONSTANTS: dict[str, dict[str, object]] = {
    "components.verdict.gate": {"NAMES_IN_A_REASON": 5},
    "pipelines.cloud.scheduling.cron": {
        "MONTHS": _MONTHS,
        "DAYS": _DAYS,
        "FIELDS": (
            ("minute", 0, 59, ()),
            ("hour", 0, 23, ()),
            ("day of the month", 1, 31, ()),
            ("month", 1, 12, _MONTHS),
            ("day of the week", 0, 7, _DAYS),
        ),
    },
    "pipelines.compiler": {
        "SHARED_FIELDS": _SHARED_FIELDS,
        "IMAGE_FIELDS": (*_SHARED_FIELDS, "model", "image_size", "min_accuracy"),
        "CUSTOM_LOOP_FIELDS": (*_SHARED_FIELDS, "entry_point", "code"),
        "TEXT_FIELDS": ("batch_size", "learning_rate"),
    },
    "pipelines.local.settings": {"ANY_GPUS": "a100x16"},
    "trainer.data.dataset": {"DOWNLOADS_VARIABLE": "SHARDLINE_DOWNLOADS"},
    "trainer.data.decoding.cache": {"CACHE_VARIABLE": "SHARDLINE_CACHE", "MEMORY_SHARE": 0.6},
    "trainer.session": {"BUCKET_MEGABYTES": 64},
    "trainer.training.learner": {"STEPS_TO_REPAY_COMPILING": 5000},
}


def _constant(module: str, name: str) -> object:
    if home := MOVED_CONSTANTS.get(module, {}).get(name):
        return getattr(importlib.import_module(home), name)
    if name in RETIRED_CONSTANTS.get(module, {}):
        return RETIRED_CONSTANTS[module][name]
    raise AttributeError(f"module {module!r} has no attribute {name!r}")


class _OldConstants(MetaPathFinder):
    """Gives the modules above a `__getattr__`, so that none of them needs to know its past."""

    def find_spec(
        self, name: str, path: Sequence[str] | None = None, target: object = None
    ) -> ModuleSpec | None:
        if name not in MOVED_CONSTANTS and name not in RETIRED_CONSTANTS:
            return None
        spec = PathFinder.find_spec(name, path)
        if spec is None or type(spec.loader) is not SourceFileLoader:
            return None
        spec.loader = _WithOldConstants(name, spec.loader.path)
        return spec


class _WithOldConstants(SourceFileLoader):
    def exec_module(self, module: ModuleType) -> None:
        vars(module)["__getattr__"] = functools.partial(_constant, module.__name__)
        super().exec_module(module)


class _OldPaths(MetaPathFinder, Loader):
    def find_spec(self, name: str, path: object = None, target: object = None) -> ModuleSpec | None:
        return ModuleSpec(name, self) if name in MOVED else None

    def exec_module(self, module: ModuleType) -> None:
        sys.modules[module.__name__] = importlib.import_module(MOVED[module.__name__])


def install() -> None:
    """The finders answer only for the names above."""
    sys.meta_path.insert(0, _OldConstants())
    sys.meta_path.append(_OldPaths())
