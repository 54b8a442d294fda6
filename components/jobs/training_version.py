"""The version of the training recipe, which is part of every training key, and the libraries that a run used."""

import importlib.metadata

from components.template_config import TemplateConfig

# Raise this when the same data and settings start to give another model: every workspace then trains once more.
# tests/trainer/test_loss_curves.py fails when it should have been raised.
TRAINING_VERSION = 2
LIBRARIES = ("torch", "timm", "numpy", "pillow")


def training_version(deployment: TemplateConfig | None = None) -> str:
    """Returns the trainer's version for the training key. If the template names a package, that is the package's."""
    if deployment and deployment.package_uri:
        return deployment.package_code or deployment.package_uri
    return str(TRAINING_VERSION)


def library_versions() -> dict[str, str]:
    """Returns the library versions for the lineage.

    They are not in the training key, so an upgrade retrains nothing.
    """
    return {name: importlib.metadata.version(name) for name in LIBRARIES}
