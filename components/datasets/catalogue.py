"""What is already known: which image each source file holds, and where its converted pixels are."""

import itertools
from collections.abc import Iterable, Iterator

import numpy as np

from components.datasets import staging
from components.datasets.detail_hash import DETAIL, details_of
from components.datasets.engine import Engine, table_of
from components.datasets.listing import LISTED, Listing
from components.datasets.perceptual_hash import PERCEPTUAL_HASH, hashes_of, miniature
from components.datasets.staging import Chunk
from components.datasets.state import State
from trainer import migrations, storage
from trainer.data.dataset import jpeg_of
from trainer.data.transforms import decode
from trainer.host import machine, progress
from trainer.host.parallel import bounded_map
from trainer.storage import columns

CHUNKS_AT_ONCE = 256


def put_listing(engine: Engine, listing: Listing) -> None:
    """Makes the table `listed`: the listing's fields, with each `row`, its `path`, and that path's `stem`."""
    start = 0

    def table(part: Listing) -> np.ndarray:
        nonlocal start
        count, start = len(part.paths), start + len(part.paths)
        return table_of(
            row=np.arange(start - count, start),
            **{field: part.rows[field] for field in LISTED.names or ()},
            stem=np.fromiter(map(_stem, part.paths), np.uint64, count),
            path_length=np.fromiter(map(len, part.paths), np.int32, count),
            path=part.paths,
        )

    tables = map(table, listing.parts())
    engine.put("listed", next(tables), tables)


def listing_of(listing: Listing, rows: np.ndarray) -> Listing:
    """A listing in memory of some rows of `listed`."""
    fields = table_of(**{field: rows[field] for field in LISTED.names or ()})
    return listing.with_rows(fields, rows["path"].tolist())


def _stem(path: str) -> int:
    """A hash of a path without its extension, which saving a picture again may change."""
    stem, _, ending = path.rpartition(".")
    return columns.hash64(stem if ending.isalnum() and stem.rstrip(".")[-1:] not in ("", "/") else path)


class Catalogue:
    """Keeps these tables in an engine that has `listed` and the last version's `last_records`.

    files       the image in each file that has been read, by the file's key
    pixels      where each image is stored; `shard` is a position in `locations`
    likenesses  each image's perceptual hash, and in `details` its finer one
    """

    def __init__(self, engine: Engine, datasets: str, state: State, conversion: str) -> None:
        self.engine, self.datasets, self.conversion = engine, datasets, conversion
        self.restart_markers = state.header.restart_markers
        self._unloaded: State | None = state  # until its hashes are needed
        shards = storage.join(datasets, "shards")
        self.shard_sizes = {file.path: file.size for file in storage.list_files(shards)}
        current = state.header.conversion == conversion
        whole = [current and self.shard_sizes.get(shard.name) == shard.size for shard in state.header.shards]
        self.locations = [storage.join(shards, shard.name) for shard in state.header.shards]
        self.has_unmeasured = any(whole) and not state.header.is_measured
        engine.put("whole_shards", table_of(shard=np.flatnonzero(whole)))
        engine.make("pixels", "FROM last_records SEMI JOIN whole_shards USING (shard)")
        state.load("files", "files", engine, datasets)
        engine.put("likenesses", np.empty(0, PERCEPTUAL_HASH))
        engine.put("details", np.empty(0, DETAIL))
        self.faults = migrations.image_faults(state.header.faults) if current else {}
        self.passing: dict[int, str] = {}
        self._staged: list[str] = []
        self.add(staging.load_chunks(staging.staged_locations(datasets)))

    def add(self, chunks: Iterable[Chunk]) -> None:
        before, usable = len(self.locations), filter(self._take, chunks)
        while batch := list(itertools.islice(usable, CHUNKS_AT_ONCE)):
            tables = zip(*((one.files, one.pixels, one.hashes, one.details) for one in batch), strict=True)
            for name, parts in zip(("files", "pixels", "likenesses", "details"), tables, strict=True):
                self.engine.add(name, np.concatenate(parts))
        if len(self.locations) > before:
            self.engine.keep_first("files", "key", "rowid DESC")
            self.engine.keep_first("pixels", "image_id")

    def _take(self, chunk: Chunk) -> bool:
        self._staged.append(chunk.location)
        if chunk.header.conversion != self.conversion:
            return False
        chunk.pixels["shard"] = len(self.locations)
        self.locations.append(f"{chunk.location}.pixels")
        self.faults |= chunk.header.faults
        self.passing |= chunk.passing
        self.has_unmeasured |= not chunk.header.is_measured
        return True

    def identify(self) -> None:
        """Makes the table `identified`: each listed row's `image_id`, or 0 if it is unread or `is_faulty`."""
        self.engine.put("faulty", table_of(key=np.array(list(self.faults | self.passing), np.uint64)))
        self.engine.make(
            "identified",
            """SELECT listed.* EXCLUDE (path, size), faulty.key IS NOT NULL AS is_faulty,
                if(is_faulty, 0, coalesce(image_id, 0))::UBIGINT AS image_id
            FROM listed LEFT JOIN files ON files.key = listed.key LEFT JOIN faulty ON faulty.key = listed.key""",
        )

    def complete_hashes(self, are_stale: bool) -> None:
        """Adds the state's hashes, and computes those that an older format version lacks from the stored pixels.

        They `are_stale` for the last version's images if another mapping makes those look different.
        """
        engine, state, self._unloaded = self.engine, self._unloaded, None
        for name in ("likenesses", "details"):
            if state:
                state.load(name, "known", engine, self.datasets)
                fresh = "ANTI JOIN last_records ON image_id = key" if are_stale else ""
                engine.run(f"INSERT INTO {name} FROM known {fresh}; DROP TABLE known")
            # The state's hash stands, whether the image was converted again before this or after.
            engine.keep_first(name, "key", "rowid DESC" if state else "rowid")
        lacking = engine.rows("FROM pixels ANTI JOIN details ON key = image_id ORDER BY shard")
        if not len(lacking):
            return
        progress.say(f"Hashing {len(lacking):,} stored images, to know their copies")
        for hashes, details in self._hashed(lacking):
            engine.add("likenesses", hashes)
            engine.add("details", details)
        engine.keep_first("likenesses", "key")

    def _hashed(self, pixels: np.ndarray) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        def of_file(spans: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
            location = self.locations[spans["shard"][0]]
            data = storage.read_bytes(location)
            jpegs = (
                jpeg_of(data[at : at + size], location, at)
                for at, size in spans[["offset", "length"]].tolist()
            )
            miniatures = [miniature(decode(jpeg)) for jpeg in jpegs]
            ids, aspects = spans["image_id"].tolist(), (spans["width"] / spans["height"]).tolist()
            return hashes_of(ids, miniatures, aspects), details_of(ids, miniatures)

        by_file = np.split(pixels, columns.run_starts(pixels["shard"]))[1:]
        return bounded_map(of_file, by_file, min(8, machine.thread_count()))

    def forget_unlisted(self) -> dict[int, str]:
        """Takes the files that are no longer listed out of `files`, and returns the faults of those that are."""
        self.engine.make("files", "FROM files SEMI JOIN listed USING (key)")
        keys = self.engine.column("SELECT key FROM faulty SEMI JOIN listed USING (key) ORDER BY ALL").tolist()
        return {key: self.faults[key] for key in keys if key in self.faults}

    def clear_staging(self) -> None:
        staging.delete_chunks(self._staged)
