"""Preparing from a zip or from Parquet must take at most 1.3 times as long as from loose files."""

import argparse
import json
import resource
import shutil
import statistics
import sys
import tarfile
import tempfile
import zipfile
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq

from benchmarks.timed_prepare import photos_in, timed_prepare, write_copies

LIMIT, CLASSES = 1.3, 20


def write_zip(loose: Path, to: Path) -> None:
    with zipfile.ZipFile(to, "w", zipfile.ZIP_DEFLATED, compresslevel=1) as archive:
        for file in sorted(loose.rglob("*.jpg")):
            archive.write(file, file.relative_to(loose))


def write_tar(loose: Path, to: Path) -> None:
    with tarfile.open(to, "w:gz", compresslevel=1) as archive:
        archive.add(loose, "photos")


def write_parquet(loose: Path, to: Path) -> None:
    """As one row group, which is the worst case for memory."""
    names = sorted(folder.name for folder in loose.iterdir())
    rows = [
        {"image": {"bytes": file.read_bytes(), "path": file.name}, "label": names.index(file.parent.name)}
        for file in sorted(loose.rglob("*.jpg"))
    ]
    features = {"image": {"_type": "Image"}, "label": {"names": names, "_type": "ClassLabel"}}
    metadata = {"huggingface": json.dumps({"info": {"features": features}})}
    pq.write_table(pa.Table.from_pylist(rows, metadata=metadata), to)


WRITERS = {"zip": write_zip, "parquet": write_parquet, "tar.gz": write_tar}


def measured(data: Path, out: Path, count: int) -> dict:
    before = resource.getrusage(resource.RUSAGE_CHILDREN)
    run = timed_prepare(data, out)
    after = resource.getrusage(resource.RUSAGE_CHILDREN)
    shutil.rmtree(out)
    if run["converted"] != count:
        sys.exit(f"{data} gave {run['converted']:,} images, not {count:,}.")
    return run | {"cpu": after.ru_utime + after.ru_stime - before.ru_utime - before.ru_stime}


def compare(photos: list[bytes], count: int, rounds: int, kinds: list[str]) -> bool:
    with tempfile.TemporaryDirectory() as scratch:
        sources = {"loose": Path(scratch, "loose")} | {
            kind: Path(scratch, f"photos.{kind}") for kind in kinds
        }
        write_copies(photos, sources["loose"], range(count), CLASSES)
        for kind in kinds:
            WRITERS[kind](sources["loose"], sources[kind])
        runs: dict[str, list[dict]] = {kind: [] for kind in sources}
        for turn in range(rounds):
            for kind in list(sources)[:: -1 if turn % 2 else 1]:
                runs[kind].append(measured(sources[kind], Path(scratch, "out"), count))
    passed = True
    for kind, own in runs.items():
        wall, cpu, scan, memory = (
            statistics.median(run[key] for run in own) for key in ("whole", "cpu", "scan", "memory")
        )
        by_wall, by_cpu = (
            statistics.median(run[key] / loose[key] for run, loose in zip(own, runs["loose"], strict=True))
            for key in ("whole", "cpu")
        )
        print(
            f"{count:,} images, {kind}: {wall:.1f} s ({by_wall:.2f} of loose), {cpu:.1f} CPU s ({by_cpu:.2f}), "
            f"scan {scan:.2f} s, {memory / 2**20:,.0f} MiB",
            flush=True,
        )
        passed &= kind == "tar.gz" or by_wall <= LIMIT
    return passed


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("photos", type=Path, help="a folder of JPEGs, copied until there are enough")
    parser.add_argument("--images", type=int, nargs="+", default=[2_000, 20_000])
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--kinds", nargs="+", choices=list(WRITERS), default=list(WRITERS))
    options = parser.parse_args()
    photos = photos_in(options.photos)
    passed = [compare(photos, count, options.rounds, options.kinds) for count in options.images]
    sys.exit(not all(passed))


if __name__ == "__main__":
    main()
