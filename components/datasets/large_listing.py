"""A listing that is too large for memory. Its parts are files: in scratch at first, and then beside the saved one."""

import copy
import functools
import hashlib
import itertools
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from components.datasets.engine import Engine, table_of
from components.datasets.listing import LISTED, Listing, ListingHeader
from components.sources.other_columns import from_arrays
from components.sources.spool import Scratch
from trainer import storage
from trainer.host.parallel import bounded_map
from trainer.settings import digest
from trainer.storage import arrays, columns

_KINDS = ("rows", "paths")
_PART_HEADER = ListingHeader(classes=[], count=0, class_count=0, record_image="")


class PartFiles:
    """Each part has a file of its rows, and one of its paths and other columns."""

    def __init__(self, start: str = "", sizes: Sequence[int] = ()) -> None:
        self._scratch = Scratch()
        self._start, self.sizes = start or self._scratch.file("listing"), list(sizes)

    def add(self, rows: np.ndarray, texts: dict[str, np.ndarray]) -> None:
        for kind, held in zip(_KINDS, ({"rows": rows}, texts), strict=True):
            storage.write_bytes(_file(self._start, len(self.sizes), kind), arrays.pack(_PART_HEADER, **held))
        self.sizes.append(len(rows))

    def extended(self, rows: np.ndarray, texts: dict[str, np.ndarray]) -> "PartFiles":
        """These parts and one more, which is written beside them."""
        files = copy.copy(self)
        files.sizes = list(self.sizes)
        files.add(rows, texts)
        return files

    def read(self, part: int, kind: str) -> dict[str, np.ndarray]:
        file = _file(self._start, part, kind)
        return arrays.unpack(ListingHeader, storage.read_bytes(file), file)[1]

    def rows(self) -> Iterator[np.ndarray]:
        return (self.read(part, "rows")["rows"] for part in range(len(self.sizes)))

    def copy(self, start: str) -> None:
        def copy_one(file: tuple[int, str]) -> None:
            storage.write_bytes(_file(start, *file), storage.read_bytes(_file(self._start, *file)))

        list(bounded_map(copy_one, itertools.product(range(len(self.sizes)), _KINDS), threads=4))


def _file(start: str, part: int, kind: str) -> str:
    return f"{start}.parts/{part:05d}.{kind}"


class LargeListing(Listing):
    """`rows` and `paths` load everything, and nothing else does."""

    _head: Listing
    _files: PartFiles

    def __init__(self, head: Listing, files: PartFiles) -> None:
        """`head` has no rows, and all the other fields."""
        fields = {name: value for name, value in vars(head).items() if name not in _KINDS}
        vars(self).update(fields, _head=head, _files=files)

    def __repr__(self) -> str:
        return f"LargeListing({self.data!r}, {self.count} images)"

    @functools.cached_property
    def rows(self) -> np.ndarray:
        return np.concatenate([self._head.rows, *self._files.rows()])

    @functools.cached_property
    def paths(self) -> list[str]:
        return [path for part in self.parts() for path in part.paths]

    def parts(self) -> Iterator[Listing]:
        for part, rows in enumerate(self._files.rows()):
            texts = self._files.read(part, "paths")
            paths, others = columns.texts_of(texts["paths"]), from_arrays(texts)
            yield replace(self._head, rows=rows, paths=paths, rejects=[], other_columns=others)

    def row_batches(self) -> Iterator[np.ndarray]:
        return self._files.rows()

    def take(self, rows: np.ndarray) -> Listing:
        starts = np.cumsum([0, *self._files.sizes])
        parts = np.searchsorted(starts, rows, "right") - 1
        taken, paths = np.empty(len(rows), LISTED), np.empty(len(rows), object)
        for part in np.unique(parts).tolist():
            places = np.flatnonzero(parts == part)
            wanted, text = (
                rows[places].astype(np.int64) - starts[part],
                self._files.read(part, "paths")["paths"],
            )
            taken[places] = self._files.read(part, "rows")["rows"][wanted]
            bounds, data = np.r_[0, np.flatnonzero(text == 0) + 1], text.tobytes()
            spans = zip(bounds[wanted].tolist(), bounds[wanted + 1].tolist(), strict=True)
            paths[places] = [data[start : end - 1].decode(errors="surrogatepass") for start, end in spans]
        return self.with_rows(taken, paths.tolist())

    def with_rows(self, rows: np.ndarray, paths: list[str]) -> Listing:
        return self._head.with_rows(rows, paths)

    def with_fields(self, **fields: Any) -> Listing:
        return LargeListing(replace(self._head, **fields), self._files)

    def extended(self, header: ListingHeader, rows: np.ndarray, paths: list[str]) -> Listing:
        files = self._files.extended(rows, {"paths": columns.text_column(paths)})
        return LargeListing(replace(self._head, header=header), files)

    def column(self, name: str) -> np.ndarray:
        values, end = np.empty(sum(self._files.sizes), LISTED[name]), 0
        for rows in self._files.rows():
            values[end : (end := end + len(rows))] = rows[name]
        return values

    def cells(self, column: str) -> list[str]:
        return [
            cell
            for part in self.parts()
            for cell in (part.cells(column) if column in part.other_columns else [""] * len(part.rows))
        ]

    def relabelled(self, names: Mapping[int, str]) -> Listing:
        return replace(self._head, rows=self.rows, paths=self.paths).relabelled(names)

    def location(self, row: int) -> str:
        return super().location(row) if "paths" in vars(self) else self.take(np.array([row])).location(0)

    @functools.cached_property
    def fingerprint(self) -> str:
        def numbered() -> Iterator[np.ndarray]:
            for start, rows in zip(
                itertools.accumulate([0, *self._files.sizes]), self._files.rows(), strict=False
            ):
                fields = {name: rows[name] for name in LISTED.names or ()}
                yield table_of(row=np.arange(start, start + len(rows), dtype=np.uint32), **fields)

        checksum, batches = hashlib.sha256(), numbered()
        with Engine() as engine:
            engine.put("listed", next(batches), batches)
            for rows in engine.batches("FROM listed ORDER BY key, row", LISTED):
                checksum.update(rows.tobytes())
        return digest(self.header.classes + self.header.labels, checksum.hexdigest())

    def save(self, location: str) -> None:
        """The parts come first, so that a listing that exists is complete."""
        self._files.copy(location)
        sizes = np.array(self._files.sizes, np.int64)
        storage.write_bytes(location, arrays.pack(self.header, part_sizes=sizes, **self._head.note_arrays()))
