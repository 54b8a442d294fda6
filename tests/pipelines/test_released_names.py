"""Programs and templates written against the first release. tests/fixtures/released was made by its code."""

import importlib
import subprocess
import sys
from pathlib import Path

import pytest

from pipelines import compiler
from pipelines.local import runner
from tests.support import CHECKOUT
from tests.support.colours import FOUR, Runs, draw, write_model
from trainer import released

RELEASED = CHECKOUT / "tests/fixtures/released"


def test_every_module_function_class_and_constant_is_where_it_was():
    missing = [
        f"{module}.{name}"
        for module, *names in map(str.split, (RELEASED / "names.txt").read_text().splitlines())
        for name in ["__name__", *names]
        if not hasattr(importlib.import_module(module), name)
    ]
    assert not missing


def test_a_moved_constant_is_todays_and_a_name_that_never_was_is_missing():
    from pipelines import graph

    assert compiler.DESCRIPTIONS is graph.DESCRIPTIONS
    assert set(compiler.IMAGE_FIELDS) == set(graph.form_fields(custom_loop=False))
    assert not hasattr(compiler, "NEVER_THERE")


def test_score_takes_a_rival_and_answers_among_the_classes_that_both_know(tmp_path):
    from components.scoring import score
    from trainer.classifier import Classifier

    dataset = Runs(tmp_path / "out", draw(tmp_path / "images")).dataset
    model = Classifier(write_model(tmp_path / "model", FOUR))
    rival = Classifier(write_model(tmp_path / "rival", FOUR, untrained=["red"])).config
    alone, beside = score(model, dataset), score(model, dataset, rival, "Comparing")
    assert (alone.predicted_among_shared == alone.predicted).all()
    is_red = beside.predicted == beside.classes.index("red")
    assert is_red.any()
    assert ((beside.predicted_among_shared != beside.predicted) == is_red).all()


def test_an_old_path_gives_the_very_same_module():
    for old, new in released.MOVED.items():
        assert importlib.import_module(old) is importlib.import_module(new)
    with pytest.raises(ModuleNotFoundError):
        importlib.import_module("trainer.never_there")


def test_an_old_path_works_as_a_programs_first_import():
    program = (
        "from components import hardware; import trainer.job; assert trainer.job.Job and hardware.PRESETS"
    )
    subprocess.run([sys.executable, "-c", program], check=True)


def test_the_released_template_runs_on_todays_code():
    own = {"model": "small_cnn:build", "code": str(CHECKOUT / "examples/own_model/small_cnn.py")}
    typed = own | {"image_size": 16, "epochs": 1, "hardware": "cpu"}
    parameters = compiler.parameters(draw(Path("images").absolute()), str(Path("out").absolute()), typed)
    assert runner.run_template((RELEASED / "pipeline.yaml").read_text(), parameters)["outcome"] == "promoted"
