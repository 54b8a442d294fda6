"""What a training or serving machine runs."""

from trainer import released

released.install()
