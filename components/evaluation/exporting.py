"""Makes an export, checks it against PyTorch, and only then stores it."""

import contextlib
import copy
import hashlib
import itertools
from collections.abc import Iterable, Iterator
from typing import TYPE_CHECKING, NamedTuple

import numpy as np
from PIL import Image

from components.evaluation.outputs import EXAMPLES, Outputs
from components.evaluation.scoring import SPLIT, batches_for
from components.records.run_record import records
from trainer import storage
from trainer.data.dataset import MANIFEST, Dataset
from trainer.errors import CorruptDataError, InputError, PermanentError
from trainer.export import onnx_folder, ownership
from trainer.export.footprint import Footprint, measure
from trainer.export.onnx_folder import INT8_AGREEMENT, INT8_LOSS
from trainer.host import machine, progress
from trainer.prediction.calibration import Calibration, Threshold, decision_of, temperature_of
from trainer.tasks.label_sets import Targets
from trainer.tasks.task import sets_named
from trainer.workspace import Workspace
from trainer.workspace.model_folder import ModelFolder

if TYPE_CHECKING:
    from trainer.export.runtime import Runtime
    from trainer.prediction.classifier import Classifier

LEAST_AGREEMENT, LARGEST_GAP = 0.995, 0.01  # of labels, and between any two scores
MOST_CHECKED, DRAWN = 1000, 16
INT8_SAMPLES = 128
INT8_WARNING = "int8 gives other answers on other CPUs. Check its accuracy on the machine that will run it."
NEVER_SURE = 2.0


class _Check(NamedTuple):
    agreement: float
    gap: float
    lost_accuracy: float
    images: int


class Traced(NamedTuple):
    graph: bytes  # as it is stored
    floats: bytes  # the same, with every weight in float32


def dataset_of(model: ModelFolder) -> Dataset | None:
    """The dataset that the model was trained on, if it is still there."""
    workspace = Workspace(storage.parent(storage.parent(model.location)))
    fitted = [calibration.header.dataset] if (calibration := Calibration.of(model.location)) else []
    moved = [storage.join(workspace.datasets, storage.name(location)) for location in fitted]
    judged = (record.dataset for record in records(workspace) if record.model == model.location)
    places = itertools.chain(moved, fitted, judged)
    return next(
        (Dataset.open(place) for place in places if storage.exists(storage.join(place, MANIFEST))), None
    )


def current_description(model: ModelFolder) -> onnx_folder.Description | None:
    """Describes the export in the model's own folder, unless it is missing or out of date."""
    stored, now = (
        onnx_folder.description_in(model.location),
        (model.weights_sha256, temperature_of(model.location)),
    )
    return stored if stored and (stored.weights_sha256, stored.temperature) == now else None


def current_graph(model: ModelFolder) -> bytes | None:
    stored = current_description(model)
    return onnx_folder.graph_in(model.location, stored) if stored else None


def ensure_export(model: ModelFolder, dataset: Dataset | None, outputs: Outputs | None = None) -> list[str]:
    """Exports into the model's own folder, and returns warnings. A model that cannot be exported is still served.

    With `outputs`, neither is the network loaded again nor does PyTorch run again for the check.
    """
    if current_graph(model):
        copy_threshold(model.location)
        return []
    target = onnx_folder.folder_in(model.location)
    try:
        if outputs:
            return _export_scored(outputs, target)
        return export_model(model, dataset, target, most_checked=EXAMPLES)[1]
    except ExportError as error:
        progress.warn(str(error))
        return [str(error)]


def copy_threshold(model: str) -> None:
    """Copies the model's threshold into its own export, if it has one."""
    stored, score = onnx_folder.description_in(model), _unsure_below(model)
    if stored and stored.unsure_below != score:
        stored.model_copy(update={"unsure_below": score}).save(
            storage.join(onnx_folder.folder_in(model), onnx_folder.DESCRIPTION)
        )


class ExportError(PermanentError):
    pass


def export_model(
    model: ModelFolder,
    dataset: Dataset | None,
    target: str,
    int8: bool = False,
    most_checked: int = MOST_CHECKED,
) -> tuple[onnx_folder.Description, list[str]]:
    """Exports to `target` and checks the result. Returns the stored description, and the warnings."""
    dataset = dataset if dataset and dataset.count(SPLIT) else None
    if int8 and target == onnx_folder.folder_in(model.location):
        raise InputError(
            f"{target} is what `serve` runs, and the gate has not judged int8. Choose another --out."
        )
    if int8 and not dataset:
        raise InputError(
            "int8 is kept only if accuracy holds, and the model's dataset is gone. Name one with --dataset."
        )
    if target != onnx_folder.folder_in(model.location):  # there a damaged export has to be replaced
        ownership.refuse_foreign_files(target)
    from trainer.prediction.classifier import Classifier

    progress.say("Exporting to ONNX")
    classifier = Classifier(model.location)
    warnings = (
        []
        if dataset
        else ["The model's dataset is gone, so the export was checked on drawn images. See --dataset."]
    )
    graph, floats = traced(classifier)
    with _explaining_failures(classifier):
        check = _checked(classifier, graph, dataset, most_checked)
        _refuse_different(classifier, check)
        smaller = _quantised(classifier, floats, dataset, most_checked) if int8 and dataset else None
    if smaller and not (smaller[1].agreement >= INT8_AGREEMENT and smaller[1].lost_accuracy <= INT8_LOSS):
        raise ExportError(
            f"int8 changed {1 - smaller[1].agreement:.1%} of the labels and accuracy by "
            f"{-100 * smaller[1].lost_accuracy:+.1f} points, and may change {1 - INT8_AGREEMENT:.0%} and lose "
            f"{100 * INT8_LOSS:g}. Nothing was written. Export without --int8 for full precision."
        )
    if smaller:
        graph, check = smaller
        warnings.append(INT8_WARNING)
    return _store(classifier, graph, check, bool(smaller), target), _caveats(classifier, warnings)


def _export_scored(outputs: Outputs, target: str) -> list[str]:
    progress.say("Exporting to ONNX")
    classifier, (images, logits) = outputs.classifier, outputs.examples()
    classifier.calibration = Calibration.of(outputs.model.location)  # it was loaded to be calibrated
    graph = traced(classifier).graph
    expected = classifier.task.probabilities(
        logits, classifier.config.untrained_classes, classifier.temperature
    )
    with _explaining_failures(classifier):
        check = _compared(classifier, graph, [(images.transpose(0, 2, 3, 1), expected)])
    _refuse_different(classifier, check)
    _store(classifier, graph, check, False, target)
    return _caveats(classifier, [])


def traced(classifier: "Classifier") -> Traced:
    from trainer.export.graph import EndToEnd, graph_of
    from trainer.export.int8_weights import with_int8_weights

    config = classifier.config
    with _explaining_failures(classifier), classifier.imports:
        whole = EndToEnd(copy.deepcopy(classifier.network).cpu(), config, classifier.temperature)
        floats = graph_of(whole, config.preprocessing.image_size)
        return Traced(with_int8_weights(floats) if config.int8_weights else floats, floats)


@contextlib.contextmanager
def _explaining_failures(classifier: "Classifier") -> Iterator[None]:
    try:
        yield
    except (PermanentError, OSError, MemoryError):
        raise
    except Exception as error:  # neither the exporter's nor the runtime's have a common base
        raise _unexportable(classifier, str(error).strip().partition("\n")[0][:300]) from None


def _refuse_different(classifier: "Classifier", check: _Check) -> None:
    if not (check.agreement >= LEAST_AGREEMENT and check.gap <= LARGEST_GAP):
        raise _unexportable(
            classifier,
            f"it gives PyTorch's label for {check.agreement:.1%} of {check.images:,} images, with scores up to "
            f"{check.gap:.3f} apart, and needs {LEAST_AGREEMENT:.1%} and {LARGEST_GAP}",
        )


def _unexportable(classifier: "Classifier", reason: str) -> ExportError:
    return ExportError(
        f"model={classifier.config.architecture} has no ONNX export: {reason.rstrip('.')}. `predict` and `serve` "
        "run it with PyTorch."
    )


def _quantised(classifier: "Classifier", graph: bytes, dataset: Dataset, most: int) -> tuple[bytes, _Check]:
    from trainer.export.int8 import quantised

    smaller = quantised(graph, _squares(classifier, dataset, "train", INT8_SAMPLES))
    return smaller, _checked(classifier, smaller, dataset, most)


def _checked(classifier: "Classifier", graph: bytes, dataset: Dataset | None, most: int) -> _Check:
    batches, truth = _drawn(classifier.config.preprocessing.image_size), None
    if dataset:
        classes, names = classifier.config.classes, dataset.label_names
        labels = dataset.index(SPLIT)["label"][_first_rows(dataset, SPLIT, most)]
        truth = Targets(classes, sets_named(dataset.task, names, classes), labels, names)
        batches = _squares(classifier, dataset, SPLIT, most)
    return _compared(
        classifier, graph, ((squares, classifier.outputs(squares)[0]) for squares in batches), truth
    )


def _compared(
    classifier: "Classifier",
    graph: bytes,
    batches: Iterable[tuple[np.ndarray, np.ndarray]],
    truth: Targets | None = None,
) -> _Check:
    """Runs the graph on batches of images, each of which comes with PyTorch's probabilities."""
    from trainer.export.runtime import Runtime

    size = classifier.config.preprocessing.image_size
    runtime, task = Runtime(graph, size), classifier.task
    decision = decision_of(classifier.config, classifier.calibration)
    same, gaps, lost = list[np.ndarray](), [], 0.0
    for squares, theirs in batches:
        ours = _one_and_the_rest(runtime, squares)
        if truth is not None:
            done = sum(map(len, same))
            own = truth._replace(stored=truth.stored[done : done + len(ours)])
            lost += float((task.mistakes(ours, decision, own) - task.mistakes(theirs, decision, own)).sum())
        same.append(task.agree(theirs, ours, decision))
        gaps.append(np.abs(theirs - ours).max())
    agreeing = np.concatenate(same)
    return _Check(float(agreeing.mean()), float(np.max(gaps)), lost / len(agreeing), len(agreeing))


def _one_and_the_rest(runtime: "Runtime", squares: np.ndarray) -> np.ndarray:
    """Runs the first image alone and the rest in batches, since some networks go wrong only on a batch of one."""
    parts = np.split(squares, range(1, len(squares), max(2, runtime.batch_size)))
    return np.concatenate([runtime.outputs(part)[0] for part in parts])


def _squares(classifier: "Classifier", dataset: Dataset, split: str, most: int) -> Iterator[np.ndarray]:
    rows = _first_rows(dataset, split, most)
    return (images.transpose(0, 2, 3, 1) for images in batches_for(classifier, dataset, split, rows))


def _first_rows(dataset: Dataset, split: str, most: int) -> np.ndarray:
    """At most `most` rows of a split, from as few shards as possible."""
    return np.argsort(dataset.index(split)["shard"], kind="stable")[:most]


def _drawn(size: int) -> Iterable[np.ndarray]:
    patches = np.random.default_rng(0).integers(0, 256, (DRAWN, 6, 6, 3), np.uint8)
    return [np.stack([np.asarray(Image.fromarray(pixels).resize((size, size))) for pixels in patches])]


def _unsure_below(model: str) -> float | None:
    if (threshold := Threshold.of(model)) is None:
        return None
    return NEVER_SURE if threshold.score is None else threshold.score


def _caveats(classifier: "Classifier", warnings: list[str]) -> list[str]:
    """Adds the warning that is due to the model itself, and prints them all."""
    if classifier.config.preprocessing.resize != "pillow":
        warnings.append(
            "This model predates timm's transform, so example.py's labels differ from predict's for a few images."
        )
    for warning in warnings:
        progress.warn(warning)
    return warnings


def _footprint(graph: bytes, image_size: int, target: str) -> Footprint:
    """Exporting the same graph again on the same CPU keeps its figures, and so changes no file."""
    with contextlib.suppress(CorruptDataError):
        stored = onnx_folder.Description.find(storage.join(target, onnx_folder.DESCRIPTION))
        is_same = stored and stored.onnx_sha256 == hashlib.sha256(graph).hexdigest()
        if is_same and stored and stored.footprint and stored.footprint.cpu == machine.cpu_name():
            return stored.footprint
    return measure(graph, image_size)


def _store(
    classifier: "Classifier", graph: bytes, check: _Check, int8: bool, target: str
) -> onnx_folder.Description:
    example = ownership.example_text()
    description = onnx_folder.Description(
        classes=classifier.config.classes,
        preprocessing=classifier.config.preprocessing,
        **decision_of(classifier.config, classifier.calibration).decision_fields,
        unsure_below=_unsure_below(classifier.folder.location),
        weights_sha256=classifier.folder.weights_sha256,
        onnx_sha256=hashlib.sha256(graph).hexdigest(),
        example_sha256=hashlib.sha256(example).hexdigest(),
        int8=int8,
        agreement=check.agreement,
        checked_images=check.images,
        footprint=_footprint(graph, classifier.config.preprocessing.image_size, target),
    )
    storage.write_bytes(storage.join(target, onnx_folder.GRAPH), graph)
    if ownership.may_write_example(target):
        storage.write_bytes(storage.join(target, onnx_folder.EXAMPLE), example)
    description.save(storage.join(target, onnx_folder.DESCRIPTION))
    return description
