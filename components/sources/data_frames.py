"""A pandas or Arrow table that is passed as `data`. It is written as Parquet, and then read like any other table."""

import contextlib
import hashlib
import io
import os
import re
import secrets
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from PIL import Image

from trainer import storage
from trainer.errors import InputError, PermanentError
from trainer.host.temporary import TemporaryFolder
from trainer.workspace import FRAMES

_GROUP_ROWS = 256


@contextlib.contextmanager
def as_file(frame: Any, root: str = "") -> Iterator[str]:
    """The table's location for the length of a call. One that holds images is kept under `root`, if there is one."""
    table = _as_arrow(frame)
    with contextlib.ExitStack() as stack:
        if any(map(_holds_images, table.columns)):
            folder = storage.join(storage.absolute(root), FRAMES) if root else _scratch(stack)
            name, content = _packed(table, _GROUP_ROWS)
            # Its images are known by the file's stamp, which writing it again would change.
            if not storage.exists(location := storage.join(folder, f"{name}.parquet")):
                storage.write_bytes(location, content)
        else:
            location = _beside_the_images(table, stack)
        try:
            yield location
        except PermanentError as error:
            error.args = (in_users_terms(str(error), location),)
            raise


def in_users_terms(text: str, location: str) -> str:
    """Rewrites a message about the file, which the user never sees, as one about the table."""
    name = storage.name(location)
    if name not in text:
        return text
    text = text.replace(f"Read {location} as the Parquet table {name}", "Read the data frame")
    for spelling in (location, name):
        text = text.replace(f"{spelling}#", "the data frame's row ").replace(spelling, "the data frame")
    text = re.sub(r"\bline (?=\d)", "row ", text.replace(" as 1 Parquet file(s)", ""))
    return re.sub("^the data frame", "The data frame", text)


def _beside_the_images(table: pa.Table, stack: contextlib.ExitStack) -> str:
    """A table's paths start at its own folder, so it lies hidden in the working folder until the call ends."""
    name, content = _packed(table)
    file = Path.cwd() / f".{name}-{secrets.randbelow(10**9)}.parquet"  # two calls may pass one table
    stack.callback(_remove, file)
    try:
        file.write_bytes(content)
    except OSError:  # as in a folder that can only be read
        name, content = _packed(
            pa.table(list(map(_absolute, table.columns)), table.column_names, None, table.schema.metadata)
        )
        file = Path(_scratch(stack), f"{name}.parquet")
        file.write_bytes(content)
    return storage.absolute(str(file))


def _remove(file: Path) -> None:
    with contextlib.suppress(OSError):
        file.unlink()


def _absolute(column: pa.ChunkedArray) -> Any:
    if not any(isinstance(cell, str) and os.path.isfile(cell) for cell in column[:100].to_pylist()):
        return column
    return pa.array([cell and storage.absolute(cell) for cell in column.to_pylist()])


def _scratch(stack: contextlib.ExitStack) -> str:
    return storage.absolute(stack.enter_context(TemporaryFolder()))


def _packed(table: pa.Table, group_rows: int | None = None) -> tuple[str, bytes]:
    """A name that follows the content, and the content."""
    file = io.BytesIO()
    pq.write_table(table.combine_chunks(), file, row_group_size=group_rows)
    return f"frame-{hashlib.sha256(file.getbuffer()).hexdigest()[:24]}", file.getvalue()


def _holds_images(column: pa.ChunkedArray) -> bool:
    cells = column.drop_null()[:1].to_pylist() if "binary" in str(column.type) else []
    values = (cell.get("bytes") if isinstance(cell, dict) else cell for cell in cells)
    return any(isinstance(value, bytes) and b"\0" in value for value in values)


def _as_arrow(frame: Any) -> pa.Table:
    if hasattr(frame, "iloc") and hasattr(frame, "columns"):
        table = _from_pandas(frame)
    elif hasattr(frame, "__arrow_c_stream__") and hasattr(frame, "schema"):
        table = pa.table(frame)
    else:
        raise InputError(
            f"data cannot be of the type {type(frame).__name__}. Pass a location, a pandas DataFrame or an Arrow table."
        )
    if not table.num_rows:
        raise InputError(
            "The data frame is empty. Give it a row for each image, with its file and its label."
        )
    if repeated := [name for name in table.column_names if table.column_names.count(name) > 1]:
        raise InputError(f"The data frame has several columns called '{repeated[0]}'. Rename or drop one.")
    return table


def _from_pandas(frame: Any) -> pa.Table:
    """The index is a column too, unless it only numbers the rows."""
    columns = [(str(name), column) for name, column in frame.items()]
    for level, name in enumerate(frame.index.names):
        values = frame.index.get_level_values(level)
        if (name is not None or values.dtype.kind not in "iu") and str(name) not in dict(columns):
            columns.append((f"index_{level}" if name is None else str(name), values))
    return pa.table([_array(column) for _, column in columns], [name for name, _ in columns])


def _array(column: Any) -> pa.Array:
    cells = [None if gap else _cell(cell) for cell, gap in zip(column.tolist(), column.isna(), strict=True)]
    if any(isinstance(cell, list) for cell in cells):
        cells = [cell if cell is None or isinstance(cell, list) else [cell] for cell in cells]
    try:
        return pa.array(cells)
    except (pa.ArrowException, OverflowError):  # such as numbers among words
        return pa.array(list(map(_as_text, cells)))


def _cell(value: Any) -> Any:
    if isinstance(value, str | int | float | bytes):
        return value
    if isinstance(value, os.PathLike):  # pathlib drops one of the slashes of gs://
        return re.sub(r"^(\w\w+):/(?!/)", r"\1://", os.fspath(value))
    if isinstance(value, Image.Image):
        value.save(
            file := io.BytesIO(), "TIFF" if value.mode in ("CMYK", "F", "I") else "PNG", exif=value.getexif()
        )
        return file.getvalue()
    if isinstance(value, np.ndarray | np.generic):
        return value.tolist()
    if isinstance(value, set | frozenset):
        value = sorted(value, key=str)
    if isinstance(value, list | tuple):
        return list(map(_cell, value))
    return value if value is None or isinstance(value, dict | bytearray) else str(value)


def _as_text(cell: Any) -> Any:
    if isinstance(cell, list):
        return [None if one is None else str(one) for one in cell]
    return None if cell is None else str(cell)
