"""Corrections and new labels from a bucket, through whole runs."""

from pathlib import Path

import pytest

import shardline
from components.datasets.corrections import COLUMNS, id_number
from components.run.plan import plan_run
from components.template_config import TemplateConfig
from tests.components.test_new_labels import stored
from tests.support.backbones import tiny_backbone
from tests.support.colours import draw
from tests.support.new_labels import answers, id_of, row
from trainer import storage
from trainer.settings import parse_settings
from trainer.workspace.model_folder import ModelFolder

NEW = {"red/1-0.png": "Red", "red/1-1.png": "red", "cyan/1-0.png": "cyan"}


@pytest.fixture
def auto():
    draw("images", ("red", "green", "blue"))
    Path("images/blue/0-0.png").rename("images/red/wrong.png")
    draw("pool", ("red", "cyan"), per_class=3, seed=1)
    settings = {"candidates": "layers", "image_size": 32, "hardware": "cpu", "test_fraction": 0.3}
    return settings | {"embedding_model": tiny_backbone("backbone")}


def answered_in(bucket):
    for path in NEW:
        storage.upload(f"pool/{path}", f"{bucket}/pool/{path}")
    rows = [row(f"{bucket}/pool/{path}", label) for path, label in NEW.items()]
    fixes = [
        (id_of("images/red/0-0.png"), "", "red", "drop", ""),
        (id_of("images/red/wrong.png"), "", "red", "relabel", "blue"),
    ]
    return {
        "new_labels": answers(*rows, file=f"{bucket}/labels.csv"),
        "corrections": answers(*fixes, file=f"{bucket}/fixes.csv", header=COLUMNS),
    }


def assert_took_both(result):
    images, new = stored(result), {id_of(f"pool/{path}"): label.lower() for path, label in NEW.items()}
    assert (result.outcome, result.new_labels, len(images)) == ("promoted", 3, 77)
    assert {key: images[key] for key in new} == {key: ("train", label) for key, label in new.items()}
    assert id_of("images/red/0-0.png") not in images and images[id_of("images/red/wrong.png")][1] == "blue"
    assert set(map(id_number, new)) <= set(ModelFolder.open(result.model).trained_on().tolist())
    assert result.calibration and result.export and result.review and not result.incomplete
    assert "learnt but untested" in storage.read_bytes(result.report).decode()
    assert shardline.predict(result.model, "pool/cyan/1-2.png").predictions[0].label == "cyan"


def test_from_gs_a_class_of_one_image_is_learnt_and_replaces_the_champion(auto, bucket):
    first = shardline.run("images", "out", **auto)
    second = shardline.run("images", "out", **auto, **answered_in(bucket))
    assert_took_both(second)
    assert (first.version, second.version) == (1, 2) and "'cyan' is untested" in " ".join(second.reasons)
    assert not second.drift


def test_from_s3_into_a_workspace_there_and_the_same_files_change_nothing(auto, s3_bucket):
    settings = auto | answered_in(s3_bucket)
    assert_took_both(shardline.run("images", f"{s3_bucket}/out", **settings))
    storage.delete_folder(f"{s3_bucket}/pool")

    def is_a_change(run_id):
        given = storage.absolute("images"), f"{s3_bucket}/out", parse_settings(settings)
        return plan_run(*given, TemplateConfig(), run_id, "", "")[1]

    assert not is_a_change("same")
    answers((id_of("pool/red/1-0.png"), "", "", "withdraw"), file=settings["new_labels"])
    assert is_a_change("other")
