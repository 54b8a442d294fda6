"""For a model that has been trained: evaluate, predict, load, its versions, and clean.

`model` is a model folder, "default" or a version. `out` is the folder given to `run`; without it, the registry
is the configured project's. `trust_code` lets a folder from elsewhere run the code that it brings.
"""

import contextlib
import itertools
import os
from collections.abc import Iterable, Iterator, Mapping
from typing import TYPE_CHECKING, Any

from pipelines.api import calls, results
from pipelines.api.calls import Data, Location, public
from pipelines.api.places import find_model, find_registry, find_version
from trainer.errors import InputError, PermanentError
from trainer.export.footprint import fields_of

if TYPE_CHECKING:
    from torch import nn

    from components.records.registry import Registry, Version

MOST_DAYS = 36500
INSTANCES_AT_ONCE = 256


@public()
def evaluate(
    model: Location | int,
    data: Data,
    *,
    out: Location | None = None,
    config: Location | None = None,
    trust_code: bool = False,
    **settings: Any,
) -> results.Evaluation:
    """Scores every labelled image of `data`, or the test split of a prepared dataset."""
    from components.evaluation import limits, on_demand
    from trainer.settings import parse_settings
    from trainer.workspace.model_folder import ModelFolder

    folder, _ = find_model(
        model, out, config, settings, trust_code=trust_code, may_use_export=False, only_images="evaluate"
    )
    project = calls.configuration(config)
    chosen = parse_settings(calls.raw_settings(project, settings))
    chosen = chosen.model_copy(update={"group_pattern": "none"})  # nothing is split
    on_demand.warn_of_unused(calls.plain(settings))
    with calls.data_text(data) as source:
        found = on_demand.assess(folder, source, chosen, (calls.optional_text(out) or "", project.root))
    if found.metrics.unanswered == found.metrics.count:
        raise PermanentError(
            f"The output of {folder} is not a number for any image, so it has no score. Train it again with "
            "a lower learning_rate, or with precision=fp32."
        )
    result = results.Evaluation(
        **found.metrics.model_dump(),
        model=folder,
        rejected=[results.RejectedFile(path=item.path, reason=item.reason) for item in found.rejected],
        warnings=found.warnings,
        source=found.source,
        sample=results.Sample(**found.sample.model_dump()) if found.sample else None,
        **fields_of(limits.footprint_of_export(ModelFolder.open(folder))),
    )
    return calls.reworded(result, data, source)


@public()
def predict(
    model: Location | int,
    paths: Location | Iterable[Location],
    *,
    out: Location | None = None,
    config: Location | None = None,
    model_name: str | None = None,
    top_k: int | None = None,
    heatmaps: Location | None = None,
    trust_code: bool = False,
) -> results.Predictions:
    """One prediction for each file, in order. A file that cannot be read has an `error` in place of a label.

    `heatmaps` is a folder that gets a PNG for each image, which the row's `heatmap` names.
    For a custom loop's model, the files hold instances as JSON lines or CSV, and each instance gets a row.
    """
    folder, version = find_model(
        model, out, config, {"model_name": model_name}, trust_code=trust_code, may_use_export=heatmaps is None
    )
    # Its code was checked above.
    rows = predict_each(folder, paths, config=config, top_k=top_k, heatmaps=heatmaps, trust_code=True)
    return results.Predictions(predictions=list(rows), model=folder, version=version)


@public()
def predict_each(
    model: Location | int,
    paths: Location | Iterable[Location],
    *,
    out: Location | None = None,
    config: Location | None = None,
    model_name: str | None = None,
    show_progress: bool = True,
    top_k: int | None = None,
    heatmaps: Location | None = None,
    trust_code: bool = False,
) -> Iterator[results.Prediction]:
    """As `predict`, but each row comes when it is ready and none is kept."""
    from trainer.own_model import is_own, require_image_model
    from trainer.workspace.model_folder import ModelFolder

    if top_k is not None and top_k < 1:
        raise InputError(f"top_k cannot be {top_k}. Give a number of classes, 1 or more.")
    folder, _ = find_model(
        model, out, config, {"model_name": model_name}, trust_code=trust_code, may_use_export=heatmaps is None
    )
    given = list(map(calls.text, [paths] if isinstance(paths, str | os.PathLike) else paths))
    if top_k or heatmaps:
        require_image_model(folder, "--top-k" if top_k else "--heatmaps")
    if is_own(ModelFolder.open(folder)):
        return _predict_instances(folder, given, config)
    from trainer.prediction.heatmap_files import HeatmapFiles
    from trainer.prediction.predictor import predict_paths

    maps = None if heatmaps is None else HeatmapFiles(folder, calls.text(heatmaps), given)
    rows = predict_paths(folder, given, show_progress, top_k)

    def each() -> Iterator[results.Prediction]:
        with public():
            calls.use_configured_store(config)
            for row in rows:
                fields = {name: value for name, value in vars(row).items() if name not in ("top", "labels")}
                if row.labels is not None:
                    fields["labels"] = row.labels
                if top_k:
                    fields["top"] = [{"label": label, "score": score} for label, score in row.top or ()]
                if maps:
                    fields["heatmap"] = None if row.error else maps.write(row.path, row.label)
                yield results.Prediction(**fields)

    return each()


def _predict_instances(
    folder: str, files: list[str], config: Location | None
) -> Iterator[results.Prediction]:
    from components.sources.instances import read_instances
    from trainer import storage
    from trainer.prediction.own_predictor import Answer, OwnPredictor

    opened = [(file, read_instances(storage.absolute(file))) for file in files]
    predictor = OwnPredictor(folder)

    def each() -> Iterator[results.Prediction]:
        with public():
            calls.use_configured_store(config)
            for file, instances in opened:
                while batch := list(itertools.islice(instances, INSTANCES_AT_ONCE)):
                    answers = iter(predictor.answers([item.value for item in batch if not item.fault]))
                    for line, instance, fault in batch:
                        prediction, error, _ = Answer(error=fault) if fault else next(answers)
                        yield results.Prediction(
                            path=file, line=line, instance=instance, prediction=prediction, error=error
                        )

    return each()


@public()
def load(
    model: Location | int,
    *,
    out: Location | None = None,
    config: Location | None = None,
    model_name: str | None = None,
    trust_code: bool = False,
) -> "nn.Module":
    """The network as a PyTorch module on the CPU, ready to predict. Its `pretrained_cfg` is as timm would give it."""
    folder, _ = find_model(
        model,
        out,
        config,
        {"model_name": model_name},
        trust_code=trust_code,
        may_use_export=False,
        only_images="load",
    )
    from trainer.prediction.classifier import Classifier

    classifier = Classifier(folder)
    network: Any = classifier.network.cpu()
    own = classifier.config.pretrained_cfg | {"label_names": classifier.config.classes}
    network.pretrained_cfg = getattr(network, "pretrained_cfg", {}) | own
    return network


@public()
def list_models(
    out: Location | None = None, *, config: Location | None = None, **settings: Any
) -> results.ModelVersions:
    """The registered versions, oldest first."""
    from trainer.host.parallel import bounded_map

    versions = _registry(out, config, settings).versions()
    return results.ModelVersions(
        default=next((version.version for version in versions if version.default), None),
        versions=list(bounded_map(_described, versions, threads=16)),
    )


@public()
def show_model(
    version: int | str = "default",
    *,
    out: Location | None = None,
    config: Location | None = None,
    **settings: Any,
) -> results.ModelVersion:
    """Where a version came from."""
    return _described(find_version(_registry(out, config, settings), version))


@public()
def promote_model(
    version: int | None = None,
    *,
    run: str | None = None,
    deploy: bool = False,
    out: Location | None = None,
    config: Location | None = None,
    **settings: Any,
) -> results.Promotion:
    """Makes a version, or a run's model, the default without the gate. `run` is named as for `show_run`.

    With `deploy`, the endpoint of the setting `endpoint` follows.
    """
    from components.records.overview import named, overviews
    from components.run import register
    from pipelines.api import deploying
    from trainer.host import progress

    if (version is None) == (run is None):
        raise InputError("Give either a version or run=RUN_ID.")
    if deploy and out is not None:
        raise InputError(
            "Only a version in Vertex Model Registry can be deployed. Leave out --out or --deploy."
        )
    if deploy:
        deploying.deploy_settings(config, settings)  # refused before the default moves
    registry = _registry_to_change(out, config, settings)
    if run is not None:
        run = named(run, overviews(registry.workspace), registry.workspace).run_id
    if deploy:
        deploying.refuse_own_model(registry, version, run)
    if run is not None:
        progress.say(f"Promoting the model of run {run}")
        promoted, previous = register.promote_run(registry, run)
        version = promoted.version
    else:
        assert version is not None
        previous = register.promote(registry, version)
    promotion = results.Promotion(version=version, previous=previous.version if previous else None)
    if deploy:
        progress.say(
            f"Version {version} is the default. Should deploying it fail, `shardline deploy` tries again."
        )
        promotion.deployed = deploying.deploy(config=config, **settings)
    return promotion


@public()
def clean(
    out: Location | None = None,
    *,
    dry_run: bool = False,
    keep: int | None = None,
    abandoned_after: float = 14,
    versions_deleted: bool = False,
    config: Location | None = None,
    **settings: Any,
) -> results.Cleaned:
    """Removes old checkpoints, datasets and rejected models. A version's model always stays."""
    from pipelines.clean import clean_workspace

    if keep is not None and keep < 0:
        raise InputError(f"keep cannot be {keep}. Give a number of versions, 0 or more.")
    if not 0 <= abandoned_after <= MOST_DAYS:
        raise InputError(f"abandoned_after cannot be {abandoned_after}. Give 0 to {MOST_DAYS:,} days.")
    registry = (_registry if dry_run else _registry_to_change)(out, config, settings)
    removed = clean_workspace(registry, keep, abandoned_after, dry_run, versions_deleted)
    return results.Cleaned(
        dry_run=dry_run,
        bytes=sum(item.bytes for item in removed),
        removed=[results.Removal(**item._asdict()) for item in removed],
    )


def _registry(out: Location | None, config: Location | None, settings: Mapping[str, Any]) -> "Registry":
    return find_registry(calls.optional_text(out), calls.optional_text(config), settings)


def _registry_to_change(
    out: Location | None, config: Location | None, settings: Mapping[str, Any]
) -> "Registry":
    from trainer import storage

    registry = _registry(out, config, settings)
    if out is not None:
        storage.require_writable(registry.workspace.location, "--out")
    return registry


def _described(version: "Version") -> results.ModelVersion:
    lineage = version.lineage.model_dump(exclude={"workspace"}) if version.lineage else {}
    fields = version.model_dump(exclude={"lineage"}) | lineage
    return results.ModelVersion(**fields, comparison=_comparison(version))


def _comparison(version: "Version") -> results.VersionComparison | None:
    """What the gate measured, if the run's files can still be read. The registry does not hold it."""
    from components.records.run_record import Evaluation
    from trainer import storage
    from trainer.workspace import EVALUATION

    found = None
    if version.lineage:
        with contextlib.suppress(PermanentError, OSError):
            found = Evaluation.find(storage.join(storage.parent(version.lineage.report), EVALUATION))
    compared = found.verdict.comparison if found else None
    if not (found and found.champion_version and compared and compared.count):
        return None
    return results.VersionComparison(
        version=found.champion_version,
        metric=found.metrics.headline.title,
        is_share=found.metrics.headline.is_share,
        value=compared.accuracy,
        version_value=compared.champion_accuracy,
        count=compared.count,
    )
