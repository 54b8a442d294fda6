import csv
import errno
import io
import json
import os
import subprocess
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from tests.support import SAMPLES, command, needs_samples, refusal
from tests.support.backbones import write_timm_model
from tests.support.colours import FOUR, draw, write_model
from tests.support.image_sets import picture, put
from tests.support.serving import Server, encoded
from trainer import storage
from trainer.data import images
from trainer.prediction.predictor import NO_MEMORY, predict_paths
from trainer.workspace import model_folder


@pytest.fixture
def model(tmp_path):
    return write_model(tmp_path / "model", FOUR)


@pytest.mark.parametrize("resize", ["opencv", "pillow"])
def test_predict_serve_and_evaluation_agree_on_every_source_file(tmp_path, resize):
    from components.datasets.listing import scan
    from components.datasets.originals import Originals
    from components.datasets.prepare import prepare
    from components.evaluation.on_demand import assess
    from components.evaluation.outputs import Outputs
    from components.evaluation.scoring import decoding_of
    from trainer.data import records
    from trainer.settings import Settings
    from trainer.workspace import Workspace
    from trainer.workspace.model_folder import ModelFolder

    random = np.random.default_rng(0)
    for number in range(48):
        path = (
            tmp_path / "images" / "abc"[number % 3] / f"{number}.{('jpg', 'png', 'webp', 'bmp')[number % 4]}"
        )
        path.parent.mkdir(parents=True, exist_ok=True)
        image = Image.fromarray(random.integers(0, 256, (5, 5, 4 if path.suffix == ".png" else 3), np.uint8))
        exif = Image.Exif()
        exif[0x0112] = 6  # lying on its side
        image.resize(random.integers(20, 300, 2).tolist()).save(path, exif=exif)
    settings = Settings(stored_size=48, image_size=32, background="#204060", test_fraction=0.4)
    dataset = prepare(
        scan(str(tmp_path / "images"), settings), settings, Workspace(str(tmp_path / "out"))
    ).dataset
    model = write_timm_model(tmp_path / "model", "test_resnet", dataset.classes, resize=resize)
    every = list(predict_paths(model, [str(tmp_path / "images")]))
    of_label = {
        row.path: dict(row.top)[Path(row.path).parent.name]
        for row in predict_paths(model, [row.path for row in every], top_k=3)
    }
    assert assess(model, str(tmp_path / "images"), Settings()).metrics.log_loss == pytest.approx(
        -np.log(list(of_label.values())).mean(), abs=1e-5
    )

    files = []
    for row in dataset.index("test"):
        shard = Path(dataset.shard_locations("test")[row["shard"]]).read_bytes()
        example = records.parse_example(records.unframe(shard[row["offset"] :][: row["length"]], "", 0))
        files.append(str(tmp_path / "images" / example["image/filename"][0].decode()))
    outputs = Outputs(ModelFolder.open(model), Originals(dataset), Workspace(str(tmp_path / "out")))
    decoding = decoding_of(outputs.model)
    scores = dataset.task.scores(
        outputs.logits("test", ""), decoding, dataset.targets("test"), dataset.task.metric
    )
    assert len(set(scores.confidence.round(4))) > len(files) / 2 > 5
    expected = [
        (scores.classes[id_], pytest.approx(confidence, abs=1e-5))
        for id_, confidence in zip(scores.predicted, scores.confidence, strict=True)
    ]
    assert [(row.label, row.score) for row in predict_paths(model, files)] == expected
    with Server(command("serve", model, "--port", 0)) as server:
        replies = [
            server.ready().predict([{"b64": encoded(file)}]).json()["predictions"][0] for file in files
        ]
    assert [(reply["label"], reply["score"]) for reply in replies] == expected


@pytest.mark.parametrize("architecture", ["test_resnet", "resnet10t.c3_in1k", "test_vit"])
def test_plain_timm_loads_the_folder_with_the_same_logits(tmp_path, architecture):
    import timm
    import torch

    from trainer.prediction.classifier import Classifier

    model = write_timm_model(tmp_path / "model", architecture, ["a", "b", "c"])
    plain = timm.create_model(f"local-dir:{model}", pretrained=True).eval()
    data = timm.data.resolve_model_data_config(plain)
    assert (tuple(data["input_size"]), plain.pretrained_cfg["label_names"]) == ((3, 32, 32), ["a", "b", "c"])
    images = torch.randint(0, 256, (4, 3, 32, 32), dtype=torch.uint8)
    mean, std = (torch.tensor(data[name]).view(3, 1, 1) for name in ("mean", "std"))
    torch.testing.assert_close(
        plain((images / 255 - mean) / std), Classifier(model).logits(images), atol=1e-3, rtol=1e-3
    )


@pytest.mark.parametrize("fit", ["crop", "pad", "squash"])
def test_timms_transform_and_the_exports_example_give_our_square(tmp_path, fit):
    import timm

    from trainer.export import example
    from trainer.prediction.predictor import square_of

    model = write_timm_model(tmp_path / "model", "test_resnet", ["a", "b"], fit=fit)
    plain, rules = (
        timm.create_model(f"local-dir:{model}"),
        model_folder.ModelFolder.open(model).config().preprocessing,
    )
    transform = timm.data.create_transform(**timm.data.resolve_model_data_config(plain), normalize=False)
    for seed, size in enumerate(np.random.default_rng(0).integers(9, 128, (40, 2)).tolist()):
        file = put(tmp_path, "photo.jpg", picture(seed, size=size))
        ours, theirs = square_of(Path(file).read_bytes(), rules).astype(int), transform(Image.open(file))
        assert np.abs(ours - theirs.permute(1, 2, 0).numpy()).max() <= 2, size
        assert (
            np.abs(ours - example.square(example.opened(file, rules.model_dump()), rules.model_dump())).max()
            <= 2
        )


def test_each_input_gets_one_row_in_order(model, tmp_path):
    draw("images", per_class=70)  # several batches
    Path("images/green/notes.txt").write_text("no picture")
    Path("images/green/empty.png").touch()
    Path("images/.DS_Store").write_text("litter")
    Path("images/green/link.png").symlink_to("gone")
    Path("bare").mkdir()
    rows = list(
        predict_paths(model, ["images/red/0-1.png", "missing.png", "images/", "bare", "https://x/y.png"])
    )
    assert [row.path for row in rows[:3]] == ["images/red/0-1.png", "missing.png", "images/blue/0-0.png"]
    errors = {row.path: row.error for row in rows if row.error}
    assert len(rows) - len(errors) == 281
    assert all(row.label == row.path.split("/")[1] for row in rows if not row.error)
    assert len(errors) == 6
    assert [errors[f"images/green/{name}"] for name in ("notes.txt", "empty.png", "link.png")] == [
        "not an image",
        "empty file",
        "no such file",
    ]


def test_a_broken_model_gives_errors_and_no_labels(tmp_path):
    rows = list(
        predict_paths(write_model(tmp_path / "model", FOUR, broken=True), [draw("images", per_class=1)])
    )
    assert [(row.label, row.error) for row in rows] == [(None, "the model's output is not a number")] * 4


def test_model_and_images_in_a_bucket(bucket):
    draw("images", per_class=2)
    for file in Path("images").rglob("*.png"):
        storage.upload(str(file), f"{bucket}/{file}")
    rows = list(predict_paths(write_model(f"{bucket}/model", FOUR), [f"{bucket}/images", f"{bucket}/no.png"]))
    assert [row.label for row in rows] == [*sorted(FOUR * 2), None]
    assert rows[0].path == f"{bucket}/images/blue/0-0.png"


def test_csv_cells_stay_text_and_json_is_exact(tmp_path):
    name = "=1+1\r=2 ü.png"
    Path(draw("images", ["red"], 1), "red/0-0.png").rename(name)
    arguments = (
        "predict",
        write_model(tmp_path / "model", ["@black", "blue"], blind=["blue"]),
        name,
        "nothing",
        "--trust-code",
    )
    output = subprocess.run(command(*arguments), capture_output=True, check=True).stdout.decode()
    header, good, bad = csv.reader(io.StringIO(output, newline=""))
    assert (header, good) == (
        ["path", "label", "score", "error", "unsure", "unfamiliar"],
        [f"'{name}", "'@black", "1.000000", "", "", ""],
    )
    assert bad[:3] == ["nothing", "", ""] and "no such file" in bad[3]
    output = subprocess.run(command(*arguments, "--json"), capture_output=True, check=True).stdout
    assert json.loads(output)["predictions"][0] == {
        "path": name,
        "label": "@black",
        "score": 1.0,
        "error": None,
        "unsure": None,
        "unfamiliar": None,
    }


def test_a_folder_that_is_no_model_is_refused(tmp_path):
    assert "not a finished model" in refusal("predict", tmp_path, "x.png")


@needs_samples
def test_odd_formats_get_a_label_or_a_reason(model):
    rows = list(predict_paths(model, [str(SAMPLES / "formats")]))
    assert all((row.label is None) != (row.error is None) for row in rows)
    assert all(row.label for row in rows if "/exif-orientation/" in row.path and row.path.endswith(".jpg"))


def test_what_cannot_be_listed_or_decoded_costs_one_row(model, tmp_path, monkeypatch):
    folder = Path(draw(tmp_path / "images", per_class=1))
    (folder / "loop").symlink_to("loop")
    scandir, convert = os.scandir, images.to_pixels
    huge = (folder / "red" / "0-0.png").read_bytes()

    def guarded(path):  # permissions do not bind root
        if str(path).endswith("green"):
            raise PermissionError(errno.EACCES, "Permission denied", path)
        return scandir(path)

    monkeypatch.setattr(os, "scandir", guarded)
    monkeypatch.setattr(
        images, "to_pixels", lambda file, *rest: bytes(1 << 60) if file == huge else convert(file, *rest)
    )
    assert [(row.path, row.label or row.error) for row in predict_paths(model, ["images"])] == [
        ("images/blue/0-0.png", "blue"),
        ("images/green", "Permission denied"),
        ("images/loop", "a link that leads back to itself"),
        ("images/red/0-0.png", NO_MEMORY),
        ("images/yellow/0-0.png", "yellow"),
    ]
