"""What the data report says of files that were left out, and how reports write names and figures."""

import re
from pathlib import Path

import pytest
from click.testing import CliRunner

from pipelines.api.results import Run
from pipelines.cli.main import shardline as cli
from pipelines.cli.printing import run_summary
from tests.support.image_sets import fill, picture, prepared, put
from tests.support.loop_runs import LoopRuns
from tests.support.report_text import text_of
from trainer.tasks.metrics import shortened


def table_of(folder, rows):
    return put(folder, "labels.csv", "\n".join(["path,label", *rows]))


def cats_and_dogs(folder):
    fill(folder, {"cat": 20, "dog": 20})
    return [f"{name}/{number}.jpg,{name}" for name in ("cat", "dog") for number in range(20)]


@pytest.mark.parametrize("content", [b"not an image", b""])
def test_a_class_whose_files_are_all_broken_is_named(tmp_path, content):
    cats_and_dogs(tmp_path / "data")
    put(tmp_path / "data", "fox/1.jpg", content)
    put(tmp_path / "data", "cat/broken.jpg", content)
    put(tmp_path / "data", "notes/todo.txt", "no image")
    result = prepared(tmp_path / "data")
    (warning,) = (warning for warning in result.warnings if "No images are left" in warning)
    assert warning.startswith("No images are left of 'fox', so") and warning in text_of(result.report)
    assert not content or "2classes, of 3 that were listed" in text_of(result.report)


@pytest.mark.parametrize("task, label", [("auto", "fox"), ("multi_label", "cat|fox")])
def test_so_is_one_whose_files_are_all_missing(tmp_path, task, label):
    rows = [*cats_and_dogs(tmp_path), f"fox/1.jpg,{label}", "cat/gone.jpg,cat"]
    warnings = prepared(table_of(tmp_path, rows), task=task).warnings
    assert sum(warning.startswith("No images are left of 'fox', so") for warning in warnings) == 1


def test_a_file_that_is_listed_twice_is_not_its_own_duplicate(tmp_path):
    put(tmp_path, "cat/copy.jpg", picture("cat/1.jpg"))
    put(tmp_path, "cat/broken.jpg", "not an image")
    rows = cats_and_dogs(tmp_path) + ["cat/0.jpg,cat"] + 2 * ["cat/copy.jpg,cat", "cat/broken.jpg,cat"]
    result = prepared(table_of(tmp_path, rows))
    text, left_out = text_of(result.report), Path(result.report).with_name("left-out.csv").read_text()
    assert "1rejected\n1identical files" in text and "2 row(s) list a file again" in text
    assert "cat/0.jpg" not in text + left_out and len(left_out.splitlines()) == 3


def test_a_scorers_metric_has_one_name_and_one_form(tmp_path):
    runs = LoopRuns(tmp_path)
    record = runs.run({"values": {"ndcg@5": [1, 1, 0] * 33}, "baseline": {"ndcg@5": [1, 0, 0] * 33}})
    said = text_of(record.report) + run_summary(Run.model_validate(record.result()))
    said += "".join(
        CliRunner().invoke(cli, [*command, "--out", runs.root]).output
        for command in (["runs", "show", record.run_id], ["runs", "list"], ["models", "list"])
    )
    assert set(re.findall(r"(?i)ndcg@5", said)) == {"ndcg@5"}
    assert set(re.findall(r"0\.66\d+|66\.\d+%", said)) == {"0.6667"}


def test_names_that_are_shortened_stay_distinct():
    names = [f"{'a' * 300}{middle}{'z' * 300}" for middle in "12"]
    assert len(set(map(shortened, names))) == 2 and len(shortened(names[0], 60)) <= 60
