"""Layer probes, ensembles and students, and how a search keeps to its limits. Tiny networks stand in for MobileNets."""

import contextlib
import functools
from pathlib import Path

import numpy as np
import pytest
import safetensors.torch
import timm
import torch

import shardline
from components.jobs import search_budget
from tests.support.backbones import plant_weights, tiny_backbone
from tests.support.channels import draw_lights
from tests.support.colours import draw
from tests.support.image_sets import prepared
from tests.support.shades import draw_shades
from tests.support.training import Killed, assert_same_weights, job_for, run
from trainer import embeddings
from trainer.data.dataset import Dataset
from trainer.data.loader import batches
from trainer.errors import InputError
from trainer.export.graph import EndToEnd, graph_of
from trainer.export.int8_weights import with_int8_weights
from trainer.export.runtime import Runtime
from trainer.launch import rank
from trainer.prediction.classifier import Classifier
from trainer.settings import parse_settings
from trainer.tasks.single_label.objective import CrossEntropy
from trainer.trainers import rounding, search_rules
from trainer.trainers.distil import Distillation
from trainer.trainers.model_search import time_lost
from trainer.trainers.trainer import trainer_for
from trainer.workspace.model_folder import ModelFolder

SMALL, SMALLEST = "test_efficientnet", "test_convnext"
UNCHANGED = {"fit": "squash", "min_crop_area": 1}


@pytest.fixture(scope="module")
def backbone(tmp_path_factory):
    return tiny_backbone(tmp_path_factory.mktemp("backbone"))


@pytest.fixture
def search(backbone, monkeypatch):
    """Makes the job of a search in which nothing is skipped for being behind."""
    for name, model in (("SMALL", SMALL), ("SMALLEST", SMALLEST)):
        monkeypatch.setattr(search_budget, name, model)
        monkeypatch.setitem(search_budget.COSTS, model, 0.1)
    for rule, answer in (("is_unbeatable", False), ("is_too_far_behind", False), ("helps_an_ensemble", True)):
        monkeypatch.setattr(search_rules, rule, lambda *_, answer=answer: answer)

    def job(dataset, out="out", **settings):
        for model in (SMALL, SMALLEST):
            plant_weights(out, model)
        return job_for(
            dataset, out, **{"model": "auto", "code": "none", "embedding_model": backbone} | settings
        )

    return job


def squares(dataset, split="test"):
    return next(batches(dataset, split, batch_size=8, image_size=32, workers=0, fit="squash"))[0]


def candidate(job, key):
    return f"{job.checkpoints}/models/{key}"


def exported(location):
    classifier = Classifier(location)
    graph = graph_of(EndToEnd(classifier.network, classifier.config, 1.0), 32)
    return with_int8_weights(graph) if classifier.config.int8_weights else graph


def test_the_ensemble_averages_its_members_and_exports(search, dataset):
    job = search(dataset, candidates="ensemble")
    model, images = run(job), squares(dataset)
    assert [tried.chosen for tried in model.completion.training.candidates] == [False, False, True]
    probe, tuned = (Classifier(candidate(job, key)).logits(images) for key in ("layers", "published-small"))
    ours = Classifier(model.location)
    torch.testing.assert_close(ours.logits(images), (probe + tuned) / 2, atol=1e-3, rtol=0)
    pixels = images.permute(0, 2, 3, 1).numpy()
    for onnx, eager in zip(
        Runtime(exported(model.location), 32).outputs(pixels), ours.outputs(pixels), strict=True
    ):
        np.testing.assert_allclose(onnx, eager, atol=1e-3)


def test_a_layer_probe_gives_the_audit_the_backbones_own_embeddings(search, dataset):
    """Each search has a workspace of its own, so neither can read what the other stored."""
    models = [run(search(dataset, kind, candidates=kind)) for kind in ("layers", "linear")]
    spaces = [embeddings.EmbeddingSpec.of_model(model) for model in models]
    ids = dataset.index("train")["image_id"]
    ours, theirs = (
        embeddings.gather(spaces[0].folder(f"{kind}/datasets/embeddings"), ids)
        for kind in ("layers", "linear")
    )
    assert spaces[0] == spaces[1] and not len(ours[1])
    np.testing.assert_allclose(ours[0], theirs[0], atol=1e-2)
    features = [Classifier(model.location).logits_and_features(squares(dataset))[1] for model in models]
    np.testing.assert_allclose(*features, atol=1e-4)


@pytest.mark.parametrize("architecture", ["test_resnet", "test_convnext", "test_vit2", "test_mambaout"])
def test_any_backbone_makes_a_layer_probe(search, dataset, architecture):
    other = tiny_backbone("other", architecture=architecture)
    model = run(search(dataset, candidates="layers", embedding_model=other))
    assert model.completion.training.cross_validated_accuracy > 0.5
    assert Classifier(model.location).logits(squares(dataset)).isfinite().all()


def test_every_candidate_that_may_be_chosen_fits_and_the_smaller_probes_embed_nothing(
    search, dataset, capsys
):
    job = search(dataset, max_model_mb=0.75)
    model = run(job)
    assert (
        job.lineup[0].unfit == "it is over max_model_mb=0.75"
        and capsys.readouterr().out.count("Saved the emb") == 1
    )
    choices = [item for item in job.lineup if not item.unfit]
    assert {(item.kind, item.int8) for item in choices} >= {("layers", True), ("student", False)}
    for item in choices:
        assert len(exported(candidate(job, item.key + ("-int8" if item.int8 else "")))) <= 750_000, item.name
    results = model.completion.training.candidates
    assert len(exported(model.location)) <= 750_000 and results[0].note.startswith("Cannot be chosen")
    assert "Taught by layer probe" in results[-2].note
    # A probe that is cut short answers as it did on the columns that it was fitted on.
    cut = next(item for item in choices if item.kind == "layers" and not item.parts[0].is_whole)
    location = candidate(job, cut.key)
    images, labels = next(batches(dataset, "train", batch_size=999, image_size=32, workers=0, **UNCHANGED))
    loss = torch.nn.functional.cross_entropy(Classifier(location).logits(images), labels)
    assert float(loss) == pytest.approx(
        ModelFolder.open(location).completion.training.epochs[0].loss, abs=0.1
    )


@pytest.mark.parametrize(("candidates", "limit"), [("layers", 0.75), ("student", 0.7)])
def test_int8_that_changes_the_answers_is_not_kept(search, dataset, monkeypatch, candidates, limit):
    def ruin(network):
        for parameter in list(network.parameters())[-2:]:  # the head's
            parameter.data = parameter.data.roll(1, dims=0)

    monkeypatch.setattr(rounding, "round_weights", ruin)
    if candidates == "student":  # the first student fits only as int8, and the second as it is
        monkeypatch.setattr(search_budget, "SMALL", SMALLEST)
        monkeypatch.setattr(search_budget, "SMALLEST", SMALL)
    model = run(search(dataset, max_model_mb=limit, candidates=candidates))
    assert not model.config().int8_weights
    assert any("int8 changed" in tried.note for tried in model.completion.training.candidates)


@pytest.mark.parametrize("named", [{}, {"model": "test_resnet", "pretrained": False}])
def test_a_size_that_nothing_meets_is_refused_with_the_smallest_that_can_be_met(search, dataset, named):
    with pytest.raises(InputError, match=r"fits? max_model_mb=0\.01.* Set max_model_mb=") as refusal:
        search(dataset, max_model_mb=0.01, **named)
    least = float(refusal.value.remedies[0]["settings"]["max_model_mb"])
    with pytest.raises(InputError):
        search(dataset, max_model_mb=least - 0.1, **named)
    assert len(exported(run(search(dataset, max_model_mb=least, **named)).location)) <= least * 1e6


def test_plan_refuses_a_latency_that_nothing_meets(shapes):
    with pytest.raises(
        InputError, match=r"No candidate fits max_latency_ms=0\.001.* ms on .* Set max_latency_ms="
    ):
        shardline.plan(shapes, max_latency_ms=0.001, image_size=32)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"unlabelled": "pool", "model": "resnet18"}, "unlabelled is for the model search"),
        ({"candidates": "timm", "pretrained": False}, "does not run with pretrained=false"),
        ({"unlabelled": "pool", "candidates": "layers"}, "Only a student"),
        ({"entry_point": "own:train", "max_model_mb": 5}, "not exported or measured"),
    ],
)
def test_a_setting_that_would_do_nothing_is_refused_with_a_remedy_that_works(settings, message):
    def check(values):
        parsed = parse_settings(values)
        trainer_for(parsed).check(parsed)

    with pytest.raises(InputError, match=message) as refusal:
        check(settings)
    for way in refusal.value.remedies:
        check(settings | way["settings"])


def test_an_unlabelled_image_learns_from_the_teacher_alone_and_an_untaught_one_from_its_label():
    task = CrossEntropy(np.ones(2), np.ones(2), torch.device("cpu"))
    teacher = np.array([[0, 4], [0, 4]], np.float16)
    loss = Distillation(task, np.zeros(3, np.uint32), 2, np.array([0, 2]), teacher)
    logits = torch.tensor([[1.0, 0.0]] * 3)
    own = task.losses(logits, torch.zeros(3, dtype=torch.int64))[0]
    taught = task.distillation_losses(logits, torch.tensor([[0.0, 4.0]] * 3))[0]
    torch.testing.assert_close(
        loss.losses(logits, loss.targets(torch.arange(3))), torch.stack([(own + taught) / 2, own, taught])
    )


def test_the_student_learns_the_teachers_answers_for_unlabelled_images(search):
    """Their stored label is the first class's, so a student that read it would learn that one answer."""
    dataset = prepared(draw("images", per_class=12)).dataset
    pool = Path(draw("pool", per_class=60, seed=1)).absolute()
    job = search(dataset, candidates="student", unlabelled=str(pool), epochs=4, learning_rate=0.01)
    model, added = run(job), Dataset.open(job.unlabelled)
    assert model.completion.training.steps == 4 * ((dataset.count("train") + added.count("train")) // 16)
    assert np.isin(added.index("train")["image_id"], model.trained_on()).all()
    images = torch.cat([squares(dataset, split) for split in ("validation", "test")])
    student, teacher = (
        Classifier(place).logits(images).argmax(1) for place in (model.location, candidate(job, "layers"))
    )
    assert student.tolist() == teacher.tolist() and len(set(student.tolist())) > 1
    network = timm.create_model(f"local-dir:{model.location}", pretrained=True)
    assert network.state_dict().keys() == safetensors.torch.load(model.read("model.safetensors")).keys()


def test_numbers_go_through_every_kind_and_int8(search, tmp_path):
    dataset = prepared(draw_shades(tmp_path / "shades", np.arange(120) / 2 + 500), task="regression").dataset
    model = run(search(dataset, "every", candidates="auto,student,backbone,linear,published", epochs=2))
    results = {
        tried.name.split()[0]: tried.validation_accuracy for tried in model.completion.training.candidates
    }
    assert results.keys() == {"layer", "linear", "student", "ensemble", "fine-tuned"}
    # Always answering the median is wrong by 15.
    assert max(results["layer"], results["linear"]) < 3 and max(results.values()) < 17
    small = run(search(dataset, "small", candidates="layers", max_model_mb=0.75))
    assert small.config().int8_weights and small.completion.training.validation_accuracy < 3


def test_several_labels_go_through_every_kind(search, tmp_path):
    dataset = prepared(draw_lights(tmp_path / "lights", 96)[0]).dataset
    training = run(search(dataset, candidates="auto,student", epochs=1)).completion.training
    results = training.candidates
    assert [tried.name.split()[0] for tried in results] == ["layer", "student", "ensemble"]
    assert results[0].cross_validated_accuracy > 0.8 and all(tried.validation_accuracy for tried in results)
    assert all(tried.hours for tried in results) and sum(tried.hours for tried in results) <= training.hours
    assert (
        training.bottleneck.startswith(time_lost(results)) and "went to embedding" not in training.bottleneck
    )


def test_kills_at_any_point_leave_the_same_choices_and_weights(search, dataset, capsys):
    pool = str(Path(draw("pool", per_class=10, seed=1)).absolute())
    job = functools.partial(
        search,
        dataset,
        checkpoint_every_steps=4,
        max_model_mb=1.6,
        unlabelled=pool,
        candidates="auto,backbone",
    )
    cues = (
        *("Embedding", "Saved the embeddings", "Fitting", "Rounding", "Trying linear", "Trying fine-tuned"),
        *("Labelling", "Training test_efficientnet", "Epoch 1", "Trying ensemble", "Chose"),
    )
    unbroken = job("unbroken")
    run(unbroken)
    for cue in cues:
        # The stored lineup stands, though these hours would allow nothing but the first probe.
        broken, heard = job("broken", max_hours=6 if cue == cues[0] else 1e-6), []
        capsys.readouterr()

        def beat(cue=cue, heard=heard):
            heard.append(cue in "".join(capsys.readouterr()))
            if any(heard[: None if cue == "Chose" else -1]):
                raise Killed

        with contextlib.suppress(Killed):
            rank.train(broken, beat)
        assert any(heard) and not Path(broken.model, "complete.json").exists(), cue
    resumed = run(broken)
    ours, theirs = (
        [tried.model_dump(exclude={"hours"}) for tried in model.completion.training.candidates]
        for model in (resumed, ModelFolder.open(unbroken.model))
    )
    assert ours == theirs
    for folder in Path(unbroken.checkpoints, "models").iterdir():
        assert_same_weights(candidate(broken, folder.name), str(folder))
    assert_same_weights(resumed, unbroken.model)
