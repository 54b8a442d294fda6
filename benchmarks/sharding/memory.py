"""Trains, saves and resumes 8 GB of state on four ranks. Reports each rank's memory, and how long a save takes.

    python -m benchmarks.sharding.memory

The first launch trains five steps and saves after the third. The second resumes from that, and saves after the sixth.
Each ends with a plain, synchronous `torch.distributed.checkpoint.save` of the same state to the same disk.
"""

import argparse
import json
import os
import shutil
import sys
import tempfile
from pathlib import Path

from benchmarks.sharding import large_tables
from tests.support.sharding import on_ranks, sharded_job
from trainer.workspace.job import Job

RANKS, EVERY, COMPARED_AT = 4, 3, 5


def launch(job: Job, rows: int, steps: int, saved_at: int) -> tuple[dict, list]:
    plan = {"rows": rows, "steps": steps, "saved_at": saved_at, "compared_at": COMPARED_AT}
    os.environ["PLAN"] = json.dumps(plan)
    assert on_ranks(job, RANKS) == 0
    shutil.rmtree(job.model)
    reports = [json.loads(Path(f"report-{rank}.json").read_text()) for rank in range(RANKS)]
    first = reports[0]

    def most(field: str, key: str | int, unit: float = 1) -> float:
        return round(max(report[field][key] for report in reports) / unit, 2)

    result = {
        "resumed_from_step": first["start"],
        "state_gb": round(sum(report["state_bytes"] for report in reports) / 1e9, 2),
        "peak_gb_of_a_rank": {name: most("peak_bytes", name, 1e9) for name in first["peak_bytes"]},
        "seconds": {name: most("seconds", name) for name in first["seconds"]},
        "seconds_held_up": most("gaps", saved_at - first["start"]),
        "seconds_of_each_step": [most("steps", at) for at in range(len(first["steps"]))],
    }
    return result, [report["checksums"] for report in reports]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--gigabytes", type=float, default=8)
    gigabytes = parser.parse_args().gigabytes
    row_bytes = large_tables.TABLES * large_tables.WIDTH * 4 * 3  # a weight and two moments
    rows = (int(gigabytes * 1e9 / row_bytes) // RANKS + 1) * RANKS
    with tempfile.TemporaryDirectory() as folder:
        os.chdir(folder)
        loop = {"entry_point": "large_tables:train", "code": large_tables.__file__}
        job = sharded_job(**loop, checkpoint_every_steps=EVERY, checkpoint_every_seconds=3600)
        first, expected = launch(job, rows, steps=COMPARED_AT, saved_at=EVERY)
        second, resumed = launch(job, rows, steps=2 * EVERY + 1, saved_at=2 * EVERY)
    print(json.dumps({"first": first, "resumed": second, "identical": resumed == expected}, indent=1))
    peak = max(*first["peak_gb_of_a_rank"].values(), *second["peak_gb_of_a_rank"].values())
    sys.exit(resumed != expected or second["resumed_from_step"] != EVERY or peak >= max(4, gigabytes / 2))


if __name__ == "__main__":
    main()
