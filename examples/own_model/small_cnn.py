"""Your own model: a function that takes the number of classes and returns a module.

cd examples/own_model
shardline run IMAGES --out runs --set model=small_cnn:build --set image_size=64
"""

from torch import nn


def build(classes: int) -> nn.Module:
    """The module gets normalised float images, N x 3 x H x W, and returns N x classes logits."""
    return nn.Sequential(
        *block(3, 16),
        *block(16, 32),
        *block(32, 64),
        nn.AdaptiveAvgPool2d(1),
        nn.Flatten(),
        nn.Linear(64, classes),
    )


def block(inputs: int, outputs: int) -> list[nn.Module]:
    return [
        nn.Conv2d(inputs, outputs, 3, stride=2, padding=1, bias=False),
        nn.BatchNorm2d(outputs),
        nn.ReLU(),
    ]
