import csv
import os
import re
import shutil
import time
from pathlib import Path

import pytest

from components.datasets import convert, data_report, shards
from components.datasets.deletion import delete_datasets
from components.datasets.listing import Listing, scan
from components.datasets.prepare import prepare
from components.sources import rows
from tests.support import SAMPLES, needs_samples
from tests.support.image_sets import contents, counts, fill, picture, prepared, put
from trainer.errors import CorruptDataError, InputError
from trainer.prediction import predictor
from trainer.settings import Settings
from trainer.workspace import Workspace

WORKSPACE = "out/image-classifier"


@pytest.fixture
def data(tmp_path):
    return fill(tmp_path / "data", {"cat": 20, "dog": 20})


def shard_files(dataset):
    return {shard for split in dataset.manifest.splits for shard in dataset.shard_locations(split)}


def splits_by_image(dataset):
    return {image.image_id: image.split for image in contents(dataset).values()}


def test_class_folders_become_three_splits(data):
    result = prepared(data)
    assert (result.dataset.classes, counts(result.dataset)) == (["cat", "dog"], [32, 4, 4])
    assert (result.converted, result.rejected, result.warnings) == (40, [], [])
    assert all(path.startswith(image.label) for path, image in contents(result.dataset).items())
    assert not list(Path(WORKSPACE, "datasets/staging").iterdir())


def test_the_same_content_is_the_same_version_wherever_and_whenever(data, tmp_path):
    first = prepared(data).dataset
    copy = shutil.copytree(data, tmp_path / "elsewhere")
    again, afresh = prepared(copy), prepared(copy, "other", seed=7).dataset
    assert (again.converted, again.dataset) == (0, first)
    assert afresh.manifest == first.manifest and contents(afresh) == contents(first)


def test_unchanged_files_are_not_read(data):
    first = prepared(data).dataset
    listing = scan(str(data), Settings())
    shutil.rmtree(data)
    assert prepare(listing, Settings(), Workspace.of("out", "image-classifier")).dataset == first


def test_additions_leave_earlier_images_and_shards_alone(data):
    first = prepared(data).dataset
    before = contents(first)
    second = prepared(fill(data, {"cat": 10, "ant": 10}, start=100))
    assert second.converted == 20 and second.dataset.classes == ["cat", "dog", "ant"]
    assert before.items() <= contents(second.dataset).items()
    assert shard_files(first) < shard_files(second.dataset)
    assert "20 added" in Path(second.report).read_text()


def test_deleting_renaming_and_relabelling_take_effect_without_converting(data):
    first = prepared(data).dataset
    before = contents(first)
    tested = next(path for path, image in before.items() if image.split == "test" and image.label == "cat")
    (data / tested).rename(data / "dog/was-a-cat.jpg")
    (data / "dog/1.jpg").rename(data / "dog/renamed.jpg")
    (data / "dog/2.jpg").unlink()
    second = prepared(data)
    after = contents(second.dataset)
    assert second.converted == 0 and len(after) == 39 and "dog/2.jpg" not in after
    assert after["dog/was-a-cat.jpg"] == before[tested]._replace(label="dog")
    assert after["dog/renamed.jpg"] == before["dog/1.jpg"]
    assert contents(first) == before
    assert "1 removed,\n1 relabelled, 1 renamed" in Path(second.report).read_text()


def test_an_image_that_comes_back_returns_to_its_split_and_a_class_to_its_id(data, tmp_path):
    first = prepared(fill(data, {"ant": 10})).dataset
    (data / "ant").rename(tmp_path / "away")
    without = prepared(data)
    assert without.dataset.classes == ["ant", "cat", "dog"] and "'ant'" in without.warnings[0]
    (tmp_path / "away").rename(data / "ant")
    assert prepared(data).dataset == first
    assert len(contents(prepared(fill(data, {"ant": 1}, start=50)).dataset)) == 51


def test_an_overwrite_of_the_same_size_and_time_is_noticed(data):
    put(data, "cat/a.bmp", picture("old", "BMP"))
    before, times = contents(prepared(data).dataset)["cat/a.bmp"], (data / "cat/a.bmp").stat()
    put(data, "cat/a.bmp", picture("new", "BMP"))
    os.utime(data / "cat/a.bmp", ns=(times.st_atime_ns, times.st_mtime_ns))
    second = prepared(data)
    after = contents(second.dataset)["cat/a.bmp"]
    assert second.converted == 1 and after.jpeg != before.jpeg and after.split == before.split


def test_another_stored_size_reconverts_but_keeps_the_splits(data):
    first = prepared(data).dataset
    small = prepared(data, stored_size=16, test_fraction=0.4)
    assert small.converted == 40 and set(small.dataset.index("train")["height"]) == {16}
    assert splits_by_image(small.dataset) == splits_by_image(first)
    back = prepared(data)
    assert (back.converted, back.dataset) == (0, first)


def test_duplicates_are_kept_once_and_conflicts_left_out_until_settled(data):
    put(data, "cat/0 copy.jpg", picture("cat/0.jpg"))
    wrong = put(data, "dog/really-a-cat.jpg", picture("cat/1.jpg"))
    result = prepared(data)
    assert {"cat/0 copy.jpg", "cat/1.jpg", "dog/really-a-cat.jpg"}.isdisjoint(contents(result.dataset))
    assert [reject.path for reject in result.rejected] == [f"{data}/cat/1.jpg", wrong]
    assert "'cat' and 'dog'" in result.rejected[0].reason and sum(counts(result.dataset)) == 39
    os.remove(wrong)
    assert contents(prepared(data).dataset)["cat/1.jpg"].label == "cat"


def test_rejects_are_listed_every_time_and_too_many_stop_the_run(data):
    put(data, "cat/cut.jpg", picture(1)[:700])
    put(data, "cat/empty.jpg", b"")
    put(data, "cat/page.jpg", "<html>")
    put(data, "cat/notes.txt", "does not count towards the share")
    (data / "cat/link.jpg").symlink_to("nowhere")
    with open(data / "cat/vast.jpg", "wb") as file:
        file.truncate(300 << 20)
    with pytest.raises(InputError, match=r"5 of 45 images.*max_reject_fraction"):
        prepared(data)
    for _ in range(2):
        result = prepared(data, max_reject_fraction=0.12)
        assert result.converted == 0  # the stopped run's work was kept
        assert {Path(reject.path).stem: reject.reason.split(":")[0] for reject in result.rejected} == {
            "cut": "truncated",
            "empty": "empty file",
            "page": "not an image",
            "notes": "not an image",
            "link": "missing",
            "vast": "over the limit of 256 MiB",
        }


def test_the_listing_is_frozen(data):
    scan(str(data), Settings()).save("listing.npz")
    listing = Listing.load("listing.npz")
    assert (listing.count, listing.class_count) == (40, 2)
    assert listing.total_bytes == sum(file.stat().st_size for file in data.rglob("*.jpg"))
    assert listing.fingerprint == scan(str(data), Settings()).fingerprint
    put(data, "cat/late.jpg")
    put(data, "cat/0.jpg", picture("grown", size=(50, 50)))
    assert listing.fingerprint != scan(str(data), Settings()).fingerprint
    result = prepare(listing, Settings(), Workspace.of("out", "image-classifier"))
    assert sum(counts(result.dataset)) == 39 and "changed after" in result.rejected[0].reason
    assert sum(counts(prepared(data).dataset)) == 41


def test_a_damaged_shard_is_named_and_mended_by_deleting_it(data):
    first = prepared(data).dataset
    before, shard = contents(first), Path(first.shard_locations("test")[0])
    shard.write_bytes(shard.read_bytes()[:100] + b"????" + shard.read_bytes()[104:])
    gone = data / max(before, key=lambda path: (before[path].split == "test", before[path].image_id))
    gone.rename("aside")  # so that the shard has to be rewritten
    with pytest.raises(CorruptDataError, match=shard.name):
        prepared(data)
    Path("aside").rename(gone)
    shard.unlink()
    mended = prepared(data)
    assert mended.converted == 4 and contents(first) == contents(mended.dataset) == before


@pytest.mark.parametrize("lost", ["state.npz", "*/train.index", "*/manifest.json"])
def test_other_lost_files_are_made_again(data, lost):
    prepared(data)
    first = prepared(fill(data, {"ant": 7, "cat": 3}, start=50)).dataset
    before = contents(first)
    for file in Path(WORKSPACE, "datasets").glob(lost):
        file.unlink()
    again = prepared(data).dataset
    assert again.classes == ["cat", "dog", "ant"] and contents(again) == before


def test_shards_are_bounded_mixed_and_rewritten_only_where_touched(data, monkeypatch):
    monkeypatch.setattr(shards, "SHARD_BYTES", 10_000)
    first = prepared(data).dataset
    index = first.index("train")
    assert len(first.shard_locations("train")) == 4
    assert all(set(index["label"][index["shard"] == shard]) == {0, 1} for shard in range(4))
    (data / next(iter(contents(first)))).unlink()
    assert len(shard_files(first) - shard_files(prepared(data).dataset)) == 1


def test_a_trickle_of_additions_leaves_few_shards(data):
    for week in range(12):
        dataset = prepared(fill(data, {"cat": 1, "dog": 1}, start=100 + week)).dataset
        assert len(dataset.shard_locations("train")) <= shards.SMALL_SHARDS
    assert len(contents(dataset)) == 64


def test_deleting_versions_keeps_the_rest_whole(data):
    first = prepared(data).dataset
    second = prepared(data, stored_size=16).dataset
    latest = prepared(fill(data, {"cat": 5}, start=50), stored_size=16).dataset
    workspace, later = Workspace.of("out", "image-classifier"), time.time() + 60
    assert delete_datasets(workspace, set(), dry_run=False, older_than=0) == []
    planned = delete_datasets(workspace, {second.location}, dry_run=True, older_than=later)
    assert {location for location, _ in planned} == {first.location, *shard_files(first)} and contents(first)
    assert delete_datasets(workspace, {second.location}, dry_run=False, older_than=later) == planned
    assert not any(os.path.exists(location) for location, _ in planned) and len(contents(second)) == 40
    delete_datasets(workspace, set(), dry_run=False, older_than=later)
    assert len(contents(latest)) == 45 and prepared(data, stored_size=16).converted == 0


def test_names_stay_text_in_the_report_and_the_csv(tmp_path):
    data = fill(tmp_path / "<i>", {"<script>": 3, "=1+1": 3})
    put(data, "=1+1/=2+2;<b>.jpg", picture("<script>/0.jpg"))
    result = prepared(data)
    page = Path(result.report).read_text()
    assert result.dataset.classes == ["<script>", "=1+1"] and "&lt;script&gt;" in page
    assert not re.search(r"<script|<i>|<b>\.jpg|src=\"(?!data:)", page) and page.count("<img") == 5
    with open(Path(result.dataset.location, data_report.LEFT_OUT), newline="") as file:
        cells = [cell for row in csv.reader(file) for cell in row]
    assert len(cells) == 6 and not any(cell[0] in "=+-@" for cell in cells)


def test_imbalance_and_thin_classes_draw_warnings(data):
    warnings = prepared(fill(data, {"ant": 2, "bee": 3})).warnings
    assert len(warnings) == 2
    assert "validation split has no image of 'ant'." in warnings[0] and "class_weights" in warnings[1]


def test_nothing_to_test_on_is_refused(tmp_path):
    with pytest.raises(InputError, match="nothing to test on"):
        prepared(fill(tmp_path / "data", {"cat": 1, "dog": 1}))


@pytest.mark.parametrize("limit", ["MAX_IMAGES", "MAX_IN_MEMORY", "MAX_CLASSES"])
def test_sets_past_a_limit_are_refused(data, monkeypatch, limit):
    monkeypatch.setattr(rows, limit, 1)
    with pytest.raises(InputError, match="limit"):
        scan(str(data), Settings())


@needs_samples
def test_next_weeks_flowers(tmp_path):
    data = shutil.copytree(SAMPLES / "flowers", tmp_path / "data", copy_function=shutil.copyfile)
    for folder in data.glob("*/"):
        folder.chmod(0o755)
    before = contents(prepared(data).dataset)
    for file in (SAMPLES / "flowers-more").glob("*/*.jpg"):
        shutil.copyfile(file, data / file.parent.name / file.name)
    second = prepared(data)
    assert len(before) == 998 and second.converted == 500
    assert before.items() <= contents(second.dataset).items()


def test_no_task_is_empty():
    sources = [convert.Source(1, 1, "a.jpg")] * convert.TASK_IMAGES
    assert list(convert._in_tasks(iter(sources))) == [sources]


def test_litter_folders_are_never_opened(tmp_path, monkeypatch):
    data = fill(tmp_path / "data", {"cat": 3, "dog": 3, "lost+found": 1, "cat/.git": 1})
    scandir = os.scandir

    def guarded(folder):  # permissions would not stop root
        if folder.endswith(("lost+found", ".git")):
            raise PermissionError(13, "Permission denied", folder)
        return scandir(folder)

    with monkeypatch.context() as patch:
        patch.setattr(os, "scandir", guarded)
        assert scan(str(data), Settings()).count == 6
        assert [item.fault for item in predictor.inputs_at(str(data))] == [""] * 6
