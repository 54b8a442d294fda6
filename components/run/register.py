"""The register step: a new default version if the gate passed, and always the run's record."""

import uuid
from collections.abc import Callable
from contextlib import AbstractContextManager

from components.evaluation import report_verdict
from components.platforms.platform import registry_of_run
from components.records import lease, trials, workspace_lock
from components.records.champion import rollback_block_reason
from components.records.registry import Lineage, Registry, Version
from components.records.run_plan import RunPlan
from components.records.run_record import Evaluation, Outcome, RunRecord, find_record, mark_finished, now
from trainer import storage
from trainer.errors import InputError
from trainer.export.footprint import fields_of
from trainer.own_model import is_own
from trainer.workspace import EVALUATION, RECORD, model_folder


def register_run(plan: RunPlan, objection: str = "") -> RunRecord:
    """Records the run's outcome, and is safe to repeat. An objection from a user's own check rejects the model."""
    with workspace_lock.shared(plan.workspace, f"run {plan.run_id}"):
        if plan.settings.trial:
            record = trials.record_trial(plan, registry_of_run(plan), objection.strip())
            report_verdict.show_outcome(plan.workspace, record)
            return record
        return _register(plan, objection.strip())


def _register(plan: RunPlan, objection: str) -> RunRecord:
    record = RunRecord.find(plan.file(RECORD))
    if record is None:
        evaluation = Evaluation.load(plan.file(EVALUATION))
        registry = registry_of_run(plan)
        with lease.held(plan.workspace, f"run {plan.run_id}") as confirm_lease:
            record = _settle(plan, evaluation, registry, confirm_lease, objection)
            report_verdict.show_outcome(plan.workspace, record)  # first, since a record ends all retries
            record = record.save_once(plan.file(RECORD))
    if record.settled:
        mark_finished(plan.workspace, record)
    return record


def promote(registry: Registry, number: int) -> Version | None:
    """Makes a version the default, without the gate. Returns the default that it replaces."""
    version = registry.get(number)
    _refuse_damaged(version.model, f"version {number}")
    with manual_promotion_lock(registry):
        previous = registry.champion()
        registry.set_default(number)
        report_verdict.show_promotion_by_hand(registry.workspace, version, previous)
    return previous


def promote_run(registry: Registry, run_id: str) -> tuple[Version, Version | None]:
    """Makes a run's model the default, whatever the gate said. Returns it, and the default that it replaces."""
    with workspace_lock.shared(registry.workspace, "`shardline models promote`"):
        return _promote_run(registry, run_id)


def _promote_run(registry: Registry, run_id: str) -> tuple[Version, Version | None]:
    workspace = registry.workspace
    record = find_record(workspace, run_id)
    if record is None:
        raise InputError(
            f"Run {run_id} has no judged model in {workspace.location}. Give a run that `shardline runs list` "
            "shows as promoted, rejected or unchanged."
        )
    trials.refuse_promotion(record)
    _refuse_damaged(record.model, f"run {run_id}")
    judged_in = storage.parent(record.report)  # an unchanged run repeats an earlier one's model
    plan, evaluation = RunPlan.of_run(judged_in), Evaluation.load(storage.join(judged_in, EVALUATION))
    verdict = "passed" if evaluation.verdict.passed else "rejected"
    lineage = _lineage(plan, evaluation).model_copy(
        update={name: getattr(record, name) for name in ("workspace", "model", "dataset", "report")}
        | {"by_hand": True, "best_version": None}
    )
    overruled = f", over the objection {record.objection!r}" if record.objection else ""
    lineage.reasons.insert(0, f"A person promoted this model by hand{overruled}. The gate had {verdict} it:")
    _export(record.model)
    with manual_promotion_lock(registry):
        previous = registry.champion()
        version = registry.add(lineage, evaluation.metrics, plan.deployment)
        registry.set_default(version.version)
        report_verdict.show_promotion_by_hand(workspace, version, previous)
    return version, previous


def _export(model: str) -> None:
    """Exports a model that has no export yet, such as one whose export ran out of memory.

    A custom loop's model gets none, and nor does one that does not resize with Pillow.
    """
    from components.evaluation.exporting import dataset_of, ensure_export

    folder = model_folder.ModelFolder.open(model)
    if not is_own(folder) and folder.config().preprocessing.resize == "pillow":
        ensure_export(folder, dataset_of(folder))


def _refuse_damaged(model: str, owner: str) -> None:
    if fault := model_folder.damage(model):
        raise InputError(
            f"No later run could be compared with the model of {owner}: {fault}. Restore that folder, or "
            "promote another model."
        )


def manual_promotion_lock(registry: Registry) -> AbstractContextManager[object]:
    storage.require_conditional_writes(registry.workspace.location)
    return lease.held(registry.workspace, f"`models promote` {uuid.uuid4().hex[:8]}")


def _settle(
    plan: RunPlan,
    evaluation: Evaluation,
    registry: Registry,
    confirm_lease: Callable[[], None],
    objection: str,
) -> RunRecord:
    def ending(outcome: Outcome, default: Version | None, reasons: list[str], settled: bool) -> RunRecord:
        return RunRecord(
            run_id=plan.run_id,
            signature=plan.signature,
            finished=now(),
            workspace=plan.workspace.location,
            outcome=outcome,
            settled=settled,
            version=_number(default),
            champion_model=default.model if default else None,
            reasons=[objection, *reasons] if objection else reasons,
            objection=objection,
            source=plan.source,
            warnings=evaluation.warnings,
            **evaluation.appendix(),
            **{
                name: getattr(evaluation, name)
                for name in ("champion_version", "dataset", "model", "report", "metrics", "training")
            },
        )

    def overtaken(default: Version | None) -> RunRecord:
        reason = (
            f"The default version changed from {evaluation.champion_version or 'none'} to "
            f"{_number(default) or 'none'} during this run, and the model was not compared with the new one. "
            "The next run compares them."
        )
        return ending("rejected", default, [reason], settled=False)

    verdict = evaluation.verdict
    champion = registry.champion()
    if champion and champion.holds(evaluation.model, evaluation.weights_sha256):
        if champion.lineage is None or champion.lineage.run_id != plan.run_id:
            reason = f"The model is version {champion.version} itself, so there is nothing to register."
            failed = [check.text for check in verdict.checks if not check.passed]
            return ending("unchanged", champion, [reason, *failed], settled=True)
        # An earlier attempt of this step got this far, and may not have imported the evaluation.
        registry.add(champion.lineage, evaluation.metrics, plan.deployment)
        return ending("promoted", champion, verdict.reasons, settled=True)
    if objection:  # settled, whoever the champion is: the same model would meet the same objection
        return ending("rejected", champion, verdict.reasons, settled=True)
    if _number(champion) != evaluation.champion_version:
        return overtaken(champion)
    if not verdict.passed:
        return ending("rejected", champion, verdict.reasons, settled=True)
    # Since the evaluation, another run may have promoted this model and a person rolled it back.
    if bar := rollback_block_reason(registry, model_folder.ModelFolder.open(evaluation.model), plan.settings):
        return ending("rejected", champion, [bar], settled=True)

    version = registry.add(_lineage(plan, evaluation), evaluation.metrics, plan.deployment)
    # An upload takes minutes, and the console moves the alias without asking for the lease.
    confirm_lease()
    champion = registry.champion()
    if _number(champion) != version.version:
        if _number(champion) != evaluation.champion_version:
            return overtaken(champion)
        registry.set_default(version.version)
    return ending("promoted", version, verdict.reasons, settled=True)


def _number(version: Version | None) -> int | None:
    return version.version if version else None


def _lineage(plan: RunPlan, evaluation: Evaluation) -> Lineage:
    return Lineage(
        run_id=plan.run_id,
        created=now(),
        workspace=plan.workspace.location,
        model=evaluation.model,
        weights_sha256=evaluation.weights_sha256,
        origin=evaluation.origin,
        data=plan.data,
        dataset=evaluation.dataset,
        dataset_fingerprint=evaluation.dataset_fingerprint,
        code_version=plan.code_version,
        libraries=plan.libraries,
        settings=plan.settings.model_dump(mode="json"),
        accuracy=evaluation.metrics.accuracy,
        mean_average_precision=getattr(evaluation.metrics, "mean_average_precision", None),
        metric=evaluation.metrics.headline,
        test_images=evaluation.metrics.count,
        reasons=evaluation.verdict.reasons,
        report=evaluation.report,
        class_counts=evaluation.class_counts,
        best_version=evaluation.best_version,
        **fields_of(evaluation.footprint),
    )
