"""The workers of a command that runs no pipeline: the same work units, in processes on this machine."""

import functools
import json
from pathlib import Path

import numpy as np

from components.datasets import staging
from components.datasets.listing import Listing
from components.datasets.work_units import convert_units, plan_units
from components.platforms.local import worker_settings, workers_at_once
from pipelines.local.following import follow
from trainer.host import processes, progress
from trainer.host.parallel import process_map
from trainer.host.temporary import TemporaryFolder
from trainer.settings import Settings, parse_settings
from trainer.workspace import LOG, UNITS

REQUEST = "request.json"


def convert_in_processes(listing: Listing, settings: Settings, datasets: str) -> int:
    """Stages the new images if `prepare_workers` asks for several workers. Returns how many distinct ones."""
    with (temporary := TemporaryFolder()) as folder:
        scratch = Path(folder)
        if not (count := plan_units(listing, settings, datasets, str(scratch / UNITS), most=0)):
            return 0
        before = set(staging.staged_locations(datasets))
        request = {"count": count, "settings": settings.model_dump(mode="json", exclude_unset=True)}
        (scratch / REQUEST).write_text(json.dumps(request))
        progress.say(f"Converting images with {count} workers.")
        if follow(__name__, temporary, scratch / LOG):
            # If the fault lasts, preparing meets it too, and reports it.
            progress.warn("A worker failed, so the images that are left are converted without workers.")
    chunks = staging.load_chunks(set(staging.staged_locations(datasets)) - before)
    image_ids = [chunk.pixels["image_id"].copy() for chunk in chunks]
    return len(np.unique(np.concatenate(image_ids))) if image_ids else 0


def _convert(count: int, settings: Settings, worker: int) -> None:
    progress.report_as_part("Converting images", worker, count)
    convert_units(str(Path(UNITS).absolute()), worker, worker_settings(settings, count))


def main() -> None:
    from pipelines.local import workers  # by this name, the workers' processes can import their function

    processes.end_with_owner()
    request = json.loads(Path(REQUEST).read_text())
    count = request["count"]
    work = functools.partial(workers._convert, count, parse_settings(request["settings"]))
    list(process_map(work, range(count), min(count, workers_at_once())))


if __name__ == "__main__":
    main()
