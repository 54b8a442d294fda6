"""Preparation against a parallel tf.data converter that does the same resize. Imports are timed in neither."""

import argparse
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path

from benchmarks.timed_prepare import photos_in, timed_prepare, write_copies

PEER = """
import glob, os, sys, time
os.environ["TF_CPP_MIN_LOG_LEVEL"] = "3"
import tensorflow as tf

def convert(path):
    image = tf.io.decode_jpeg(tf.io.read_file(path), channels=3)
    shape = tf.cast(tf.shape(image)[:2], tf.float32)
    size = tf.cast(tf.round(shape * tf.minimum(1.0, 256 / tf.reduce_min(shape))), tf.int32)
    image = tf.saturate_cast(tf.round(tf.image.resize(image, size, antialias=True)), tf.uint8)
    return path, tf.io.encode_jpeg(image, quality=90, chroma_downsampling=True)

begun = time.perf_counter()
paths = tf.data.Dataset.from_tensor_slices(glob.glob(sys.argv[1] + "/*/*.jpg"))
converted = paths.map(convert, num_parallel_calls=tf.data.AUTOTUNE).prefetch(tf.data.AUTOTUNE)
with tf.io.TFRecordWriter(sys.argv[2]) as writer:
    for path, jpeg in converted.as_numpy_iterator():
        example = tf.train.Example()
        example.features.feature["image/encoded"].bytes_list.value.append(jpeg)
        example.features.feature["image/class/text"].bytes_list.value.append(path.split(b"/")[-2])
        writer.write(example.SerializeToString())
print(time.perf_counter() - begun)
"""


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("photos", type=Path, help="a folder of JPEGs, copied until there are enough")
    parser.add_argument("--tensorflow-python", required=True, help="a Python that has TensorFlow")
    parser.add_argument("--images", type=int, default=3000)
    parser.add_argument("--rounds", type=int, default=3)
    options = parser.parse_args()
    ratios = []
    with tempfile.TemporaryDirectory() as scratch:
        data = Path(scratch, "data")
        write_copies(photos_in(options.photos), data, range(options.images), classes=10)
        for number in range(options.rounds):
            ours = timed_prepare(data, Path(scratch, f"out-{number}"))["work"]
            command = [options.tensorflow_python, "-c", PEER, data, Path(scratch, "peer.tfrecord")]
            peer = float(subprocess.check_output(command))
            print(f"Shardline {options.images / ours:.0f} images/s, tf.data {options.images / peer:.0f}")
            ratios.append(peer / ours)
    print(f"Shardline / tf.data: median {statistics.median(ratios):.2f} (target: at least 1.5)")
    sys.exit(statistics.median(ratios) < 1.5)


if __name__ == "__main__":
    main()
