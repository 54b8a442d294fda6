"""For a model in use: exporting it, and watching its inputs. `model` and `out` are as in trained.py."""

import os
from collections.abc import Iterable

from pipelines.api import calls
from pipelines.api.calls import Location, public
from pipelines.api.places import find_model, find_model_for_output
from pipelines.api.results import RejectedFile, Result
from trainer.export.footprint import WithFootprint, fields_of


class Export(Result, WithFootprint):
    model: str
    folder: str
    onnx: str
    example: str
    agreement: float
    checked_images: int
    int8: bool
    warnings: list[str]


class ClassShare(Result):
    label: str
    share: float
    usual_share: float


class Notable(Result):
    path: str
    label: str | None = None
    score: float | None = None
    value: float | None = None  # with task=regression, in place of those two
    strangeness: float


class Drift(Result):
    model: str
    version: int | None
    verdict: str  # "drift", "no_drift" or "cannot_tell"
    drifted: bool
    summary: str
    count: int
    unfamiliar_fraction: float
    usual_unfamiliar_fraction: float
    class_shares: list[ClassShare]
    strangest: list[Notable]
    unfamiliar: list[Notable]  # all of them, the strangest first
    to_label: list[Notable]
    unreadable: list[RejectedFile]
    report: str
    labelling_page: str  # of `to_label`


@public()
def export(
    model: Location | int,
    out: Location,
    *,
    runs: Location | None = None,
    dataset: Location | None = None,
    int8: bool = False,
    config: Location | None = None,
    model_name: str | None = None,
    trust_code: bool = False,
) -> Export:
    """Writes a folder that runs without PyTorch. For a version, `runs` is the folder that was given to `run`.

    Where `out` is that folder itself, the export goes to `<model_name>/exports/` in it.
    """
    from components.evaluation.exporting import dataset_of, export_model
    from trainer import storage
    from trainer.data.dataset import Dataset
    from trainer.export.onnx_folder import EXAMPLE, GRAPH

    folder, _, workspace = find_model_for_output(
        model, out, runs, config, model_name, trust_code=trust_code, may_use_export=False, command="export"
    )
    target = storage.absolute(calls.text(out))
    if workspace:
        target = storage.join(workspace, "exports", storage.name(folder.location))
    storage.require_writable(target, "--out")
    data = dataset_of(folder) if dataset is None else Dataset.open(calls.text(dataset))
    made, warnings = export_model(folder, data, target, int8)
    return Export(
        model=folder.location,
        folder=target,
        onnx=storage.join(target, GRAPH),
        example=storage.join(target, EXAMPLE),
        warnings=warnings,
        **made.model_dump(include={"agreement", "checked_images", "int8"}),
        **fields_of(made.footprint),
    )


@public()
def drift(
    model: Location | int,
    paths: Location | Iterable[Location],
    *,
    report: Location = "shardline-drift.html",
    out: Location | None = None,
    config: Location | None = None,
    model_name: str | None = None,
    trust_code: bool = False,
) -> Drift:
    """Whether unlabelled images still look like those that the model was trained on."""
    from components.evaluation.drift_report import survey
    from trainer import storage
    from trainer.storage import overwriting

    folder, version = find_model(
        model,
        out,
        config,
        {"model_name": model_name},
        trust_code=trust_code,
        may_use_export=True,
        only_images="drift",
    )
    given = [paths] if isinstance(paths, str | os.PathLike) else paths
    page = storage.absolute(calls.text(report))
    storage.require_writable(page, "--report", is_file=True)
    overwriting.refuse_overwrite(
        page, lambda found: overwriting.is_unedited(found, _is_drift_page), "--report"
    )
    labelling = f"{page.removesuffix('.html')}-label.html"
    overwriting.refuse_overwrite(labelling, overwriting.is_unedited, "--report")
    found = survey(folder, version, list(map(calls.text, given)), page, labelling)
    return Drift(**found, model=folder, version=version, report=page, labelling_page=labelling)


def _is_drift_page(content: bytes) -> bool:
    marks = (b"default-src 'none'; img-src data:;", b"<title>Drift", b"--accent: #2b62c9;")
    return all(mark in content for mark in marks)
