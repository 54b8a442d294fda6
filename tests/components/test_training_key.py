"""Which upgrades train again. Each is a changed copy of the packages, planned in a process of its own."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from components.deployment import Deployment
from components.jobs.training_code import training_code
from tests.support import CHECKOUT
from tests.support.image_sets import fill

PLAN = """
from components.deployment import Deployment
from components.plan import plan_run
from components.prepare_step import draft_job
from trainer.settings import Settings

plan, _ = plan_run("images", "out", Settings(model="own:build"), Deployment(), "run", "", "")
print(plan.signature, draft_job(plan, "dataset").key)
"""


def planned():
    environment = os.environ | {"PYTHONPATH": "upgrade", "PYTHONDONTWRITEBYTECODE": "1"}
    return subprocess.check_output([sys.executable, "-c", PLAN], env=environment, text=True).split()


def edit(name, old, new):
    file = Path("upgrade/trainer", name)
    assert old in file.read_text()
    file.write_text(file.read_text().replace(old, new, 1))


def install(library):
    Path(f"upgrade/{library}-99.dist-info").mkdir()
    Path(f"upgrade/{library}-99.dist-info/METADATA").write_text(f"Name: {library}\nVersion: 99\n")


@pytest.fixture
def before(tmp_path):
    fill(tmp_path / "images", {"a": 3, "b": 3})
    for package in ("trainer", "components"):
        shutil.copytree(CHECKOUT / package, tmp_path / "upgrade" / package)
    return planned()


def test_an_upgrade_that_leaves_training_alone_keeps_signature_and_key(before):
    edit("serve.py", 'or "8080"', 'or "8081"  # another port')
    edit("training/loop.py", "Trains an image", "Teaches an image")
    edit("training/loop.py", "import math\n", "import json\nimport math  # for ceil\n\n\n")
    assert planned() == before


@pytest.mark.parametrize(
    "upgrade",
    [
        lambda: edit("training/loop.py", "class_counts == 0", "class_counts <= 1"),
        lambda: install("torch"),
        lambda: install("timm"),
    ],
)
def test_other_training_code_or_libraries_train_again(before, upgrade):
    upgrade()
    assert not set(planned()) & set(before)


def test_a_package_counts_by_its_training_code_where_that_is_known():
    def of(uri, code):
        return training_code(Deployment(package_uri=f"gs://b/{uri}.tar.gz", package_code=code))

    assert of("a", "same") == of("b", "same") != of("a", "other")
    assert of("a", "") != of("b", "")
