"""`make check-tensorflow`: TensorFlow's own reader and parser agree with ours on a prepared dataset."""

import hashlib
import json
import subprocess
import sys
import tempfile

from pipelines.local.demo import draw_images
from tests.support.channels import draw_lights
from tests.support.image_sets import contents, prepared
from trainer.data.dataset import SPLITS

READER = """
import hashlib, json, sys
import tensorflow as tf

features = {name: tf.io.FixedLenFeature([], tf.string) for name in ("encoded", "format", "class/text", "filename")}
features |= {name: tf.io.FixedLenFeature([], tf.int64) for name in ("height", "width", "class/label")}
for record in tf.data.TFRecordDataset(sys.argv[1:]):
    parsed = tf.io.parse_single_example(record, {f"image/{name}": kind for name, kind in features.items()})
    example = {name: parsed[f"image/{name}"].numpy() for name in features}
    assert tf.io.decode_jpeg(example["encoded"]).shape == (example["height"], example["width"], 3)
    checksum = hashlib.sha256(example["encoded"]).hexdigest()
    name, text = example["filename"].decode(), example["class/text"].decode()
    print(json.dumps([name, text, int(example["class/label"]), checksum]))
"""


LIST_READER = """
import json, sys
import tensorflow as tf

kinds = {"filename": tf.string, "class/text": tf.string, "class/label": tf.int64}
for record in tf.data.TFRecordDataset(sys.argv[1:]):
    features = {f"image/{name}": tf.io.VarLenFeature(kind) for name, kind in kinds.items()}
    parsed = tf.io.parse_single_example(record, features)
    (name,), texts, ids = (parsed[f"image/{name}"].values.numpy().tolist() for name in kinds)
    print(json.dumps([name.decode(), [text.decode() for text in texts], ids]))
"""


def lists_of_labels(python):
    with tempfile.TemporaryDirectory() as folder:
        table, truth = draw_lights(f"{folder}/images")
        dataset = prepared(table, f"{folder}/out").dataset
        shards = [shard for split in SPLITS for shard in dataset.shard_locations(split)]
        lines = subprocess.check_output([python, "-c", LIST_READER, *shards]).splitlines()
    ours = [
        [name, sorted(labels), sorted(map(dataset.classes.index, labels))] for name, labels in truth.items()
    ]
    theirs = [[name, sorted(texts), ids] for name, texts, ids in map(json.loads, lines)]
    assert sorted(theirs) == sorted(ours)
    print(f"TensorFlow read all {len(ours)} lists of labels alike.")


def main(python):
    with tempfile.TemporaryDirectory() as folder:
        draw_images(f"{folder}/images", per_class=20)
        dataset = prepared(f"{folder}/images", f"{folder}/out").dataset
        shards = [shard for split in SPLITS for shard in dataset.shard_locations(split)]
        theirs = sorted(
            map(json.loads, subprocess.check_output([python, "-c", READER, *shards]).splitlines())
        )
        ours = sorted(
            [name, stored.label, dataset.classes.index(stored.label), hashlib.sha256(stored.jpeg).hexdigest()]
            for name, stored in contents(dataset).items()
        )
    assert theirs == ours and len(ours) == 80
    print(f"TensorFlow read all {len(ours)} records alike.")


if __name__ == "__main__":
    main(sys.argv[1])
    lists_of_labels(sys.argv[1])
