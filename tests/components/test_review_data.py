"""What goes into the review page, tried without a browser."""

import io
import json
import re
import shutil
import zipfile
from pathlib import Path

import numpy as np
import pyarrow as pa
from PIL import Image

from components.audit import review
from components.datasets import for_review
from components.datasets.for_review import ForReview
from components.reports.decision_page import within_budget
from components.sources import data_frames
from tests.browser.pages import Photos, corrections_file
from tests.support import CHECKOUT
from tests.support.image_sets import fill, picture, prepared, put


def test_pictures_shrink_in_proportion_only_when_they_are_over_the_budget():
    jpegs = {number: picture(number, size=(512, 256)) for number in range(4)}
    size = sum(map(len, jpegs.values()))
    assert within_budget(jpegs, size) == jpegs
    fitted = within_budget(jpegs, size // 5)
    assert size // 20 < sum(map(len, fitted.values())) <= size // 5
    width, height = Image.open(io.BytesIO(fitted[3])).size
    assert abs(width - 2 * height) <= 1


def test_the_page_counts_the_findings_that_it_has_no_room_for(monkeypatch):
    monkeypatch.setattr(review, "MOST_SUSPECTS", 3)
    monkeypatch.setattr(for_review, "MOST_CONFLICTS", 1)
    photos = Photos(labels=["a", "b"], count=60, wrong=5)
    for number in range(6):
        photos.add(f"copy-{number}.jpg", "ab"[number % 2], picture(number // 2))
    text = Path(photos.audit().review).read_text("utf-8")
    page = json.loads(re.search(r'type="application/json">(.*?)</script>', text)[1])
    assert [(len(each["items"]), each["more"]) for each in page["sections"][:2]] == [(1, 2), (3, 2)]


def test_conflicting_copies_in_an_archive_get_a_picture_that_is_made_once(tmp_path, monkeypatch):
    folder = fill(tmp_path / "images", {"a": 10, "b": 10})
    put(folder, "b/again.jpg", picture("a/0.jpg"))
    archive = shutil.make_archive("images", "zip", folder)
    [image] = ForReview.of(prepared(archive).dataset).images
    assert (image.labels, image.is_conflict, len(image.paths)) == (["a", "b"], True, 2) and image.jpeg

    monkeypatch.setattr(for_review, "to_pixels", None)
    with zipfile.ZipFile(archive, "a") as file:
        file.writestr("a/new.jpg", picture("new"))
    assert ForReview.of(prepared(archive).dataset).images == [image]


def test_a_correction_to_a_third_class_settles_conflicting_copies(tmp_path):
    folder = fill(tmp_path / "images", {"a": 10, "b": 10, "c": 10})
    put(folder, "b/again.jpg", picture("a/0.jpg"))
    [image] = ForReview.of(prepared(folder).dataset).images
    ready = prepared(folder, corrections=corrections_file((image.image_id, "", "b", "relabel", "c")))
    assert ready.dataset.class_counts() == {"a": 9, "b": 10, "c": 11} and not ready.rejected


def test_a_data_frame_keeps_its_name_as_it_grows(tmp_path):
    fill(tmp_path, {"a": 10, "b": 10})
    for count in (9, 10):
        labels, numbers = np.repeat(["a", "b"], count), np.tile(range(count), 2)
        files = [f"{label}/{number}.jpg" for label, number in zip(labels, numbers, strict=True)]
        with data_frames.as_file(pa.table({"file": files, "label": labels})) as location:
            assert ForReview.of(prepared(location).dataset).data == f"a data frame of a, b in {tmp_path}"


def test_the_stored_file_opens():
    [image] = ForReview.load(str(CHECKOUT / "tests/fixtures/v3/for-review.json")).images
    assert (image.paths, image.labels, image.is_conflict) == (["a/0.jpg", "b/again.jpg"], ["a", "b"], True)
