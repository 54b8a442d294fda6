"""What the random sessions cannot show of the review page: other pages, other tabs, copies and later audits."""

import shutil
from pathlib import Path

from tests.browser.pages import Photos, corrections_file
from tests.support.browsers import eventually, rows_in
from tests.support.image_sets import picture, saved, scene

FLOWERS = ["daisy", "roses", "tulips"]


def flowers(folder="photos", wrong=5):
    return Photos(folder, labels=FLOWERS, count=60, wrong=wrong)


def with_near_copies(first, second):
    photos = flowers(wrong=0)
    photos.add("first.jpg", first, saved(scene(1, (400, 200))), shown=first)
    photos.add("second.jpg", second, saved(scene(1, (400, 200)), quality=70), shown=second)
    return photos


def actions_in(file):
    return {path: action for path, _, action, _ in rows_in(file).values()}


def sections(browser):
    return browser.texts("#sections button")


def test_a_decided_image_is_not_asked_again_for_its_near_copy(browser):
    photos = with_near_copies("roses", "roses")
    browser.open(photos.audit().review)
    kept = browser.in_view()
    browser.press("k")
    browser.open(photos.audit(corrections=browser.download()).review)
    assert sections(browser) == ["Near copies1 left", "Applied1"] and browser.in_view() not in (kept, "end")
    browser.press("k")
    assert not photos.audit(corrections=browser.download()).findings.near_duplicates


def test_relabelling_both_near_copies_as_suggested_does_not_swap_their_labels(browser):
    photos = with_near_copies("roses", "tulips")
    browser.open(photos.audit().review)
    assert browser.text("#left") == "2 of 2 left"
    browser.press("r", "r", "k")
    again = photos.audit(corrections=browser.download())
    assert photos.labels["first.jpg"] == photos.labels["second.jpg"] and not again.findings.near_duplicates


def test_near_copies_that_were_given_each_others_labels_stay_a_finding(browser):
    photos = with_near_copies("roses", "tulips")
    browser.open(photos.audit().review)
    for _ in range(2):
        browser.press("o", "tulips" if browser.text("#path") == "first.jpg" else "roses", "Enter")
    again = photos.audit(corrections=browser.download())
    assert (photos.labels["first.jpg"], photos.labels["second.jpg"]) == ("tulips", "roses")
    assert len(again.findings.near_duplicates) == 1
    browser.open(again.review)
    browser.press("Left")
    assert "under different labels" in browser.text("#note") and browser.text("#state").endswith("applied")


def test_one_decision_settles_exact_copies_under_several_labels_until_it_is_withdrawn(browser):
    photos = flowers(wrong=0)
    for label in FLOWERS:
        photos.add(f"{label}.jpg", label, picture("same"), shown="tulips")
    audit = photos.audit()
    assert audit.findings.summary == "1 image with conflicting labels." and len(photos.labels) == 60
    browser.open(audit.review)
    assert browser.run("return document.querySelector('#picture img').naturalWidth") == 24
    browser.click("#choices span", "tulips")
    audit = photos.audit(corrections=browser.download())
    assert audit.findings.summary == "Nothing found."
    assert [photos.labels[name] for name, _ in photos.rows[60:] if name in photos.labels] == ["tulips"]
    browser.open(audit.review)
    browser.press("Right", "Delete")
    assert photos.audit(corrections=browser.download()).findings.conflicting_images == 1


def test_a_dropped_image_can_be_seen_and_brought_back_in_another_browser(browser):
    photos = flowers()
    first = photos.audit().findings.suspect_labels[0]
    photos.audit(corrections=corrections_file((first.image_id, "", first.label, "drop", "")))
    assert len(photos.labels) == 59
    browser.open(photos.audit().review)
    browser.click("#sections button", "Applied1")
    assert (browser.in_view(), browser.text("#state")) == (first.image_id, "Droppedapplied")
    assert browser.run("return document.querySelector('#picture img').naturalWidth") == 24
    browser.click("#clearing span", "Withdraw")
    assert photos.audit(corrections=browser.download()).findings.suspect_labels[0] == first


def test_two_datasets_in_one_out_share_nothing_and_next_weeks_data_keeps_its_decisions(browser):
    photos, leaves = flowers(), flowers("leaves")
    browser.open(photos.audit().review)
    browser.press("k")
    file = browser.download()
    assert file.name == "shardline-corrections.csv"
    photos.audit(corrections=file)
    browser.press("d")

    browser.open(leaves.audit().review)
    assert (
        browser.text("#subject") == f"{leaves.folder}/labels.csv" and browser.text("#left") == "5 of 5 left"
    )
    browser.press("r")
    file = browser.download()
    assert list(actions_in(file).values()) == ["relabel"]
    assert file.name == browser.text("footer .file-name") != "shardline-corrections.csv"
    assert f"for {photos.folder}/labels.csv, left 1 decision in no file" in browser.text("#stranded")

    photos.add("next-week.jpg", "roses", picture("next week"))
    browser.open(photos.audit().review)
    assert browser.text("#unsaved") == "1 not downloaded"
    file = browser.download()
    assert (file.name, sorted(actions_in(file).values())) == ("shardline-corrections.csv", ["drop", "keep"])


def test_pages_made_with_and_without_the_corrections_give_the_same_file(browser):
    photos = flowers()
    browser.open(photos.audit().review)
    browser.press("k", "d", "r")
    file = shutil.copy(browser.download(), "first.csv")
    for corrections in (file, "none"):
        browser.open(photos.audit(corrections=corrections).review)
        assert rows_in(browser.download()) == rows_in(file) and len(rows_in(file)) == 3


def test_a_change_after_the_download_outlasts_an_audit_with_the_older_file(browser):
    photos = flowers()
    browser.open(photos.audit().review)
    browser.press("k", "k")
    older = shutil.copy(browser.download(), "older.csv")
    browser.press("Left", "d")
    browser.download()
    browser.press("Left", "Left", "r")
    browser.open(photos.audit(corrections=older).review)
    assert browser.text("#unsaved") == "1 not downloaded"
    assert sorted(actions_in(browser.download()).values()) == ["drop", "relabel"]


def test_a_file_that_was_edited_after_its_download_has_the_last_word(browser):
    photos = flowers()
    browser.open(photos.audit().review)
    browser.press("k")
    Path("edited.csv").write_bytes(browser.download().read_bytes().replace(b'"keep"', b'"drop"'))
    browser.open(photos.audit(corrections="edited.csv").review)
    assert list(actions_in(browser.download()).values()) == ["drop"]


def test_a_decision_that_a_file_has_withdrawn_is_asked_again(browser):
    photos = flowers(wrong=1)
    browser.open(photos.audit().review)
    browser.press("d")
    photos.audit(corrections=browser.download())
    Path("edited.csv").write_bytes(browser.download().read_bytes().replace(b'"drop"', b'"withdraw"'))
    photos.audit(corrections="edited.csv")
    browser.open(photos.audit().review)
    assert browser.text("#left") == "1 of 1 left" and not rows_in(browser.download())
    browser.press("d")
    browser.download()
    browser.open(photos.audit().review)
    assert list(actions_in(browser.download()).values()) == ["drop"]


def test_an_image_whose_source_label_has_changed_is_asked_again(browser):
    photos = flowers(wrong=1)
    browser.open(photos.audit().review)
    browser.press("k")
    photos.audit(corrections=browser.download())
    photos.rows[0] = (photos.rows[0][0], "tulips")
    browser.open(photos.audit().review)
    assert browser.text("#left") == "1 of 1 left"
    browser.press("r")
    photos.audit(corrections=browser.download())
    assert photos.labels[photos.rows[0][0]] == "daisy"


def test_two_tabs_keep_each_others_decisions_and_undo_only_their_own(each_browser):
    browser, page = each_browser, flowers().audit().review
    browser.open(page)
    browser.press("k")
    back = browser.new_tab(page)
    browser.press("Right", "d")
    back()
    eventually(lambda: browser.text("#left") == "3 of 5 left")
    browser.press("r", "u", "u", "u")
    assert list(actions_in(browser.download()).values()) == ["drop"]


def test_a_key_does_not_decide_an_image_that_is_out_of_view_or_covered(browser):
    browser.open(flowers().audit().review, 390)
    browser.run("document.body.style.paddingBottom = '2000px'; scrollTo(0, 2000)")
    browser.press("d")
    assert browser.text("#left") == "5 of 5 left"
    browser.click("#comparisons button")
    browser.press("d", "Escape")
    assert browser.text("#left") == "5 of 5 left"
    browser.find("#picture")
    browser.press("d")
    assert browser.text("#left") == "4 of 5 left"


def test_a_picture_is_enlarged_in_proportion_and_the_list_has_an_end(browser):
    browser.open(with_near_copies("roses", "roses").audit().review)
    browser.press(" ")
    script = """const image = document.querySelector("#large[open] img");
        return [image.naturalWidth, image.naturalHeight, image.clientWidth > 1200, getComputedStyle(image).objectFit];"""
    assert browser.run(script) == [400, 200, True, "contain"]
    browser.press(" ", "Right", "k")
    assert browser.text("#picture") == "This is the end of the list"
    browser.click("#resume", "Go back to 1 image not decided")
    browser.press("k", "d")
    assert browser.text("#picture") == "Every image is decided"
    assert list(actions_in(browser.download("#download-at-end")).values()) == ["keep", "keep"]
