"""Takes the arguments of Google's CustomJob launcher, and runs the job on this machine."""

import argparse
import json
import sys
from pathlib import Path

from pipelines.local.job import stand_in
from trainer.workspace.failure import find_failure
from trainer.workspace.job import Job


def main() -> None:
    parser = argparse.ArgumentParser()
    parser.add_argument("--payload", required=True)
    parser.add_argument("--gcp_resources", required=True, type=Path)
    arguments, _ = parser.parse_known_args()
    pool = json.loads(arguments.payload)["job_spec"]["worker_pool_specs"][0]
    job = Job.model_validate_json(stand_in.program_of(pool)["args"][-1])
    if find_failure(job.run) or not stand_in.run_job(stand_in.parse_payload(arguments.payload)):
        sys.exit(1)
    arguments.gcp_resources.parent.mkdir(parents=True, exist_ok=True)
    arguments.gcp_resources.write_text('{"resources": []}')


if __name__ == "__main__":
    main()
