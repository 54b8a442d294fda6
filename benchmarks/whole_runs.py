"""Whole runs on splits of one set of images. They share their embeddings, so their times mean nothing."""

import csv
import subprocess
import sys
from pathlib import Path

from tests.support import command

EMBEDDINGS = "image-classifier/datasets/embeddings"


def predictions(images: Path, out: Path, settings: dict[str, object]) -> list[dict[str, str]]:
    """The test rows of the run's predictions.csv. A run that is in `out` already is not repeated."""
    if not list(out.glob("*/runs/*/predictions.csv")):
        (shared := out.parent / "embeddings").mkdir(parents=True, exist_ok=True)
        if not (link := out / EMBEDDINGS).is_symlink():
            link.parent.mkdir(parents=True, exist_ok=True)
            link.symlink_to(shared)
        done = subprocess.run(
            command("run", images, "--out", out, **settings), capture_output=True, text=True
        )
        (out / "printed.txt").write_text(done.stdout)
        if done.returncode:
            sys.exit(done.stderr[-3000:])
    with max(out.glob("*/runs/*/predictions.csv")).open(encoding="utf-8-sig", newline="") as table:
        return [row for row in csv.DictReader(table) if row["split"] == "test"]
