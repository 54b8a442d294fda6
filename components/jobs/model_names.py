"""Refuses an unknown model before anything is converted or rented."""

from trainer.settings import Settings


def check_model(name: str) -> None:
    """Asking timm imports torch, which takes seconds. The default and a user's own function need no asking."""
    if name != Settings.model_fields["model"].default and ":" not in name:
        from trainer.networks import models

        models.check_name(name)
