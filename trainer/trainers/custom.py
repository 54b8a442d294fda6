"""Runs the user's own training loop, the function that the setting entry_point names."""

from collections.abc import Mapping
from typing import Any

import torch._dynamo  # noqa: F401  (every optimizer imports it, so the fork server does that once for all ranks)

import trainer.session.sharded_checkpoints  # noqa: F401  (and so for torch.distributed.checkpoint)
from trainer import storage
from trainer.errors import InputError
from trainer.networks import user_code
from trainer.own_model import predictor_files
from trainer.session import Session


def train(session: Session) -> None:
    entry_point = session.settings.entry_point
    code = storage.read_bytes(session.job.code) if session.job.code else None
    _add_to_export(session, predictor_files(session.settings.predictor, code))
    user_code.load_function(entry_point, code)(session)
    if not session.exported:
        raise InputError(f"{entry_point} returned without calling session.export().")


def _add_to_export(session: Session, added: dict[str, bytes]) -> None:
    """These files go in with the loop's own, so that the model's checksums cover them."""
    export = session.export

    def with_added(weights: Any, files: Mapping[str, bytes] | None = None, **summary: Any) -> None:
        if taken := sorted(added.keys() & (files or {}).keys()):
            raise InputError(
                f"The loop exports a file named {taken[0]}, which holds the predictor. Rename it."
            )
        export(weights, {**(files or {}), **added}, **summary)

    session.export = with_added  # type: ignore[method-assign]
