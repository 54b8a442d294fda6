import numpy as np
import pytest
import torch
from sklearn.linear_model import Ridge

from trainer.tasks.single_label.objective import CrossEntropy
from trainer.trainers import stacked_ridge

CPU = torch.device("cpu")
OBJECTIVE = CrossEntropy(np.ones(3), np.ones(3), CPU)


def examples(count, width, seed=0):
    """Only the first three features tell the classes apart."""
    random = np.random.default_rng(seed)
    labels = random.integers(0, 3, count)
    signal = 2 * np.eye(width)[labels]
    return ((random.normal(size=(count, width)) + signal) * random.uniform(1, 9, width) + 5).astype(
        np.float16
    ), labels


@pytest.mark.parametrize("seed", range(3))
def test_held_out_scores_are_those_of_fitting_again_without_each_unit(monkeypatch, seed):
    monkeypatch.setattr(stacked_ridge, "PENALTIES", (0.3,))
    random = np.random.default_rng(seed)
    features, wanted = random.normal(size=(30, 50)), random.normal(size=(30, 3))
    units = np.unique(random.integers(0, 14, 30), return_inverse=True)[1]
    ours = stacked_ridge._tune(
        torch.from_numpy(features @ features.T), torch.from_numpy(wanted), units
    ).held_out
    for unit in np.unique(units):
        theirs = (
            Ridge(0.3).fit(features[units != unit], wanted[units != unit]).predict(features[units == unit])
        )
        np.testing.assert_allclose(ours[units == unit], theirs, atol=1e-5)


@pytest.mark.parametrize(("count", "width"), [(40, 90), (90, 20)])
def test_the_head_is_scikit_learns_ridge_with_few_images_or_many(monkeypatch, count, width):
    monkeypatch.setattr(stacked_ridge, "ROWS_AT_ONCE", 32)
    vectors, labels = examples(count, width)
    rows = np.arange(count)
    problem = stacked_ridge._Problem(vectors, labels, rows, OBJECTIVE, CPU, lambda: None)
    ours = problem.scores(problem.solve([slice(0, width)], rows, 0.3), rows)
    floats = vectors.astype(float)
    scaled = (floats - floats.mean(axis=0)) / floats.std(axis=0) / width**0.5
    np.testing.assert_allclose(ours, Ridge(0.3).fit(scaled, np.eye(3)[labels]).predict(scaled), atol=1e-4)


@pytest.mark.parametrize("validated", [30, 600])
def test_the_view_that_tells_the_classes_apart_gets_the_weight(validated):
    vectors, labels = examples(100 + validated + 2000, 400)
    views = [[slice(0, 4)], [slice(4, 400)], [slice(0, 400)]]
    head, alone = stacked_ridge.fit_head(
        vectors, views, labels, 100, np.arange(100, 100 + validated), np.arange(len(labels)), OBJECTIVE, CPU
    )
    chances, predicted = (
        (torch.from_numpy(vectors[-2000:]).float() @ head.weight.T + head.bias).softmax(1).max(1)
    )
    accuracy = (predicted.numpy() == labels[-2000:]).mean()
    assert alone[0] > 0.8 > alone[2] and alone[1] < 0.5 and accuracy > 0.82
    assert float(chances.mean()) == pytest.approx(accuracy, abs=0.06)
    assert (head.cross_validated_accuracy is None) == (validated >= 500)


@pytest.mark.parametrize(("labels", "units"), [([0], [0]), ([0, 1], [0, 0]), ([0, 1, 2, 0], [0, 1, 1, 1])])
def test_a_handful_of_images_gives_a_finite_head(labels, units):
    vectors = examples(len(labels), 8)[0]
    head, _ = stacked_ridge.fit_head(
        vectors, [[slice(0, 8)]], np.array(labels), len(labels), np.arange(0), np.array(units), OBJECTIVE, CPU
    )
    assert head.weight.isfinite().all() and head.bias.isfinite().all()


@pytest.mark.parametrize("with_several", [0, 1, 3])
def test_a_class_whose_images_are_all_one_unit_is_still_learnt(with_several):
    random, labels = np.random.default_rng(0), np.arange(480) % 4
    vectors = (random.normal(size=(4, 60))[labels] + random.normal(size=(480, 60))).astype(np.float16)
    units = np.where(labels < with_several, 4 + np.arange(480), labels)
    objective = CrossEntropy(np.ones(4), np.ones(4), CPU)
    head, _ = stacked_ridge.fit_head(
        vectors, [[slice(0, 60)]], labels, 80, np.arange(0), units, objective, CPU
    )
    predicted = (torch.from_numpy(vectors[80:]).float() @ head.weight.T + head.bias).argmax(1)
    assert (predicted.numpy() == labels[80:]).mean() > 0.95


def test_validation_does_not_fit_the_biases_that_it_then_scores():
    random = np.random.default_rng(0)
    labels = np.r_[np.arange(900) % 300, random.integers(0, 300, 3500)]
    vectors = (0.55 * random.normal(size=(300, 80))[labels] + random.normal(size=(4400, 80))).astype(
        np.float16
    )
    objective = CrossEntropy(np.ones(300), np.ones(300), CPU)
    head, _ = stacked_ridge.fit_head(
        vectors, [[slice(0, 80)]], labels, 900, np.arange(900, 1400), np.arange(4400), objective, CPU
    )
    relabelled = np.r_[labels[:900], (labels[900:] + 1) % 300]
    other, _ = stacked_ridge.fit_head(
        vectors, [[slice(0, 80)]], relabelled, 900, np.arange(900, 1400), np.arange(4400), objective, CPU
    )
    # Validation sets only the scale, so other labels there leave the differences between the classes' biases.
    mean = torch.from_numpy(vectors[:900]).float().mean(0)
    ours, theirs = (item.weight @ mean + item.bias for item in (head, other))
    torch.testing.assert_close(ours - ours.mean(), theirs - theirs.mean(), atol=1e-2, rtol=0)
