"""Keeps the package that a model brings apart from the program that loads it."""

import sys
import threading
from types import ModuleType

_lock = threading.RLock()


class OwnModules:
    """Inside `with`, imports find the model's copy of its package; outside, the caller's own, if there is one.

    A notebook may be editing a newer version of that package, and two models may each bring their own.
    """

    def __init__(self, architecture: str) -> None:
        self._package = architecture.partition(":")[0].partition(".")[0]
        self._modules: dict[str, ModuleType] = {}
        self._folders: list[str] = []
        self._callers_path: list[str] = []

    def __enter__(self) -> None:
        _lock.acquire()
        self._exchange_modules()
        self._callers_path = list(sys.path)
        sys.path[:0] = self._folders

    def __exit__(self, *error: object) -> None:
        self._folders = [folder for folder in sys.path if folder not in self._callers_path]
        for folder in self._folders:
            sys.path.remove(folder)
        self._exchange_modules()
        _lock.release()

    def _exchange_modules(self) -> None:
        prefix = f"{self._package}."
        names = [name for name in list(sys.modules) if name == self._package or name.startswith(prefix)]
        held = {name: sys.modules.pop(name) for name in names}
        sys.modules.update(self._modules)
        self._modules = held
