"""Images without labels: from the plan step to the loader, and never into validation or test."""

import csv
import os
import shutil
from dataclasses import replace
from pathlib import Path

import cv2
import numpy as np
import pytest
import torch
from PIL import ImageOps

from components.datasets import state, unlabelled_copies
from components.datasets.listing import scan, scan_unlabelled
from components.datasets.unlabelled import prepare_unlabelled
from components.evaluation.judging import seen_by
from components.run.plan import plan_run
from components.run.prepare import _finished_model, prepare_run
from components.sources import in_parts
from components.sources import unlabelled as reader
from components.template_config import TemplateConfig
from pipelines.clean import clean_workspace
from pipelines.remote.uploads import with_files_uploaded
from tests.support.backbones import tiny_backbone
from tests.support.colours import Runs, draw, write_model
from tests.support.image_sets import contents, fill, prepared, put, saved, scene
from tests.support.services.storage import StorageService
from tests.support.training import TINY
from trainer import storage
from trainer.data import decoded_cache
from trainer.data.dataset import SPLITS, TRAINING_SPLITS, Dataset
from trainer.data.loader import Loader, batches
from trainer.data.unlabelled import unlabelled_rows, with_unlabelled
from trainer.errors import InputError
from trainer.settings import parse_settings
from trainer.storage.columns import hash64

DATA, POOL = Path("data"), Path("pool")
EDITS = {
    "exact": saved,
    "resaved": lambda picture: saved(picture, 50),
    "halved": lambda picture: saved(picture.reduce(2)),
    "mirrored": lambda picture: saved(ImageOps.mirror(picture)),
    "cropped": lambda picture: saved(picture.crop((8, 4, 152, 112))),
}


def labelled(numbers=range(40), edit=saved, folder=DATA):
    for number in numbers:
        put(folder, f"{'ab'[number % 2]}/{number}.jpg", edit(scene(number)))


def unlabelled(numbers=range(100, 110), edit=saved, folder=POOL):
    for number in numbers:
        put(folder, f"day-{number % 3}/{number}.jpg", edit(scene(number)))


def both(data=DATA, out="out", **given):
    """The dataset, and what was prepared of the unlabelled images."""
    settings = parse_settings(given := {"unlabelled": str(POOL)} | given)
    dataset = prepared(data, out, **given).dataset
    return dataset, prepare_unlabelled(scan_unlabelled(str(data), settings), settings, dataset)


def splits_of(dataset):
    return {int(Path(name).stem): stored.split for name, stored in contents(dataset).items()}


def numbers_in(added):
    return set(splits_of(Dataset.open(added.location)))


def refusal(**settings):
    with pytest.raises(InputError) as caught:
        both(**settings)
    return caught.value


def test_copies_of_held_out_images_and_repeats_of_training_images_are_left_out():
    labelled()
    for kind, edit in EDITS.items():
        unlabelled(range(40), edit, POOL / kind)
    dataset, added = both()
    train = {number for number, split in splits_of(dataset).items() if split == "train"}
    kept = {(Path(name).parts[0], int(Path(name).stem)) for name in contents(Dataset.open(added.location))}
    assert kept == {(kind, number) for kind in EDITS.keys() - {"exact"} for number in train}
    assert f"{5 * (40 - len(train))} that are validation or test images" in added.warnings[0]
    assert f"{len(train)} that are training images" in added.warnings[0]
    assert dataset.manifest == prepared(DATA, "other").dataset.manifest
    assert both()[1] == replace(added, converted=0)


def test_held_out_images_may_be_the_edited_ones_or_gone_and_many_are_searched_in_pieces(monkeypatch):
    monkeypatch.setattr(state, "MOST_ROWS_INSIDE", 5)
    monkeypatch.setattr(unlabelled_copies, "BLOCK", 7)
    monkeypatch.setattr(unlabelled_copies, "WINDOW", 3)
    labelled(edit=EDITS["cropped"])
    splits = splits_of(prepared(DATA).dataset)
    next(DATA.glob(f"*/{next(number for number in splits if splits[number] == 'test')}.jpg")).unlink()
    unlabelled(range(40))
    assert numbers_in(both()[1]) == {number for number in splits if splits[number] == "train"}


def test_an_image_that_gets_a_label_later_goes_to_train():
    labelled()
    unlabelled(range(100, 200))
    both()
    shutil.rmtree(POOL)
    unlabelled([200])
    both()
    for first, edit in enumerate(EDITS.values(), 100):
        labelled(range(first, 200, 5), edit)
    labelled(range(300, 330))
    splits = splits_of(prepared(DATA).dataset)
    assert {splits[number] for number in range(100, 200)} == {"train"}
    assert {splits[number] for number in range(300, 330)} == set(SPLITS)


def test_the_users_test_split_stands_but_a_model_that_learnt_from_a_copy_has_seen_it():
    labelled(folder=DATA / "train")
    labelled(range(50, 54), folder=DATA / "test")
    unlabelled()
    _, added = both()

    class Student:
        def trained_on(self):
            return Dataset.open(added.location).index("train")["image_id"]

        def validated_on(self):
            return np.empty(0, np.uint64)

    labelled([100], folder=DATA / "test")
    labelled([101], EDITS["mirrored"], DATA / "test")
    dataset, now = both()
    ids = np.concatenate([dataset.index(split)["image_id"] for split in SPLITS])
    seen = {hash64(next(DATA.glob(f"test/*/{number}.jpg")).read_bytes()) for number in (100, 101)}
    assert set(ids[seen_by(Student(), dataset)].tolist()) == seen
    assert numbers_in(now) == set(range(102, 110))


def test_a_fixed_cameras_other_shots_are_no_copies():
    def shot(number):
        picture = scene("bench")
        picture.paste(scene(number, (24, 24)), (number * 37 % 136, number * 53 % 96))
        return saved(picture)

    for number in range(60):
        put(DATA, f"{'ab'[number % 2]}/{number}.jpg", shot(number))
        put(POOL, f"{number + 100}.jpg", shot(number + 100))
    assert both()[1].count > 40
    for number in range(200, 260):
        put(DATA, f"{'ab'[number % 2]}/{number}.jpg", shot(number))
    assert {split for number, split in splits_of(prepared(DATA).dataset).items() if number >= 200} == set(
        SPLITS
    )


def test_only_new_files_are_decoded_and_the_location_follows_the_content():
    labelled()
    unlabelled()
    first = both()[1]
    POOL.joinpath("day-0").rename(POOL / "renamed")
    assert both()[1] == replace(first, converted=0)
    unlabelled([110])
    second = both()[1]
    assert (second.converted, second.count) == (1, 11) and second.location != first.location
    smaller = both(stored_size=32)[1]
    assert set(Dataset.open(smaller.location).index("train")["height"]) == {32} and smaller.count == 11


def test_the_labelled_images_decide_the_pixels():
    def deep(number):
        return cv2.imencode(".png", np.asarray(scene(number).convert("L")).astype("u2") * 16)[1].tobytes()

    labelled()
    unlabelled()
    put(POOL, "110.png", deep(110))
    assert "over 8 bits, which no labelled image has" in str(refusal())
    for number in range(40, 90):
        put(DATA, f"{'ab'[number % 2]}/{number}.png", deep(number))
    _, added = both()
    stored = cv2.imdecode(np.frombuffer(contents(Dataset.open(added.location))["110.png"].jpeg, "u1"), 0)
    assert abs(stored.mean() - np.mean(scene(110).convert("L"))) < 2 and added.count == 11


def test_unreadable_images_are_listed_and_too_many_stop_the_run():
    labelled()
    unlabelled()
    put(POOL, "notes.txt", "no image")
    put(POOL, "broken.jpg", "no image")
    error = refusal()
    assert "In unlabelled=" in str(error) and "1 of 11" in str(error)
    _, added = both(**error.remedies[-1]["settings"])
    with open(f"{added.location}/left-out.csv") as file:
        assert [row["path"] for row in csv.DictReader(file)] == [os.path.abspath("pool/broken.jpg")]


@pytest.mark.parametrize(
    ("location", "says"),
    [
        ("pol", "does not exist.*pool"),
        ("notes", "has no images"),
        ("notes/a.txt", "is a file"),
        ("./data/", "is the data itself"),
        ("link", "is the data itself"),
        ("pool", "more than 4 images"),
    ],
)
def test_refusals(location, says, monkeypatch):
    monkeypatch.setattr(reader, "MAX_UNLABELLED", 4)
    labelled(range(10))
    unlabelled()
    put(Path("notes"), "a.txt", "text")
    os.symlink("data", "link")
    with pytest.raises(InputError, match=says) as caught:
        planned("run", unlabelled=location)
    assert caught.value.remedies[0]["settings"] == {"unlabelled": "none"}


def test_this_machines_folder_is_not_uploaded():
    with pytest.raises(InputError, match="copy those images to a bucket"):
        with_files_uploaded("gs://bucket", {"unlabelled": "pool"}, None)


@pytest.mark.parametrize("is_large", [False, True])
def test_a_folder_inside_the_data_is_no_class(is_large, monkeypatch):
    labelled()
    before = scan("data", parse_settings({}))
    unlabelled(range(100, 150), folder=DATA / "extra")
    if is_large:
        monkeypatch.setattr(in_parts, "WHOLE_ROWS", 20)
        monkeypatch.setattr(in_parts, "PART_ROWS", 15)
    after = scan("data", parse_settings({"unlabelled": "data/extra"}))
    assert (after.fingerprint, after.warnings, after.source) == (before.fingerprint, [], before.source)


@pytest.mark.parametrize(("data", "folder"), [("data", "data/images"), ("data/labels.csv", "data")])
def test_a_table_may_label_some_of_the_folders_images(data, folder):
    unlabelled(range(50), folder=DATA / "images")
    put(DATA, "labels.csv", "file,label\n" + "".join(f"{n}.jpg,{'ab'[n % 2]}\n" for n in range(40)))
    dataset, added = both(data, unlabelled=folder)
    assert len(splits_of(dataset)) == 40 and numbers_in(added) == set(range(40, 50))


def test_an_archive_is_read_and_nothing_left_is_no_fault():
    labelled()
    unlabelled()
    for kind in ("zip", "gztar"):
        assert numbers_in(both(unlabelled=shutil.make_archive("pool", kind, POOL))[1]) == set(range(100, 110))
    labelled(range(100, 110))
    for _ in range(2):
        added = both()[1]
        assert added.location == "" and "training goes without" in added.warnings[-1]


def planned(run_id, data=DATA, **given):
    search = {"model": "auto", "code": "none", "embedding_model": storage.absolute("backbone")}
    if not storage.exists("backbone/config.json"):
        tiny_backbone("backbone")
    settings = parse_settings(TINY | search | {"unlabelled": "pool", "test_fraction": 0.4} | given)
    return plan_run(str(data), storage.absolute("out"), settings, TemplateConfig(), run_id, "", "")


def test_new_unlabelled_images_start_a_run_and_clean_frees_the_old_ones():
    from kfp import dsl

    from components.run.evaluate import evaluate_run
    from components.run.register import register_run

    runs = Runs("out", draw(DATA))
    unlabelled()
    first, _ = planned("run-1")
    prepare_run(first)
    write_model(first.job().model, classes=runs.dataset.classes)
    evaluate_run(first, dsl.Metrics(), dsl.ClassificationMetrics())
    register_run(first)
    assert not planned("run-2")[1]

    jobs = []
    for number in (110, 111):
        unlabelled([number])
        plan, changed = planned(f"run-{number}")
        assert changed
        prepare_run(plan)
        jobs.append(plan.job())
    assert [Dataset.open(job.unlabelled).count("train") for job in (first.job(), *jobs)] == [10, 11, 12]
    assert {job.data for job in jobs} == {first.job().data}
    reused = [_finished_model(plan, runs.dataset, job.unlabelled, None) for job in (first.job(), *jobs)]
    assert reused == [first.job().model, None, None]
    clean_workspace(runs.registry, None, 14, dry_run=False)
    assert not os.path.exists(first.job().unlabelled)
    assert [len(contents(Dataset.open(job.unlabelled))) for job in jobs] == [11, 12]


def pixels_of(dataset, splits=TRAINING_SPLITS, cache=False):
    with Loader(dataset, splits, 8, 16, 0, cache) as loader:
        return torch.cat(
            [images.clone() for images, _ in loader.read(loader.centred(np.arange(len(loader.index))))]
        )


@pytest.mark.parametrize("share", [1, 0.9, 0.3])
def test_the_view_shares_a_cache_of_decoded_images_with_the_dataset(share):
    labelled()
    unlabelled()
    dataset, added = both()
    view, count = with_unlabelled(dataset, added.location), dataset.count("train")
    assert unlabelled_rows(view) == range(count, count + 10) and not unlabelled_rows(dataset)
    own, others = pixels_of(dataset), pixels_of(Dataset.open(added.location))
    size = sum(decoded_cache.needed_bytes(view.index(split)) for split in TRAINING_SPLITS)
    with open("cache", "wb") as file:
        file.truncate(int(share * size))
    for _ in range(2):
        assert torch.equal(pixels_of(view, cache="cache"), torch.cat([own[:count], others, own[count:]]))
        assert torch.equal(pixels_of(dataset, cache="cache"), own)


def test_the_view_is_downloaded_or_streamed_from_a_bucket(monkeypatch, tmp_path):
    with StorageService() as service:
        monkeypatch.setenv("STORAGE_EMULATOR_HOST", service.url)
        monkeypatch.setattr("trainer.data.dataset.MAPPED_FROM_IMAGES", 1)
        bucket = service.create_bucket()
        fill(f"{bucket}/data", {"cat": 15, "dog": 15, "extra": 30})
        dataset, added = both(f"{bucket}/data", f"{bucket}/out", unlabelled=f"{bucket}/data/extra")
        assert dataset.classes == ["cat", "dog"]
        expected = torch.cat([pixels_of(one, ["train"]) for one in (dataset, Dataset.open(added.location))])
        for room, is_streamed in ((3, False), (1.5, True), (0.6, True)):
            own = Dataset.open(dataset.location, str(tmp_path), room * dataset.size / 1e9)
            own.storage_order("train")
            view = with_unlabelled(own, added.location)
            assert view.is_streamed == is_streamed
            assert torch.equal(pixels_of(view, ["train"]), expected)
            shuffled = batches(view, "train", batch_size=2, image_size=16, workers=0)
            assert sum(len(labels) for _, labels in shuffled) == len(expected)
