"""Slices: their figures, the search for weak ones, and the gate."""

from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from components.evaluation import slice_columns
from components.evaluation.slice_columns import SliceColumn
from components.evaluation.slices import Rival, checks_of, slices_of
from tests.support.colours import COLOURS, Runs
from tests.support.metric_simulation import scored, weak_slices
from tests.support.scoring import judged, one_each
from trainer.errors import InputError
from trainer.settings import Settings

LINE = "<b>2</b>"


@pytest.mark.parametrize(("images", "group_size", "named"), [(300, 1, 18), (1500, 10, 15)])
def test_a_planted_slice_is_named_and_others_seldom_are(images, group_size, named):
    assert sum(("a", "0") in weak_slices(seed, 0.4, images, group_size) for seed in range(20)) >= named
    assert sum(bool(weak_slices(seed, 0.1, images, group_size)) for seed in range(60)) <= 3


@pytest.mark.parametrize(("key", "wrong", "fell"), [("macro_f1", 8, False), ("cost", 500, True)])
def test_a_slice_of_one_class_falls_by_its_own_mistakes(key, wrong, fell):
    at = np.arange(2000)
    labels, column = (at >= 1000).astype(int), SliceColumn("line", ["a"] * 1000 + ["b"] * 1000, True)
    (model, metric), (champion, _) = (
        scored("single_label", key, 20 * np.eye(2)[labels ^ (at < count)], one_each(labels, 2))
        for count in (wrong, 0)
    )
    found = slices_of(judged(model, metric), [column], Rival(champion, at < 0, frozenset()), 0.05)
    assert [item.fell for item in found] == [fell, False]


def test_a_slice_that_fell_stops_a_model_that_is_better_overall():
    labels, at = np.arange(600) % 2, np.arange(600)
    (model, metric), (champion, _) = (
        scored("single_label", "accuracy", np.eye(2)[labels ^ wrong], one_each(labels, 2))
        for wrong in (at < 25, at >= 500)
    )
    column, rival = (
        SliceColumn("site", ["north"] * 50 + ["south"] * 550, True),
        Rival(champion, at < 0, frozenset()),
    )

    def checks(limit):
        return list(
            checks_of(slices_of(judged(model, metric), [column], rival, limit), judged(model, metric), limit)
        )

    (check,) = checks(0.05)
    assert (
        not check.passed and "site = 'north' fell" in check.reason and "from 100.0% to 50.0%" in check.reason
    )
    assert checks(0.45)[0].passed and checks(1)[0].passed


@pytest.fixture
def table(tmp_path):
    """On one line, the red parts are dark, and look more green than red."""
    random, lines = np.random.default_rng(0), ["file,label,Line,weight"]
    for number in range(200):
        label, is_odd = ("red", "green")[number % 2], number % 8 < 2
        colour = (20, 60, 20) if is_odd and label == "red" else COLOURS[label]
        pixels = (colour + random.integers(-20, 20, (24, 30, 3))).astype(np.uint8)
        Image.fromarray(pixels).save(tmp_path / f"{number}.png")
        lines.append(f"{number}.png,{label},{LINE if is_odd else 1},{random.random():.3f}")
    (tmp_path / "labels.csv").write_text("\n".join(lines))
    return tmp_path / "labels.csv"


def test_a_run_names_weak_slices_unasked_and_scores_the_named_ones(table, tmp_path):
    runs = Runs(tmp_path / "out", table)
    record = runs.run()
    assert {item.column for item in record.metrics.slices} == {"Line", "brightness"}
    assert all(item.weak for item in record.metrics.slices)
    page = Path(record.report).read_text()
    assert "&lt;b&gt;2&lt;/b&gt;" in page and LINE not in page

    found = runs.run(slices="line,weight,size").metrics.slices
    lines = {item.name: item for item in found if item.column == "Line"}
    assert (lines["1"].value, lines["1"].weak, lines[LINE].weak) == (1, False, True)
    assert lines[LINE].interval[0] < lines[LINE].value < lines[LINE].interval[1] < lines["1"].interval[0]
    assert [item.count for item in found if item.column == "weight"] == [20] * 4
    assert [(item.name, item.count) for item in found if item.column == "size"] == [("30 x 24", 80)]

    worse = runs.run(["green"], slices="line")
    assert worse.outcome == "rejected" and any(
        "The slice Line = '1' fell" in reason for reason in worse.reasons
    )


def test_a_missing_column_is_refused_and_a_changed_cell_is_a_change(table, tmp_path):
    runs, settings = Runs(tmp_path / "out", table), Settings(slices="Line")
    with pytest.raises(InputError, match=r"'Lime'.*Choose among Line, weight, folder, size, brightness"):
        slice_columns.named(Settings(slices="Lime"), runs.listing)
    before = slice_columns.stamps(settings, runs.listing)
    table.write_text(table.read_text().replace(LINE, "3", 1))
    runs.prepare()
    assert slice_columns.stamps(settings, runs.listing) != before
