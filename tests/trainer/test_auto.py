"""model=auto with tiny networks. The hub is out of reach, so published weights are at hand only where one is planted."""

import json
from pathlib import Path

import numpy as np
import pytest
import safetensors.torch
import timm
import torch
from PIL import Image

from components.jobs import auto_job
from tests.support import shardline
from tests.support.backbones import plant_weights, tiny_backbone
from tests.support.colours import draw, write_model
from tests.support.image_sets import prepared
from tests.support.training import assert_same_weights, job_for, run
from trainer.data.loader import batches
from trainer.errors import InputError
from trainer.networks import backbones
from trainer.prediction.classifier import Classifier
from trainer.settings import Settings
from trainer.tasks.single_label.objective import CrossEntropy


@pytest.fixture(scope="module")
def auto(tmp_path_factory):
    backbone = tiny_backbone(tmp_path_factory.mktemp("backbone"))
    return {"model": "auto", "code": "none", "embedding_model": backbone, "epochs": 2}


def names(model):
    return [(tried.name.split()[0], tried.chosen) for tried in model.completion.training.candidates]


def test_the_pipeline_chooses_embeds_only_what_is_new_and_gives_a_plain_timm_model(auto):
    settings = auto | {"image_size": 30, "hardware": "cpu", "replicas": 2, "candidates": "timm,backbone"}
    first = shardline("run", draw("images", per_class=50), "--out", "out", **settings)
    assert (first["outcome"], first["metrics"]["accuracy"], first["training"]["embedded"]) == (
        "promoted",
        1,
        180,
    )
    linear, tuned = first["candidates"]
    assert (linear["chosen"], linear["validation_accuracy"], linear["image_size"]) == (True, 1, 32)
    assert tuned["note"].startswith("Not tried")
    assert any(
        "without one of its networks" in warning and "mobilenetv3" in warning for warning in first["warnings"]
    )
    page = Path(first["report"]).read_text()
    assert all(part in page for part in ("Candidates", "Learning curve", "will help little", "mit"))

    network = timm.create_model(f"local-dir:{first['model']}", pretrained=True).eval()
    ours = Classifier(first["model"])
    assert (ours.config.weights_licence, network.pretrained_cfg["crop_mode"]) == ("mit", "squash")
    images, _ = next(batches(first["dataset"], "test", batch_size=8, image_size=32, workers=0, fit="squash"))
    mean, std = (torch.tensor(network.pretrained_cfg[name]).view(3, 1, 1) for name in ("mean", "std"))
    torch.testing.assert_close(network((images / 255 - mean) / std), ours.logits(images), atol=1e-2, rtol=0)

    grown = prepared(draw("images", per_class=10, seed=1), "out").dataset
    again = run(
        job_for(grown, "out/image-classifier", **auto | {"image_size": 30, "seed": 1, "candidates": "timm"})
    )
    assert again.completion.training.embedded == grown.count("train") + grown.count("validation") - 180


def test_the_test_split_takes_no_part_and_a_damaged_embedding_is_made_again(auto, shapes, tmp_path):
    dataset = prepared(shapes, tmp_path / "own").dataset
    for shard in dataset.shard_locations("test"):
        Path(shard).unlink()
    first = run(job_for(dataset, **auto | {"max_hours": 1e-6, "epochs": 10}))
    (chunk,) = Path("out").rglob("embeddings/*/*/*.npz")
    chunk.write_bytes(chunk.read_bytes()[:-900] + bytes(900))
    assert_same_weights(
        run(job_for(dataset, **auto | {"force": True, "max_hours": 1e-6, "epochs": 10})), first
    )


def test_the_head_is_scikit_learns_logistic_regression(auto, dataset, monkeypatch):
    from sklearn.linear_model import LogisticRegression

    from trainer.session import Session
    from trainer.trainers import logistic_regression as linear

    monkeypatch.setattr(linear, "PENALTIES", (10.0,))
    random = np.random.default_rng(0)
    labels = random.integers(0, 3, 900)
    vectors = ((random.normal(size=(900, 8)) + np.eye(8)[labels]) * np.arange(3, 11) + 5).astype(np.float16)
    with Session(job_for(dataset), lambda: None) as session:
        head = linear.fit_head(
            session,
            vectors,
            labels,
            300,
            np.arange(300, 900),
            np.arange(900),
            CrossEntropy(np.ones(3), np.ones(3), torch.device("cpu")),
        )
    rows = vectors.astype(np.float32)
    scaled = (rows - rows[:300].mean(0)) / rows[:300].std(0)
    theirs = LogisticRegression(C=0.1).fit(scaled[:300], labels[:300])
    ours = (torch.from_numpy(rows) @ head.weight.T + head.bias).softmax(1)
    np.testing.assert_allclose(ours, theirs.predict_proba(scaled), atol=5e-3)
    assert head.validation_accuracy == pytest.approx(theirs.score(scaled[300:], labels[300:]), abs=0.005)
    assert head.cross_validated_accuracy is None and head.learning_curve[-1].images == 300


def test_cross_validation_keeps_the_users_groups_whole(auto, tmp_path):
    """Each patient has a colour and an arbitrary class, so only a torn patient could be classed rightly."""
    random, rows = np.random.default_rng(0), ["file,label,patient"]
    for patient in range(40):
        patches = random.integers(30, 220, (2, 2, 3)).repeat(16, axis=0).repeat(16, axis=1)
        for shot in range(6):
            pixels = (patches + random.integers(-30, 30, (32, 32, 3))).astype(np.uint8)
            Image.fromarray(pixels).save(f"{patient}-{shot}.png")
            rows.append(f"{patient}-{shot}.png,{'ab'[patient % 2]},p{patient}")
    Path("labels.csv").write_text("\n".join(rows))
    dataset = prepared("labels.csv", tmp_path / "own", group_column="patient").dataset
    summary = run(job_for(dataset, **auto | {"max_hours": 1e-6})).completion.training
    assert summary.learning_curve[-1].accuracy == summary.cross_validated_accuracy < 0.7


def test_a_backbone_that_cannot_be_fetched_is_a_warning_while_another_network_is_at_hand(
    auto, dataset, capsys
):
    settings = auto | {"embedding_model": "facebook/dinov2-small", "epochs": 1}
    with pytest.raises(InputError, match=r"no candidate.*dinov2-small.*mobilenetv3"):
        job_for(dataset, **settings)
    plant_weights("out")
    assert names(run(job_for(dataset, **settings))) == [("mobilenetv3_large_100", True)]
    assert "Could not fetch embedding_model=facebook/dinov2-small" in capsys.readouterr().err


def test_weights_that_bar_commercial_use_draw_a_warning(auto, dataset, capsys):
    job_for(dataset, **auto)
    assert "commercial" not in capsys.readouterr().err
    job_for(dataset, **auto | {"embedding_model": tiny_backbone("other", seed=1, licence="cc-by-nc-4.0")})
    assert "licensed cc-by-nc-4.0, which bars commercial use" in capsys.readouterr().err


def test_dinov2_in_the_transformers_layout_becomes_timms():
    ours = {
        name: torch.randn_like(value)
        for name, value in timm.create_model("vit_small_patch14_dinov2", depth=1).state_dict().items()
    }
    theirs = {"embeddings.mask_token": torch.zeros(1, 384)}
    direct = {
        "cls_token": "embeddings.cls_token",
        "pos_embed": "embeddings.position_embeddings",
        "blocks.0.ls1.gamma": "encoder.layer.0.layer_scale1.lambda1",
        "blocks.0.ls2.gamma": "encoder.layer.0.layer_scale2.lambda1",
    }
    layers = {"patch_embed.proj": "embeddings.patch_embeddings.projection", "norm": "layernorm"}
    layers |= {
        f"blocks.0.{name}": f"encoder.layer.0.{name}" for name in ("norm1", "norm2", "mlp.fc1", "mlp.fc2")
    }
    layers["blocks.0.attn.proj"] = "encoder.layer.0.attention.output.dense"
    for kind in ("weight", "bias"):
        direct |= {f"{mine}.{kind}": f"{other}.{kind}" for mine, other in layers.items()}
        for part, tensor in zip(
            ("query", "key", "value"), ours[f"blocks.0.attn.qkv.{kind}"].chunk(3), strict=True
        ):
            theirs[f"encoder.layer.0.attention.attention.{part}.{kind}"] = tensor.clone()
    Path("dino").mkdir()
    safetensors.torch.save_file(
        theirs | {other: ours[mine] for mine, other in direct.items()}, "dino/model.safetensors"
    )
    Path("dino/config.json").write_text(json.dumps({"model_type": "dinov2", "hidden_size": 384}))
    stored = backbones.store_backbone(str(Path("dino").absolute()), "inputs")
    assert (stored.architecture, stored.licence) == ("vit_small_patch14_dinov2", "unknown")
    torch.testing.assert_close(safetensors.torch.load_file(f"inputs/{stored.weights}"), ours, atol=0, rtol=0)


def test_a_backbone_gets_a_size_that_it_takes_and_needs_a_plain_head():
    assert [
        backbones.fitting_size(name, 30) for name in ("test_vit", "test_resnet", "efficientformer_l1")
    ] == [32, 30, 224]
    with pytest.raises(InputError, match="cannot be levit_128s"):
        backbones.fitting_size("levit_128s", 224)


def test_commands_that_presume_resnet50_keep_getting_it(dataset):
    assert auto_job.resolved(Settings()).model == "auto"
    for presuming in ({"pretrained": False}, {"initial_weights": "file.pt"}):
        assert auto_job.resolved(Settings(**presuming)).model == "resnet50"
    champion = run(job_for(dataset, model="resnet10t", code="none", pretrained=False, epochs=1))
    assert auto_job.resolved(Settings(warm_start=True), champion.location).model == "resnet10t"
    assert auto_job.resolved(Settings(warm_start=True), write_model("other", ["red", "blue"])).model == "auto"
