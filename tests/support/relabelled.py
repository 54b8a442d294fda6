"""Multi-label datasets made from folders, whose names stand for sets: a+b, or none."""

from dataclasses import replace

import numpy as np

from components.datasets.browsing import Images
from components.datasets.listing import scan
from components.datasets.prepare import prepare
from trainer.settings import parse_settings
from trainer.tasks.multi_label.task import MultiLabel
from trainer.workspace import Workspace


def listing_of_sets(data, settings):
    listing = scan(str(data), settings)
    sets = [[] if name == "none" else name.split("+") for name in listing.header.classes]
    names = {
        "classes": list(map(MultiLabel().name_of, sets)),
        "task": "multi_label",
        "labels": sorted(set().union(*sets)),
    }
    return replace(listing, header=listing.header.model_copy(update=names))


def prepared_as_sets(data, out="out", **settings):
    settings = parse_settings(settings)
    return prepare(listing_of_sets(data, settings), settings, Workspace.of(str(out), settings.model_name))


def sets_in(dataset):
    """The name of each image's set, by its path."""
    images = Images(dataset)
    names = np.array(dataset.label_names)[images.index["label"]].tolist()
    return {images.short_path(row): name for row, name in enumerate(names)}
