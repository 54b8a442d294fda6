"""A model's code runs only if its workspace trained it, or the user says so."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

import shardline
from tests.support import CHECKOUT, colours
from tests.support.colours import FOUR, Runs, draw, write_model
from tests.support.training import TINY
from trainer.workspace import model_folder

pytest_plugins = ["tests.support.services.project"]

IMAGE = "images/red/0-0.png"


@pytest.fixture
def ran(tmp_path, monkeypatch):
    """A file that the model's code makes when it is imported."""
    monkeypatch.setattr(colours, "CODE", f"{colours.CODE}\nopen({str(tmp_path / 'ran')!r}, 'w').close()")
    return tmp_path / "ran"


@pytest.fixture
def record(tmp_path, ran):
    record = Runs(tmp_path / "out", draw(tmp_path / "images")).run()
    ran.unlink()
    return record


def label(cli, *arguments):
    return cli("predict", *arguments, IMAGE)["predictions"][0]["label"]


def test_every_command_asks_before_it_runs_a_strangers_code(record, ran, cli):
    shutil.copytree(record.model, "sent")
    assert label(cli, "sent") == "red"  # by its export
    Path("sent/export/model.onnx").write_bytes(b"damaged")
    commands = [
        ("predict", "sent", IMAGE),
        ("evaluate", "sent", "images"),
        ("drift", "sent", "images/red"),
        ("export", "sent", "--out", "onnx"),
    ]
    for arguments in commands:
        assert "--trust-code" in cli(*arguments, status=2)["error"]
    cli("serve", "sent", "--port", 0, status=2, as_json=False)
    assert "--trust-code" in cli.said
    serve = [sys.executable, "-m", "trainer.serve", "sent", "--port", "0"]
    done = subprocess.run(serve, capture_output=True, text=True, timeout=60)
    assert done.returncode == 2 and "--trust-code" in done.stderr
    with pytest.raises(shardline.InputError, match="trust_code=True"):
        shardline.predict("sent", IMAGE)
    assert not ran.exists()

    for arguments in commands:
        cli(*arguments, "--trust-code")
        ran.unlink()
    assert shardline.predict("sent", IMAGE, trust_code=True).predictions[0].label == "red"


def test_a_function_that_the_folder_only_names_is_code_too(cli):
    folder = model_folder.ModelFolder.open(write_model("built", FOUR))
    config = folder.config().model_copy(update={"architecture": "builtins:print"})
    files = {model_folder.CONFIG: config.to_bytes(), model_folder.WEIGHTS: b""}
    model_folder.write_model_folder("sent", files, folder.completion.training)
    assert "--trust-code" in cli("predict", "sent", "a.png", status=2)["error"]


def test_a_workspace_vouches_only_where_it_trained(record, ran, cli):
    shutil.rmtree(record.export)
    assert label(cli, record.model) == label(cli, "default", "--out", "out") == "red"
    ran.unlink()

    shutil.copytree("out", "sent")
    model = Path("sent", Path(record.model).relative_to(Path("out").absolute()))
    (job,) = Path("sent").rglob("job.json")
    for claim in (record.workspace, "sent/image-classifier", "/proc/self/cwd/sent/image-classifier"):
        job.write_text(json.dumps(json.loads(job.read_text()) | {"output": claim}))
        cli("predict", model, IMAGE, status=2)
    cli("export", model, "--out", "sent", status=2)
    assert not ran.exists()
    assert label(cli, model, "--out", "sent") == "red"


def test_other_code_inside_the_workspace_is_not_trusted(record, cli, monkeypatch):
    monkeypatch.setattr(colours, "CODE", colours.CODE + "\n# another")
    shutil.rmtree(record.model)
    for place in (record.model, Path(record.model).with_name("copied-in")):
        cli("predict", write_model(place, FOUR), IMAGE, "--out", "out", status=2)


@pytest.mark.skipif(os.getuid() != 0, reason="only root can give a file to another user")
def test_another_users_workspace_is_not_trusted(record, cli):
    os.chown(next(Path("out").rglob("job.json")), 12345, -1)
    assert "--trust-code" in cli("evaluate", record.model, "images", status=2)["error"]


def test_a_bucket_must_be_the_projects_or_one_that_was_trained_in_from_here(bucket, dataset, shapes, cli):
    model = Runs(f"{bucket}/root", draw("images")).run().model
    assert "--trust-code" in cli("evaluate", model, "images", status=2)["error"]
    Path("project.toml").write_text(f'bucket = "{bucket}/root"')
    assert cli("evaluate", model, "images", "--config", "project.toml")["accuracy"] == 1
    trained = cli("train", dataset.location, "--out", f"{bucket}/mine", "--in-process", **TINY)
    assert cli("predict", trained["model"], shapes / "circle/0-0000.jpg")["predictions"][0]["label"]


def test_train_then_predict_from_another_folder(dataset, shapes, cli, monkeypatch):
    trained = cli("train", dataset.location, "--out", "out", "--in-process", **TINY)
    monkeypatch.chdir(shapes)
    assert cli("predict", trained["model"], "circle/0-0000.jpg")["predictions"][0]["label"]


def test_the_first_releases_workspace_vouches_for_its_model(cli):
    shutil.copytree(CHECKOUT / "tests/fixtures/v1", "v1")
    workspace = Path("v1/out/image-classifier").absolute()
    (model,), (job,) = workspace.glob("models/*"), workspace.glob("runs/*/job.json")
    assert cli("predict", model, "v1/images/circle", "--out", "v1/out")["predictions"][0]["label"]
    job.write_text(
        job.read_text().replace(json.loads(job.read_text())["output"], str(workspace))
    )  # not moved
    assert cli("predict", model, "v1/images/circle")["predictions"][0]["label"]
