"""Temporary folders that do not pile up when their processes are killed.

Each holds a locked file, and the lock ends with the last process that has it. Making a folder removes those beside
it whose locks have ended. A process id could not tell this, since containers may share a disk.
"""

import contextlib
import fcntl
import os
import shutil
import tempfile
import weakref
from pathlib import Path

PREFIX = "shardline-"
LOCK = ".shardline-temporary"
SHORT_PARENT = "/tmp"  # for sockets, whose paths may have only about 100 characters


class TemporaryFolder:
    """It is removed at the end of a `with` block, which gives its path, or when nothing refers to it any more.

    A child process that inherits the descriptor `lock` keeps the folder if this process is killed.
    """

    def __init__(self, kind: str = "", parent: str = "") -> None:
        parent = os.path.abspath(parent or tempfile.gettempdir())
        remove_abandoned(parent)
        self.path = tempfile.mkdtemp(prefix=PREFIX + kind, dir=parent)
        self.lock, unlocked = tempfile.mkstemp(prefix=".", dir=self.path)
        self.remove = weakref.finalize(self, _release, self.path, self.lock, os.getpid())
        with contextlib.suppress(OSError):  # without locks, the folder is never taken for abandoned
            fcntl.flock(self.lock, fcntl.LOCK_EX)
            os.rename(unlocked, os.path.join(self.path, LOCK))  # only now, so that nobody sees it unlocked

    def __enter__(self) -> str:
        return self.path

    def __exit__(self, *error: object) -> None:
        self.remove()


def remove_abandoned(parent: str) -> None:
    """Removes this user's temporary folders in `parent` that no process holds, nor any folder inside them."""
    for folder in Path(parent).glob(f"{PREFIX}*"):
        with contextlib.suppress(OSError):  # it has no lock file, or the lock is held
            if folder.is_symlink() or folder.stat().st_uid != os.geteuid():
                continue
            _require_unlocked(folder / LOCK)
            for lock in folder.glob(f"*/**/{LOCK}"):
                _require_unlocked(lock)
            _remove(str(folder))


def _require_unlocked(lock: Path) -> None:
    with lock.open("rb") as file:
        fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)


def _release(folder: str, lock: int, owner: int) -> None:
    if os.getpid() == owner:  # and not a fork of it
        os.close(lock)
        _remove(folder)


def _remove(folder: str) -> None:
    """The lock file goes last, so that a removal which is cut short is finished later."""
    with contextlib.suppress(OSError):
        for entry in list(os.scandir(folder)):
            if entry.is_dir(follow_symlinks=False):
                shutil.rmtree(entry, ignore_errors=True)
            elif entry.name != LOCK:
                os.unlink(entry)
    shutil.rmtree(folder, ignore_errors=True)
