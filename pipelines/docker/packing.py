"""Packs Shardline's own code for the cloud. It reads the installed files, so it needs no checkout."""

import hashlib
import importlib.metadata
import io
import json
import subprocess
import sys
import tarfile
from collections.abc import Mapping
from pathlib import Path

from trainer.host.temporary import TemporaryFolder

HERE = Path(__file__).parent
INSTALLED = HERE.parents[1]
SHIPPED_SUFFIXES = (".py", ".html", ".css", ".js", ".txt", ".toml")
# Later releases would replace the protobuf 3 and NumPy 1 that Google's pre-built containers rest on.
PREBUILT_LIMITS = ("tensorboard<2.21", "opencv-python-headless<4.12")

Files = dict[str, bytes]


def build_context(target: str) -> Files:
    """Only the files that the Dockerfile's target reads, so that a change to a step rebuilds no GPU image."""
    steps = ("components", "pipelines", "shardline") if target == "cpu" else ()
    files = _packages("trainer", *steps)
    files[f"pipelines/docker/{target}-lock.txt"] = (HERE / f"{target}-lock.txt").read_bytes()
    return files | {"Dockerfile": (HERE / "Dockerfile").read_bytes()}


def trainer_project() -> Files:
    """The trainer alone as a Setuptools project. It does not require torch, so the container keeps its own."""
    pyproject = f"""\
[build-system]
requires = ["setuptools>=61"]
build-backend = "setuptools.build_meta"

[project]
name = "shardline-trainer"
version = "{importlib.metadata.version("shardline")}"
requires-python = ">=3.10"
dependencies = {json.dumps([*requirements("trainer"), *PREBUILT_LIMITS])}

[tool.setuptools.packages.find]
include = ["trainer*"]
"""
    return _packages("trainer") | {"pyproject.toml": pyproject.encode()}


def requirements(name: str) -> list[str]:
    return _entries(f"requirements/{name}.txt")


def locked(target: str) -> dict[str, str]:
    """The version of each library in that image, except PyTorch and its CUDA libraries."""
    return dict(line.split("==") for line in _entries(f"{target}-lock.txt"))


def _entries(file: str) -> list[str]:
    lines = (HERE / file).read_text().splitlines()
    return [line for line in lines if line and not line.startswith("#")]


def build_sdist(project: Files) -> tuple[str, bytes]:
    """The source distribution's file name and content."""
    with TemporaryFolder() as folder:
        for name, content in project.items():
            Path(folder, name).parent.mkdir(parents=True, exist_ok=True)
            Path(folder, name).write_bytes(content)
        build = "from setuptools import build_meta; build_meta.build_sdist('dist')"
        done = subprocess.run([sys.executable, "-c", build], cwd=folder, capture_output=True, text=True)
        if done.returncode:
            raise OSError(f"Setuptools could not build the trainer's package:\n{done.stderr[-2000:]}")
        (sdist,) = Path(folder, "dist").iterdir()
        return sdist.name, sdist.read_bytes()


def archive(files: Files) -> bytes:
    buffer = io.BytesIO()
    with tarfile.open(fileobj=buffer, mode="w:gz") as tar:
        for name, content in sorted(files.items()):
            member = tarfile.TarInfo(name)
            member.size = len(content)
            tar.addfile(member, io.BytesIO(content))
    return buffer.getvalue()


def content_hash(files: Mapping[str, bytes]) -> str:
    """Hashes the files' names and contents. An archive's bytes would not do, since they hold a timestamp."""
    hashes = {name: hashlib.sha256(content).hexdigest() for name, content in files.items()}
    return hashlib.sha256(json.dumps(hashes, sort_keys=True).encode()).hexdigest()[:24]


def _packages(*names: str) -> Files:
    return {
        path.relative_to(INSTALLED).as_posix(): path.read_bytes()
        for name in names
        for path in (INSTALLED / name).rglob("*")
        if path.suffix in SHIPPED_SUFFIXES and not path.name.startswith(".")
    }
