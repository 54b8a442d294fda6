"""`make gpu` reads no other conftest.py, so it needs neither an emulator nor Google's clients."""

import os

import pytest

os.environ["HF_HUB_OFFLINE"] = "1"
os.environ["NO_GCE_CHECK"] = "true"


@pytest.fixture(scope="session")
def dataset(tmp_path_factory):
    from pipelines.local.demo import draw_images
    from tests.support.image_sets import prepared

    images = tmp_path_factory.mktemp("shapes")
    draw_images(images, per_class=60)
    return prepared(images, tmp_path_factory.mktemp("prepared")).dataset


@pytest.fixture(autouse=True)
def _outside_the_checkout(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
