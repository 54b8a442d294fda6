"""The first release's code, as a peer for benchmarks."""

import subprocess
from pathlib import Path

RELEASE = "d834a92"
CHECKOUT = Path(__file__).resolve().parent.parent


def released_code(folder: Path) -> Path:
    """Unpacks the release under `folder`, and returns what belongs on PYTHONPATH.

    Start its programs outside the checkout: Python looks in the working directory first.
    """
    code = folder / RELEASE
    if not code.exists():
        archive = subprocess.run(
            ["git", "archive", RELEASE], cwd=CHECKOUT, check=True, stdout=subprocess.PIPE
        )
        code.mkdir(parents=True)
        subprocess.run(["tar", "-x", "-C", str(code)], input=archive.stdout, check=True)
    return code
