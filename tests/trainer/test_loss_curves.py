"""Holds TRAINING_VERSION to what training does: other losses on the same data need another version.

After raising it, store the new curves with `python -m tests.trainer.test_loss_curves`.
"""

import json
import tempfile
from pathlib import Path

import pytest

import tests.conftest  # noqa: F401  # it pins the CPU's arithmetic
from components.jobs.training_version import TRAINING_VERSION
from pipelines.local.demo import draw_images
from tests.support import CHECKOUT
from tests.support.backbones import plant_weights, tiny_backbone
from tests.support.channels import draw_lights
from tests.support.image_sets import prepared
from tests.support.training import train

STORED = CHECKOUT / f"tests/fixtures/loss_curves/{TRAINING_VERSION}.json"


def curves(folder):
    """Between them, these go through the loader, each augmentation, both tasks and each kind of candidate."""
    draw_images(folder / "shapes", per_class=20)
    shapes = prepared(folder / "shapes", folder / "single").dataset
    lights = prepared(draw_lights(folder / "lights", 48)[0], folder / "multi").dataset
    out, backbone = folder / "out", tiny_backbone(folder / "backbone")
    plant_weights(out)
    plant_weights(out, "resnet18")
    timms = {"code": "none", "embedding_model": backbone, "learning_rate": "auto"}
    models = {
        "defaults": train(shapes, out),
        "any way up": train(shapes, out, augment="any_way_up", fit="crop", mixup=0.2),
        "several labels": train(lights, out),
        # Larger batches and one epoch, since BatchNorm on few images magnifies rounding.
        "fine-tuned": train(shapes, out, **timms, model="resnet18", epochs=1, batch_size=32),
        "linear head": train(shapes, out, **timms, model="auto", candidates="linear"),
        "layer probe": train(shapes, out, **timms, model="auto", candidates="layers"),
        "student": train(shapes, out, **timms, model="auto", candidates="student", epochs=1, batch_size=32),
    }
    found = {
        name: [
            loss for epoch in model.completion.training.epochs for loss in (epoch.loss, epoch.validation_loss)
        ]
        for name, model in models.items()
    }
    return found | {
        "learning curve": [p.accuracy for p in models["linear head"].completion.training.learning_curve]
    }


def test_training_gives_the_stored_losses(tmp_path):
    stored = json.loads(STORED.read_text())
    assert curves(tmp_path) == {name: pytest.approx(losses, abs=2e-3) for name, losses in stored.items()}, (
        "training has changed: raise TRAINING_VERSION"
    )


if __name__ == "__main__":
    STORED.parent.mkdir(exist_ok=True)
    with tempfile.TemporaryDirectory() as scratch:
        text = json.dumps(curves(Path(scratch)), indent=1)
    with STORED.open("x") as file:  # a version's curves are never written again
        print(text, file=file)
