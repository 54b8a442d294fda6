"""Refuses an unknown model before anything is converted or rented."""

import functools
import importlib.util
import re
from pathlib import Path


def check_model(name: str) -> None:
    """Asking timm imports torch, which takes seconds. So it judges only the names that its source does not show."""
    if name != "auto" and ":" not in name and name not in names_in_timms_source():
        from trainer.networks import models

        models.check_name(name)


@functools.cache
def names_in_timms_source() -> frozenset[str]:
    """The registered architectures, and the tags whose entry names published weights."""
    spec = importlib.util.find_spec("timm")
    files = Path(spec.origin).parent.glob("models/*.py") if spec and spec.origin else ()
    source = "".join(file.read_text(encoding="utf-8") for file in files)
    plain = set(re.findall(r"\n@register_model\ndef (\w+)\(", source))
    tagged = re.findall(r"""\n +['"](\w+)\.([\w-]+)['"]: \w+\(\s*(?:hf_hub_id|url)=['"]\w""", source)
    return frozenset(plain | {f"{name}.{tag}" for name, tag in tagged if name in plain})
