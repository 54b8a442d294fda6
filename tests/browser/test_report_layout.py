"""Every kind of report, with names that are hard to lay out."""

import pytest

from tests.browser.pages import Photos
from tests.support.awkward_pages import LAYOUT_FAULTS, NAMES, awkward_pages
from tests.support.browsers import SIZES
from tests.support.report_text import text_of


@pytest.fixture(scope="module")
def pages(tmp_path_factory):
    return awkward_pages(tmp_path_factory.mktemp("pages"))


def test_long_names_are_shown_whole(pages):
    for kind in ("single label", "multi-label", "custom loop", "data"):
        text = text_of(pages[kind])
        assert all(name in text for name in NAMES) and "…" not in text


@pytest.mark.parametrize("width", SIZES)
def test_every_page_fits_a_phone_and_a_desktop(pages, each_browser, width):
    faults = {}
    for name, page in pages.items():
        each_browser.open(page, width)
        faults[name] = each_browser.run(f"return {LAYOUT_FAULTS}")
    assert faults == {name: [] for name in pages}


def test_the_review_pages_buttons_keep_a_class_name_whole_on_a_phone(browser):
    browser.open(Photos(labels=["sunflowers", "dandelions"], count=60).audit().review, 390)
    assert not [fault for fault in browser.run(f"return {LAYOUT_FAULTS}") if "broken word" in fault]
