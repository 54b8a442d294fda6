"""The register step: a new default version if the gate passed, and always the run's record."""

import uuid
from collections.abc import Callable

from components.registry import Lineage, Registry, Version, lease, open_registry
from components.run_plan import RunPlan
from components.run_record import EVALUATION, RECORD, Evaluation, Outcome, RunRecord, mark_finished, now
from trainer import model_folder
from trainer.errors import InputError


def register_run(plan: RunPlan) -> RunRecord:
    """Safe to repeat after a failure at any point."""
    record = RunRecord.find(plan.file(RECORD))
    if record is None:
        evaluation = Evaluation.load(plan.file(EVALUATION))
        registry = open_registry(plan.workspace, plan.project, plan.region)
        with lease.held(plan.workspace, f"run {plan.run_id}") as confirm_lease:
            record = _settle(plan, evaluation, registry, confirm_lease).save_once(plan.file(RECORD))
    if record.settled:
        mark_finished(plan.workspace, record)
    return record


def promote(registry: Registry, number: int) -> Version | None:
    """Makes a version the default, without the gate. Returns the default that it replaces."""
    version = registry.get(number)
    if not model_folder.is_complete(version.model):
        raise InputError(
            f"Version {number} has no finished model at {version.model}, so no later run could be compared "
            "with it. Restore that folder, or promote another version."
        )
    with lease.held(registry.workspace, f"`models promote` {uuid.uuid4().hex[:8]}"):
        previous = registry.champion()
        registry.set_default(number)
    return previous


def _settle(
    plan: RunPlan, evaluation: Evaluation, registry: Registry, confirm_lease: Callable[[], None]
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
            reasons=reasons,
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
            failed = [check.reason for check in verdict.checks if not check.passed]
            return ending("unchanged", champion, [reason, *failed], settled=True)
        # An earlier attempt of this step got this far, and may not have imported the evaluation.
        registry.add(champion.lineage, evaluation.metrics, plan.deployment)
        return ending("promoted", champion, verdict.reasons, settled=True)
    if _number(champion) != evaluation.champion_version:
        return overtaken(champion)
    if not verdict.passed:
        return ending("rejected", champion, verdict.reasons, settled=True)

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
        data=plan.data,
        dataset=evaluation.dataset,
        dataset_fingerprint=evaluation.dataset_fingerprint,
        code_version=plan.code_version,
        settings=plan.settings.model_dump(mode="json"),
        accuracy=evaluation.metrics.accuracy,
        test_images=evaluation.metrics.count,
        reasons=evaluation.verdict.reasons,
        report=evaluation.report,
    )
