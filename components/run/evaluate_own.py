"""The evaluate step for a custom loop: its scorer on the new model and the champion, the gate and the report."""

from typing import Any, NamedTuple

import numpy as np

from components.evaluation import gate
from components.evaluation.scorer import Scorer, ScorerFault
from components.jobs.own_data import OwnData
from components.platforms.platform import registry_of_run
from components.records.champion import promotions_since, rollback_block_reason, standing_champion, unscorable
from components.records.gate_result import BY_HAND, Check, GateResult
from components.records.registry import Registry, Version
from components.records.run_plan import RunPlan
from components.records.run_record import Evaluation
from components.reports import html
from trainer import storage
from trainer.errors import CorruptDataError, InputError
from trainer.host import progress
from trainer.own_model import predictor_of
from trainer.prediction.own_predictor import OwnPredictor
from trainer.tasks.judged import Judged
from trainer.tasks.own_scores import OwnScores, means_of
from trainer.workspace import EVALUATION, REPORT
from trainer.workspace.model_folder import ModelFolder, damage

# Models are scored one at a time. A scorer may hold one's weights twice, as read and as a network, beside a parsed table.
COPIES_OF_WEIGHTS, COPIES_OF_DATA, MOST_DATA_BYTES, SPARE_BYTES = 2, 12, 8 * 10**9, 4 * 10**9
MOST_LOGGED = 50  # artifact metadata counts toward Vertex's limit on a step's outputs


class _Judgement(NamedTuple):
    verdict: GateResult
    rival: OwnScores | None = None
    best_version: int | None = None  # the version that stays the best so far if this model is promoted


def memory_needed(plan: RunPlan) -> int:
    """The bytes that the scorer may need for the largest of the models that it will be given."""
    registry, models = registry_of_run(plan), [plan.job().model]
    if champion := registry.champion():
        best = champion.lineage.best_version if champion.lineage else None
        models += [
            version.model for version in registry.versions() if version.version in (champion.version, best)
        ]
    largest = max(sum(entry.size for entry in storage.list_files(model)) for model in models)
    return COPIES_OF_WEIGHTS * largest + COPIES_OF_DATA * min(plan.data_bytes, MOST_DATA_BYTES) + SPARE_BYTES


def evaluate_own(plan: RunPlan, logged: Any) -> str:
    """Fills kfp's Metrics artifact, and returns the report's location."""
    if plan.settings.scorer == "none":
        raise InputError("A custom loop's model cannot be evaluated without scorer=package.module:function.")
    folder, registry = ModelFolder.open(plan.job().model), registry_of_run(plan)
    if fault := damage(folder.location):
        raise CorruptDataError(f"The new model cannot be scored: {fault}. Train again with force=true.")
    _refuse_changed_data(plan)
    scorer, champion = Scorer(plan), standing_champion(registry)
    try:
        scores = _score_new_model(plan, scorer, folder)
        judged = Judged(scores, scores.metric, scores.groups)
        verdict, rival, best_version = _judge(plan, registry, champion, folder, scorer, scores)
    finally:  # this is also the likelier cause of whatever the scorer raised
        _refuse_changed_data(plan)
    if not scores.baselines and champion is None:
        reason = "The scorer gives no baseline, so nothing shows that the model beats a trivial one."
        verdict.checks.append(Check(passed=True, inconclusive=True, reason=reason))
    verdict.checks += _predictor_checks(folder)
    evaluation = Evaluation(
        dataset=plan.data,
        dataset_fingerprint=plan.data_fingerprint,
        model=folder.location,
        weights_sha256=folder.weights_sha256,
        report=plan.file(REPORT),
        metrics=judged.metrics(),
        training=folder.completion.training,
        champion_version=champion.version if champion else None,
        is_champion=champion is not None and champion.holds(folder.location, folder.weights_sha256),
        verdict=verdict,
        best_version=best_version,
        warnings=[*plan.warnings, *plan.preparation().warnings, *verdict.warnings],
    )
    section = judged.report(evaluation.metrics, verdict.comparison)
    page = html.render(
        section.template,
        **section.values,
        plan=plan,
        evaluation=evaluation,
        metric=scores.metric,
        champion_means=means_of(rival.details) if rival else {},
        settings=plan.settings.model_dump(exclude_defaults=True),
    )
    storage.write_bytes(evaluation.report, page.encode())
    evaluation.save(plan.file(EVALUATION))
    _log(evaluation, logged)
    return evaluation.report


def _refuse_changed_data(plan: RunPlan) -> None:
    if OwnData.scan(plan.data, plan.root).fingerprint != plan.data_fingerprint:
        raise InputError(
            f"{plan.data} has changed since this run began, so the model may have trained on what it would be "
            "tested on. Nothing was registered. Run it again when the data is in place."
        ) from None


def _score_new_model(plan: RunPlan, scorer: Scorer, folder: ModelFolder) -> OwnScores:
    progress.say(f"Scoring the model with {plan.settings.scorer}")
    try:
        return scorer.scores(folder.location)
    except ScorerFault as fault:
        mend = "" if fault.has_remedy else " Mend it, or the loop or data behind it, and run again."
        raise InputError(
            f"On the new model, the scorer {plan.settings.scorer} {fault}.{mend} Nothing was registered. The model "
            f"is in {folder.location}."
        ) from None


def _judge(
    plan: RunPlan,
    registry: Registry,
    champion: Version | None,
    folder: ModelFolder,
    scorer: Scorer,
    scores: OwnScores,
) -> _Judgement:
    settings, judged = plan.settings, Judged(scores, scores.metric, scores.groups)
    seen = np.zeros(len(scores.groups), bool)  # it is for the scorer to leave out what a model has trained on

    def alone(passed: bool, reason: str) -> _Judgement:
        verdict = gate.judge_alone(judged, settings)
        verdict.checks.append(Check(passed=passed, reason=reason))
        return _Judgement(verdict)

    if champion is None:
        return _Judgement(gate.decide(judged, None, seen, settings))
    if champion.holds(folder.location, folder.weights_sha256):
        return alone(True, "The model is the champion itself.")
    if fault := damage(champion.model):
        return alone(False, f"{unscorable(champion, fault)} To replace it unseen, use {BY_HAND}.")
    try:
        rival = _score_version(scorer, scores, champion)
    except ScorerFault as error:
        fault = unscorable(champion, f"on it, the scorer {settings.scorer} {error}")
        if not error.has_remedy:
            fault += " If a table's size has changed, have the scorer take sizes and ids from the model that it is given."
        return alone(False, f"{fault} To replace the champion unseen, use {BY_HAND}.")
    lineage = champion.lineage
    past = gate.Past(
        new_data=lineage is not None and lineage.dataset_fingerprint != plan.data_fingerprint,
        best=_best(registry, champion, scorer, scores, seen),
    )
    verdict = gate.decide(judged, rival, seen, settings, past)
    if predictor_of(ModelFolder.open(champion.model)) and not predictor_of(folder):
        reason = f"The model has no predictor, and the champion has one. Set predictor, or use {BY_HAND}."
        verdict.checks.append(Check(passed=False, reason=reason))
    if bar := rollback_block_reason(registry, folder, settings):
        verdict.checks.insert(0, Check(passed=False, reason=bar))
    best_version = past.best.version if past.best else champion.version
    return _Judgement(verdict, rival, None if verdict.is_best else best_version)


def _best(
    registry: Registry, champion: Version, scorer: Scorer, scores: OwnScores, seen: np.ndarray
) -> gate.Best | None:
    number = champion.lineage.best_version if champion.lineage else None
    if number is None:
        return None
    try:
        theirs = _score_version(scorer, scores, registry.get(number))
    except (InputError, ScorerFault) as error:
        progress.warn(
            f"The champion stands in for version {number} as the best so far. Scoring that one: {error}"
        )
        return None
    return gate.Best(number, theirs, seen, promotions_since(registry, number, champion))


def _score_version(scorer: Scorer, ours: OwnScores, version: Version) -> OwnScores:
    progress.say(f"Scoring version {version.version}")
    return scorer.scores_beside(ours, version.model)


def _predictor_checks(folder: ModelFolder) -> list[Check]:
    """A model whose predictor does not start must not take the place of one that serves."""
    try:
        if predictor_of(folder):
            OwnPredictor(folder.location)
    except InputError as error:
        return [Check(passed=False, reason=str(error))]
    return []


def _log(evaluation: Evaluation, logged: Any) -> None:
    measured = evaluation.metrics
    figures = dict(list(measured.figures().items())[:MOST_LOGGED])
    if comparison := evaluation.verdict.comparison:
        figures[f"champion_{measured.headline.name}"] = comparison.champion_accuracy
    figures |= {
        "test_examples": measured.count,
        "passed_gate": int(evaluation.verdict.passed),
        "gpu_hours": evaluation.training.gpu_hours,
    }
    for name, value in figures.items():
        logged.log_metric(name, value)
