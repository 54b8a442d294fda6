"""Random keys, clicks, undo, reloads and downloads give the file that a simple model of each page predicts."""

import random
from typing import NamedTuple

import pytest

from components.datasets.corrections import as_text_cell, corrections_for, id_text
from components.datasets.listing import scan
from tests.browser.pages import CLASSES, LABELS, Photos, corrections_file, label_page, to_label
from tests.support.browsers import SESSIONS, SIZES, rows_in
from trainer.settings import parse_settings
from trainer.tasks.label_sets import NO_LABEL, set_name

STEPS = 60 if SESSIONS else 20
END, DROP, SKIP = "end", ("drop",), ("skip",)
TYPED = {"Roses": "roses", "ros": "roses", "=1": "=1+1", "_PROTO": "__proto__"}
TYPED_NUMBERS = {"7": "7", "-0,50": "-0.5", "+1e2": "100", ".123456789": "0.1234568"}


class Image(NamedTuple):
    path: str
    label: str  # the dataset's, or the model's guess
    given: str = ""  # the source's
    suggested: tuple[str, ...] = ()


class Session:
    """Does a thing in the browser, and the same to a model. A decision is a label, DROP, SKIP or None."""

    def __init__(self, browser, task, images, applied, seed):
        self.browser, self.task, self.images, self.applied = browser, task, images, applied
        self.random, self.queue = random.Random(seed), [key for key in images if key not in applied]
        self.places, self.at = [*self.queue, END, *applied], self.queue[0]
        self.decided, self.downloaded, self.history = dict(applied), dict(applied), []
        self.in_a_file = set(applied)

    # The model

    @property
    def shown(self):
        decision = self.decided.get(self.at)
        return decision if isinstance(decision, str) else self.images[self.at].label

    def first_open(self, start=0):
        return next((key for key in self.queue[start:] if not self.decided.get(key)), END)

    def decide(self, decision, stays=False):
        self.history.append((self.at, self.decided.get(self.at)))
        self.decided[self.at] = decision
        if not stays and self.at in self.queue:
            self.at = self.first_open(self.queue.index(self.at) + 1)

    def switched_on(self):
        return set(self.shown.split("|")) - {NO_LABEL, ""}

    def give(self, name):
        if self.task == "multi_label":
            self.decide(set_name(self.switched_on() | {name}), stays=True)
        else:
            self.decide(name)

    def file(self):
        kept = (key for key in self.images if self.decided.get(key) or key in self.in_a_file)
        return {
            key: tuple(map(as_text_cell, self.row(self.images[key], self.decided.get(key)))) for key in kept
        }

    def check(self):
        new = sum(self.decided.get(key) != self.downloaded.get(key) for key in self.images)
        left = sum(not self.decided.get(key) for key in self.queue)
        script = """const text = (id) => document.getElementById(id).textContent, root = document.documentElement;
            const injected = document.querySelectorAll("main img:not([src^=data]), main i").length;
            return [document.getElementById("picture").dataset.id, text("left"), text("unsaved"),
                root.scrollWidth > root.clientWidth, injected];"""
        unsaved = f"{new} not downloaded" if new else "Nothing to download"
        assert self.browser.run(script) == [self.at, f"{left} of {len(self.queue)} left", unsaved, False, 0]

    # What a person does

    def run(self):
        anywhere = [self.move, self.move, self.undo, self.undo, self.reload, self.download]
        on_image = [self.act] * 5 + [
            self.choose,
            self.choose,
            self.type,
            self.type,
            self.give_up_typing,
            self.clear,
        ]
        for _ in range(STEPS):
            self.random.choice(anywhere + (on_image if self.at != END else []))()
            self.check()
        return self.download()

    def key_or_button(self, key, selector, text=None):
        way = self.random.choice(["press", "press", "hold", "click", "double_click"])
        if "click" in way:
            self.click(selector, text, way)
        elif way == "hold" and key.islower() and len(key) == 1:
            self.browser.hold(key)
        else:
            self.browser.press(key)

    def click(self, selector, text=None, way="click"):
        getattr(self.browser, way)(selector, text)

    def act(self):
        key, text, decision = self.random.choice(self.actions())
        self.key_or_button(key, "#actions span", text)
        self.decide(decision)

    def choose(self):
        if self.task == "regression":
            return self.type()
        place, name = self.random.choice(list(enumerate(self.choices()[:9], 1)))
        self.key_or_button(str(place), "#choices span", name)
        if self.task == "multi_label":
            return self.decide(set_name(self.switched_on() ^ {name}), stays=True)
        return self.decide(name)

    def type(self):
        text, name = self.random.choice(list((TYPED_NUMBERS if self.task == "regression" else TYPED).items()))
        self.browser.press("/", text, "Enter")
        self.give(name)

    def give_up_typing(self):
        self.browser.press("/", self.random.choice(["ros", "5", "no such"]))
        if self.random.random() < 0.5:
            return self.browser.press("Escape")
        _, text, decision = self.random.choice(self.actions())
        self.click("#actions span", text)
        return self.decide(decision)

    def clear(self):
        self.browser.press("Delete")
        if self.decided.get(self.at):
            self.decide(None, stays=True)

    def move(self):
        by = self.random.choice([-1, -1, 1])
        if self.at in self.queue and self.random.random() < 0.4:
            place = self.random.randrange(len(self.queue))
            self.click(f"#strip button:nth-child({place + 1})")
            self.at = self.queue[place]
            return
        self.browser.press(self.random.choice({-1: ["Left", "Up"], 1: ["Right", "Down"]}[by]))
        self.at = self.places[min(max(self.places.index(self.at) + by, 0), len(self.places) - 1)]

    def undo(self):
        if not self.history:
            return self.browser.press(self.UNDO)
        self.key_or_button(self.UNDO, "#undo")
        self.at, decision = self.history.pop()
        self.decided[self.at] = decision
        return None

    def reload(self):
        self.browser.driver.refresh()
        self.at = self.first_open()

    def download(self):
        file = self.browser.download()
        assert rows_in(file) == self.file()
        self.downloaded, self.in_a_file = dict(self.decided), set(self.file())
        # At 390 px the button may lie a screen away from the image.
        self.browser.find("#picture")
        return file


class Review(Session):
    UNDO = "u"

    def actions(self):
        image = self.images[self.at]
        kept = self.shown if self.task == "multi_label" else image.label
        relabel = [("r", f"Relabel as {name}", name) for name in image.suggested]
        return [("k", f"Keep as {kept}", kept), ("d", "Drop", DROP), *relabel]

    def choices(self):
        return self.classes

    def row(self, image, decision):
        if decision in (None, DROP):
            return (image.path, image.given, "drop", "") if decision else (image.path, "", "withdraw", "")
        return (
            image.path,
            image.given,
            *(("keep", "") if decision == image.given else ("relabel", decision)),
        )


class Labelling(Session):
    UNDO = "Ctrl+z"

    def actions(self):
        accept = [("Enter", f"Accept {self.shown}", self.shown)] if self.shown else []
        return [*accept, *accept, ("?", "Skip", SKIP)]

    def choices(self):
        labels = (label.split("|") for label in self.decided.values() if isinstance(label, str))
        added = sorted({name for names in labels for name in names} - {*CLASSES, NO_LABEL})
        if self.task == "multi_label":
            return CLASSES + added
        return list(dict.fromkeys([*self.images[self.at].suggested, *added, *CLASSES]))

    def type(self):
        if self.task == "regression" or self.random.random() < 0.5:
            return super().type()
        name = self.random.choice(["sunflower", "tulip <b>"])
        self.browser.press(name, "Enter" if name in self.choices() else "Shift+Enter")
        return self.give(name)

    def row(self, image, decision):
        if decision in (None, SKIP):
            return image.path, "", "skip" if decision else "withdraw"
        return image.path, decision, "add"


def sessions(browser, task, page):
    """Each session's width and seed. The quick run gives a page and task one width in each browser."""
    if SESSIONS:
        return [(width, f"{browser.name}{task}{width}{seed}") for width in SIZES for seed in range(SESSIONS)]
    turn = list(LABELS).index(task) + (browser.name == "firefox") + (page == "review")
    return [(list(SIZES)[turn % 2], f"{browser.name}{task}")]


@pytest.mark.parametrize("task", LABELS)
def test_the_review_page(each_browser, task):
    browser, photos = each_browser, Photos(task=task)
    dropped, relabelled, *_ = photos.audit().findings.suspect_labels
    file = corrections_file(
        (dropped.image_id, "", as_text_cell(dropped.label), "drop", ""),
        (
            relabelled.image_id,
            "",
            as_text_cell(relabelled.label),
            "relabel",
            as_text_cell(relabelled.suggested),
        ),
    )
    audit = photos.audit(corrections=file)

    def path(flagged):
        return flagged.path.removeprefix(f"{photos.folder}/")

    images = {
        one.image_id: Image(path(one), one.label, one.label, (one.suggested,))
        for one in audit.findings.suspect_labels
    }
    assert len(images) >= 5
    images[dropped.image_id] = Image(path(dropped), dropped.label, dropped.label)
    images[relabelled.image_id] = Image(path(relabelled), relabelled.suggested, relabelled.label)
    applied = {dropped.image_id: DROP, relabelled.image_id: relabelled.suggested}
    assert {one.image_id for one in audit.findings.outliers} <= set(images)
    for width, seed in sessions(browser, task, "review"):
        browser.open(audit.review, width)
        session = Review(browser, task, images, applied, seed)
        session.classes = photos.images.dataset.classes
        settings = parse_settings({"corrections": str(session.run()), "task": task})
        read = corrections_for(settings, scan(f"{photos.folder}/labels.csv", settings)).decisions
        assert {one.image_id: DROP if one.action == "drop" else one.final_label for one in read} == {
            key: decision for key, decision in session.decided.items() if decision
        }
        browser.run("localStorage.clear()")


@pytest.mark.parametrize("task", LABELS)
def test_the_labelling_page(each_browser, task):
    browser, chosen, images = each_browser, to_label(task), {}
    for image in chosen:
        guesses = tuple(label for label, _ in image.guesses)
        images[id_text(image.image_id)] = Image(image.location, "".join(guesses[:1]), suggested=guesses)
    for width, seed in sessions(browser, task, "labelling"):
        browser.open(label_page(chosen, task), width)
        Labelling(browser, task, images, {}, seed).run()
        browser.run("localStorage.clear()")
