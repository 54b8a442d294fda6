"""Review pages and labelling pages, made by the real code from small drawn sets with hostile names."""

import csv
from pathlib import Path

import numpy as np

from components.audit import auditing
from components.datasets.browsing import Images
from components.datasets.corrections import COLUMNS
from components.datasets.new_labels import NewLabels
from components.labelling.page import ToLabel, render
from tests.support.image_sets import picture, prepared, put, saved, scene
from trainer.tasks.task import TASKS

# Python and a browser sort the last two differently.
CLASSES = ['</script><img src=x onerror="boom()">', "=1+1", "__proto__", "roses", "﨑", "😀"]
NUMBERS = ["-2.5", "0", "10", "20", "30.25", "40"]
FILES = ["=cmd()", "<b>&amp;\"'", "@home, {{ x }}", "long" * 40]
LABELS = {
    "single_label": CLASSES,
    "multi_label": ["|".join(sorted(pair)) for pair in zip(CLASSES, [*CLASSES[1:], CLASSES[0]], strict=True)],
    "regression": NUMBERS,
}


def write_csv(file, *rows):
    with open(file, "w", encoding="utf-8", newline="") as lines:
        csv.writer(lines).writerows(rows)
    return str(file)


def corrections_file(*rows):
    return write_csv("by-hand.csv", COLUMNS, *rows)


class Photos:
    """A table of images. The first `wrong` have another label than they show."""

    def __init__(self, folder="photos", task="single_label", labels=None, count=180, wrong=8):
        self.folder, self.task, labels = Path(folder).absolute(), task, labels or LABELS[task]
        self.shown, self.rows = {}, []
        for number in range(count):
            name, place = f"{FILES[number % len(FILES)]}{number}.jpg", number % len(labels)
            label = labels[(place + len(labels) // 2 * (number < wrong)) % len(labels)]
            self.add(name, label, picture(f"{folder}{number}"), labels[place])
        self._labels = labels

    def add(self, name, label, data, shown=None):
        put(self.folder, name, data)
        self.rows.append((name, label))
        self.shown[name] = shown or label

    def audit(self, out="out", **settings):
        """Prepares the images, and audits them by embeddings that tell what each one shows."""
        table = write_csv(self.folder / "labels.csv", ("file", "label"), *self.rows)
        ready = prepared(table, out, task=self.task, **{key: str(value) for key, value in settings.items()})
        self.images = images = Images(ready.dataset)
        paths = list(map(images.short_path, range(len(images.index))))
        self.labels = {
            path: ready.dataset.label_names[label]
            for path, label in zip(paths, images.index["label"], strict=True)
        }
        vectors = np.array(list(map(self._vector, paths)))
        return auditing.audit(images, vectors, ready.corrections, str(Path(out, "audit").absolute()))

    def _vector(self, path):
        vector = np.random.default_rng(list(self.shown).index(path)).normal(size=24) + 3
        if self.task == "regression":
            vector[:3] += float(self.shown[path]) * np.array([0.3, -0.3, 0.3])
            return vector
        classes = sorted({name for label in self._labels for name in label.split("|")})
        vector[[classes.index(name) for name in self.shown[path].split("|")]] += 12
        return vector


def to_label(task="single_label", count=10, first=1):
    """The last image has no guess."""
    labels = LABELS[task]
    return [
        ToLabel(
            number,
            f"/new/{FILES[number % len(FILES)]}{number}.jpg",
            saved(scene(number)),
            [(labels[(number + rank) % len(labels)], 0.6 / (1 + 2 * rank)) for rank in range(2)]
            if number < first + count - 1
            else [],
            f"<i>Doubtful</i> {number}",
        )
        for number in range(first, first + count)
    ]


def label_page(images, task="single_label", model="flowers", sources=("/new",), classes=CLASSES, known=None):
    classes = [] if task == "regression" else classes
    page = render(images, TASKS[task], classes, model, list(sources), known or NewLabels())
    Path("label.html").write_text(page, "utf-8")
    return "label.html"
