"""Several labels for one image: datasets, metrics and the gate."""

import io
from pathlib import Path

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from sklearn import metrics as sklearn

from components.datasets.listing import scan_for_scoring
from components.datasets.splits import assign
from components.datasets.unsplit import write_as_test_split
from components.sources.rows import NO_SPLIT
from tests.support.channels import draw_lights
from tests.support.gate_simulation import OUTAGES, MultiLabelYear, label_scores, simulate
from tests.support.image_sets import fill, prepared
from tests.support.scoring import UNFITTED, marked
from trainer.data import records
from trainer.data.dataset import SPLITS
from trainer.data.records import Example
from trainer.settings import Settings
from trainer.tasks import logit_table
from trainer.tasks.label_sets import LabelSets
from trainer.tasks.metric import ACCURACY
from trainer.tasks.multi_label.objective import BinaryCrossEntropy
from trainer.tasks.multi_label.ranking import ranked
from trainer.tasks.multi_label.task import MultiLabel
from trainer.tasks.statistics import sigmoid

sets = st.lists(st.sets(st.integers(0, 5)), min_size=1, max_size=40)


def stored(dataset):
    """Each file's split and labels, from the shards themselves."""
    found = {}
    for split in SPLITS:
        for shard in dataset.shard_locations(split):
            for payload in records.read_records(io.BytesIO(Path(shard).read_bytes()), shard):
                example, entries = (
                    records.parse_example(payload),
                    Example.FromString(payload).features.feature,
                )
                assert {entry.key: entry.value.WhichOneof("kind") for entry in entries}[
                    b"image/class/label"
                ] == "int64_list"
                names = [text.decode() for text in example["image/class/text"]]
                assert names == [dataset.classes[id_] for id_ in example["image/class/label"]]
                found[example["image/filename"][0].decode()] = split, set(names)
    return found


def test_shards_hold_lists_splits_stay_and_the_shards_can_be_read_again():
    file, truth = draw_lights("images", 48)
    first = prepared(file).dataset
    before = stored(first)
    assert {name: labels for name, (_, labels) in before.items()} == {
        name: set(labels) for name, labels in truth.items()
    }
    assert first.class_counts() == {"red": 24, "green": 24, "blue": 24}
    again = prepared(draw_lights("images", 16, start=48)[0])
    assert again.converted == 16
    after = stored(again.dataset)
    assert all(after[name] == then for name, then in before.items())
    assert set(first.shard_locations("train")) < set(again.dataset.shard_locations("train"))
    assert (
        prepared("out/image-classifier/datasets/shards", "copy").dataset.class_counts()
        == again.dataset.class_counts()
    )


def test_copies_in_class_folders_merge_and_no_shard_outlives_a_change_of_task(tmp_path):
    images = fill(tmp_path / "images", {"cat": 6, "dog": 6})
    single = prepared(images).dataset
    assert (single.manifest.task, single.manifest.label_sets) == ("single_label", [])
    (images / "dog/also.jpg").write_bytes((images / "cat/0.jpg").read_bytes())
    found = stored(prepared(images, task="multi_label").dataset)
    assert found.pop("cat/0.jpg")[1] == {"cat", "dog"}
    assert all(labels == {name[:3]} for name, (_, labels) in found.items()) and len(found) == 11
    Path("whole").mkdir()
    settings = Settings(task="multi_label")
    whole = write_as_test_split(scan_for_scoring(str(images), settings), settings, "whole")[0]
    assert sorted(whole.labels("test").sizes) == [1] * 11 + [2, 2]
    (images / "dog/also.jpg").unlink()
    assert prepared(images).dataset.manifest.fingerprint == single.manifest.fingerprint
    for file in (images / "cat").iterdir():  # every record then keeps its number, which means something else
        (images / f"dog/cat-{file.name}").write_bytes(file.read_bytes())
    assert stored(prepared(images, task="multi_label").dataset)["cat/1.jpg"][1] == {"cat", "dog"}


def test_a_label_of_three_images_is_in_every_split_even_where_rarer_ones_go_with_it():
    labels = LabelSets.of([[0]] * 60 + [[0, 1, 2], [1, 2], [1]])
    count = len(labels)
    keys = np.random.default_rng(0).integers(1, 2**63, count, np.uint64)
    splits = assign(
        keys,
        labels.rarest(5),
        np.full(count, 7, np.uint8),
        np.full(count, NO_SPLIT, np.uint8),
        0.1,
        0.1,
        labels,
        np.zeros((5, 3), int),
    )
    assert set(splits[-3:]) == set(splits[:60]) == {0, 1, 2}


@given(sets, st.randoms())
def test_label_sets_do_what_pythons_sets_do(plain, random):
    labels, rows = LabelSets.of(plain), np.array(random.choices(range(len(plain)), k=len(plain)))
    taken = labels.take(rows)
    assert [set(taken.of_image(image)) for image in range(len(rows))] == [plain[row] for row in rows]
    assert taken.equals(labels).tolist() == [plain[row] == own for row, own in zip(rows, plain, strict=True)]
    assert LabelSets.marked(labels.marks(6)).equals(labels).all()
    assert (
        labels.renumbered(np.array([4, 3, 2, 1, 0, -1]))
        .equals(LabelSets.of([{4 - id_ for id_ in ids - {5}} for ids in plain]))
        .all()
    )


@given(
    st.lists(st.tuples(st.integers(0, 6), st.booleans()), min_size=2, max_size=14).filter(
        lambda rows: any(has for _, has in rows)
    )
)
def test_average_precision_without_each_image_is_scikit_learns(rows):
    scores, has = np.array(rows).T
    found = ranked(scores.astype(float), np.flatnonzero(has))
    assert found.average_precision == pytest.approx(sklearn.average_precision_score(has, scores))
    for image in range(0, len(rows), 3):
        others = np.delete(has, image), np.delete(scores, image)
        assert found.without[image] == pytest.approx(
            sklearn.average_precision_score(*others) if others[0].any() else np.nan, nan_ok=True
        )


def test_metrics_are_scikit_learns_and_validations_are_close(monkeypatch):
    monkeypatch.setattr(logit_table, "CELLS_AT_ONCE", 700)
    random, names = np.random.default_rng(0), list("abcdefg")
    marks = random.random((300, 7)) < np.linspace(0.02, 0.6, 7)
    logits = (2 * marks - 1 + random.normal(size=marks.shape)).round(1).astype(np.float32)
    ours = label_scores(names, marks, logits, {name: id_ for id_, name in enumerate(names)}).metrics()
    assert (
        ours.mean_average_precision,
        ours.micro_f1,
        ours.macro_f1,
        ours.exact_match,
        ours.log_loss,
    ) == pytest.approx(
        (
            sklearn.average_precision_score(marks, logits),
            *(sklearn.f1_score(marks, logits > 0, average=kind) for kind in ("micro", "macro")),
            sklearn.accuracy_score(marks, logits > 0),
            sklearn.log_loss(marks.ravel(), sigmoid(logits).ravel()),
        )
    )
    each = [
        (of.precision, of.recall, of.f1, of.count, of.average_precision) for of in ours.per_class.values()
    ]
    theirs = (
        *sklearn.precision_recall_fscore_support(marks, logits > 0),
        sklearn.average_precision_score(marks, logits, average=None),
    )
    np.testing.assert_allclose(np.transpose(each), theirs)
    objective = BinaryCrossEntropy(
        LabelSets.marked(marks), marks.mean(axis=0), np.ones(7), torch.device("cpu")
    )
    tally = sum(
        objective.tally(torch.from_numpy(logits)[rows], objective.targets(rows))
        for rows in torch.arange(300).split(64)
    )
    assert objective.figures(tally, 300) == pytest.approx(
        (ours.mean_average_precision, 7 * ours.log_loss), abs=1e-3
    )


def test_common_labels_get_their_own_threshold_and_rare_ones_share():
    random = np.random.default_rng(0)
    marks = random.random((400, 4)) < [0.4, 0.4, 0.02, 0.01]
    logits = 6 * marks - 3 + random.normal(size=marks.shape) + [2, -2, 0, 0]
    decision = MultiLabel().fit(logits, marked(marks), UNFITTED, ACCURACY)
    thresholds = decision.thresholds
    assert thresholds[1] < 0.3 < 0.7 < thresholds[0] and thresholds[2] == thresholds[3]
    answers, _ = MultiLabel().decide(MultiLabel().probabilities(logits, [], decision.temperature), decision)
    assert answers.equals(LabelSets.marked(marks)).mean() > 0.97


def test_a_label_that_was_not_learnt_is_not_given_to_every_image():
    random = np.random.default_rng(0)
    marks = random.random((1000, 2)) < [0.5, 0.04]
    logits = np.where(marks, [5, -3], [-5, -3]) + random.normal(size=marks.shape) / 4
    decision = MultiLabel().fit(logits, marked(marks), UNFITTED, ACCURACY)
    assert (
        MultiLabel()
        .decide(MultiLabel().probabilities(logits, [], decision.temperature), decision)[0]
        .counts(2)[1]
        < 10
    )


def test_a_year_of_weeks_lets_better_models_in_and_no_outage():
    passed, falls = simulate(1000, 0, years=6, year=MultiLabelYear)
    assert passed["+3 points"] > 0.9 and passed["equal"] < 0.15 and passed["new class, equal"] > 0.9
    assert (
        passed["renamed class, -3 points"]
        == passed["-3 points"]
        == max(passed[kind] for kind in OUTAGES)
        == 0
    )
    assert min(falls) >= -0.011
