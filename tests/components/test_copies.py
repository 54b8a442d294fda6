"""Re-saved and resized copies in the prepare step, and leaks in the gate."""

import csv
import dataclasses
from collections import Counter
from pathlib import Path

import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from components.audit.findings import same_pixels
from components.data.data_report.browsing import Images
from components.data.versions.copies.groups import LARGEST_GROUP, Groups
from components.data.versions.copies.likeness import alike_pairs, likenesses_of, miniature
from components.data.versions.state import State
from components.history.run_record import Evaluation
from tests.support.colours import COLOURS, FOUR, Runs
from tests.support.image_sets import contents, prepared, put, saved, scene
from trainer.workspace import EVALUATION


def originals(folder, count=30):
    for number in range(count):
        put(folder, f"{'ab'[number % 2]}/{number}.jpg", saved(scene(number)))
    return folder


def copies(folder, count=30):
    for number in range(count):
        put(folder, f"{'ab'[number % 2]}/{number}-resaved.jpg", saved(scene(number), quality=50))
        put(folder, f"{'ab'[number % 2]}/{number}-halved.jpg", saved(scene(number).reduce(2)))
    return folder


def splits_of(folder):
    return {Path(name).stem: stored.split for name, stored in contents(prepared(folder).dataset).items()}


def assert_with_their_originals(splits):
    assert set(splits.values()) == {"train", "validation", "test"}
    assert splits == {name: splits[name.split("-")[0]] for name in splits}


def test_copies_that_arrive_with_their_originals_share_their_split(tmp_path):
    assert_with_their_originals(splits_of(copies(originals(tmp_path / "images"))))


def test_later_copies_join_and_nothing_moves_even_when_the_originals_have_gone(tmp_path):
    before = splits_of(originals(tmp_path / "images"))
    for number in range(0, 30, 3):
        next(tmp_path.glob(f"images/*/{number}.jpg")).unlink()
    splits_of(tmp_path / "images")
    after = splits_of(copies(tmp_path / "images"))
    assert before.items() <= (before | after).items()
    assert_with_their_originals(before | after)


def test_images_of_an_earlier_release_are_hashed_from_their_shards(tmp_path):
    before = splits_of(originals(tmp_path / "images"))
    state, generation = State.read("out/image-classifier/datasets")
    dataclasses.replace(state, likenesses=state.likenesses[:0]).commit(
        "out/image-classifier/datasets", generation
    )
    assert_with_their_originals(before | splits_of(copies(tmp_path / "images")))


def test_the_users_own_splits_stand(tmp_path):
    originals(tmp_path / "images/train")
    copies(tmp_path / "images/test", count=4)
    assert {split for name, split in splits_of(tmp_path / "images").items() if "-" in name} == {"test"}


def test_frames_that_all_look_alike_still_fill_every_split(tmp_path):
    for number in range(200):
        put(
            tmp_path / "images", f"{'ab'[number % 2]}/{number}.jpg", saved(scene(number % 2)) + b"%d" % number
        )
    sizes = Counter(splits_of(tmp_path / "images").values())
    assert len(sizes) == 3 and sizes["train"] > 100
    assert not len(same_pixels(Images(prepared(tmp_path / "images").dataset)))


def test_other_pictures_and_blank_ones_are_no_copies():
    pictures = [np.asarray(scene(seed)) for seed in range(300)] + [np.full((40, 40, 3), 90, np.uint8)] * 2
    likenesses = likenesses_of(
        range(303), [miniature(pixels) for pixels in [*pictures, pictures[7][::2, ::2]]], [4 / 3] * 303
    )["likeness"]
    assert alike_pairs(likenesses, np.ones(len(likenesses), bool)).tolist() == [[7, 302]]


@given(st.lists(st.tuples(st.integers(0, 40), st.integers(0, 40)), max_size=120))
def test_groups_are_disjoint_bounded_and_part_a_pair_only_when_full(pairs):
    groups = Groups()
    for pair in pairs:
        groups.join(*pair)
    sizes = Counter(groups.root(member) for member in range(41))
    assert sorted(map(len, groups.members())) == sorted(size for size in sizes.values() if size > 1)
    assert max(sizes.values()) <= LARGEST_GROUP
    for first, second in ((groups.root(one), groups.root(other)) for one, other in pairs):
        assert first == second or sizes[first] + sizes[second] > LARGEST_GROUP


def tinted(name, seed, quality=90):
    from PIL import Image

    return saved(
        Image.blend(scene((name, seed), (320, 240)), Image.new("RGB", (320, 240), COLOURS[name]), 0.7),
        quality,
    )


def test_leaked_test_images_are_left_out_of_the_comparison_and_marked_in_the_table(tmp_path):
    for name in FOUR:
        for number in range(12):
            put(
                tmp_path / "images",
                f"{'test' if number < 4 else 'train'}/{name}/{number}.jpg",
                tinted(name, number),
            )
        put(tmp_path / "images", f"val/{name}/0.jpg", tinted(name, "validation"))
    for number in range(4, 12):
        put(tmp_path / "images", f"test/red/copy-{number}.jpg", tinted("red", number, quality=70))
    runs = Runs(tmp_path / "out", tmp_path / "images")
    champion = runs.run(blind=["red"])
    assert (champion.metrics.accuracy, champion.leaks.count, champion.leaks.accuracy_without) == (
        0.5,
        8,
        0.75,
    )
    assert "without the 8 that have a near copy" in Path(champion.report).read_text()

    evaluation = Evaluation.load(runs.evaluated().file(EVALUATION))
    comparison = evaluation.verdict.comparison
    assert (comparison.count, comparison.left_out, comparison.wins) == (16, 8, 4)

    with open(champion.predictions, encoding="utf-8-sig") as file:
        rows = list(csv.DictReader(file))
    assert Counter(row["split"] for row in rows) == {
        "test": 24,
        "validation": runs.dataset.count("validation"),
    }
    for row in rows:
        assert Path(row["path"]).parent.name == row["label"] and Path(row["path"]).exists()
        assert (row["predicted"] == row["label"]) == (row["label"] != "red")
        assert row["split"] != "test" or (row["copy_in_train"] == "true") == ("copy-" in row["path"])
