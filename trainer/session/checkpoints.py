"""Finds the checkpoint that a training resumes from, and writes new ones in the background."""

import contextlib
import json
import os
import re
import time
from collections.abc import Collection, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

import safetensors.torch
import torch
from safetensors import SafetensorError

from trainer import storage
from trainer.errors import CorruptDataError, DivergedError, InputError
from trainer.host import progress
from trainer.host.temporary import TemporaryFolder
from trainer.session.checkpoint_file import Snapshot, UnreadableCheckpoint
from trainer.session.ranks import Ranks
from trainer.session.state import Misfit, Stateful, host_copy, load
from trainer.storage.disk import PARTIAL_SUFFIX
from trainer.workspace.model_folder import WEIGHTS

ABANDONED_AFTER_SECONDS = 3600
MAX_FAILED_SAVES = 3  # in a row; after that, too much unsaved work is at risk
MANIFEST = "checkpoint.json"  # in the folder of a sharded checkpoint
OTHER_KEY = "it was trained on other data or with other settings"


class Checkpoints:
    """Stores state that is equal on all ranks, as one file from rank 0."""

    def __init__(self, folder: str, key: str, ranks: Ranks | None = None) -> None:
        self._ranks = ranks or Ranks()
        self._folder = folder
        self._key = key
        self._writer = ThreadPoolExecutor(1)
        self._write: Future[None] | None = None
        self._snapshot: Snapshot | None = None
        self._last_good_step = 0
        self._failures: list[Exception] = []  # since the last checkpoint that was stored

    def resume(self, state: Mapping[str, Stateful]) -> int | None:
        """Loads the newest whole checkpoint and returns its step, or None if there are no checkpoints at all."""
        problems = []
        for step, location in reversed(self._list()):
            try:
                self._load(location, state)
            except UnreadableCheckpoint as problem:
                if (
                    step,
                    location,
                ) not in self._list():  # pruned by another run, which has written a newer one
                    return self.resume(state)
                problems.append(f"{location}: {problem}")
            except Misfit as misfit:
                raise InputError(
                    f"The checkpoint of step {step} does not fit this run: {misfit}. Run it as it was, or delete "
                    f"{self._folder} to train from the start."
                ) from None
            else:
                for skipped in problems if self._ranks.rank == 0 else []:
                    progress.warn(f"Skipped the checkpoint {skipped}.")
                self._last_good_step = step
                return step
        if problems:
            raise CorruptDataError(
                f"No checkpoint can be resumed ({'; '.join(problems)}). "
                f"Restore one, or delete {self._folder} to train from the start."
            )
        return None

    @property
    def is_writing(self) -> bool:
        return self._write is not None and not self._write.done()

    def save(self, step: int, state: Any, differing: Collection[str] = ()) -> None:
        """Copies the state aside and writes it in the background, after any write still in progress.

        `differing` has the paths of the values that differ by rank, which only ShardedCheckpoints can store.
        """
        if self._ranks.rank == 0:
            self._make_way()
            self._snapshot = Snapshot.take(self._key, step, state, reuse=self._snapshot)
            self._write = self._writer.submit(self._store, self._snapshot)

    def wait(self) -> None:
        write, self._write = self._write, None
        if write:
            write.result()

    def close(self, error: BaseException | None) -> None:
        """Lets the last write finish, as training ends with this error or without one."""
        self.wait()

    def export(self, weights: Mapping[str, torch.Tensor], model: str) -> dict[str, bytes]:
        """Returns the files of weights that rank 0 has yet to write into the folder `model`."""
        self.wait()
        return {WEIGHTS: safetensors.torch.save(host_copy(weights))} if self._ranks.rank == 0 else {}

    def _list(self) -> list[tuple[int, str]]:
        listed = json.dumps(_checkpoints(self._folder)).encode() if self._ranks.rank == 0 else None
        return [(step, location) for step, location in json.loads(self._ranks.share_bytes(listed) or "")]

    def _read(self, location: str) -> bytes:
        data = None
        if self._ranks.rank == 0:
            with contextlib.suppress(FileNotFoundError):
                data = storage.read_bytes(location)
        if (data := self._ranks.share_bytes(data)) is None:
            raise UnreadableCheckpoint("it cannot be opened")
        return data

    def _load(self, location: str, state: Mapping[str, Stateful]) -> None:
        snapshot = Snapshot.parse(self._read(location), location)
        if snapshot.key != self._key:
            raise UnreadableCheckpoint(OTHER_KEY)
        load(state, self._state_in(snapshot, state))

    def _state_in(self, snapshot: Snapshot, state: Mapping[str, Stateful]) -> dict[str, Any]:
        return snapshot.state()

    def _make_way(self) -> None:
        self.wait()
        if len(self._failures) >= MAX_FAILED_SAVES:
            raise OSError(
                f"{len(self._failures)} checkpoints in a row could not be saved in {self._folder}: "
                f"{self._failures[-1]}. Mend that, and the same command continues from the last one."
            ) from self._failures[-1]

    def _store(self, snapshot: Snapshot) -> None:
        if snapshot.has_nan():
            raise diverged(snapshot.step)
        self._say(f"Saving the checkpoint of step {snapshot.step}")
        try:
            with TemporaryFolder() as scratch:
                file = os.path.join(scratch, "checkpoint")
                snapshot.write(file)
                storage.upload(file, storage.join(self._folder, f"step-{snapshot.step:09d}.safetensors"))
        except (OSError, SafetensorError) as error:
            self._failed(snapshot.step, error)
        else:
            self._succeeded(snapshot.step)

    def _succeeded(self, step: int) -> None:
        self._failures.clear()
        self._say(f"Saved the checkpoint of step {step}")
        if self._ranks.rank == 0:
            with contextlib.suppress(OSError):  # the next save prunes again
                self._prune(before=self._last_good_step)
        self._last_good_step = step

    def _failed(self, step: int, error: Exception) -> None:
        self._failures.append(error)
        if self._ranks.rank == 0:
            progress.warn(
                f"Could not save the checkpoint of step {step} in {self._folder}: {error}. Earlier ones are kept."
            )

    def _say(self, line: str) -> None:
        if self._ranks.rank == 0:
            print(line, flush=True)

    def _prune(self, before: int) -> None:
        old_folders = set()
        for entry in list(storage.list_files(self._folder)):
            name, slash, _ = entry.path.partition("/")
            is_old = (step := step_of(name)) is not None and step < before
            abandoned = (
                entry.path.endswith(PARTIAL_SUFFIX) and time.time() - entry.modified > ABANDONED_AFTER_SECONDS
            )
            if is_old and slash:
                old_folders.add(name)
            elif is_old or abandoned:
                storage.delete(storage.join(self._folder, entry.path))
        for name in old_folders:
            self._delete(storage.join(self._folder, name))

    def _delete(self, folder: str) -> None:
        storage.delete(storage.join(folder, MANIFEST))  # first, so that a kill leaves none that looks damaged
        storage.delete_folder(folder)


def diverged(step: int) -> DivergedError:
    return DivergedError(
        f"Training diverged: the loss or the weights are not finite by step {step}. "
        "Lower learning_rate, or set precision=fp32."
    )


def newest_checkpoint(folder: str) -> str | None:
    found = _checkpoints(folder)
    return found[-1][1] if found else None


def step_of(name: str) -> int | None:
    """Returns the step in the name of a checkpoint's file, or of a sharded one's folder."""
    match = re.fullmatch(r"step-(\d{9,})(\.safetensors|-[0-9a-f]{8})", name)
    return int(match[1]) if match else None


def _checkpoints(folder: str) -> list[tuple[int, str]]:
    """Returns the step and location of each checkpoint that was finished, the oldest first."""
    return sorted(
        (step, storage.join(folder, entry.path))
        for entry in storage.list_files(folder)
        if (step := step_of(entry.path.removesuffix(f"/{MANIFEST}"))) is not None
    )
