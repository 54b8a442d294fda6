"""What a training loop needs to be distributed and to survive a kill."""

from trainer.session.session import Session, Terminated, unchanged
from trainer.session.state import Stateful, host_copy

__all__ = ["Session", "Stateful", "Terminated", "host_copy", "unchanged"]
