"""Runs the user's own training loop, the function that the setting entry_point names."""

from collections.abc import Mapping
from typing import Any

import torch._dynamo  # noqa: F401  (every optimizer imports it, so the fork server does that once for all ranks)

import trainer.session.sharded_checkpoints  # noqa: F401  (and so for torch.distributed.checkpoint)
from trainer import storage
from trainer.data.own_files import own_files
from trainer.data.record_set import fingerprint, is_record_file
from trainer.errors import InputError
from trainer.networks import user_code
from trainer.own_model import predictor_files
from trainer.session import Session
from trainer.workspace.job import Job


def train(session: Session) -> None:
    entry_point = session.settings.entry_point
    _refuse_changed_data(session.job)
    code = storage.read_bytes(session.job.code) if session.job.code else None
    _add_to_export(session, predictor_files(session.settings.predictor, code))
    user_code.load_function(entry_point, code)(session)
    if not session.exported:
        raise InputError(f"{entry_point} returned without calling session.export().")


def _refuse_changed_data(job: Job) -> None:
    """A restart must not resume a checkpoint on other data. `session.records` checks TFRecords itself."""
    if not job.data_fingerprint:
        return
    for root in (job.output, storage.parent(job.output)):  # as `train` and as `run` leave the runs out
        files = own_files(job.data, root) if root != job.data else []
        if any(map(is_record_file, files)) or fingerprint(files) == job.data_fingerprint:
            return
    raise InputError(f"{job.data} has changed since this run began. Run it again to train on the new data.")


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
