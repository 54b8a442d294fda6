"""`select`, from unlabelled files to the labelling page, and the drift page that leads to it."""

import csv
import re
import shutil
from pathlib import Path

import numpy as np
import pytest
from PIL import Image, ImageOps

import shardline
from components.datasets.listing import scan
from components.datasets.new_labels import with_new_labels
from components.evaluation import drift_report
from components.labelling import pool
from tests import support
from tests.support.backbones import tiny_backbone
from tests.support.colours import COLOURS, FOUR, Runs, write_model
from tests.support.image_sets import contents, put, saved, scene
from tests.support.new_labels import answers, id_of, row
from trainer import storage
from trainer.data.dataset import Dataset
from trainer.prediction.predictor import Predictor
from trainer.settings import Settings
from trainer.workspace import Workspace


def tinted(colour, seed):
    return Image.blend(scene((colour, seed)), Image.new("RGB", (160, 120), COLOURS[colour]), 0.5)


def fill(folder, counts, start=100):
    for colour, count in counts.items():
        for seed in range(start, start + count):
            put(
                Path(folder) if "://" not in str(folder) else folder,
                f"{colour}/{seed}.jpg",
                saved(tinted(colour, seed)),
            )
    return folder


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    folder = tmp_path_factory.mktemp("select")
    fill(folder / "images", dict.fromkeys(FOUR[:3], 70), start=0)
    settings = {"candidates": "layers", "image_size": 32, "hardware": "cpu"}
    settings["embedding_model"] = tiny_backbone(folder / "backbone")
    return folder, settings, shardline.run(folder / "images", folder / "runs", **settings)


@pytest.fixture
def model(trained):
    """In a copy of its workspace, so that each test begins with no stored pool."""
    folder, _, run = trained
    shutil.copytree(folder / "runs", "runs")
    return str(Path("runs", Path(run.model).relative_to(folder / "runs")).absolute())


@pytest.fixture
def squares(monkeypatch):
    """Gets an entry for each image that goes through a network."""
    seen, answer = [], Predictor.answers
    monkeypatch.setattr(
        Predictor, "answers", lambda self, some, top: seen.extend(some) or answer(self, some, top)
    )
    return seen


def names(selection, folder="pool"):
    return [image.path.removeprefix(f"{folder}/") for image in selection.images]


def test_the_command_finds_a_missing_class_and_lists_what_it_cannot_read(model):
    fill("pool", dict.fromkeys(FOUR[:3], 50) | {"yellow": 3})
    broken = [put(Path("pool"), f"broken/={number}.jpg", "no image") for number in range(7)]
    result = support.shardline(
        "select", "default", "pool", "gone", "--count", 12, "--out", "new", "--runs", "runs"
    )
    paths = [image["path"] for image in result["images"]]
    assert len(set(paths)) == 12 and any("yellow" in path for path in paths)
    assert (result["readable"], result["embedded"], result["version"]) == (153, 153, 1)
    guesses = [
        (row.label, pytest.approx(row.score, abs=1e-3)) for row in shardline.predict(model, paths).predictions
    ]
    assert [(image["guess"], image["score"]) for image in result["images"]] == guesses

    assert result["page"] == str(Path("new/label.html").absolute())
    assert re.findall(r'"id": ?"(id-\w+)"', Path(result["page"]).read_text()) == list(map(id_of, paths))
    assert sorted(item["path"] for item in result["unreadable"]) == ["gone", *broken]
    with open(result["unreadable_list"]) as file:
        assert {item["path"] for item in csv.DictReader(file)} == set(
            map(storage.absolute, ["gone", *broken])
        )


def test_no_copy_of_a_labelled_or_a_chosen_image_is_chosen(model, trained):
    by_split = {image.split: name for name, image in contents(Dataset.open(trained[2].dataset)).items()}
    fill("pool", {"red": 12})
    originals = [trained[0] / "images" / name for name in by_split.values()] + list(
        Path("pool/red").glob("10[0-2].jpg")
    )
    for number, file in enumerate(originals):
        image = Image.open(file)
        edits = [image, image.resize((80, 60)), ImageOps.mirror(image), image.crop((8, 6, 152, 114))]
        put(Path("pool"), f"copies/{number}-same.jpg", file.read_bytes())
        for kind, edit in enumerate(edits):
            put(Path("pool"), f"copies/{number}-{kind}.jpg", saved(edit, quality=60))
    for quality in range(50, 80):
        put(Path("pool"), f"burst/{quality}.jpg", saved(tinted("blue", "burst"), quality))
    selection = shardline.select(model, "pool", count=100, out="new")
    pictures = [re.sub(r"(copies/\d|burst).*", r"\1", name) for name in names(selection)]
    same = {f"copies/{number}": f"red/{file.name}" for number, file in enumerate(originals)}
    assert sorted(same.get(picture, picture) for picture in pictures) == [
        "burst",
        *(f"red/{n}.jpg" for n in range(100, 112)),
    ]
    assert (
        selection.summary
        == "Chose 13 of 72 images, passing over 3 already labelled or skipped and 56 taken for copies."
    )


def test_shots_from_a_fixed_camera_are_no_copies():
    def shot(seed):
        pixels, random = np.array(scene("belt")).astype(int), np.random.default_rng(seed)
        return saved(
            Image.fromarray((pixels + random.integers(-6, 7, 3)).clip(0, 255).astype(np.uint8)),
            95 - seed % 30,
        )

    for seed in range(90):
        put(Path("images" if seed < 60 else "pool"), f"{FOUR[seed % 2]}/{seed}.jpg", shot(seed))
    run = Runs("runs", "images").run()
    assert len(shardline.select(run.model, "pool", count=20, out="new", runs="runs").images) == 20


def test_a_file_goes_through_the_network_once_wherever_it_moves(model, squares, monkeypatch):
    monkeypatch.setattr(pool, "CHUNK", 16)
    fill("pool", dict.fromkeys(FOUR, 10))
    first = shardline.select(model, "pool", count=8, out="one")
    Path("pool").rename("moved")
    assert names(shardline.select(model, ["moved/red", "moved"], count=8, out="two"), "moved") == names(first)
    assert len(squares) == 40

    put(Path("moved"), "red/100.jpg", saved(tinted("red", "other")))
    with monkeypatch.context() as patch:
        read, described = [], pool.described
        patch.setattr(pool, "described", lambda item, *rest: read.append(item.path) or described(item, *rest))
        assert shardline.select(model, "moved", count=8, out="two").embedded == 1 and read == [
            "moved/red/100.jpg"
        ]
    for chunk in Path("runs").glob("**/pool/*.npz"):
        chunk.write_bytes(chunk.read_bytes()[:-40])
    assert shardline.select(model, "moved", count=8, out="two").embedded == 40


def test_the_next_model_reuses_the_embeddings_and_passes_over_the_answers(model, trained, squares):
    fill("pool", dict.fromkeys(FOUR, 10))
    first = [image.path for image in shardline.select(model, "pool", count=12, out="runs").images]
    file = answers(*(row(path, Path(path).parent.name) for path in first[:-2]), row(first[-2], action="skip"))
    newer = shardline.run(trained[0] / "images", "runs", new_labels=file, **trained[1]).model
    squares.clear()
    second = shardline.select(newer, "pool", count=5, out="runs")
    assert (second.embedded, len(squares), second.already_labelled) == (0, 5, 11)
    paths = [image.path for image in second.images]
    assert [image.guess for image in second.images] == [
        row.label for row in shardline.predict(newer, paths).predictions
    ]
    assert second.page.endswith("runs/image-classifier/labelling/label.html") and not set(paths) & set(
        first[:-1]
    )


def test_an_answer_counts_before_any_model_has_learnt_it(model, trained):
    fill("pool", {"red": 12})
    put(Path("pool"), "again.jpg", saved(tinted("red", 100), quality=50))
    settings = Settings(new_labels=answers(row("pool/red/100.jpg", action="skip")))
    with_new_labels(
        scan(str(trained[0] / "images"), settings), settings, Workspace.of("runs", settings.model_name)
    )
    assert sorted(names(shardline.select(model, "pool", count=20, out="new"))) == [
        f"red/{n}.jpg" for n in range(101, 112)
    ]


@pytest.mark.parametrize("store", ["bucket", "s3_bucket"])
def test_a_bucket_gives_the_choice_that_a_disk_gives(model, store, request):
    root, counts = request.getfixturevalue(store), dict.fromkeys(FOUR, 4)
    remote = shardline.select(model, fill(f"{root}/pool", counts), count=5, out=f"{root}/new")
    local = shardline.select(model, fill("pool", counts), count=5, out="new")
    assert names(remote, f"{root}/pool") == names(local) and (remote.embedded, local.embedded) == (16, 0)
    assert remote.images[0].path.encode() in storage.read_bytes(remote.page)


def test_a_model_without_its_workspace_goes_by_its_own_doubt():
    fill("pool", {"red": 60, "green": 60, "yellow": 4})
    known = int(id_of("pool/yellow/100.jpg")[3:], 16)
    model = write_model("elsewhere", ["red", "green"], trained_on=[known])
    with pytest.raises(shardline.InputError, match="--trust-code"):
        shardline.select(model, "pool", count=3, out="new")
    chosen = names(shardline.select(model, "pool", count=3, out="new", trust_code=True))
    assert any(name.startswith("yellow") for name in chosen) and "yellow/100.jpg" not in chosen
    assert shardline.select(model, "pool", count=3, out="new", trust_code=True).embedded == 0


def test_refusals_come_before_any_work(model, squares, monkeypatch):
    fill("pool", {"red": 3})
    put(Path("mine"), "label.html", "my own page")
    monkeypatch.setattr(pool, "MOST_FILES", 2)
    for changes, message in [
        ({"count": 0}, "from 1 to 5,000"),
        ({"count": 5001}, "from 1 to 5,000"),
        ({"out": "mine"}, "Shardline did not write it"),
        ({"out": "mine/label.html"}, "Choose another --out"),
        ({"paths": "gone"}, "no readable image .gone: no such file"),
        ({}, "more than 2 files"),
    ]:
        with pytest.raises(shardline.InputError, match=message):
            shardline.select(model, **{"paths": "pool", "count": 1, "out": "new"} | changes)
    assert not squares and Path("mine/label.html").read_text() == "my own page"


def test_the_drift_page_lists_everything_and_leads_to_the_labelling_page(model):
    fill("new & odd", {"red": 10, "yellow": 70})
    broken = [put(Path("new & odd"), f"<b>{number}.jpg", "no image") for number in range(5)]
    result = shardline.drift("default", "new & odd", out="runs", report="week #1.html")
    page = Path(result.report).read_text()
    unfamiliar = [row.path for row in shardline.predict(model, "new & odd").predictions if row.unfamiliar]
    assert sorted(seen.path for seen in result.unfamiliar) == sorted(unfamiliar) and len(unfamiliar) > 64
    for path in unfamiliar + broken:
        assert f"<code>{path.replace('&', '&amp;').replace('<b>', '&lt;b&gt;')}</code>" in page
    assert "version 1," in page and re.search(r"Checked on \d{4}-\d\d-\d\d", page)
    assert not re.search(r'class="bad">(0\.\d\d|1\.00)×', page) and 'class="bad">' in page
    assert 'href="./week%20%231-label.html"' in page and result.labelling_page.endswith("week #1-label.html")
    on_page = re.findall(r'"id": ?"(id-\w+)"', Path(result.labelling_page).read_text())
    assert on_page == [id_of(seen.path) for seen in result.to_label] and len(on_page) == 48


def test_a_burst_of_strange_frames_leaves_room_on_the_drift_pages_list(model, monkeypatch):
    monkeypatch.setattr(drift_report, "CANDIDATES", 16)
    fill("new", {"red": 40})
    for quality in range(50, 90):
        put(Path("new"), f"burst/{quality}.jpg", saved(Image.new("RGB", (160, 120), "magenta"), quality))
    chosen = [seen.path for seen in shardline.drift(model, "new").to_label]
    assert sum("burst" in path for path in chosen) == 1 and len(chosen) > 4
