"""Refuses an unknown model before anything is converted or rented."""

from components.jobs.auto_job import PRESUMED


def check_model(name: str) -> None:
    """Asking timm imports torch, which takes seconds. The usual names and a user's own function need no asking."""
    if name not in ("auto", PRESUMED) and ":" not in name:
        from trainer.networks import models

        models.check_name(name)
