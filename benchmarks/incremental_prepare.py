"""Adding 1% to a prepared set must take under a tenth of the first time, starting Python included."""

import argparse
import sys
import tempfile
from pathlib import Path

from benchmarks.timed_prepare import photos_in, timed_prepare, write_copies


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("photos", type=Path, help="a folder of JPEGs, copied until there are enough")
    parser.add_argument("--images", type=int, default=20_000)
    options = parser.parse_args()
    photos, count, added = photos_in(options.photos), options.images, options.images // 100
    with tempfile.TemporaryDirectory() as scratch:
        data, out = Path(scratch, "data"), Path(scratch, "out")
        write_copies(photos, data, range(count), classes=20)
        first = timed_prepare(data, out)
        write_copies(photos, data, range(count, count + added), classes=20)
        second = timed_prepare(data, out)
    for run in (first, second):
        print(f"{run['converted']:,} converted in {run['whole']:.2f} s ({run['work']:.2f} s after imports)")
    ratio = second["whole"] / first["whole"]
    print(f"Second run / first run: {ratio:.3f} (target: under 0.1)")
    sys.exit(ratio >= 0.1 or second["converted"] != added)


if __name__ == "__main__":
    main()
