"""Keeps the verdict at the top of a run's report in step with what became of the model.

The evaluate step writes the report, and knows only the gate's decision. Every verdict is dated and in the past tense,
so that it stays true in a pipeline UI's copy, and when the default is moved in a cloud console.
"""

import re
from typing import NamedTuple

from components.records.registry import Version
from components.records.run_record import Evaluation, RunRecord, now, records
from components.reports import html
from trainer import storage
from trainer.errors import InputError
from trainer.host import progress
from trainer.workspace import EVALUATION, REPORT, Workspace

# What verdict.html gives. It holds no other div, since users' text is escaped.
_VERDICT = re.compile(r'<div class="note verdict .*?</div>', re.DOTALL)


class ByHand(NamedTuple):
    """A person's change of the default version."""

    version: int
    previous: int | None
    time: str
    is_promotion: bool  # the report's model became the default; otherwise it ceased to be


def show_outcome(workspace: Workspace, record: RunRecord) -> None:
    _restate(workspace, record, None)


def show_promotion_by_hand(workspace: Workspace, version: Version, previous: Version | None) -> None:
    """Changes the report of every run that judged either model."""
    if previous and previous.version == version.version:
        return
    changes = {version.model: ByHand(version.version, previous.version if previous else None, now(), True)}
    if previous:
        changes.setdefault(previous.model, changes[version.model]._replace(is_promotion=False))
    try:
        for record in records(workspace):
            if record.model in changes and not record.is_trial:
                _restate(workspace, record, changes[record.model])
    except InputError as error:
        progress.warn(f"The runs' reports could not be brought up to date. {error}")


def _restate(workspace: Workspace, record: RunRecord, by_hand: ByHand | None) -> None:
    """The registry has already changed, so a fault here is only a warning."""
    folder = workspace.run(record.run_id)
    report = storage.join(folder, REPORT)
    try:
        if not storage.exists(report):  # an unchanged run has none of its own
            return
        evaluation = Evaluation.load(storage.join(folder, EVALUATION))
        verdict = html.render("verdict.html", evaluation=evaluation, record=record, by_hand=by_hand).strip()
        page = storage.read_bytes(report).decode(errors="replace")
        storage.write_bytes(report, _VERDICT.sub(lambda _: verdict, page, count=1).encode())
    except (InputError, OSError) as error:
        progress.warn(f"{report} could not be brought up to date. {error}")
