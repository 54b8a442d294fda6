"""Trains a model search's candidates in turn, and exports the best that may be chosen.

Each has checkpoints and a model folder of its own under the job's checkpoints, so a resume skips the finished ones.
"""

import time
from collections.abc import Callable
from typing import NamedTuple

import safetensors.torch

from trainer import storage
from trainer.data.dataset import Dataset
from trainer.embeddings import SPACE
from trainer.errors import InputError, remedy
from trainer.session import Session
from trainer.trainers import rounding, search_rules
from trainer.trainers.trainer import OF_CANDIDATES
from trainer.training import loop
from trainer.workspace import model_folder
from trainer.workspace.candidates import RESERVE, Candidate
from trainer.workspace.job import Job
from trainer.workspace.model_folder import CandidateResult, ModelFolder


class _Finished(NamedTuple):
    result: CandidateResult
    rated: CandidateResult  # for the rules
    folder: ModelFolder


def train(session: Session) -> None:
    search = _Search(session)
    for candidate in session.job.lineup:
        search.try_one(candidate)
    search.export()


class _Search:
    def __init__(self, session: Session) -> None:
        self._session, self._job = session, session.job
        self._metric = Dataset.open(session.job.data).metric(session.settings, session.job.cost_table)
        self._results: list[CandidateResult] = []
        self._trained: dict[str, _Finished] = {}  # by key, in full precision. Any of them may teach
        self._eligible: dict[str, _Finished] = {}  # those that may be chosen, as they would be exported
        self._validated = 0

    def try_one(self, candidate: Candidate) -> None:
        teacher = self._leader(self._trained)
        rival = teacher if candidate.unfit else self._leader(self._eligible)
        if reason := self._reason_to_skip(candidate, rival):
            self._results.append(_skipped(candidate, f"Not tried: {reason}."))
            return
        own = self._job.job_of(candidate)
        own.to_reach = search_rules.standing(rival.rated) if rival else 0.0
        own.teacher = teacher.folder.location if teacher else ""
        began = time.monotonic()
        try:
            folder = self._made(own, f"Trying {candidate}", OF_CANDIDATES[candidate.kind].train)
        except loop.LossDiverged:
            if rival is None:
                raise
            self._results.append(_skipped(candidate, "Dropped: its training diverged."))
            self._results[-1].hours = (time.monotonic() - began) / 3600
            return
        self._validated = folder.completion.training.epochs[0].validation_count
        self._trained[candidate.key] = finished = self._finished(candidate, folder)
        if candidate.int8:
            own = own.model_copy(update={"key": f"{own.key}-int8"})
            rounded = self._made(
                own, "Rounding its weights to 8 bits", lambda part: rounding.train(part, folder)
            )
            finished = self._finished(candidate, rounded)
            finished.result.hours += folder.completion.training.hours
        result = finished.result
        if candidate.kind == "student" and teacher:
            result.note = f"Taught by {teacher.result.name}. {result.note}".strip()
        if unfit := candidate.unfit or finished.folder.completion.training.int8_fault:
            result.note = f"Cannot be chosen: {unfit}. {result.note}".strip()
        else:
            self._eligible[candidate.key] = finished
        self._results.append(result)
        self._session.say(f"Finished {candidate.name}{_figures(result, self._metric.title)}")

    def export(self) -> None:
        session, winner = self._session, self._leader(self._eligible)
        if winner is None:
            notes = " ".join(f"{result.name}: {result.note}" for result in self._results)
            raise InputError(
                f"No candidate is left. {notes} Raise max_model_mb, or allow more candidates.",
                remedies=[remedy("Search without limits.", max_model_mb=0, candidates="auto")],
            )
        winner.result.chosen = True
        session.say(f"Chose {winner.result.name}")
        folder, first = winner.folder, next(iter(self._trained.values())).folder
        summary = folder.completion.training.of_the_model() | {
            "candidates": self._results,
            "bottleneck": f"{time_lost(self._results)} {folder.completion.training.bottleneck}".strip(),
            "lineup": self._job.lineup,
            "embedded": first.completion.training.embedded,
            "learning_curve": first.completion.training.learning_curve,
        }
        files = {name: folder.read(name) for name in folder.completion.sha256} if session.rank == 0 else {}
        # The evaluate step audits the data with those embeddings.
        if files and SPACE in first.completion.sha256:
            files[SPACE] = first.read(SPACE)
        weights = safetensors.torch.load(files.pop(model_folder.WEIGHTS)) if files else {}
        session.export(weights, files, **summary)

    def _leader(self, among: dict[str, _Finished]) -> _Finished | None:
        leader = search_rules.leader_of([item.rated for item in among.values()], self._validated)
        return next((item for item in among.values() if item.rated is leader), None)

    def _reason_to_skip(self, candidate: Candidate, rival: _Finished | None) -> str:
        if lacking := [key for key in candidate.sources if key not in self._trained]:
            return candidate.unfit or f"it needs {self._job.candidate(lacking[0]).name}"
        choices = [other for other in self._job.lineup if not other.unfit]
        is_needed = any(candidate.key in other.sources for other in choices)
        teaches = candidate.kind != "ensemble" and any(other.kind == "student" for other in choices)
        if candidate.unfit and self._trained and not (is_needed or teaches):
            return candidate.unfit
        if candidate.variant == RESERVE and self._eligible:
            return "an int8 model passed its check"
        if rival is None or (is_needed and not self._eligible):
            return ""
        leader = rival.rated
        if search_rules.is_unbeatable(leader, self._validated):
            return f"{leader.name} makes too few mistakes for validation to show a better model"
        if candidate.kind == "ensemble":
            probe, tuned = (self._trained[key].rated for key in candidate.sources)
            if not search_rules.helps_an_ensemble(tuned, probe, self._validated):
                return f"{tuned.name} is too far behind to help"
        frozen = next(iter(self._trained.values())).folder.completion.training.frozen_accuracy
        learns_more = candidate.kind == "student" and self._job.unlabelled
        is_known = candidate.epochs and candidate.model in frozen and not learns_more
        if is_known and search_rules.is_too_far_behind(self._metric.merit(frozen[candidate.model]), leader):
            return f"frozen, it scores {frozen[candidate.model]:.3f}, which is too far behind to catch up"
        return ""

    def _made(self, own: Job, doing: str, make: Callable[[Session], None]) -> ModelFolder:
        session = self._session
        # Rank 0 decides, so that no rank trains alone.
        if not session.sum(session.rank == 0 and model_folder.is_complete(own.model))[0]:
            session.say(doing)
            with session.part(own, logs=storage.join(session.logs, own.key)) as part:
                make(part)
        return ModelFolder.open(own.model)

    def _finished(self, candidate: Candidate, folder: ModelFolder) -> _Finished:
        summary = folder.completion.training
        stopped = 0 < len(summary.epochs) < candidate.epochs
        note = f"Stopped after epoch {len(summary.epochs)} of {candidate.epochs}." if stopped else ""
        members = candidate.sources if candidate.kind == "ensemble" else []
        result = CandidateResult(
            name=candidate.name,
            model=candidate.model,
            image_size=candidate.image_size,
            epochs=len(summary.epochs) if candidate.epochs else 0,
            validation_accuracy=summary.validation_accuracy,
            cross_validated_accuracy=summary.cross_validated_accuracy,
            hours=summary.hours,
            members=[self._job.candidate(key).name for key in members],
            note=f"{note} {summary.sample}".strip(),
        )
        return _Finished(result, search_rules.rated(result, self._metric), folder)


def time_lost(results: list[CandidateResult]) -> str:
    """Says how much of the search went to candidates that are no part of the chosen model, if any did."""
    used = {name for result in results if result.chosen for name in (result.name, *result.members)}
    if not (losers := [result for result in results if result.hours and result.name not in used]):
        return ""
    share = sum(result.hours for result in losers) / sum(result.hours for result in results)
    slowest = max(losers, key=lambda result: result.hours)
    which = (
        f"candidates that were not chosen, above all {slowest.name}"
        if losers[1:]
        else f"{slowest.name}, which was not chosen"
    )
    return f"{share:.0%} of the time went to {which}."


def _skipped(candidate: Candidate, note: str) -> CandidateResult:
    return CandidateResult(
        name=candidate.name, model=candidate.model, image_size=candidate.image_size, note=note
    )


def _figures(tried: CandidateResult, measure: str) -> str:
    figures = {
        f"validation {measure}": tried.validation_accuracy,
        "cross-validated": tried.cross_validated_accuracy,
    }
    return "".join(f", {name} {figure:.3f}" for name, figure in figures.items() if figure is not None)
