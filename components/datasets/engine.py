"""A scratch database for tables that may be larger than memory. DuckDB sorts and joins them, and spills to a disk.

Rows go in and come out as NumPy's structured arrays, a batch at a time.
"""

import contextlib
import glob
import itertools
import os
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import numpy as np

from trainer import storage
from trainer.host import machine
from trainer.host.temporary import TemporaryFolder
from trainer.storage.space import full_disk

BATCH_ROWS = 500_000
MEMORY_MB, MOST_THREADS = 800, 4  # each thread needs its share of the memory


class Engine(contextlib.ExitStack):
    """A field of the type `object` holds text, which need not be valid Unicode. A field with a shape is a BLOB."""

    def __init__(self) -> None:
        import duckdb  # a run with nothing to do need not wait for it

        super().__init__()
        self.scratch = self.enter_context(TemporaryFolder())
        options: dict[str, Any] = {
            "memory_limit": f"{MEMORY_MB}MB",
            "threads": min(MOST_THREADS, machine.thread_count()),
            "temp_directory": self.file("spill"),
            "preserve_insertion_order": False,
            "autoinstall_known_extensions": False,
        }
        self.enter_context(self._plain_errors())
        self._database = self.enter_context(duckdb.connect(config=options))
        self._database.execute("SET enable_progress_bar = false")

    @contextlib.contextmanager
    def _plain_errors(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            if isinstance(error, RuntimeError) and str(error) == "Query interrupted":
                raise KeyboardInterrupt from None
            if "max_temp_directory_size" in str(error):  # which is what the disk has free
                raise full_disk(f"in {os.path.dirname(self.scratch)}") from None
            raise

    def file(self, name: str) -> str:
        """A path in the scratch folder."""
        return os.path.join(self.scratch, name)

    def upload(self, file: str, location: str) -> None:
        """Moves a scratch file to its place."""
        storage.upload(file, location)
        os.remove(file)

    def run(self, statement: str) -> None:
        self._database.execute(statement)

    def make(self, table: str, query: str) -> None:
        """Keeps a query's result as a table, in place of any that has the name.

        Change a table in this way, and not by DELETE or UPDATE, whose records of changed rows cannot be spilled.
        """
        self.run(f"CREATE OR REPLACE TABLE {table} AS {query}")

    def drop(self, *tables: str) -> None:
        self.run(";".join(f"DROP TABLE IF EXISTS {table}" for table in tables))

    def put(self, table: str, rows: np.ndarray, more: Iterable[np.ndarray] = ()) -> None:
        """Makes a table of these rows, which may be none, and of `more` batches of the same type."""
        self._database.register("given", _to_arrow(rows))
        self.make(table, "FROM given")
        for batch in more:
            self.add(table, batch)
        self._database.unregister("given")

    def add(self, table: str, rows: np.ndarray) -> None:
        self._database.register("given", _to_arrow(rows))
        self.run(f"INSERT INTO {table} BY NAME FROM given")
        self._database.unregister("given")

    def add_file(self, table: str, parquet: str) -> None:
        self._database.from_parquet(glob.escape(parquet)).insert_into(table)

    def write_file(self, table: str, parquet: str) -> None:
        self._database.table(table).to_parquet(parquet, compression="zstd")

    def keep_first(self, table: str, key: str, order: str = "rowid") -> None:
        """Deletes all but the first of the rows that share a `key`. By default, that is the one added first."""
        self.make(
            "repeats",
            f"""SELECT rowid AS place FROM {table}
            WHERE {key} IN (SELECT {key} FROM {table} GROUP BY ALL HAVING count(*) > 1)
            QUALIFY row_number() OVER (PARTITION BY {key} ORDER BY {order}) > 1""",
        )
        if self.count("repeats"):
            self.make(table, f"FROM {table} ANTI JOIN repeats ON place = {table}.rowid")

    def count(self, rows: str) -> int:
        """`rows` is what follows FROM, such as "images WHERE label = 3"."""
        return self.number(f"SELECT count(*) FROM {rows}")

    def number(self, query: str) -> int:
        """The query's one value, or 0 if that is null."""
        return int(self._database.execute(query).fetchall()[0][0] or 0)

    def rows(self, query: str, kind: np.dtype | None = None) -> np.ndarray:
        """The whole result, which may hold no null. `kind` names the wanted columns and their types."""
        return _to_numpy(self._database.sql(query).to_arrow_table(), kind)

    def column(self, query: str) -> np.ndarray:
        rows = self.rows(query)
        return np.ascontiguousarray(rows[next(iter(rows.dtype.names or ()))])

    def batches(self, query: str, kind: np.dtype | None = None, size: int = 0) -> Iterator[np.ndarray]:
        """As `rows`, in batches of up to `size` rows or BATCH_ROWS. Other statements may run meanwhile."""
        with self._database.cursor() as cursor:
            for batch in cursor.sql(query).to_arrow_reader(min(size or BATCH_ROWS, BATCH_ROWS)):
                yield _to_numpy(batch, kind)


def whole_runs(batches: Iterable[np.ndarray], *fields: str) -> Iterator[np.ndarray]:
    """Cuts sorted batches again, where the first of `fields` changes, or failing that the next.

    So rows that agree in the last field stay together, however many they are.
    """
    held: np.ndarray | None = None
    for batch in batches:
        if held is not None:
            ends = (np.flatnonzero(held[field] != batch[field][0]) for field in fields)
            if end := next((int(found[-1]) + 1 for found in ends if len(found)), 0):
                yield held[:end]
            batch = np.concatenate([held[end:], batch])
        held = batch
    if held is not None:
        yield held


def table_of(**fields: np.ndarray | Sequence[str]) -> np.ndarray:
    """A structured array of these columns."""
    arrays = {
        name: values if isinstance(values, np.ndarray) else np.array(values, object)
        for name, values in fields.items()
    }
    kind = [(name, values.dtype, values.shape[1:]) for name, values in arrays.items()]
    rows = np.empty(len(next(iter(arrays.values()))), kind)
    for name, values in arrays.items():
        rows[name] = values
    return rows


def _to_arrow(rows: np.ndarray) -> Any:
    import pyarrow as pa

    def column(values: np.ndarray) -> Any:
        # From buffers, since `pa.array` would import pandas where that is installed.
        if values.dtype == object:
            texts = [text.encode(errors="surrogatepass") for text in values.tolist()]
            ends = np.cumsum([0, *map(len, texts)], dtype=np.int64)
            kind, buffers = pa.large_binary(), [pa.py_buffer(ends), pa.py_buffer(b"".join(texts))]
        elif values.dtype == bool:
            kind, buffers = pa.bool_(), [pa.py_buffer(np.packbits(values, bitorder="little"))]
        else:
            width = values.itemsize * int(np.prod(values.shape[1:]))
            kind = pa.binary(width) if values.ndim > 1 else pa.from_numpy_dtype(values.dtype)
            buffers = [pa.py_buffer(np.ascontiguousarray(values).reshape(-1))]
        return pa.Array.from_buffers(kind, len(values), [None, *buffers])

    names = list(rows.dtype.names or ())
    return pa.Table.from_arrays([column(rows[name]) for name in names], names)


def _to_numpy(result: Any, kind: np.dtype | None) -> np.ndarray:
    types = {"binary": "O", "large_binary": "O", "double": "f8"}
    kind = kind or np.dtype(
        [(each.name, types.get(str(each.type), str(each.type))) for each in result.schema]
    )
    rows = np.empty(result.num_rows, kind)
    for name in kind.names or ():
        start, column = 0, result.column(name)
        assert not column.null_count, name
        for chunk in filter(len, getattr(column, "chunks", [column])):
            rows[name][start : start + len(chunk)] = _values(chunk, kind[name])
            start += len(chunk)
    return rows


def _values(chunk: Any, kind: np.dtype) -> np.ndarray | list[str]:
    name, (_, first, *others) = str(chunk.type), chunk.buffers()
    if name == "bool":
        return np.unpackbits(np.frombuffer(first, np.uint8), bitorder="little")[chunk.offset :][: len(chunk)]
    if not others:
        return np.frombuffer(first, name)[chunk.offset :][: len(chunk)]
    ends = np.frombuffer(first, "i4" if name == "binary" else "i8")[chunk.offset :][: len(chunk) + 1]
    if kind.shape:
        return np.frombuffer(others[0], kind.base)[ends[0] : ends[-1]].reshape(-1, *kind.shape)
    data = others[0].to_pybytes()
    return [
        data[start:end].decode(errors="surrogatepass") for start, end in itertools.pairwise(ends.tolist())
    ]
