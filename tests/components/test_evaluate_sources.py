import functools
import shutil
import tempfile
from pathlib import Path

import pytest
from PIL import Image

import shardline
from shardline import InputError
from tests.support.colours import FOUR, Runs, draw, write_model
from trainer import storage
from trainer.data import records

# The models here are built by hand, in no workspace.
evaluate = functools.partial(shardline.evaluate, trust_code=True)
predict = functools.partial(shardline.predict, trust_code=True)


@pytest.fixture
def model(tmp_path):
    return write_model(tmp_path / "model", FOUR, blind=["blue"])


def counts(result):
    return {name: of.count for name, of in result.per_class.items() if of.count}


@pytest.mark.parametrize(
    ("folders", "names"),
    [(["."], FOUR), (["train", "val", "test"], FOUR), (["test"], FOUR), (["val", "test"], FOUR)]
    + [(folders, ["blue"]) for folders in (["."], ["test"], ["train", "test"])],
)
def test_every_image_is_scored_whatever_its_split(model, folders, names):
    for seed, folder in enumerate(folders):
        draw(Path("data", folder), names, per_class=3, seed=seed)
    result = evaluate(model, "data")
    assert counts(result) == dict.fromkeys(names, 3 * len(folders))
    assert result.accuracy == 1 - 1 / len(names)


@pytest.mark.parametrize("names", [FOUR, ["red"]])
def test_a_table_is_read_with_the_data_settings(model, names):
    draw("data/files", names, per_class=3)
    rows = [f"files/{name}/0-{n}.png,green,{name},test\n" for name in names for n in range(3)]
    Path("data/table.csv").write_text("path,label,checked,split\n" + "".join(rows))
    assert counts(evaluate(model, "data/table.csv")) == {"green": 3 * len(names)}
    assert counts(evaluate(model, "data/table.csv", label_column="checked")) == dict.fromkeys(names, 3)


def test_records_in_a_bucket_score_as_their_files_do(model, bucket):
    files = sorted(Path(draw("data", per_class=3)).glob("*/*"))
    examples = ({"image": file.read_bytes(), "label": file.parent.name} for file in files)
    packed = b"".join(records.frame(records.encode_example(example)) for example in examples)
    storage.write_bytes(f"{bucket}/data/test.tfrecord", packed)
    assert evaluate(model, f"{bucket}/data").confusion == evaluate(model, "data").confusion
    assert [file.path for file in storage.list_files(bucket)] == ["data/test.tfrecord"]


def test_images_are_treated_as_the_model_was_trained(tmp_path, capsys):
    model = write_model(tmp_path / "model", FOUR, preprocessing={"background": "#1edc1e", "shorter_side": 20})
    Path("data/green").mkdir(parents=True)
    Image.new("RGBA", (60, 40)).save("data/green/clear.png")
    result = evaluate(model, "data", background="#dc1e1e")
    assert (result.accuracy, result.warnings) == (1, [])
    assert "ignores background" in capsys.readouterr().err
    assert predict(model, "data").predictions[0].score == pytest.approx(2.718281828**-result.log_loss)


def test_copies_count_and_unreadable_files_are_listed_and_nothing_is_left(model, tmp_path, monkeypatch):
    draw("data", per_class=6)
    shutil.copy("data/red/0-0.png", "data/green/copy.png")
    Path("data/red/broken.png").write_text("no image")
    Path("data/manifest.json").write_text("{}")
    Path("scratch").mkdir()
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path / "scratch"))
    before = set(tmp_path.rglob("*"))
    result = evaluate(model, "data")
    assert (result.count, result.confusion["green"]) == (25, {"green": 6, "red": 1})
    assert [(Path(item.path).name, item.reason) for item in result.rejected] == [
        ("broken.png", "not an image")
    ]
    with pytest.raises(InputError, match="max_reject_fraction"):
        evaluate(model, "data", max_reject_fraction=0)
    # The model's own package stays unpacked until Python ends.
    assert {path for path in tmp_path.rglob("*") if "shardline-code-" not in str(path)} == before


def test_images_that_the_model_has_seen_draw_a_warning(tmp_path):
    dataset = Runs(tmp_path / "out", draw("data")).dataset
    model = write_model("model", FOUR, trained_on=dataset.index("train")["image_id"])
    assert f"on {dataset.count('train')} of these images" in evaluate(model, "data").warnings[0]
    assert evaluate(model, dataset.location).count == dataset.count("test")


def test_data_that_cannot_be_scored_is_refused(model):
    Path("broken/red").mkdir(parents=True)
    Path("broken/red/1.png").write_text("no image")
    with pytest.raises(InputError, match="no usable labelled images"):
        evaluate(model, "broken", max_reject_fraction=1)
    with pytest.raises(InputError, match="share no class"):
        evaluate(model, draw("other", ["cyan"], per_class=2))
    with pytest.raises(InputError, match="does not exist"):
        evaluate(model, "absent")
