"""Prepares the images of the setting `unlabelled`, as a dataset of one class that has only a train split.

They are kept under datasets/unlabelled/, which is laid out as datasets/ is, and stored as the labelled images are.
"""

import hashlib
from dataclasses import dataclass, replace

from components.datasets import data_report, history, shards
from components.datasets.convert import UNSETTLED
from components.datasets.engine import Engine
from components.datasets.intake import Intake
from components.datasets.listing import Listing
from components.datasets.mapping import Settled
from components.datasets.state import State, StateHeader, with_retries
from components.datasets.unlabelled_copies import FOLDER, find_unusable
from components.sources.rows import TRAIN, Reject, located
from trainer import storage
from trainer.data.dataset import Dataset
from trainer.errors import InputError
from trainer.host import progress
from trainer.settings import Settings, digest
from trainer.tasks.task import sets_named

# For each table of images that are left out: the reason for one file, and what follows their number.
_REASONS = {
    "held_out_copies": (
        "a validation or test image, or a copy of one",
        "that are validation or test images, or copies of them",
    ),
    "repeats_of_train": ("the same as a training image", "that are training images"),
}
_DEEP = "over 8 bits, which no labelled image has"


@dataclass(frozen=True)
class Unlabelled:
    location: str  # blank if no image is left
    count: int
    size: int  # of the shards
    converted: int  # distinct images that this run decoded
    rejected: list[Reject]  # the unreadable files
    warnings: list[str]


def prepare_unlabelled(listing: Listing, settings: Settings, dataset: Dataset) -> Unlabelled:
    """Converts the new images, and stores those that may be trained on beside this `dataset`."""
    manifest, folder = dataset.manifest, storage.join(storage.parent(dataset.location), FOLDER)
    settings = settings.model_copy(
        update={"stored_size": manifest.shorter_side, "background": manifest.background}
    )

    def attempt(last: State, generation: int) -> Unlabelled:
        with Engine() as engine:
            return _prepare(engine, listing, settings, dataset, folder, last, generation)

    try:
        prepared = with_retries(folder, attempt)
    except InputError as error:
        raise InputError(f"In unlabelled={listing.data}: {error}", remedies=error.remedies) from None
    progress.say(f"Unlabelled images: {prepared.count:,} to learn from, {prepared.converted:,} converted")
    for warning in prepared.warnings:
        progress.warn(warning)
    return prepared


def _prepare(
    engine: Engine,
    listing: Listing,
    settings: Settings,
    dataset: Dataset,
    folder: str,
    last: State,
    generation: int,
) -> Unlabelled:
    survey = Settled(listing, settings, dataset.manifest)
    known = _still_known(last, dataset)
    intake = Intake(engine, listing, settings, folder, known, survey)
    history.load(engine, known, folder)
    while True:  # twice, when an image that was read before has no stored pixels
        intake.convert_wanted()
        catalogue = intake.catalogue
        catalogue.passing = {
            key: _DEEP if fault == UNSETTLED else fault for key, fault in catalogue.passing.items()
        }
        rejects = intake.checked_rejects()
        catalogue.complete_hashes(are_stale=False)
        _select(engine, dataset)
        image_ids = engine.column("SELECT image_id FROM selected ORDER BY ALL").astype("<u8")
        fingerprint = digest(catalogue.conversion, hashlib.sha256(image_ids.tobytes()).hexdigest())
        location = storage.join(folder, fingerprint)
        existing = shards.existing_layout(location, catalogue)
        if existing is not None or not intake.want("selected ANTI JOIN pixels USING (image_id)"):
            break

    classes = listing.header.classes
    members = sets_named(listing.task, classes, classes)
    engine.run("INSERT INTO history SELECT image_id, split FROM selected ANTI JOIN history ON key = image_id")
    header = StateHeader(
        fingerprint=fingerprint,
        classes=classes,
        conversion=catalogue.conversion,
        restart_markers=dataset.manifest.restart_markers,
        value_range=survey.value_range,
        ignores_alpha=survey.ignores_alpha,
        usual_values=survey.usual_values,
        is_measured=True,
        shards=shards.write_layout(listing, classes, members, catalogue, last.header)
        if existing is None
        else existing,
        faults=catalogue.forget_unlisted(),
    )
    State.of(header, last.edited_copies, engine, folder).succeed(last, folder, generation)
    if existing is None:
        shards.publish(location, engine, header, settings)
    catalogue.clear_staging()

    warnings = _report(engine, listing, rejects, storage.join(location, data_report.LEFT_OUT))
    count, size = len(image_ids), sum(shard.size for shard in header.shards)
    return Unlabelled(location if count else "", count, size, intake.converted, rejects, warnings)


def _still_known(last: State, dataset: Dataset) -> State:
    """The state without its hashes, if another mapping makes the images look different. All are then read again."""
    header = last.header.model_copy(update={"restart_markers": dataset.manifest.restart_markers})
    if header.mapping == dataset.manifest.mapping:
        return replace(last, header=header)
    header.tables = {name: file for name, file in header.tables.items() if name == "history"}
    return State(header, history=last.history)


def _select(engine: Engine, dataset: Dataset) -> None:
    """Makes `selected`, with one row for each image that may be trained on."""
    engine.make("readable", "SELECT DISTINCT image_id FROM identified WHERE image_id > 0")
    find_unusable(engine, dataset)
    engine.make(
        "selected",
        f"""SELECT DISTINCT ON (image_id) image_id, "row", name, 0::UINTEGER AS label, {TRAIN}::UTINYINT AS split
        FROM identified SEMI JOIN readable USING (image_id)
        ANTI JOIN held_out_copies USING (image_id) ANTI JOIN repeats_of_train USING (image_id)
        ORDER BY image_id, name""",
    )


def _report(engine: Engine, listing: Listing, rejects: list[Reject], file: str) -> list[str]:
    """Lists the files that were left out in `file`, and returns the warnings."""
    left_out, counts = list(rejects), [f"{len(rejects):,} that cannot be read"] if rejects else []
    for table, (reason, of_many) in _REASONS.items():
        rows = f'identified SEMI JOIN {table} USING (image_id) JOIN listed USING ("row")'
        if paths := engine.column(f"SELECT path FROM {rows} ORDER BY ALL").tolist():
            left_out += [Reject(located(listing.base, path), reason, unreadable=False) for path in paths]
            counts.append(f"{len(paths):,} {of_many}")
    data_report.write_left_out(file, left_out, [])
    warnings = [f"Left out of the unlabelled images: {'; '.join(counts)}. See {file}."] if counts else []
    if not engine.count("selected"):
        warnings.append(f"No image of unlabelled={listing.data} is left, so training goes without any.")
    return warnings
