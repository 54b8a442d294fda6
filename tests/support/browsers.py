"""Real Chromium and Firefox, which reach no network, and a person's hands on a decision page."""

import csv
import itertools
import os
import shutil
import time
from pathlib import Path

from selenium import webdriver
from selenium.webdriver import ActionChains, Keys

from tests.support import CHECKOUT

NAMES = ("chromium", "firefox")
# Random sessions for each page, task, browser and width. `make check-pages` sets it; `make test` does a quick part.
SESSIONS = int(os.environ.get("SHARDLINE_SESSIONS", "0"))
SIZES = {390: 844, 1440: 900}
_PROGRAMS = {
    "chromium": (("google-chrome", "chromium", "chromium-browser"), ("chromedriver",)),
    "firefox": (("firefox-esr", "firefox"), ("geckodriver",)),
}
_CHROMIUM_FLAGS = (
    *("--headless", "--disable-gpu", "--disable-dev-shm-usage", "--no-first-run", "--no-proxy-server"),
    *(
        "--disable-background-networking",
        "--disable-component-update",
        "--disable-sync",
        "--disable-breakpad",
    ),
    "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE localhost, EXCLUDE 127.0.0.1",
)
_FIREFOX_PREFERENCES = {
    "network.dns.disabled": True,
    "network.proxy.type": 0,
    "network.captive-portal-service.enabled": False,
    "network.connectivity-service.enabled": False,
    "datareporting.healthreport.uploadEnabled": False,
    "datareporting.policy.dataSubmissionEnabled": False,
    "toolkit.telemetry.enabled": False,
    "app.normandy.enabled": False,
    "browser.download.folderList": 2,
    "browser.download.alwaysOpenPanel": False,
}
_KEYS = {
    "Enter": Keys.RETURN,
    "Escape": Keys.ESCAPE,
    "Delete": Keys.DELETE,
    "Left": Keys.LEFT,
    "Right": Keys.RIGHT,
    "Up": Keys.UP,
    "Down": Keys.DOWN,
    "Tab": Keys.TAB,
    "Shift": Keys.SHIFT,
    "Ctrl": Keys.CONTROL,
}


def programs(name):
    """The browser and its driver, or None where one is missing."""
    path = os.pathsep.join([os.environ["PATH"], str(CHECKOUT / ".envs/geckodriver/bin")])
    found = [
        next(filter(None, (shutil.which(one, path=path) for one in names)), None) for names in _PROGRAMS[name]
    ]
    return found if all(found) else None


def _started(name, downloads):
    # Selenium is given both programs, and must never fetch one or report on its use.
    os.environ |= {"SE_OFFLINE": "true", "SE_AVOID_STATS": "true"}
    browser, driver = programs(name)
    options = webdriver.ChromeOptions() if name == "chromium" else webdriver.FirefoxOptions()
    options.binary_location, options.enable_bidi = browser, True
    if name == "firefox":
        options.add_argument("-headless")
        for key, value in (_FIREFOX_PREFERENCES | {"browser.download.dir": str(downloads)}).items():
            options.set_preference(key, value)
        return webdriver.Firefox(options, webdriver.FirefoxService(driver))
    # Chromium's sandbox does not start for root.
    for flag in (*_CHROMIUM_FLAGS, *(["--no-sandbox"] if os.geteuid() == 0 else [])):
        options.add_argument(flag)
    saving = {"download.default_directory": str(downloads)}
    options.add_experimental_option(
        "prefs", saving | {"profile.default_content_setting_values.automatic_downloads": 1}
    )
    return webdriver.Chrome(options, webdriver.ChromeService(driver))


class Browser:
    def __init__(self, name, downloads):
        self.name, self._downloads, self.errors = name, Path(downloads), []
        self.driver = _started(name, downloads)
        self.driver.script.add_javascript_error_handler(lambda error: self.errors.append(error.text))

    def open(self, page, width=1440):
        size = {"width": width, "height": SIZES[width]}
        self.driver.browsing_context.set_viewport(context=self.driver.current_window_handle, viewport=size)
        self.driver.get(Path(page).absolute().as_uri())

    def new_tab(self, page):
        """Returns a function that goes back to the tab before."""
        before = self.driver.current_window_handle
        self.driver.switch_to.new_window("tab")
        self.open(page)
        return lambda: self.driver.switch_to.window(before)

    def forget(self):
        """Leaves one tab, and nothing that its page has stored."""
        for tab in reversed(self.driver.window_handles):
            self.driver.switch_to.window(tab)
            if len(self.driver.window_handles) > 1:
                self.driver.close()
        self.run("if (location.protocol === 'file:') localStorage.clear()")
        self.errors.clear()

    def run(self, script, *arguments):
        return self.driver.execute_script(script, *arguments)

    def run_in_page(self, script):
        """Sees the page's own names, which Firefox hides from `run`."""
        self.driver.script.execute(f"() => {{ {script} }}")

    def text(self, selector):
        return self.run("return document.querySelector(arguments[0]).textContent", selector)

    def texts(self, selector):
        return self.run(
            "return [...document.querySelectorAll(arguments[0])].map(e => e.textContent)", selector
        )

    def in_view(self):
        """The id of the image that the page shows, or "end"."""
        return self.run("return document.getElementById('picture').dataset.id")

    def press(self, *keys):
        """Each is the name of a key, such as Enter or Ctrl+z, or else text to type."""
        actions = ActionChains(self.driver)
        for key in keys:
            held, _, last = key.partition("+")
            if held in _KEYS and last:
                actions.key_down(_KEYS[held]).send_keys(_KEYS.get(last, last)).key_up(_KEYS[held])
            else:
                actions.send_keys(_KEYS.get(key, key))
        actions.perform()

    def hold(self, key):
        """Chromium's driver does not mark a key's repeats, so they are sent as the keyboard's own events are."""
        actions = ActionChains(self.driver).key_down(_KEYS.get(key, key))
        for _ in range(3 if self.name == "firefox" else 0):
            actions.key_down(_KEYS.get(key, key))
        actions.perform()
        for _ in range(3 if self.name == "chromium" else 0):
            event = {
                "type": "keyDown",
                "key": key,
                "text": key if len(key) == 1 else "\r",
                "autoRepeat": True,
            }
            self.driver.execute_cdp_cmd("Input.dispatchKeyEvent", event)
        ActionChains(self.driver).key_up(_KEYS.get(key, key)).perform()

    def find(self, selector, text=None):
        """The first element that matches, and has exactly this text if that is given."""
        script = """const found = [...document.querySelectorAll(arguments[0])]
            .find((each) => arguments[1] === null || each.textContent === arguments[1]);
            found?.scrollIntoView({ block: "nearest" });
            return found;"""
        found = self.run(script, selector, text)
        assert found, f"{text!r} is not among {self.texts(selector)}"
        return found

    def click(self, selector, text=None):
        self.find(selector, text).click()

    def double_click(self, selector, text=None):
        """Chromium's driver counts clicks by the clock, which a busy machine upsets, so there the count is given."""
        found = self.find(selector, text)
        if self.name == "firefox":
            return ActionChains(self.driver, duration=0).double_click(found).perform()
        box = self.run("return arguments[0].getClientRects()[0].toJSON()", found)
        middle = {"x": box["x"] + box["width"] / 2, "y": box["y"] + box["height"] / 2, "button": "left"}
        for count, kind in itertools.product((1, 2), ("mousePressed", "mouseReleased")):
            self.driver.execute_cdp_cmd(
                "Input.dispatchMouseEvent", middle | {"type": kind, "clickCount": count}
            )
        return None

    def download(self, selector="#download"):
        """Clicks the button, and returns the file that the browser saves."""
        for file in self._downloads.iterdir():
            file.unlink()
        self.click(selector)

        def saved():
            files = list(self._downloads.iterdir())
            return len(files) == 1 and files[0].suffix == ".csv" and files[0].stat().st_size and files[0]

        return eventually(saved)

    def is_too_wide(self):
        return self.run("return document.documentElement.scrollWidth > document.documentElement.clientWidth")


def eventually(condition, seconds=30):
    end = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < end, "it never happened"
        time.sleep(0.02)
    return result


def rows_in(file):
    """A downloaded file's cells after the image id, as they are written, by that id."""
    assert Path(file).read_bytes().startswith(b"\xef\xbb\xbf")
    with open(file, encoding="utf-8-sig", newline="") as lines:
        _, *rows = csv.reader(lines)
    assert len({row[0] for row in rows}) == len(rows)
    return {row[0]: tuple(row[1:]) for row in rows}
