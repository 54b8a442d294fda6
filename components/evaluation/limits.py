"""Holds models to max_model_mb and max_latency_ms, in a way that the noise of a timing does not decide."""

from collections.abc import Iterator

from components.evaluation.exporting import ExportError, current_description, current_graph, traced
from components.evaluation.gate import Misfit
from components.records.gate_result import BY_HAND, Check
from components.records.registry import Version
from trainer.export.footprint import Footprint, has_limits, limits_of, measure
from trainer.settings import Settings
from trainer.workspace.model_folder import ModelFolder

# A model was timed under the limit before it was trained, and this step may have a slower CPU.
LATENCY_TOLERANCE = 1.2
MOST_MEASUREMENTS = 3
NO_EXPORT = "it has no ONNX export"


def footprint_of_export(model: ModelFolder, max_latency_ms: float = 0) -> Footprint | None:
    """The figures of the export in a model's folder. They are measured now if it has none, or a latency that is over."""
    stored = current_description(model)
    if stored and stored.footprint and not 0 < max_latency_ms < stored.footprint.latency_ms:
        return stored.footprint
    graph = current_graph(model)
    return _measured(graph, model, max_latency_ms) if graph else None


def checks_of(footprint: Footprint | None, settings: Settings) -> Iterator[Check]:
    """Yields the gate's check of a new model, if there are limits."""
    if not has_limits(settings):
        return
    limits = " and ".join(f"{name}={limit:g}" for name, limit in limits_of(settings).items())
    if footprint is None:
        yield Check(
            passed=False,
            reason=f"The model cannot be held to {limits}, because {NO_EXPORT}. Choose "
            "another model, or leave the limits out.",
        )
    elif excess := footprint.exceeds(settings, LATENCY_TOLERANCE):
        yield Check(
            passed=False,
            reason=f"The model does not fit: {excess}. Raise the limit, or choose a smaller model or "
            f"image_size. If it is of use all the same, promote it with {BY_HAND}.",
        )
    elif excess := footprint.exceeds(settings):
        yield Check(
            passed=True,
            warning=True,
            reason=f"{excess}, but within the {LATENCY_TOLERANCE - 1:.0%} that the gate allows for differences "
            "between machines.",
        )
    else:
        yield Check(passed=True, reason=f"With {footprint.brief}, the model meets {limits}.")


def replaceable(champion: Version, footprint: Footprint | None, settings: Settings) -> Misfit | None:
    """Finds whether the new model fits and the champion does not. A tolerance that one needs, the other gets too."""
    if footprint is None or footprint.exceeds(settings, LATENCY_TOLERANCE):
        return None
    fault = misfit_of(champion, settings, LATENCY_TOLERANCE if footprint.exceeds(settings) else 1)
    return Misfit(fault, footprint) if fault else None


def misfit_of(version: Version, settings: Settings, tolerance: float = 1) -> str:
    """Says how a registered version breaks the limits, or returns "" when it fits.

    Figures that fit when it was registered stand, so that one slow timing cannot cost a good champion its place.
    """
    if not has_limits(settings):
        return ""
    lineage = version.lineage
    if lineage and lineage.footprint:
        passed_limit = (
            not lineage.by_hand and 0 < lineage.settings.get("max_latency_ms", 0) <= settings.max_latency_ms
        )
        if not lineage.footprint.exceeds(settings, LATENCY_TOLERANCE if passed_limit else tolerance):
            return ""
    model = ModelFolder.open(version.model)
    try:
        footprint = _measured(
            current_graph(model) or _graph_without_export(model), model, settings.max_latency_ms
        )
    except ExportError:
        return NO_EXPORT
    excess = footprint.exceeds(settings, tolerance)
    return f"{excess}. It has {footprint.brief}" if excess else ""


def _graph_without_export(model: ModelFolder) -> bytes:
    """Nothing is stored, since an export would change how a registered version is served."""
    from trainer.prediction.classifier import Classifier

    return traced(Classifier(model.location)).graph


def _measured(graph: bytes, model: ModelFolder, max_latency_ms: float) -> Footprint:
    """Measures again while the latency is over the limit, since a busy machine only ever adds time."""
    size = model.config().preprocessing.image_size
    found = [measure(graph, size)]
    while 0 < max_latency_ms < found[-1].latency_ms and len(found) < MOST_MEASUREMENTS:
        found.append(measure(graph, size))
    return min(found, key=lambda footprint: footprint.latency_ms)
