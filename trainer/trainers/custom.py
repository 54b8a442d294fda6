"""Runs the user's own training loop, the function that the setting entry_point names."""

import torch._dynamo  # noqa: F401  (every optimizer imports it, so the fork server does that once for all ranks)

import trainer.session.sharded_checkpoints  # noqa: F401  (and so for torch.distributed.checkpoint)
from trainer import storage
from trainer.errors import InputError
from trainer.networks import user_code
from trainer.session import Session


def train(session: Session) -> None:
    entry_point, code = session.settings.entry_point, session.job.code
    user_code.load_function(entry_point, storage.read_bytes(code) if code else None)(session)
    if not session.exported:
        raise InputError(f"{entry_point} returned without calling session.export().")
