"""Refuses a place for a command's output before the work, rather than after it."""

import contextlib
import errno
import os
import uuid

from trainer.errors import InputError
from trainer.storage import files


def require_writable(location: str, option: str, *, is_file: bool = False) -> None:
    """Raises an InputError unless a folder, or with `is_file` a file, can be written at `location`.

    `option` is the flag that chose it, such as "--out". The test is a real write, which leaves nothing behind.
    """
    location = files.absolute(location)
    refusal, remedy = f"Cannot write to {location}", f"Choose another {option}."
    if is_file and os.path.isdir(location):
        raise InputError(f"{refusal}: it is a folder, and {option} names a file. Add a file's name to it.")
    folder = files.parent(location) if is_file else location
    if not files.is_bucket(location):
        while not os.path.lexists(folder):  # the missing folders will be made in this one
            folder = files.parent(folder)
        if not os.path.isdir(folder):
            raise InputError(f"{refusal}: {folder} is not a folder. {remedy}")
    probe = files.join(folder, f".write-test-{uuid.uuid4().hex}")
    try:
        # This fails for a name that is too long, and for a missing bucket, which a write might create.
        files.exists(probe if files.is_bucket(location) else location)
        files.write_bytes(probe, b"")
        with contextlib.suppress(InputError):  # an account that may only create files
            files.delete(probe)
    except InputError as error:  # it names the permission that is missing
        raise InputError(f"{refusal}. {error} Otherwise, choose another {option}.") from None
    except OSError as error:
        if files.is_bucket(location):
            raise
        if error.errno not in (errno.ENOSPC, errno.EDQUOT):  # `clean` must work on a full disk
            raise InputError(f"{refusal}: {str(error.strerror).lower()}. {remedy}") from None
