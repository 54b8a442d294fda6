import csv
import io
import os
import shutil
import sys
from pathlib import Path

import numpy as np
import pytest
import safetensors.torch
import torch
from PIL import Image, ImageOps

import shardline
from tests.support import colours
from tests.support.backbones import write_timm_model
from tests.support.colours import COLOURS, FOUR, Runs, draw, write_model
from trainer import storage
from trainer.data import pillow_transform
from trainer.networks import layer_probe, models
from trainer.prediction import heatmaps, predictor
from trainer.prediction.classifier import Classifier
from trainer.workspace import model_folder

pytest_plugins = ["tests.support.services.project"]

GREY = (124, 116, 104)
RED_SPOT, BLUE_SPOT = np.s_[20:44, 100:124], np.s_[56:72, 60:76]


def spotted():
    """A large red spot and a small blue one, in the part that a centre crop keeps."""
    pixels = np.full((96, 176, 3), GREY, np.uint8)
    pixels[RED_SPOT], pixels[BLUE_SPOT] = COLOURS["red"], COLOURS["blue"]
    return pixels


def spot_model(location, fit="squash", classes=("blue", "red"), **more):
    fitted = {"fit": fit, "image_size": 64, "crop_fraction": 0.875 if fit == "crop" else 1.0}
    return write_model(location, classes, preprocessing=fitted, **more)


def peak(heat):
    return np.unravel_index(heat.argmax(), heat.shape)


def is_in(point, spot):
    return all(side.start <= place < side.stop for place, side in zip(point, spot, strict=True))


def opened(row):
    return np.asarray(Image.open(io.BytesIO(storage.read_bytes(storage.absolute(row.heatmap)))))


def tinted_spot(overlay):
    """The spot that the map has changed most."""
    change = np.abs(overlay.astype(int) - spotted()).sum(axis=2)
    return max((RED_SPOT, BLUE_SPOT), key=lambda spot: change[spot].mean())


@pytest.mark.parametrize("fit", ["crop", "pad", "squash"])
def test_a_map_goes_back_to_where_its_square_came_from(fit):
    rules = models.describe("resnet18", ["a"], 64, 64, "#ffffff", fit).preprocessing
    rules.mean, random = (0, 0, 0), np.random.default_rng(0)
    for _ in range(30):
        shape = random.integers(100, 300, 2)
        centre = shape // 2 + random.integers(-shape.min() // 3, shape.min() // 3, 2)
        image = np.zeros((*shape, 3), np.uint8)
        image[centre[0] - 5 : centre[0] + 6, centre[1] - 5 : centre[1] + 6] = 255
        heat = pillow_transform.square(image, rules)[..., 0].astype(np.float32)
        found = heatmaps.placed(heat, image.shape, rules)
        assert np.average(np.argwhere(found), axis=0, weights=found[found > 0]) == pytest.approx(
            centre, abs=1 + shape.max() / 64 / 2
        )


@pytest.mark.parametrize("fit", ["crop", "pad", "squash"])
def test_the_png_is_upright_and_tints_the_predicted_class(fit):
    model = spot_model("model", fit)
    stored = Image.fromarray(spotted()).transpose(Image.Transpose.ROTATE_90)
    exif = Image.Exif()
    exif[0x0112] = 6
    stored.save("leaf.png", exif=exif)
    assert np.array_equal(ImageOps.exif_transpose(Image.open("leaf.png")), spotted())
    (row,) = shardline.predict(model, "leaf.png", heatmaps="maps", trust_code=True).predictions
    overlay = opened(row)
    assert (row.label, overlay.shape, tinted_spot(overlay)) == ("red", (96, 176, 3), RED_SPOT)
    assert (overlay[0, 0].max() < 60) == (fit == "crop")  # what a crop cuts off is dark


def test_the_rows_label_is_explained_although_another_is_likelier(monkeypatch):
    Image.fromarray(spotted()).save("leaf.png")
    monkeypatch.setattr(predictor, "predict_paths", lambda *_: [predictor.Row("leaf.png", "blue", 0.1)])
    model = spot_model("model", classes=("red", "blue"))
    (row,) = shardline.predict(model, "leaf.png", heatmaps="maps", trust_code=True).predictions
    assert tinted_spot(opened(row)) == BLUE_SPOT


def test_overlays_explain_the_outputs_that_are_asked_for():
    square = spotted()[:, 40:136]
    classifier = Classifier(spot_model("model"))
    with torch.inference_mode():
        blue, red = heatmaps.overlays(classifier, np.stack([square, square]), [0, 1])
    only = heatmaps.overlays(Classifier(spot_model("one", classes=["blue"])), square[None], [0])[0]
    assert red.dtype == np.uint8 and np.array_equal(only, blue)
    for overlay, spot in ((blue, BLUE_SPOT), (red, RED_SPOT)):
        whole = spotted()
        whole[:, 40:136] = overlay
        assert tinted_spot(whole) == spot


def write_probe(location, is_whole):
    torch.manual_seed(0)
    names = ("test_vit", "mobilenetv3_small_050")
    parts = [models.part_of(name, "", 64, layer_probe.layers_of(name)[1:]) for name in names]
    parts = [part.model_copy(update={"is_whole": is_whole}) for part in parts]
    config = models.with_parts(models.describe("test_vit", ["a", "b"], 64, 64, "#ffffff"), parts)
    files = {
        model_folder.WEIGHTS: safetensors.torch.save(models.build(config).state_dict()),
        model_folder.CONFIG: config.to_bytes(),
    }
    model_folder.write_model_folder(location, files, model_folder.TrainingSummary(steps=0))
    return location


KINDS = {
    "layer probe": lambda: write_probe("model", is_whole=True),
    "cut probe": lambda: write_probe("model", is_whole=False),
    "int8": lambda: write_timm_model("model", "test_efficientnet", ["a", "b"], 64, int8_weights=True),
    **{
        name: lambda name=name: write_timm_model("model", name, ["a", "b"], 64)
        for name in (
            "test_vit",
            "test_vit3",
            "eva02_tiny_patch14_224",
            "test_convnext",
            "test_resnet",
            "test_mambaout",
        )
    },
}


@pytest.mark.parametrize("kind", KINDS)
def test_every_kind_of_network_has_a_map_for_each_output_and_is_left_as_it_was(kind):
    classifier = Classifier(KINDS[kind]())
    square = np.random.default_rng(0).integers(0, 256, (64, 64, 3), np.uint8)
    before = classifier.outputs(square[None])[0]
    first, second = (heatmaps.heat_of(classifier, square, output) for output in (0, 1))
    assert first.shape == (64, 64) and first.min() >= 0 and first.max() == 1
    assert np.abs(first - second).max() > 0.1
    assert np.array_equal(classifier.outputs(square[None])[0], before)
    assert all(parameter.grad is None for parameter in classifier.network.parameters())
    assert not any(layer._forward_hooks or layer._forward_pre_hooks for layer in classifier.network.modules())


@pytest.mark.parametrize("name", ["test_vit2", "test_resnet"])
def test_the_peak_finds_what_a_network_has_learnt_to_look_for(name):
    classifier = Classifier(write_timm_model("model", name, ["none", "spot"], 64))
    random = np.random.default_rng(0)

    def batch():
        squares, corners = (
            random.integers(100, 130, (8, 64, 64, 3), np.uint8),
            16 * random.integers(0, 4, (4, 2)),
        )
        spots = [np.s_[top : top + 16, left : left + 16] for top, left in corners]
        for square, spot in zip(squares, spots, strict=False):
            square[spot] = COLOURS["red"]
        return squares, spots

    network = classifier.network
    network.load_state_dict(models.build(classifier.config).state_dict())
    normalise = models.Normalise(classifier.config.preprocessing, torch.contiguous_format)
    optimiser = torch.optim.Adam(network.train().parameters(), 1e-3)
    for _ in range(25):
        optimiser.zero_grad()
        logits = network(normalise(torch.tensor(batch()[0]).permute(0, 3, 1, 2)))
        torch.nn.functional.cross_entropy(logits, torch.tensor([1] * 4 + [0] * 4)).backward()
        optimiser.step()
    network.eval()
    for square, spot in zip(*batch(), strict=False):
        assert is_in(peak(heatmaps.heat_of(classifier, square, 1)), spot)


def test_a_network_without_a_gradient_is_refused_by_name(monkeypatch):
    detached = (
        "\n    network.register_forward_pre_hook(lambda _, given: given[0].detach())\n    return network\n"
    )
    monkeypatch.setattr(colours, "CODE", colours.CODE.replace("return", "network =") + detached)
    with pytest.raises(shardline.InputError, match="colour_model:build has no heat maps"):
        shardline.predict(spot_model("model"), draw("images", per_class=1), heatmaps="maps", trust_code=True)


@pytest.mark.parametrize("task", ["single_label", "multi_label"])
def test_each_row_names_a_png_of_its_own_and_is_otherwise_unchanged(cli, task):
    model = write_model("model", FOUR, task=task)
    names = [
        "in/a/1.jpg",
        "in/b/1.jpg",
        "in/1.jpg",
        "in/1.png",
        "in/A/1.jpg",
        f"in/{'é' * 120}.png",
        "in/=1\n.png",
    ]
    for name in names:
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        Image.fromarray(spotted()).save(name, "PNG")
    Path("in/notes.txt").write_text("no image")
    arguments = "predict", model, "in/../in", "missing.jpg", "--top-k", 2, "--trust-code"
    plain, rows = cli(*arguments)["predictions"], cli(*arguments, "--heatmaps", "maps")["predictions"]
    files = [row.pop("heatmap") for row in rows]
    assert rows == plain
    assert [file is None for file in files] == [row["error"] is not None for row in rows]
    assert sorted(filter(None, files)) == sorted(f"maps/{name}" for name in os.listdir("maps"))
    assert len({name.lower() for name in os.listdir("maps")}) == len(names)

    printed = cli(*arguments, "--heatmaps", "maps", as_json=False)
    table = list(csv.DictReader(io.StringIO(printed)))
    assert [row["heatmap"] or None for row in table] == files
    assert [row["label_2"] for row in table] == [row["top"][1]["label"] if row["top"] else "" for row in rows]


def test_no_file_is_overwritten():
    model, image = spot_model("model"), draw("images", ["red"], 1) + "/red/0-0.png"
    (row,) = shardline.predict(model, image, heatmaps="maps", trust_code=True).predictions
    shutil.copy(image, row.heatmap)
    shardline.predict(model, [image, row.heatmap], heatmaps="maps", trust_code=True)
    assert Path(row.heatmap).read_bytes() == Path(image).read_bytes()


def test_a_folder_that_cannot_take_the_maps_is_refused(cli):
    model = spot_model("model")
    os.symlink(draw("images", ["red"], 1), "link")
    for folder in ("images", "images/maps", "link/maps", "model/config.json"):
        assert (
            folder in cli("predict", model, "images", "--heatmaps", folder, "--trust-code", status=2)["error"]
        )
    cli("predict", model, "images", "https://x/y.png", "--heatmaps", "images-maps", "--trust-code")


def test_images_and_maps_in_a_bucket(bucket):
    Image.fromarray(spotted()).save("leaf.png")
    storage.upload("leaf.png", f"{bucket}/in/leaf.png")
    found = shardline.predict(
        spot_model("model"), f"{bucket}/in", heatmaps=f"{bucket}/maps/", trust_code=True
    )
    (row,) = found.predictions
    assert row.heatmap.startswith(f"{bucket}/maps/leaf-") and tinted_spot(opened(row)) == RED_SPOT


def test_an_image_that_goes_after_its_prediction_keeps_its_row():
    rows = shardline.predict_each(
        spot_model("model"), draw("images", ["red"], 2), heatmaps="maps", trust_code=True
    )
    assert next(rows).heatmap
    os.remove("images/red/0-1.png")
    assert [(row.label, row.heatmap) for row in rows] == [("red", None)]


def test_an_export_is_not_enough(cli, tmp_path, monkeypatch):
    """Maps run the model's own code, and need PyTorch."""
    shutil.copytree(Runs(tmp_path / "out", draw(tmp_path / "images", per_class=10)).run().model, "sent")
    arguments = "predict", "sent", "images/red/0-0.png"
    cli(*arguments)
    assert "--trust-code" in cli(*arguments, "--heatmaps", "maps", status=2)["error"]
    for predict in (shardline.predict, shardline.predict_each):
        with pytest.raises(shardline.InputError, match="trust_code=True"):
            predict("sent", "images/red", heatmaps="maps")
    monkeypatch.setitem(sys.modules, "torch", None)
    assert "need PyTorch" in cli(*arguments, "--heatmaps", "maps", "--trust-code", status=2)["error"]
