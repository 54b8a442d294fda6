"""How people name a template: a file, a tag or a digest, with NAME: before it for a pipeline of their own."""

import re

from trainer.errors import InputError

CLASSIFIER, CUSTOM_LOOP = "shardline", "shardline-custom-loop"


def is_file(reference: str) -> bool:
    return "/" in reference or reference.lower().endswith((".yaml", ".yml"))


def name_and_version(reference: str, custom_loop: bool) -> tuple[str, str]:
    """Of a published template. A user's own pipeline is given as NAME:VERSION."""
    if named := re.fullmatch(r"(?!sha256:)([a-z0-9-]+):(.+)", reference):
        return named[1], named[2]
    return CUSTOM_LOOP if custom_loop else CLASSIFIER, reference


def publish_command(name: str) -> str:
    option = {CLASSIFIER: "", CUSTOM_LOOP: " --custom-loop"}.get(name, " --pipeline FILE.py:NAME")
    return f"`shardline publish{option}`"


def require_own_name(name: str) -> None:
    if name in (CLASSIFIER, CUSTOM_LOOP) or not re.fullmatch(r"[a-z0-9][a-z0-9-]{3,127}", name):
        raise InputError(
            f"A pipeline cannot be published as '{name}'. Give it a name of its own, of four or more "
            "characters, with @dsl.pipeline(name=...)."
        )
