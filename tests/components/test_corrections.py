import csv
import io
from pathlib import Path

import pytest

from components.data.corrections import COLUMNS, id_text
from components.evaluation.on_demand import assess
from components.history.run_record import Evaluation
from tests.support.colours import FOUR, Runs, draw, write_model
from tests.support.image_sets import contents, fill, prepared
from trainer.errors import InputError
from trainer.settings import Settings
from trainer.workspace import EVALUATION


def table(*rows, delimiter=","):
    text = io.StringIO()
    csv.writer(text, delimiter=delimiter).writerows([COLUMNS, *rows])
    return text.getvalue()


def written(text, path="fixes.csv", encoding="utf-8"):
    Path(path).write_bytes(text.encode(encoding))
    return str(path)


@pytest.fixture
def images(tmp_path):
    return fill(tmp_path / "images", {"cat": 8, "=1+1": 8, "café": 8})


@pytest.fixture
def before(images):
    return contents(prepared(images).dataset)


def decisions(before):
    return [
        (id_text(before["cat/0.jpg"].image_id), "cat/0.jpg", "cat", "relabel", "'=1+1"),
        (id_text(before["=1+1/1.jpg"].image_id), "'=1+1/1.jpg", "'=1+1", "relabel", "café"),
        (id_text(before["cat/2.jpg"].image_id), "cat/2.jpg", "cat", "drop", ""),
        (id_text(before["cat/3.jpg"].image_id), "cat/3.jpg", "cat", "keep", ""),
    ]


def corrected(before):
    expected = {name: stored for name, stored in before.items() if name != "cat/2.jpg"}
    for name, label in (("cat/0.jpg", "=1+1"), ("=1+1/1.jpg", "café")):
        expected[name] = expected[name]._replace(label=label)
    return expected


@pytest.mark.parametrize(
    ("delimiter", "encoding", "title"),
    [
        (",", "utf-8-sig", ""),
        (";", "cp1252", ""),
        ("\t", "utf-16", ""),
        (",", "utf-8", "Checked on Monday\n\n"),
    ],
)
def test_decisions_change_the_dataset_and_nothing_else(images, before, delimiter, encoding, title):
    files = sorted(images.rglob("*"))
    file = written(title + table(*decisions(before), delimiter=delimiter), encoding=encoding)
    result = prepared(images, corrections=file)
    assert contents(result.dataset) == corrected(before)
    assert result.converted == 0 and sorted(images.rglob("*")) == files
    assert contents(prepared(images).dataset) == before


def test_a_decision_follows_a_rename_and_the_file_may_lie_among_the_images(images, before):
    file = written(table(*decisions(before)), images / "fixes.csv")
    (images / "cat/0.jpg").rename(images / "cat/renamed.jpg")
    assert contents(prepared(images, corrections=file).dataset)["cat/renamed.jpg"].label == "=1+1"
    Path(file).rename(images / "shardline-corrections (1).csv")
    assert contents(prepared(images).dataset)["cat/renamed.jpg"].label == "cat"


def test_a_later_change_of_the_source_wins_and_is_named(images, before):
    file = written(table(*decisions(before)))
    (images / "cat/0.jpg").rename(images / "café/moved.jpg")
    (images / "cat/2.jpg").unlink()
    Path(file).write_text(Path(file).read_text().replace("relabel,café", "relabel,retired"))
    result = prepared(images, corrections=file)
    assert "such as 'retired' for =1+1/1.jpg" in " ".join(result.warnings)
    assert contents(result.dataset)["café/moved.jpg"].label == "café"
    said = " ".join(result.warnings)
    assert "1 correction(s) were not applied" in said and "moved.jpg" in said and "cat/2.jpg" in said


@pytest.mark.parametrize(
    ("row", "words"),
    [
        (("1.2E+15", "", "cat", "drop", ""), "line 2, has the image_id"),
        ((id_text(1), "", "cat", "delete", ""), "Use keep, relabel or drop"),
        ((id_text(1), "", "café", "relabel", "catt"), "Did you mean"),
        ((id_text(1), "", "café", "relabel", ""), "no class"),
        ((id_text(1), "", "café", "keep", "cat"), "write relabel"),
    ],
)
def test_a_bad_row_is_named(images, row, words):
    with pytest.raises(InputError, match=f"fixes.csv.*{words}"):
        prepared(images, corrections=written(table(row)))


def test_a_slip_is_refused_among_classes_in_capitals(tmp_path):
    images = fill(tmp_path / "images", {"NORMAL": 4, "PNEUMONIA": 4})
    file = written(table((id_text(1), "", "NORMAL", "relabel", "PNEUMONA")))
    with pytest.raises(InputError, match="Did you mean 'PNEUMONIA'"):
        prepared(images, corrections=file)


def test_another_table_or_none_is_refused(images):
    with pytest.raises(InputError, match="has no header"):
        prepared(images, corrections=written("file,class\na.jpg,cat\n"))
    with pytest.raises(InputError, match="is not a file"):
        prepared(images, corrections="absent.csv")


def test_both_models_are_scored_on_the_corrected_labels(tmp_path):
    runs = Runs(tmp_path / "out", draw(tmp_path / "images"))
    runs.run()
    red = [stored for stored in contents(runs.dataset).values() if stored[:2] == ("test", "red")]
    file = written(table(*[(id_text(stored.image_id), "", "red", "relabel", "blue") for stored in red[:4]]))
    runs.prepare(corrections=file)
    other = Evaluation.load(runs.evaluated(blind=["green"]).file(EVALUATION)).verdict.comparison
    assert (other.champion_accuracy, other.accuracy) == (0.9, 0.65)

    model = write_model(tmp_path / "model", FOUR)
    assert assess(model, runs.data, Settings(corrections=file)).metrics.accuracy == 0.96
