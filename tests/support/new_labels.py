"""Files for the setting `new_labels`."""

import csv
import io

from components.datasets.corrections import id_text
from trainer import storage
from trainer.storage.columns import hash64


def id_of(path):
    return id_text(hash64(storage.read_bytes(str(path))))


def row(path, label="", action="add"):
    return id_of(path), storage.absolute(str(path)), label, action


def answers(*rows, file="labels.csv", header=("image_id", "path", "label", "action")):
    """As the labelling page writes them."""
    text = io.StringIO()
    csv.writer(text).writerows([header, *rows])
    storage.write_bytes(location := storage.absolute(str(file)), text.getvalue().encode("utf-8-sig"))
    return location
