"""From a graph to the template's YAML."""

import contextlib
import contextvars
import os
import runpy
import sys
import threading
import warnings
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import yaml

from components.template_config import TemplateConfig
from pipelines.platform import client_class
from pipelines.template import Template
from trainer.errors import InputError, PermanentError, did_you_mean
from trainer.host.temporary import TemporaryFolder

_BUILDING = threading.RLock()
# While a user's file is loaded: what its pipeline is wanted for.
compiling_for = contextvars.ContextVar[TemplateConfig | None]("compiling_for", default=None)


@contextlib.contextmanager
def using_kfp() -> Iterator[None]:
    """Holds a lock, because KFP builds one pipeline at a time, and hides the warnings of Google's packages."""
    with _BUILDING, warnings.catch_warnings():
        warnings.simplefilter("ignore")
        yield


def compile_template(
    template_config: TemplateConfig,
    defaults: Mapping[str, Any] | None = None,
    custom_loop: bool = False,
    pipeline: Any = None,
) -> str:
    """Compiles a template, with the raw settings `defaults` in its form. The same arguments give the same bytes.

    `pipeline` is a user's own, or FILE.py:NAME. It gets `template_config` in place of the one it was built with.
    """
    with using_kfp():
        from pipelines import graph

        target = client_class(template_config.platform).compile_target(template_config)
        target.check_defaults(defaults or {})
        if pipeline is None:
            return _compiled(
                (graph.custom_loop if custom_loop else graph.image_classifier)(template_config, defaults)
            )
        context = contextvars.copy_context()
        context.run(compiling_for.set, template_config)
        own = graph.mailing(context.run(_loaded, pipeline), template_config.emails)
        spec, *platforms = yaml.safe_load_all(_compiled(own))
    template = Template(spec)
    if template.template_config.kubeflow != template_config.kubeflow:
        raise InputError(
            f"The steps of the pipeline {template.name} were made for another platform or cluster. Make them with "
            f'shardline.components(platform="{template_config.platform}") and the same configuration.'
        )
    template.template_config = template_config
    template.set_defaults(template_config.root, defaults or {})
    if target.pipeline_root:
        spec["defaultPipelineRoot"] = target.pipeline_root
    return yaml.safe_dump_all([spec, *platforms])


def _compiled(pipeline: Any) -> str:
    from kfp import compiler

    with TemporaryFolder() as folder:
        file = Path(folder, "pipeline.yaml")
        compiler.Compiler().compile(pipeline, str(file))
        return file.read_text()


def _loaded(pipeline: Any) -> Any:
    if isinstance(pipeline, str):
        file, _, name = pipeline.rpartition(":")
        if not (file.endswith(".py") and os.path.isfile(file)):
            raise InputError(f"Cannot find the pipeline {pipeline}. Give it as FILE.py:NAME.")
        found = {key: value for key, value in _run(file).items() if hasattr(value, "pipeline_func")}
        if name not in found:
            raise InputError(
                f"{file} has no function '{name}' with @dsl.pipeline.{did_you_mean(name, found)}"
            )
        return found[name]
    if not hasattr(pipeline, "pipeline_func"):
        raise InputError(
            f"{pipeline!r} is not a pipeline. Give a function with @dsl.pipeline, or FILE.py:NAME."
        )
    return pipeline


def _run(file: str) -> dict[str, Any]:
    folder = os.path.dirname(os.path.abspath(file))
    sys.path.append(folder)  # last, so that its trainer.py is not taken for ours
    try:
        return runpy.run_path(os.path.abspath(file))
    except PermanentError:
        raise
    except Exception as error:  # the user's code may raise anything
        raise InputError(f"Cannot load {file}: {error!r}. `python {file}` shows where.") from None
    finally:
        sys.path.remove(folder)
