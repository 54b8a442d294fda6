import contextlib
import os

import pytest

from tests.support import browsers


@pytest.fixture(scope="session")
def started(tmp_path_factory):
    """Each browser starts once, when a test first wants it."""
    running = {}

    def browser(name):
        if not browsers.programs(name):
            needed = name in os.environ.get("SHARDLINE_NEEDS_BROWSERS", "").split()
            (pytest.fail if needed else pytest.skip)(f"{name} or its driver is not on PATH")
        if name not in running:
            running[name] = browsers.Browser(name, tmp_path_factory.mktemp("downloads"))
        return running[name]

    yield browser
    for each in running.values():
        each.driver.quit()


@contextlib.contextmanager
def _borrowed(browser):
    yield browser
    errors = list(browser.errors)
    browser.forget()
    assert not errors


@pytest.fixture(params=browsers.NAMES)
def each_browser(request, started):
    with _borrowed(started(request.param)) as browser:
        yield browser


@pytest.fixture(params=browsers.NAMES if browsers.SESSIONS else browsers.NAMES[:1])
def browser(request, started):
    """Chromium, and in the long run Firefox too."""
    with _borrowed(started(request.param)) as browser:
        yield browser
