"""What all the functions do with their arguments, their errors and the caller's process."""

import contextlib
import errno
import os
import re
import threading
from collections.abc import Iterable, Iterator, Mapping
from typing import TYPE_CHECKING, Any, TypeAlias, TypeVar

from pydantic import BaseModel

from trainer import storage
from trainer.errors import InputError
from trainer.storage import backend

if TYPE_CHECKING:
    from pipelines.config import Config

Location: TypeAlias = str | os.PathLike[str]
Data: TypeAlias = Location | Any  # or a pandas or Arrow table
Pipeline: TypeAlias = Any  # a KFP pipeline, or the text FILE.py:NAME
ResultT = TypeVar("ResultT", bound=BaseModel)

# The clouds' clients take these only from the environment, so they are set while a call needs them.
NO_BUCKET_LOOKUPS = "DISABLE_GCS_PYTHON_CLIENT_OTEL_BUCKET_METADATA"
CLIENT_VARIABLES = ("GOOGLE_CLOUD_QUOTA_PROJECT", NO_BUCKET_LOOKUPS, "AWS_ENDPOINT_URL_S3", "AWS_REGION")
SET_BY_IMPORTS = ("LD_LIBRARY_PATH", "TORCHINDUCTOR_CACHE_DIR")  # of OpenCV and torch, which do not need them
_WRONG_PATH = PermissionError | NotADirectoryError | IsADirectoryError | FileExistsError


class _Environment:
    """Puts those variables back when the last of the calls under way has ended."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._calls = 0
        self._found: dict[str, str | None] = {}

    def __enter__(self) -> None:
        with self._lock:
            if not self._calls:
                self._found = {name: os.environ.get(name) for name in CLIENT_VARIABLES + SET_BY_IMPORTS}
                os.environ.setdefault(NO_BUCKET_LOOKUPS, "true")  # the storage client outlives a call
            self._calls += 1
            backend.someone_waits = True

    def __exit__(self, *error: object) -> None:
        with self._lock:
            self._calls -= 1
            if not self._calls:
                for name, value in self._found.items():
                    if value is None:
                        os.environ.pop(name, None)
                    else:
                        os.environ[name] = value


_environment = _Environment()


@contextlib.contextmanager
def public() -> Iterator[None]:
    """Decorates each function of the API: restores the environment after it, and turns OS errors into ours."""
    with _environment:
        try:
            yield
        except OSError as error:
            if (ours := to_user_error(error)) is error:
                raise
            raise ours from error


def to_user_error(error: OSError) -> Exception:
    """A full disk and a wrong path become our own errors. Any other may pass, and stays as it is."""
    from trainer.storage import space

    if isinstance(error, _WRONG_PATH) or error.errno in (errno.ELOOP, errno.ENAMETOOLONG, errno.EROFS):
        if isinstance(error, InputError) or not error.filename:
            return InputError(str(error))
        path = error.filename2 or error.filename
        return InputError(f"Cannot use {path}: {error.strerror}. Check that path, or choose another.")
    return space.as_full_disk(error) or error


def text(location: Location) -> str:
    written = os.fspath(location)
    # pathlib drops one of the two slashes.
    mended = re.sub(r":/(?!/)", "://", written, count=1)
    return mended if not isinstance(location, str) and storage.is_bucket(mended) else written


@contextlib.contextmanager
def data_text(data: Data, out: Location | None = None) -> Iterator[str]:
    """The data's location. A table in memory has one until the block ends."""
    if isinstance(data, str | os.PathLike):
        yield text(data)
        return
    from components.sources import data_frames  # pyarrow is slow to import

    with data_frames.as_file(data, optional_text(out) or "") as location:
        yield location


def reworded(result: ResultT, data: Data, location: str) -> ResultT:
    """A result that speaks of the caller's table, and not of the file that stood for it."""
    if isinstance(data, str | os.PathLike):
        return result
    from components.sources.data_frames import in_users_terms

    def each(value: Any) -> Any:
        if isinstance(value, BaseModel):
            return value.model_copy(update={name: each(field) for name, field in value})
        if isinstance(value, list):
            return list(map(each, value))
        return in_users_terms(value, location) if isinstance(value, str) else value

    return each(result)


def stored_data(data: Location) -> str:
    """The location of data that a service is to read."""
    if not isinstance(data, str | os.PathLike):
        raise InputError(
            "A run on a service cannot read a table in this process's memory. Save it beside the images, as with "
            "to_parquet('gs://BUCKET/photos/labels.parquet'), and pass that location."
        )
    return text(data)


def optional_text(location: Location | None) -> str | None:
    return None if location is None else text(location)


def several(names: str | Iterable[str]) -> list[str]:
    return [names] if isinstance(names, str) else list(names)


def plain(values: Mapping[str, Any] | None) -> dict[str, Any]:
    """Paths become text, and None means that a value was not given."""
    given = {name: value for name, value in (values or {}).items() if value is not None}
    return {name: text(value) if isinstance(value, os.PathLike) else value for name, value in given.items()}


def configuration(file: Location | None) -> "Config":
    from pipelines.config import load_config

    config = load_config(optional_text(file))
    # This machine reads the cluster's S3 store too, unless it has been given another address.
    if config.kubeflow and not any(map(os.environ.get, ("AWS_ENDPOINT_URL", "AWS_ENDPOINT_URL_S3"))):
        for name, value in config.kubeflow.s3_variables.items():
            os.environ[name] = os.environ.get(name) or value
    return config


def use_configured_store(file: Location | None) -> None:
    """For a call that needs nothing of the configuration but the address of the cluster's S3 store."""
    with contextlib.suppress(InputError):
        configuration(file)


def raw_settings(config: "Config", settings: Mapping[str, Any]) -> dict[str, Any]:
    """The configuration's settings with the caller's on top, checked but left as they were given."""
    from trainer.settings import parse_settings

    merged = config.settings | plain(settings)
    parse_settings(merged)
    return merged
