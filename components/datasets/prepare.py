"""The prepare step: from a frozen listing to a dataset version, converting only what is new."""

from dataclasses import dataclass, replace

from components.datasets import data_report, shards
from components.datasets.browsing import write_sources
from components.datasets.corrections import Corrections
from components.datasets.decisions import Decisions
from components.datasets.engine import Engine
from components.datasets.for_review import write_for_review
from components.datasets.image_groups import write_groups
from components.datasets.intake import Intake
from components.datasets.listing import Listing
from components.datasets.selection import Selection, select
from components.datasets.state import Changes, State, StateHeader, with_retries
from components.datasets.train_only import Joined
from components.sources.rows import Reject
from trainer import storage
from trainer.data.dataset import Dataset
from trainer.host import progress
from trainer.settings import Settings
from trainer.workspace import Workspace


@dataclass(frozen=True)
class Prepared:
    dataset: Dataset
    converted: int  # distinct images that this run decoded
    rejected: list[Reject]
    report: str
    warnings: list[str]
    corrections: Corrections  # those that were in force
    new_labels: Joined


def prepare(
    listing: Listing, settings: Settings, workspace: Workspace, corrections: Corrections | None = None
) -> Prepared:
    """`corrections` are a run's frozen ones. Without them, the workspace's are used, as the settings change them."""
    if corrections is not None:
        return _Preparation(listing, settings, workspace.datasets, corrections).committed()
    decisions = Decisions(workspace, settings, listing)
    prepared = _Preparation(listing, settings, workspace.datasets, decisions.corrections).committed()
    # Only now, so that a file which leaves nothing to train on does not stop later commands too.
    warnings = decisions.remember()
    for warning in warnings:
        progress.warn(warning)
    return replace(prepared, warnings=prepared.warnings + warnings)


class _Preparation:
    def __init__(self, listing: Listing, settings: Settings, datasets: str, corrections: Corrections) -> None:
        self.corrections = corrections
        self.listing, self.settings, self.datasets = listing, settings, datasets
        self.converted = 0

    def committed(self) -> Prepared:
        return with_retries(self.datasets, self._attempt)

    def _attempt(self, last: State, generation: int) -> Prepared:
        with Engine() as engine:
            intake = Intake(engine, self.listing, self.settings, self.datasets, last)
            try:
                return self._prepare(intake, engine, last, generation)
            finally:
                self.converted += intake.converted

    def _prepare(self, intake: Intake, engine: Engine, last: State, generation: int) -> Prepared:
        listing = self.listing
        if intake.are_hashes_stale:
            last = replace(last, header=last.header.model_copy(update={"has_edited_copies": False}))
        while True:  # twice, when a file that was read before has lost its pixels
            intake.convert_wanted()
            catalogue, rejects = intake.catalogue, intake.checked_rejects()
            labels = engine.column("SELECT DISTINCT label FROM identified WHERE image_id > 0")
            listing.refuse_few_classes(labels, rejects)
            catalogue.complete_hashes(intake.are_hashes_stale)
            selection = select(engine, listing, self.corrections, last, self.datasets, self.settings)
            fingerprint = selection.fingerprint(catalogue.conversion)
            location = storage.join(self.datasets, fingerprint)
            existing = shards.existing_layout(location, catalogue)
            if existing or not intake.want("selected ANTI JOIN pixels USING (image_id)"):
                break

        classes, members = selection.classes, selection.members
        layout = existing or shards.write_layout(
            listing, classes, members, catalogue, last.header, selection.label_sets
        )
        header = StateHeader(
            fingerprint=fingerprint,
            task=listing.task.name,
            classes=classes,
            label_sets=selection.label_sets,
            conversion=catalogue.conversion,
            restart_markers=last.header.restart_markers,
            value_range=intake.survey.value_range,
            ignores_alpha=intake.survey.ignores_alpha,
            usual_values=intake.survey.usual_values,
            has_transparency=intake.survey.has_transparency,
            is_measured=True,
            has_edited_copies=True,
            shards=layout,
            faults=catalogue.forget_unlisted(),
            changes=_changes(last.header, selection, fingerprint, catalogue.conversion),
        )
        state = State.of(header, selection.copies.edited, engine, self.datasets)
        state.succeed(last, self.datasets, generation)
        if not existing:
            shards.publish(location, engine, header, self.settings)
        catalogue.clear_staging()

        rejects = sorted(rejects + selection.conflicts + selection.dropped + [*selection.new_labels.left_out])
        dataset = Dataset.open(location)
        page, warnings = data_report.write_report(
            dataset, listing, selection, header, rejects, selection.warnings
        )
        write_sources(dataset, listing, engine)
        write_groups(dataset, selection)
        write_for_review(dataset, listing, self.corrections, engine, last.header.fingerprint)
        for warning in warnings:
            progress.warn(warning)
        converted = self.converted + intake.converted
        return Prepared(dataset, converted, rejects, page, warnings, self.corrections, selection.new_labels)


def _changes(last: StateHeader, selection: Selection, fingerprint: str, conversion: str) -> Changes | None:
    if last.fingerprint in ("", fingerprint):
        return last.changes
    known = set(last.classes)
    ((both, relabelled, renamed, moved),) = selection.engine.rows("""
        SELECT count(*) AS both_have, count(*) FILTER (now.label != before.label) AS relabelled,
            count(*) FILTER (now.name != before.name AND now.label = before.label) AS renamed,
            count(*) FILTER (now.split != before.split) AS moved
        FROM selected now JOIN last_records before USING (image_id)""").tolist()
    return Changes(
        previous=last.fingerprint,
        added=selection.count - both,
        removed=selection.engine.count("last_records") - both,
        relabelled=relabelled,
        renamed=renamed,
        moved=moved,
        new_classes=[name for name in selection.classes if name not in known],
        reconverted=conversion != last.conversion,
    )
