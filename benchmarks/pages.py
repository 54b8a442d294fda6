"""How long the labelling page takes to open, and to answer a key, in Chromium and Firefox."""

import argparse
import itertools
import statistics
import tempfile
import time
from pathlib import Path

import numpy as np
from PIL import Image

from components.datasets.new_labels import NewLabels
from components.labelling.page import ToLabel, render
from components.reports.decision_page import PREVIEW_SIDE, preview
from tests.support.browsers import NAMES, Browser
from trainer.tasks.task import TASKS

CLASSES = [f"class {number}" for number in range(100)]
PRESSES, MOST_PHOTOS = 40, 100
# From a key's event to the frame after the next image is drawn, without the driver's own delay.
TIME_KEYS = """window.times = [];
    addEventListener("keydown", (event) =>
        requestAnimationFrame(() => setTimeout(() => window.times.push(performance.now() - event.timeStamp))));"""
ANSWER = "queue.slice(0, %d).forEach((item) => store.decide(item.id, item.path, answer(item, 'class 1')));"


def enlarged(file: Path) -> bytes:
    """A preview of the greatest size, however small the photo is."""
    image = Image.open(file).convert("RGB")
    scale = PREVIEW_SIDE / max(image.size)
    return preview(np.asarray(image.resize((round(image.width * scale), round(image.height * scale)))))


def timed(browser: Browser, page: Path) -> str:
    start = time.perf_counter()
    browser.open(page)
    browser.run(TIME_KEYS)
    opened = time.perf_counter() - start
    for _ in range(PRESSES):
        browser.press("Enter")
        time.sleep(0.1)
    times = browser.run("return window.times")
    return (
        f"opens in {opened:.1f} s, a key takes {statistics.median(times):.0f} ms (at most {max(times):.0f})"
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("photos", type=Path, help="a folder of JPEGs")
    parser.add_argument("--counts", type=int, nargs="+", default=[1000, 5000])
    arguments = parser.parse_args()
    jpegs = list(map(enlarged, sorted(arguments.photos.rglob("*.jpg"))[:MOST_PHOTOS]))
    with tempfile.TemporaryDirectory() as folder:
        for count in arguments.counts:
            images = [
                ToLabel(number, f"/photos/{number}.jpg", jpeg, [(CLASSES[number % 100], 0.5)], "Doubtful")
                for number, jpeg in zip(range(count), itertools.cycle(jpegs))
            ]
            start, page = time.perf_counter(), Path(folder, "label.html")
            page.write_text(
                render(images, TASKS["single_label"], CLASSES, "model", ["/photos"], NewLabels()), "utf-8"
            )
            print(
                f"{count:,} images: {page.stat().st_size / 1e6:.0f} MB, made in {time.perf_counter() - start:.1f} s"
            )
            for name in NAMES:
                browser = Browser(name, tempfile.mkdtemp(dir=folder))
                try:
                    print(f"  {name}, unanswered: {timed(browser, page)}")
                    browser.run_in_page(ANSWER % (count - PRESSES))
                    print(f"  {name}, nearly all answered: {timed(browser, page)}")
                    rows = len(browser.download().read_text("utf-8").splitlines()) - 1
                    assert rows == count and browser.run(
                        "return document.getElementById('forgetful').hidden"
                    ), "answers were lost"
                finally:
                    browser.driver.quit()


if __name__ == "__main__":
    main()
