"""`make check-tensorflow`: TensorFlow's own reader and parser agree with ours on a prepared dataset."""

import hashlib
import json
import subprocess
import sys
import tempfile

from pipelines.local.demo import draw_images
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
