"""Calibrated scores, unsure and unfamiliar answers, and drift."""

import csv
import io
import subprocess
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats

import shardline
from components.evaluation import calibrating, drift
from tests.support import command
from tests.support.colours import FOUR, Runs, draw, write_model
from tests.support.scoring import UNFITTED, one_each
from trainer.prediction import confidence as scores
from trainer.prediction.calibration import CALIBRATION, THRESHOLD, Calibration, Threshold
from trainer.prediction.out_of_distribution import OutOfDistribution
from trainer.tasks.metric import ACCURACY
from trainer.tasks.single_label.decoding import log_probabilities
from trainer.tasks.single_label.task import SingleLabel


def honest(count, seed):
    """Logits, and labels drawn with their probabilities."""
    random = np.random.default_rng(seed)
    logits = 3 * random.normal(size=(count, 5))
    return logits, (logits + random.gumbel(size=logits.shape)).argmax(axis=1)


@pytest.mark.parametrize("sharpened", [0.3, 4])
def test_the_temperature_undoes_too_much_or_too_little_confidence(sharpened):
    (logits, labels), (others, truth) = honest(2000, 0), honest(2000, 1)
    temperature = (
        SingleLabel()
        .fit(sharpened * logits, one_each(labels, logits.shape[1]), UNFITTED, ACCURACY)
        .temperature
    )
    assert temperature == pytest.approx(sharpened, rel=0.08)
    before, after = (
        scores.calibration_error(
            np.exp(log_probabilities(sharpened * others, [], heat)).max(axis=1),
            others.argmax(axis=1) == truth,
        )
        for heat in (1, temperature)
    )
    assert after < 0.03 < 0.1 < before


def test_a_faultless_validation_split_promises_no_certainty():
    logits = 5 * np.eye(4)[np.arange(48) % 4]
    temperature = SingleLabel().fit(logits, one_each(np.arange(48) % 4, 4), UNFITTED, ACCURACY).temperature
    assert np.exp(log_probabilities(logits, [], temperature)).max() == pytest.approx(0.98, abs=0.002)


@pytest.mark.parametrize(
    ("count", "target", "promised"),
    [(58, 0.95, False), (59, 0.95, True), (298, 0.99, False), (299, 0.99, True)],
)
def test_a_promise_takes_enough_answers(count, target, promised):
    assert scores.threshold_for(np.linspace(0.5, 1, count), np.ones(count, bool), target).promised == promised
    assert scores.fewest_to_promise(target) == count + (not promised)


@given(
    st.lists(st.tuples(st.integers(1, 20), st.integers(0, 9)), min_size=1, max_size=150),
    st.sampled_from([0.5, 0.8]),
)
def test_what_is_left_reaches_the_target_and_a_promise_is_the_binomial_bound(answers, target):
    confidence, correct = np.array(answers).T / [[16 * 2], [1]]
    threshold = scores.threshold_for(confidence, correct > 0, target)
    right = correct[~threshold.is_unsure(confidence)] > 0
    assert right.mean() >= target if threshold.score is not None else not len(right)
    assert threshold.promised == (stats.binom.cdf((~right).sum(), len(right), 1 - target) <= 0.05)


def test_a_stored_threshold_that_promised_nothing_makes_no_answer_sure(tmp_path):
    Threshold(target_precision=0.95, score=0.5, promised=False).save(str(tmp_path / THRESHOLD))
    assert Threshold.of(str(tmp_path)).is_unsure(np.array([0.4, 1.0])).all()


def test_a_shortfall_names_a_target_that_can_be_promised():
    confidence, correct = np.linspace(0.5, 1, 100), np.arange(100) % 25 > 0
    calibration = Calibration(None, None, confidence, correct, None)
    assert calibrating.shortfall(calibration, scores.threshold_for(confidence, correct, 0.95)) == (
        "The 100 validation images, of which 96.0% are answered rightly, do not show that any threshold reaches "
        "target_precision=0.95. So every prediction is unsure. Improve the model or add validation images, "
        "or set target_precision=0.85, which can be promised."
    )


def test_drift_is_quiet_on_more_of_the_same_and_fires_on_a_fifth_of_strangers_or_a_slight_shift():
    random = np.random.default_rng(0)
    centres = random.normal(size=(4, 32))

    def sample(count, noise=0.5):
        return centres[np.arange(count) % 4] + noise * random.normal(size=(count, 32))

    detector = OutOfDistribution.fit(sample(400), np.arange(400) % 4, sample(200))
    calibration = Calibration(None, detector, None, None, np.full(4, 0.25))

    def drifted(features):
        return drift.compare(
            calibration, list("abcd"), np.zeros(len(features), int), detector.strangeness(features)
        ).drifted

    assert 0.02 < (detector.strangeness(sample(2000)) > 1).mean() < 0.09
    assert sum(drifted(sample(100)) for _ in range(40)) <= 1 and not drifted(sample(20_000))
    assert drifted(np.r_[sample(80), random.normal(size=(20, 32))])
    calm = sample(600)
    assert drifted(calm[(detector.strangeness(calm) < 1) & (detector.strangeness(calm) > 0.8)])


@given(st.integers(0, 30), st.integers(1, 30), st.integers(0, 5), st.integers(1, 30))
def test_fishers_test_is_scipys(marked, others, usually_marked, usual_others):
    new, usual = (
        np.arange(marked + others) < marked,
        np.arange(usually_marked + usual_others) < usually_marked,
    )
    expected = stats.fisher_exact([[marked, others], [usually_marked, usual_others]], "greater").pvalue
    assert drift._fisher(new, usual) == pytest.approx(expected)


@pytest.fixture
def runs(tmp_path):
    return Runs(tmp_path / "out", draw(tmp_path / "images", per_class=50))


def test_a_promoted_model_flags_doubtful_and_foreign_images_and_names_its_version(runs):
    record = runs.run(target_precision=0.99)
    assert any(
        "too small to promise target_precision=0.99: it has 20 images" in warning
        for warning in record.warnings
    )
    page = Path(record.report).read_text()
    assert "Accuracy by score" in page and "Accuracy by the share answered" in page
    draw("new", ["red", "cyan"], per_class=10, seed=1)
    done = subprocess.run(
        command("predict", "default", "new", "--out", "out", "--top-k", 2), capture_output=True, text=True
    )
    assert f"version 1: {record.model}" in done.stderr
    rows = list(csv.DictReader(io.StringIO(done.stdout)))
    assert all(row["unsure"] == row["unfamiliar"] == "true" for row in rows[:10])
    assert sum(row["unfamiliar"] == "true" for row in rows[10:]) <= 3
    assert {row["unsure"] for row in rows} == {"true"}
    assert (record.calibration.threshold, record.calibration.answered) == (None, 0)
    assert '"unsure_below": 2.0' in Path(record.export, "export.json").read_text()
    assert {row["label"] for row in rows[10:]} == {"red"} and {row["label_2"] for row in rows[:10]} <= {
        "green",
        "blue",
    }

    assert "or set target_precision=0.85, which can be promised" in record.calibration.summary
    assert runs.run(target_precision=0.85).calibration.promised
    unsure = [row.unsure for row in shardline.predict("default", "new", out="out").predictions]
    assert all(unsure[:10]) and sum(unsure[10:]) <= 3

    assert runs.run(target_precision=0).outcome == "unchanged"
    result = shardline.predict("default", "new", out="out")
    assert result.version == 1 and not any(row.unsure for row in result.predictions)
    assert '"unsure_below": 0.0' in Path(record.export, "export.json").read_text()


def test_a_model_of_the_first_release_answers_as_before(runs):
    record = runs.run(model={"preprocessing": {"resize": "opencv"}})
    (row,) = shardline.predict(record.model, f"{runs.data}/red/0-0.png").predictions
    assert (record.calibration, row.label, row.unsure, row.unfamiliar) == (None, "red", None, None)
    with pytest.raises(shardline.InputError, match="Train it again"):
        shardline.drift(record.model, runs.data)


def test_a_rare_class_is_familiar_and_a_rejected_run_moves_the_champions_threshold(runs, monkeypatch):
    monkeypatch.setattr(calibrating, "TRAINING_IMAGES", 10)
    draw(runs.data, ["cyan"], per_class=4)
    runs.prepare()
    champion = runs.run().model
    assert (
        sum(
            row.unfamiliar is True
            for row in shardline.predict(champion, draw("new", ["cyan"], 10, seed=1)).predictions
        )
        < 8
    )
    assert runs.run(blind=["red"], target_precision=0.5).outcome == "rejected"
    assert Threshold.of(champion).target_precision == 0.5


def test_a_failed_calibration_costs_no_verdict(runs, monkeypatch):
    monkeypatch.setattr(OutOfDistribution, "fit", lambda *_: bytes(1 << 60))
    record = runs.run()
    assert record.outcome == "promoted" and "This run has no calibration. Memory ran out." in record.warnings


def test_a_damaged_calibration_is_named(tmp_path):
    Path(model := write_model(tmp_path / "model", FOUR), CALIBRATION).write_text("PK")
    with pytest.raises(shardline.CorruptDataError, match=CALIBRATION):
        shardline.predict(model, "photo.jpg", trust_code=True)


def test_the_drift_command_and_the_next_runs_report(runs):
    runs.run()
    # This model has three features, so it can show drift but not rule it out.
    found = shardline.drift("default", draw("same", seed=1), out="out")
    assert (found.verdict, found.drifted) == ("cannot_tell", False)
    assert '<p class="note warn">Cannot tell' in Path(found.report).read_text()
    Path(draw("same", ["cyan"], 50, seed=1), "cyan/1-0.png").rename("same/cyan/<script>.png")
    Path("same/notes.txt").write_text("no picture")
    found = shardline.drift("default", "same", out="out")
    assert (found.verdict, found.drifted) == ("drift", True)
    assert found.count == 150 and 0.33 <= found.unfamiliar_fraction < 0.45
    assert all("/cyan/" in item.path for item in found.strangest) and "/cyan/" in found.to_label[0].path
    assert len({item.path for item in found.to_label}) == 48 and found.unreadable[0].reason == "not an image"
    assert found.class_shares[0].share > 0.28 and "<script>" not in Path(found.report).read_text()
    with pytest.raises(shardline.InputError, match="no readable image"):
        shardline.drift("default", "absent", out="out")

    draw(runs.data, ["cyan"])
    runs.prepare()
    record = runs.run()
    assert record.drift.startswith("The images have drifted: 100% of 25 images")
    assert "The 25 images added since version 1" in Path(record.report).read_text()


def test_the_run_report_is_not_green_for_a_few_new_images(runs):
    runs.run()
    draw(runs.data, per_class=2, seed=1)
    runs.prepare()
    assert (
        '<p class="note warn">As that version sees them: Cannot tell' in Path(runs.run().report).read_text()
    )
