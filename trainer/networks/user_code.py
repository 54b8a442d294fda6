"""Packs a user's own package into a zip that travels with the job and the model, and imports from it."""

import importlib
import io
import sys
import traceback
import zipfile
from collections.abc import Callable
from typing import Any

from trainer import storage
from trainer.errors import InputError
from trainer.host import gpu_faults
from trainer.host.temporary import PREFIX, TemporaryFolder
from trainer.settings import Settings
from trainer.storage.backend import Outage

MAX_BYTES = 50 << 20
MOST_CHARACTERS = 300
FOLDER_KIND = "code-"
FOLDER_PREFIX = PREFIX + FOLDER_KIND
# The user's code runs in the same process as these packages, so it cannot use their names.
OUR_PACKAGES = {"trainer", "components", "pipelines", "shardline"}

_installed: list[TemporaryFolder] = []  # kept until this process ends, since code may import at any time


def check(settings: Settings) -> None:
    """Refuses code that cannot travel with the job, without running any of it."""
    if settings.code != "none":
        pack(settings.code)


def pack(location: str) -> bytes:
    """Zips a package folder or a .py file, or reads a zip of either. The same files give the same bytes."""
    location = storage.absolute(location)
    packed = _zipped(location)
    try:
        taken = sorted(_top_level_names(packed) & OUR_PACKAGES)
    except zipfile.BadZipFile:
        raise InputError(f"code={location} is not a readable zip. Zip your package again.") from None
    if taken:
        raise InputError(
            f"code={location} brings a package or module named {taken[0]}, and so does Shardline. Rename yours, "
            f"say to my_{taken[0]}, also in its own imports and in the settings code, model and entry_point."
        )
    return packed


def _top_level_names(packed: bytes) -> set[str]:
    paths = zipfile.ZipFile(io.BytesIO(packed)).namelist()
    return {
        path.removeprefix("./").partition("/")[0].removesuffix(".py")
        for path in paths
        if path.endswith(".py")
    }


def _zipped(location: str) -> bytes:
    if single := storage.stat(location):
        entries = [single]
    else:
        entries = [
            entry._replace(path=f"{storage.name(location)}/{entry.path}")
            for entry in storage.list_files(location, skip=_is_clutter)
        ]
    if not any(entry.path.endswith((".py", ".zip")) for entry in entries):
        raise InputError(f"code={location} holds no Python. Name your package's folder, a .py file or a zip.")
    if sum(entry.size for entry in entries) > MAX_BYTES:
        raise InputError(
            f"code={location} is over {MAX_BYTES >> 20} MiB. Keep data and weights outside the package."
        )
    if single and location.endswith(".zip"):
        return storage.read_bytes(location)
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w") as archive:
        for entry in sorted(entries):
            content = storage.read_bytes(storage.join(storage.parent(location), entry.path))
            archive.writestr(zipfile.ZipInfo(entry.path), content)
    return buffer.getvalue()


def load_function(reference: str, packed: bytes | None) -> Callable[..., Any]:
    """Imports `package.module:function`, from the zip when there is one."""
    module, _, function = reference.partition(":")
    try:
        if packed is not None:
            _install(packed, module.partition(".")[0])
        return getattr(importlib.import_module(module), function)
    except Exception as error:  # importing runs the user's code, which may raise anything
        raise InputError(
            f"Cannot load {reference}: {error!r}. Check the name, and set code= to the package's folder."
        ) from None


def is_not_its_fault(error: BaseException) -> bool:
    """Whether a user's function met an outage or a lack of memory, which have their own handling."""
    return isinstance(error, Outage | ConnectionError | TimeoutError) or gpu_faults.is_out_of_memory(error)


def described(error: BaseException) -> str:
    """An error from a user's function in one line, with the place in the user's code."""
    text = " ".join(str(error).split())[:MOST_CHARACTERS].rstrip(".")
    own = [frame for frame in traceback.extract_tb(error.__traceback__) if FOLDER_PREFIX in frame.filename]
    place = f" ({storage.name(own[-1].filename)}, line {own[-1].lineno})" if own else ""
    return f"{type(error).__name__}{text and ': '}{text}{place}"


def _is_clutter(path: str) -> bool:
    return any(part.startswith(".") or part == "__pycache__" for part in path.split("/"))


def _install(packed: bytes, package: str) -> None:
    _installed.append(folder := TemporaryFolder(FOLDER_KIND))
    zipfile.ZipFile(io.BytesIO(packed)).extractall(folder.path)
    sys.path.insert(0, folder.path)
    # A champion and its challenger may bring different versions of one package.
    for name in [name for name in sys.modules if name.partition(".")[0] == package]:
        del sys.modules[name]
    importlib.invalidate_caches()
