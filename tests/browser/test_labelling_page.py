"""What the random sessions cannot show of the labelling page: new classes, other pages and a browser that is full."""

from pathlib import Path

from components.datasets.new_labels import Answer, NewLabels
from tests.browser.pages import label_page, to_label
from tests.support.browsers import rows_in

FILL_STORAGE = """let number = 0;
    for (let size = 1 << 22; size; size >>= 1) {
        try { while (true) localStorage.setItem(number++, "x".repeat(size)); } catch {}
    }"""


def labels_in(file):
    return [label for _, label, _ in rows_in(file).values()]


def test_a_typo_makes_no_class_and_a_new_one_is_offered_later(browser):
    browser.open(label_page(to_label()))
    browser.press("rsoes", "Enter")
    assert browser.text("#fault") == "There is no class “rsoes”." and browser.text("#left") == "10 of 10 left"
    browser.press("Escape", "Wild  rose ", "Shift+Enter")
    browser.driver.refresh()
    assert "Wild rose" in browser.texts("#choices span")
    browser.press("WILD ROSE", "Shift+Enter", "Enter", "rose", "Down", "Enter")
    assert labels_in(browser.download()) == ["Wild rose"] * 3


def test_a_name_that_a_run_would_refuse_cannot_become_a_class(browser):
    for task, names in {
        "single_label": ["a|b", "(No Label)", "a" * 101],
        "multi_label": ["a|b", "None", "roses, __proto__", "roses __proto__"],
        "regression": ["1,000", "1e20", "2 kg", "NaN"],
    }.items():
        browser.open(label_page(to_label(task), task))
        for name in names:
            browser.press("/", name, "Shift+Enter", "Enter")
            assert browser.text("#fault") and browser.text("#left") == "10 of 10 left", name
            browser.press("Escape")


def test_holding_enter_accepts_one_guess(browser):
    browser.open(label_page(to_label()))
    browser.hold("Enter")
    assert browser.text("#left") == "9 of 10 left"


def test_answers_outlast_a_new_selection_and_never_join_other_work(each_browser):
    browser = each_browser
    browser.open(label_page(to_label()))
    browser.press("ros", "Enter", "?")
    browser.open(label_page(to_label(first=2)))
    assert browser.text("#left") == "9 of 10 left" and "From other pages1" in browser.texts(
        "#sections button"
    )
    browser.press("ros", "Enter")
    for other in ({"model": "leaves"}, {"sources": ["/other"]}):
        browser.open(label_page(to_label(), **other))
        assert browser.text("#left") == "10 of 10 left"
    assert labels_in(browser.download("#stranded button")) == ["roses", "", "roses"]
    assert not browser.text("#stranded") and not rows_in(browser.download())
    assert "--set new_labels=shardline-labels-other-" in browser.text("footer")


def test_the_next_round_does_not_bring_back_answers_that_a_file_has_changed(browser):
    browser.open(label_page(to_label()))
    browser.press(*["ros", "Enter"] * 4)
    kept, changed, withdrawn, not_yet_passed = rows_in(browser.download())
    given = {kept: Answer(path="", label="roses"), changed: Answer(path="", label="tulips")}
    browser.open(label_page(to_label(first=3), known=NewLabels(answers=given, withdrawn=[withdrawn])))
    assert browser.in_view() == withdrawn and list(rows_in(browser.download())) == [kept, not_yet_passed]
    browser.press("ros", "Enter")
    browser.download()
    browser.open(label_page(to_label(first=3), known=NewLabels(answers=given, withdrawn=[withdrawn])))
    assert withdrawn in rows_in(browser.download())


def test_a_full_browser_says_so_and_the_file_is_still_whole(browser):
    browser.open(label_page(to_label()))
    browser.press("ros", "Enter")
    browser.run(FILL_STORAGE)
    browser.press("ros", "Enter", "?", "?", "Ctrl+z")
    assert browser.find("#forgetful").is_displayed()
    assert labels_in(browser.download()) == ["roses", "roses", ""]


def test_a_full_browser_makes_room_only_from_answers_that_have_long_been_in_a_file(browser):
    browser.open(label_page(to_label()))
    browser.press("?", "?", "?")
    browser.download()
    browser.press("ros", "Enter")
    browser.run_in_page(f"{FILL_STORAGE} const later = Date.now() + 2 * DAY; Date.now = () => later;")
    browser.press("ros", "Enter")
    assert not browser.find("#forgetful").is_displayed()
    browser.driver.refresh()
    assert labels_in(browser.download()) == ["roses", "roses"]


def test_hostile_names_of_the_model_and_the_sources_stay_text(browser):
    name = "</title></script><h6>{{ 1 + 1 }}\udcff" + "x" * 100
    browser.open(label_page(to_label(), model=name, sources=[name]), 390)
    assert browser.text("#subject").count("</title></script><h6>{{ 1 + 1 }}\\udcff") == 2
    assert "<h6>" not in Path("label.html").read_text("utf-8") and not browser.is_too_wide()
