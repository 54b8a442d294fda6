"""Numbers as labels: reading, splitting, correcting and auditing them."""

import json
import re
from pathlib import Path

import numpy as np
import openpyxl
import pyarrow
import pytest
from pyarrow import parquet

from components.audit.detection import detect
from components.datasets.corrections import id_text
from components.datasets.listing import Listing, scan
from components.sources import in_parts, rows
from tests.support.image_sets import fill, picture, prepared, put, saved, scene
from trainer.data import records
from trainer.data.dataset import SPLITS, image_record
from trainer.errors import InputError
from trainer.settings import parse_settings
from trainer.tasks.label_numbers import number_in, number_name, numbers_of
from trainer.tasks.label_sets import LabelSets, Targets
from trainer.tasks.task import TASKS

TASK = {"task": "regression"}


def read(data, **settings):
    return scan(str(data), parse_settings(TASK | settings))


def labels(listing):
    found = zip(listing.paths, listing.rows["label"], strict=True)
    return [listing.header.classes[label] for _, label in sorted(found)]


def table(folder, cells, separator=";", names=None):
    names = names or [f"leaf{number:03}.jpg" for number in range(len(cells))]
    for name in names:
        put(folder, name, saved(scene(name, (32, 24))))
    lines = [f"{name}{separator}{cell}" for name, cell in zip(names, cells, strict=True)]
    return put(folder, "grades.csv", "\n".join([f"file{separator}grade", *lines]))


def stored(dataset):
    """Each image's split and label name, by its id."""
    return {
        id_: (split, dataset.label_names[label])
        for split in SPLITS
        for id_, label in dataset.index(split)[["image_id", "label"]].tolist()
    }


def test_a_number_has_one_name_however_it_is_spelt():
    draws = np.random.default_rng(0)
    for number in np.round(draws.normal(size=300) * 10.0 ** draws.integers(-2, 4, 300), 3).tolist():
        name = number_name(number)
        spellings = [
            f"{number:.4f}",
            f"{number:+.5f}".replace(".", ","),
            f"{number:.6E}",
            str(float(np.float32(number))),
        ]
        assert float(name) == number and {number_name(number_in(text)) for text in spellings} == {name}


def test_a_table_of_numbers(tmp_path):
    found = read(table(tmp_path, ["2", "2.0", "2,5", "", "-1", "\N{MINUS SIGN}0,25", "1e1", "1,125", "02"]))
    assert labels(found) == ["2", "2", "2.5", "-1", "-0.25", "10", "1.125", "2"]
    assert found.class_counts() == {"value": 8} and "6 different number(s) from -1 to 10" in found.source
    assert "1 unlabelled" in found.warnings[0]
    found.save(str(tmp_path / "listing"))
    assert Listing.load(str(tmp_path / "listing")).task is TASKS["regression"]


@pytest.mark.parametrize("kind", ["jsonl", "xlsx", "parquet", "packed", "tfrecord", "folders", "pattern"])
def test_every_form_gives_the_same_numbers(tmp_path, kind):
    numbers, settings, data = [-2.0, 0.1, 3.0, 3.0], {}, tmp_path
    names = [f"{at}_{number}.jpg" for at, number in enumerate(numbers)]
    column = pyarrow.array(numbers, pyarrow.float32())
    if kind in ("jsonl", "xlsx", "parquet", "pattern"):
        for name in names:
            put(tmp_path, name)
    if kind == "jsonl":
        lines = (json.dumps({"file": name, "age": age}) for name, age in zip(names, numbers, strict=True))
        put(tmp_path, "ages.jsonl", "\n".join(lines))
    elif kind == "xlsx":
        book = openpyxl.Workbook()
        for row in [("file", "age"), *zip(names, numbers, strict=True), ("Mean", "about one")]:
            book.active.append(row)
        book.save(data := tmp_path / "ages.xlsx")
        settings = {"max_reject_fraction": 0.5}
    elif kind == "parquet":
        parquet.write_table(pyarrow.table({"file": names, "age": column}), data := tmp_path / "ages.parquet")
    elif kind == "packed":
        images = [{"bytes": picture(name), "path": name} for name in names]
        parquet.write_table(pyarrow.table({"image": images, "label": column}), tmp_path / "all.parquet")
    elif kind == "tfrecord":
        framed = (image_record(picture(at), 20, 24, 0, str(number), "") for at, number in enumerate(numbers))
        put(tmp_path, "all.tfrecord", b"".join(framed))
    elif kind == "folders":
        fill(tmp_path, {"-2": 1, "0,1": 1, "3": 1, "3.0": 1})
    else:
        settings = {"label_pattern": r"_(.+)\.jpg"}
    assert labels(read(data, **settings)) == ["-2", "0.1", "3", "3"]


@pytest.mark.parametrize(
    "cell", ["severe", "NaN", "inf", "-Infinity", "1e999", "3 cm", "2-3", "1,234", "1.234,5"]
)
def test_a_grade_that_is_not_surely_a_number_is_refused_by_its_row(tmp_path, cell):
    with pytest.raises(InputError, match=re.escape(f"grades.csv, line 4, has the label '{cell}'")):
        read(table(tmp_path, ["0", "1", cell, "2"]))


@pytest.mark.parametrize(("cell", "meant"), [("NaN", [[]]), ("-1.0", [[], ["-1"]])])
def test_a_sign_of_a_missing_number_stops_the_run_and_each_remedy_works(tmp_path, cell, meant):
    data = table(tmp_path, ["0", "1", "2", cell])
    with pytest.raises(InputError, match="line 5") as refusal:
        read(data)
    assert [labels(read(data, **one["settings"]))[3:] for one in refusal.value.remedies] == meant


def test_other_refusals(tmp_path, monkeypatch):
    with pytest.raises(InputError, match=r"mild/0\.jpg has the label 'mild', which is no number"):
        read(fill(tmp_path / "folders", {"0": 2, "mild": 2}))
    with pytest.raises(InputError, match="only one number, '2'"):
        read(table(tmp_path / "same", ["2", "2.0"]))
    with pytest.raises(InputError, match=r"line 3, has 3 cells.*decimals with a point"):
        read(table(tmp_path / "commas", ["2", "2,5"], ","))
    monkeypatch.setattr(rows, "MAX_CLASSES", 3)
    with pytest.raises(InputError, match=r"more than 3 distinct numbers.*Round"):
        read(table(tmp_path / "many", list("1234")))


def test_numbers_keep_no_class_names(tmp_path):
    put(fill(tmp_path, {"0": 2, "1": 2}), "classes.txt", "healthy\nill\n")
    assert read(tmp_path).header.classes == ["0", "1"]


@pytest.mark.parametrize("cells", [[f"{at / 7:.2f}" for at in range(30)], ["2", "7", "2,7", *"27" * 20]])
def test_auto_does_not_guess_numbers_and_offers_them(tmp_path, cells):
    assert read(table(tmp_path / "whole", list("0123")), task="auto").task is TASKS["single_label"]
    data = table(tmp_path / "decimal", cells)
    with pytest.raises(InputError, match="task=regression") as refusal:
        read(data, task="auto")
    assert TASK in [one["settings"] for one in refusal.value.remedies]
    assert read(data).count == len(cells)


def test_a_table_that_is_read_in_parts_gives_the_same_listing(tmp_path, monkeypatch):
    data = table(tmp_path, [f"{at % 25},5" for at in range(60)])
    whole = read(data)
    monkeypatch.setattr(in_parts, "WHOLE_ROWS", 20)
    monkeypatch.setattr(in_parts, "PART_ROWS", 20)
    parts = read(data)
    assert type(parts) is not type(whole) and (parts.header, parts.fingerprint) == (
        whole.header,
        whole.fingerprint,
    )


def test_subjects_with_a_measurement_each_stay_groups(tmp_path):
    names = [f"patient{at // 2}_{at % 2}.jpg" for at in range(60)]
    found = read(table(tmp_path, [at // 2 + 0.5 for at in range(60)], names=names))
    assert len(set(found.rows["group"])) == 30
    lines = (f"{name},{at // 2 + 0.5},c{at // 4}" for at, name in enumerate(names) if at % 4 < 2)
    found = read(put(tmp_path, "grades.csv", "\n".join(["file,label,case_id", *lines])), group_pattern="none")
    assert len(set(found.rows["group"])) == 15


def test_splits_share_each_range_of_numbers_and_stay_as_the_data_grows(tmp_path):
    ages, data = np.random.default_rng(0).permutation(260) / 2, tmp_path / "images"
    settings = TASK | {"test_fraction": 0.2, "group_pattern": "none"}
    first = prepared(table(data, ages[:200]), tmp_path / "out", **settings)
    tested = numbers_of(first.dataset.label_names)[first.dataset.index("test")["label"]]
    assert np.histogram(tested, np.percentile(ages[:200], range(0, 101, 10)))[0].tolist() == [4] * 10
    assert first.dataset.classes == ["value"] and not first.warnings
    assert "<h2>Numbers</h2>" in Path(first.report).read_text()
    with open(first.dataset.shard_locations("test")[0], "rb") as shard:
        texts = [
            records.parse_example(item)["image/class/text"][0] for item in records.read_records(shard, "")
        ]
    assert sorted(map(float, texts)) == sorted(tested)

    second = prepared(table(data, [*ages[:-1], 9999]), tmp_path / "out", **settings)
    assert stored(first.dataset).items() < stored(second.dataset).items()
    assert "far from the others, such as 9999" in second.warnings[0]


def test_the_task_may_change_in_one_workspace(tmp_path):
    data = table(tmp_path / "images", list("012") * 5)
    for task, classes in (
        ("single_label", list("012")),
        ("regression", ["value"]),
        ("single_label", list("012")),
    ):
        dataset = prepared(data, tmp_path / "out", task=task).dataset
        assert dataset.classes == classes and sorted(name for _, name in stored(dataset).values()) == sorted(
            "012" * 5
        )


def test_a_correction_gives_any_number(tmp_path):
    data = table(tmp_path / "images", ["-2", "0", "1"] * 4)
    before = stored(prepared(data, tmp_path / "out", **TASK).dataset)
    image = next(id_ for id_, (_, name) in before.items() if name == "-2")

    def corrected(new):
        text = f"image_id;label;action;new_label\n{id_text(image)};'-2.0;relabel;{new}"
        return prepared(data, tmp_path / "out", corrections=put(tmp_path, "fix.csv", text), **TASK).dataset

    assert stored(corrected("2,50")) == before | {image: (before[image][0], "2.5")}
    with pytest.raises(InputError, match="line 2, has the new_label 'high', which is no number"):
        corrected("high")


@pytest.mark.parametrize("is_visible", [True, False])
def test_the_audit_finds_wrong_numbers_where_the_images_show_them(is_visible):
    draws = np.random.default_rng(0)
    true = draws.integers(0, 5, 400)
    vectors = draws.normal(size=(400, 16)) + np.r_[10, 3, [0] * 14]
    vectors[:, 2] += is_visible * 4 * (true - 2)
    given, wrong = true.copy(), np.flatnonzero(true % 4 == 0)[:8]
    given[wrong] = 4 - true[wrong]
    targets = Targets(["value"], LabelSets.one_each(np.zeros(5)), given, list("01234"))
    found = detect(vectors.astype(np.float16), TASKS["regression"], targets, np.empty((0, 2), int))
    assert set(found.suspects) == (set(wrong) if is_visible else set())
    assert all(abs(found.label_errors.suggested(row)[0] - true[row]) <= 1 for row in found.suspects)
