import pytest
from hypothesis import given
from hypothesis import strategies as st

from components.evaluation.advice import what_to_try
from components.jobs.search_budget import LAPTOP_SECONDS, candidates_for
from tests.support import shardline
from trainer.settings import Settings
from trainer.workspace.model_folder import CurvePoint, Epoch, TrainingSummary


def lineup(images, cores=0, **settings):
    return [
        (item.name, item.image_size, item.epochs)
        for item in candidates_for(Settings(**settings), images, cores)
    ]


PROBE, LINEAR = ("layer probe on dinov2-small", 224, 0), ("linear head on dinov2-small", 224, 0)
SMALL, ENSEMBLE = (
    ("mobilenetv3_large_100", 224, 10),
    ("ensemble of the layer probe and mobilenetv3_large_100", 224, 0),
)
LARGE, BACKBONE = ("convnext_tiny", 224, 10), ("fine-tuned dinov2-small", 224, 5)


def test_a_gpu_tries_everything_unless_the_images_are_many_or_the_hours_few():
    assert lineup(5000) == [
        PROBE,
        ("layer probe on dinov2-base", 224, 0),
        LINEAR,
        SMALL,
        ENSEMBLE,
        LARGE,
        BACKBONE,
    ]
    assert lineup(5000, embedding_model="facebook/dinov2-small")[:2] == [PROBE, LINEAR]
    assert lineup(160_000) == [LINEAR, LARGE, BACKBONE]
    assert lineup(160_000, max_hours=1) == [LINEAR, ("convnext_tiny", 128, 5)]


def test_a_laptop_gets_less_as_the_data_grows():
    assert lineup(1300, 2, hardware="cpu") == [PROBE, SMALL, ENSEMBLE]
    assert lineup(4000, 2, hardware="cpu") == [PROBE, (SMALL[0], 128, 10)]
    assert lineup(40_000, 2, hardware="cpu") == [(PROBE[0], 126, 0)]


def test_candidates_keeps_what_it_names_and_what_that_is_made_from():
    def allowed(candidates):
        found = candidates_for(Settings(hardware="cpu", candidates=candidates), 1300, 2)
        return {item.kind: not item.unfit for item in found}

    assert allowed("timm") == {"linear": True, "published": True}
    assert allowed("layers") == {"layers": True}
    assert allowed("Backbone") == {"linear": False, "backbone": True}
    assert allowed(["ensemble", "linear"]) == {
        "layers": False,
        "linear": True,
        "published": False,
        "ensemble": True,
    }


@given(st.integers(1, 10**6), st.integers(1, 64))
def test_fine_tuning_on_a_laptop_takes_minutes(images, cores):
    _, *tuned = candidates_for(Settings(hardware="cpu"), images, cores)
    assert sum(item.seconds for item in tuned) <= LAPTOP_SECONDS * 1.001


def test_a_size_and_epochs_that_were_set_are_kept():
    assert lineup(10_000, 2, hardware="cpu", image_size=300, epochs=4) == [
        (PROBE[0], 300, 0),
        (SMALL[0], 300, 4),
        (ENSEMBLE[0], 300, 0),
    ]


def test_plan_prints_the_candidates(shapes):
    result = shardline("plan", shapes)
    assert {item["kind"] for item in result["candidates"]} == {
        "layers",
        "linear",
        "published",
        "ensemble",
        "backbone",
    }
    assert "convnext_tiny at 224 px, up to 10 epochs" in result["summary"]
    assert "candidates" not in shardline("plan", shapes, pretrained=False)


@pytest.mark.parametrize(
    ("validation", "curve", "counts", "said"),
    [
        ([(0.7, 0.9), (0.8, 0.6), (0.85, 0.5)], [], {}, "still improving"),
        ([(0.8, 0.5), (0.8, 0.6), (0.79, 0.7)], [], {}, "overfits"),
        ([(0.5, 1.2), (0.6, 0.9), (0.68, 0.91)], [], {}, "still improving"),
        ([(0.5, 1.2), (0.69, 0.9), (0.68, 0.89)], [], {}, "levelled off at 69.0%"),
        ([(0.68, 0.9)], [], {}, "only one epoch"),
        ([(0.8, 0.52), (0.8, 0.51), (0.8, 0.5)], [], {"cat": 30}, "Try model=auto"),
        ([(0.98, 0.12), (0.98, 0.11), (0.98, 0.1)], [], {"cat": 30}, None),
        ([], [], {"cat": 100, "fox": 12}, "Add images of 'fox':"),
        ([], [0.8, 0.85], {}, "should help"),
        ([], [0.85, 0.852], {}, "help little"),
        ([], [0.8, 0.85], {"cat": 5000}, None),
    ],
)
def test_advice_follows_the_evidence(validation, curve, counts, said):
    training = TrainingSummary(
        steps=1,
        epochs=[
            Epoch(epoch=number, loss=1 / number, validation_accuracy=accuracy, validation_loss=loss)
            for number, (accuracy, loss) in enumerate(validation, 1)
        ],
        learning_curve=[CurvePoint(images=100, accuracy=accuracy) for accuracy in curve],
    )
    assert [said in sentence for sentence in what_to_try(training, counts)] == ([True] if said else [])
