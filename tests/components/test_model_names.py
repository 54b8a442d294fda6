import subprocess
import sys

import pytest

from components.jobs.auto_job import PRESUMED
from components.jobs.model_names import check_model, names_in_timms_source
from tests.support import CHECKOUT
from trainer.errors import InputError
from trainer.settings import Settings


def test_timms_models_and_ones_own_are_taken_without_torch():
    script = f"""
import sys
from components.jobs.model_names import check_model
check_model({Settings().model!r})
check_model("my_models:build")
check_model("resnet18")
check_model("convnext_tiny.fb_in22k")
assert "torch" not in sys.modules
"""
    subprocess.run([sys.executable, "-c", script], cwd=CHECKOUT, check=True)


def test_timm_judges_the_other_names_and_knows_the_default():
    from trainer.networks import models

    models.check_name(PRESUMED)
    check_model("resnet18")
    with pytest.raises(InputError, match="Did you mean 'resnet18"):
        check_model("resnett18")


def test_timm_accepts_every_name_that_is_read_from_its_source():
    import timm

    assert names_in_timms_source() <= {*timm.list_models(), *timm.list_models(pretrained=True)}
