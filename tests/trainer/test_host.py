"""Sharing a machine with other programs: its threads, and its folder for temporary files."""

import os
import re
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest
import torch

from pipelines.local.runner import run_module
from tests.support import CHECKOUT
from tests.support.sharding import sharded_job
from trainer.export.runtime import Runtime
from trainer.host import machine, processes
from trainer.host.temporary import TemporaryFolder, remove_abandoned
from trainer.session import Session

HOLDER = """
import sys
from trainer.host.temporary import TemporaryFolder
with TemporaryFolder(parent=sys.argv[1]) as folder:
    open(f"{folder}/file", "w").close()
    print(folder, flush=True)
    input()
"""


@pytest.mark.parametrize(
    ("value", "threads"), [("3", 3), ("2,1", 2), ("64", 4), ("", 4), ("0", 4), ("many", 4)]
)
def test_omp_num_threads_limits_training(value, threads, monkeypatch, request):
    before = torch.get_num_threads()
    request.addfinalizer(lambda: torch.set_num_threads(before))
    monkeypatch.setattr(machine, "cpu_count", lambda: 8)
    monkeypatch.setenv(machine.REPLICAS_VARIABLE, "2")
    monkeypatch.setenv("OMP_NUM_THREADS", value)
    with Session(sharded_job(), lambda: None) as session:
        assert (torch.get_num_threads(), session.cpus) == (threads, 4)  # the loader keeps its workers


def test_omp_num_threads_limits_an_exported_model(monkeypatch):
    monkeypatch.setattr(machine, "cpu_count", lambda: 8)
    monkeypatch.setenv("OMP_NUM_THREADS", "3")
    graph = next((CHECKOUT / "tests/fixtures/v2").rglob("model.onnx")).read_bytes()
    assert Runtime(graph, 16)._session.get_session_options().intra_op_num_threads == 3


@pytest.fixture
def holder():
    """Starts a process that holds a temporary folder, and returns both."""
    started = []

    def start(parent):
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
        started.append(subprocess.Popen([sys.executable, "-c", HOLDER, parent], text=True, **pipes))
        return started[-1], Path(started[-1].stdout.readline().strip())

    yield start
    for process in started:
        process.kill()
        process.communicate()


def kill(process):
    process.kill()
    process.wait()


def test_only_a_dead_holders_folder_is_removed(cold, holder, tmp_path):
    (own := tmp_path / "shardline-demo").mkdir()
    (_, live), (killed, left) = holder(tmp_path), holder(tmp_path)
    kill(killed)
    assert (left / "file").exists()
    with TemporaryFolder(parent=str(tmp_path)) as first, TemporaryFolder(parent=str(tmp_path)):
        assert os.path.isdir(first)
    assert set(tmp_path.iterdir()) == {own, live} and (live / "file").exists()


def test_a_folder_stays_while_a_process_holds_one_inside_it(cold, holder, tmp_path):
    parent, outer = holder(tmp_path)
    child, inner = holder(outer)
    kill(parent)
    remove_abandoned(str(tmp_path))
    assert (inner / "file").exists()
    kill(child)
    remove_abandoned(str(tmp_path))
    assert not outer.exists()


@pytest.mark.usefixtures("forking")
def test_a_fork_leaves_its_parents_folder(tmp_path):
    folder = TemporaryFolder(parent=str(tmp_path))
    if not (child := os.fork()):
        folder.remove()
        os._exit(0)
    os.waitpid(child, 0)
    assert os.path.isdir(folder.path)
    del folder
    assert not list(tmp_path.iterdir())


def test_what_the_processes_of_a_run_leave_goes_with_the_run(cold, tmp_path, monkeypatch):
    (temporary := tmp_path / "temporary").mkdir()
    monkeypatch.setattr(tempfile, "tempdir", str(temporary))
    monkeypatch.setenv("TMPDIR", str(temporary))
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))
    Path("untidy.py").write_text("import tempfile; tempfile.mkdtemp()")
    run_module("untidy", {}, str(tmp_path / "run"))
    assert not list(temporary.iterdir())


def test_the_processes_of_a_run_end_when_its_command_is_killed(cold, holder, tmp_path, monkeypatch):
    command, _ = holder(tmp_path)
    monkeypatch.setenv(processes.OWNER_VARIABLE, str(command.pid))
    program = (
        "import subprocess, time; from trainer.host import processes; processes.end_with_owner(); "
        "subprocess.Popen(['sleep', '100']); print(flush=True); time.sleep(100)"
    )
    with subprocess.Popen([sys.executable, "-c", program], stdout=subprocess.PIPE) as runner:
        runner.stdout.readline()
        kill(command)
        runner.communicate(timeout=60)  # its output ends only when its child has ended too
    assert runner.returncode == 1


def test_no_module_makes_a_temporary_folder_that_a_kill_would_leave():
    makers = [
        file.relative_to(CHECKOUT).as_posix()
        for package in ("trainer", "components", "pipelines")
        for file in (CHECKOUT / package).rglob("*.py")
        if re.search("mkdtemp|TemporaryDirectory", file.read_text())
    ]
    assert makers == ["trainer/host/temporary.py"]
