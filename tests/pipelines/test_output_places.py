"""A command checks the place that it is to write to before it does any work."""

import json
import shlex
import subprocess
import sys
from pathlib import Path

import pytest

from tests.support.colours import Runs, draw
from trainer import storage
from trainer.errors import InputError

pytest_plugins = ["tests.support.services.project"]

# Each ends with its option. The data is absent, so a command that began with its work would say that instead.
WRITERS = [
    "demo --out",
    "run absent --out",
    "prepare absent --out",
    "audit absent --out",
    "train absent --out",
    "job absent --out",
    "compile --pipeline absent.py:pipeline --out",
    "export {model} --dataset absent --out",
    "drift {model} absent --report",
    "predict {model} absent --heatmaps",
    "batch default gs://absent/images --out",
    "init --project some-project --config",
]
EACH_COMMAND = """
import contextlib, json, sys
from pipelines.cli.main import main
for words in json.loads(sys.argv[1]):
    sys.argv = ["shardline", *words, "--json"]
    with contextlib.suppress(SystemExit):
        main()
"""


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    folder = tmp_path_factory.mktemp("places")
    runs = Runs(folder / "out", draw(folder / "images"))
    runs.run()
    return runs


@pytest.mark.parametrize("writer", WRITERS)
def test_a_place_below_a_file_is_refused(writer, runs, cli):
    Path("notes").write_text("mine")
    words = writer.format(model=runs.registry.champion().model).split()
    said = cli(*words, "notes/new.csv", status=2)["error"]
    assert said.startswith(f"Cannot write to {Path.cwd()}/notes/new.csv")
    assert said.endswith(f"{Path.cwd()}/notes is not a folder. Choose another {words[-1]}.")


def test_a_read_only_disk_is_named_with_the_option(cold, runs):
    mount = f"mount --bind -o ro {shlex.quote(runs.root)} {shlex.quote(runs.root)}"
    if subprocess.run(["sh", "-c", f"unshare -rm {mount}"], capture_output=True).returncode:
        pytest.skip("this machine lets no test mount a disk of its own")
    model = runs.registry.champion().model
    commands = [[*writer.format(model=model).split(), f"{runs.root}/new.csv"] for writer in WRITERS]
    commands += [[*writer.split(), runs.root] for writer in ("clean --out", "models promote 1 --out")]
    readers = [[*reader.split(), runs.root] for reader in ("clean --dry-run --out", "models list --out")]
    python = shlex.join([sys.executable, "-c", EACH_COMMAND, json.dumps(commands + readers)])
    done = subprocess.run(["unshare", "-rm", "sh", "-c", f"{mount}; {python}"], capture_output=True)
    errors = [json.loads(line).get("error") for line in done.stdout.splitlines()]
    assert errors[len(commands) :] == [None, None]
    for words, said in zip(commands, errors, strict=False):
        assert words[-1] in said and said.endswith(f"read-only file system. Choose another {words[-2]}.")


def test_a_bucket_that_may_only_be_read_is_refused(bucket, storage_service):
    storage_service.deny(bucket, "storage.objects.create")
    with pytest.raises(InputError, match=f"Cannot write to {bucket}/page.html.*choose another --report"):
        storage.require_writable(f"{bucket}/page.html", "--report", is_file=True)


def test_the_check_leaves_nothing_behind(bucket):
    for root in (bucket, str(Path.cwd())):
        storage.require_writable(f"{root}/new/folder", "--out")
        assert not list(storage.list_files(root)) and not storage.list_folders(root)


def test_a_broken_link_and_a_name_that_is_too_long_are_refused():
    Path("link").symlink_to("gone")
    for place, words in (("link", "link is not a folder"), ("n" * 300, "name too long")):
        with pytest.raises(InputError, match=f"{words}. Choose another --out"):
            storage.require_writable(place, "--out")
