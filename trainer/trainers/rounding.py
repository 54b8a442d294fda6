"""Rounds a finished candidate's weights to 8 bits, and checks on validation that its answers hold."""

import copy

from trainer.export.int8_weights import round_weights
from trainer.export.onnx_folder import INT8_AGREEMENT, INT8_LOSS
from trainer.networks import weights
from trainer.session import Session
from trainer.trainers.validation import validate
from trainer.workspace.model_folder import CONFIG, WEIGHTS, ModelFolder

# In a small split, a few images that lie on a boundary exceed the usual shares.
ALWAYS_CHANGED, ALWAYS_LOST = 2, 1


def train(session: Session, source: ModelFolder) -> None:
    config, exact = source.config(), weights.finished_network(source)
    round_weights(rounded := copy.deepcopy(exact))
    (before, after), changed = validate(session, config, [exact, rounded])
    summary, count = source.completion.training.model_copy(deep=True), after.validation_count
    merit = session.dataset().metric(session.settings, session.job.cost_table).merit
    lost = merit(before.validation_accuracy or 0.0) - merit(after.validation_accuracy or 0.0)
    allowed = max((1 - INT8_AGREEMENT) * count, ALWAYS_CHANGED), max(INT8_LOSS * count, ALWAYS_LOST)
    if changed > allowed[0] or lost * count > allowed[1] + 1e-6:
        answers = f"{changed:,} of {count:,} validation answers"
        summary.int8_fault = f"int8 changed {answers}, and the score by {-100 * lost:+.1f} points"
    best = summary.epochs[summary.best_epoch - 1]
    best.validation_accuracy, best.validation_loss = after.validation_accuracy, after.validation_loss
    files = {name: source.read(name) for name in source.completion.sha256 if name != WEIGHTS}
    files[CONFIG] = config.model_copy(update={"int8_weights": True}).to_bytes()
    session.export(rounded.state_dict(), files, **summary.of_the_model())
