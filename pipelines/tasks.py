"""The steps as tasks of a pipeline: with their image, machine and retries, and never cached."""

from collections.abc import Mapping
from typing import Any

from kfp import dsl

from components import steps
from components.platforms.platform import TRAINING_RETRIES
from components.template_config import TemplateConfig
from pipelines.platform import client_class
from trainer.errors import InputError

STEP_RETRIES = 1
WORKERS_AT_ONCE = 100  # well within the 600 tasks that Vertex runs at once for a whole project


class Tasks:
    """Call these inside a function with `@dsl.pipeline`. Each takes the tasks whose outputs it needs."""

    def __init__(self, template_config: TemplateConfig) -> None:
        self.template_config = template_config
        self.target = client_class(template_config.platform).compile_target(template_config)
        # Built now, because KFP cannot build one pipeline while it is inside another.
        self._workers = self._workers_pipeline()

    def plan(self, data: Any, **settings: Any) -> dsl.PipelineTask:
        """Also takes `root`, `overrides` and the settings of the template's form."""
        # As constants, since Vertex is not known to resolve placeholders in defaults.
        constants = {
            "root": self.template_config.root or "auto",
            "custom_loop": False,
            "deployment": self.template_config.model_dump_json(),
            **self.target.placeholders,
        }
        return self._step(steps.plan(data=data, **constants | settings))

    def if_changed(self, plan: dsl.PipelineTask) -> dsl.If:
        return dsl.If(plan.outputs["Output"] == True, name="changed")  # noqa: E712

    def prepare(self, plan: dsl.PipelineTask) -> dsl.PipelineTask:
        """The prepare task. Before it come the workers that the plan step asks for, if any."""
        if plan.inputs.get("custom_loop") is True:  # it converts nothing
            return self._sized(steps.prepare, plan.outputs)
        names = ("run", "cpu", "memory", "has_workers", "workers")
        workers = self._workers(**{name: plan.outputs[name] for name in names}).set_caching_options(False)
        return self._sized(steps.prepare, plan.outputs).after(workers)

    def train(self, prepare: dsl.PipelineTask) -> dsl.PipelineTask:
        return self._uncached(self.target.train(prepare), TRAINING_RETRIES)

    def weigh(self, plan: dsl.PipelineTask, train: dsl.PipelineTask) -> dsl.PipelineTask:
        """For a custom loop, whose model's size only its training shows. Give it to `evaluate` in place of plan."""
        return self._step(steps.weigh(run=plan.outputs["run"], training_job=train.output))

    def if_scored(self, weigh: dsl.PipelineTask) -> dsl.If:
        return dsl.If(weigh.outputs["Output"] == True, name="scored")  # noqa: E712

    def evaluate(
        self,
        plan: dsl.PipelineTask,
        prepare: dsl.PipelineTask,
        train: dsl.PipelineTask | None = None,
        *,
        model: Any = None,
        dataset: Any = None,
    ) -> dsl.PipelineTask:
        """`model` and `dataset` are artifacts that take the place of the trained model and the prepared dataset."""
        if train is None and model is None:
            raise InputError(
                "evaluate needs a model. Give it the train task, or model= with a Model artifact."
            )
        if model is not None or dataset is not None:
            plan.inputs["judges_given"] = True  # only running the user's task shows what it gives
        inputs = {
            "dataset": prepare.outputs["dataset"] if dataset is None else dataset,
            "training_job": None if train is None else train.output,
            "given_model": model,
        }
        given = {name: value for name, value in inputs.items() if value is not None}
        task = self._sized(steps.evaluate, plan.outputs, **given)
        return task if dataset is None else task.after(prepare)

    def register(
        self, plan: dsl.PipelineTask, evaluate: dsl.PipelineTask, objection: Any = None
    ) -> dsl.PipelineTask:
        """Registers the output `model` of `evaluate`. Any text in `objection` rejects it, as the first reason."""
        given = {} if objection is None else {"objection": objection}
        return self._step(steps.register(run=plan.outputs["run"], model=evaluate.outputs["model"], **given))

    def result(self, run: Any) -> dsl.PipelineTask:
        """`run` is plan's output of that name, returned by a pipeline that holds all the steps before this."""
        return self._step(steps.result(run=run))

    def if_deploying(self, result: dsl.PipelineTask) -> dsl.If:
        """Holds when the run has an endpoint and a default version, whatever its outcome."""
        return dsl.If(result.outputs["Output"] == True, name="endpoint")  # noqa: E712

    def deploy(self, run: Any) -> dsl.PipelineTask:
        """`run` is as for `result`. Without an endpoint, the step starts and does nothing."""
        return self._step(steps.deploy(run=run))

    def _workers_pipeline(self) -> Any:
        """The loop of convert steps. Its condition keeps any runner from meeting an empty loop.

        No task may follow a condition, but one may follow a pipeline that holds it.
        """

        @dsl.pipeline(name="workers")
        def pipeline(run: str, cpu: str, memory: str, has_workers: bool, workers: list[str]):  # type: ignore[no-untyped-def]
            with dsl.If(has_workers == True) as condition:  # noqa: E712
                # KFP would call it condition-1 too, and settles such a clash differently in each process.
                condition.name = "condition-has-workers"
                with dsl.ParallelFor(workers, parallelism=WORKERS_AT_ONCE) as worker:
                    self._sized(steps.convert, {"run": run, "cpu": cpu, "memory": memory}, worker=worker)

        return pipeline

    def _sized(self, step: Any, planned: Mapping[str, Any], **inputs: Any) -> dsl.PipelineTask:
        """A step that reads every image, on a machine that follows the data's size."""
        cpu, memory = planned["cpu"], planned["memory"]
        task = self._step(step(run=planned["run"], cpu=cpu, memory=memory, **inputs))
        return self.target.reserve(task).set_cpu_limit(cpu).set_memory_limit(memory)

    def _step(self, task: dsl.PipelineTask) -> dsl.PipelineTask:
        return self._uncached(self.target.configure(task), STEP_RETRIES)

    def _uncached(self, task: dsl.PipelineTask, retries: int) -> dsl.PipelineTask:
        # KFP's cache cannot see into a bucket. Steps skip finished work by their own markers.
        task.set_caching_options(False)
        return task.set_retry(retries, backoff_duration="30s", backoff_max_duration=self.target.retrying_for)
