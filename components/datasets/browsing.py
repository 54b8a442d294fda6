"""Single images of a dataset version, for pages and tables: where each came from, and a small picture of it."""

import itertools
from collections.abc import Callable, Iterable, Iterator
from typing import NamedTuple

import numpy as np
import simplejpeg

from components.datasets.engine import Engine
from components.datasets.listing import Listing
from components.sources.rows import located
from trainer import storage
from trainer.data import transforms
from trainer.data.dataset import SPLITS, Dataset, jpeg_of
from trainer.data.sampling import Subset
from trainer.host.parallel import bounded_map
from trainer.storage import arrays, columns
from trainer.storage.array_blocks import ArrayFile
from trainer.storage.documents import Document

SOURCES = "sources.npz"
THUMBNAIL_SIDE, THUMBNAIL_QUALITY = 144, 70
SHARDS_AT_ONCE = 8
MOST_SINGLE_READS = 8  # of one shard; for more images it is read from front to back


class SourcesHeader(Document):
    FORMAT = "shardline.sources"


def write_sources(dataset: Dataset, listing: Listing, engine: Engine) -> None:
    """Stores where each of the engine's `selected` images came from."""
    engine.make("sources", 'SELECT image_id, key, path FROM selected JOIN listed USING ("row")')

    def column(name: str) -> Iterator[np.ndarray]:
        return (rows[name] for rows in engine.batches(f"SELECT {name} FROM sources ORDER BY image_id"))

    base, count = columns.text_column([listing.base]), engine.count("sources")
    length = len(base) + engine.number("SELECT sum(octet_length(path) + 1) FROM sources")
    packing = [listing.header.record_image, listing.indexes, *itertools.chain(*listing.containers)]
    arrays.pack_into(
        file := engine.file(SOURCES),
        SourcesHeader(),
        image_ids=arrays.Stream("<u8", count, column("image_id")),
        paths=arrays.Stream("|u1", length, itertools.chain([base], map(columns.text_column, column("path")))),
        keys=arrays.Stream("<u8", count, column("key")),
        packing=columns.text_column(packing),
    )
    engine.drop("sources")
    engine.upload(file, storage.join(dataset.location, SOURCES))


class Sources(NamedTuple):
    """Where a dataset's images came from, in the order of their ids."""

    image_ids: np.ndarray
    base: str
    paths: list[str]
    keys: np.ndarray | int
    packing: list[str]

    @classmethod
    def of(cls, dataset: Dataset) -> "Sources":
        """For a subset, only its own images' rows are kept."""
        location = storage.join(dataset.location, SOURCES)
        if isinstance(dataset, Subset):
            return cls._of_some(
                location, np.concatenate([dataset.index(split)["image_id"] for split in SPLITS])
            )
        stored = arrays.unpack(SourcesHeader, storage.read_bytes(location), location)[1]
        base, *paths = columns.texts_of(stored["paths"])
        packing = columns.texts_of(stored["packing"]) if "packing" in stored else []
        return cls(stored["image_ids"], base, paths, stored.get("keys", 0), packing)

    @classmethod
    def _of_some(cls, location: str, image_ids: np.ndarray) -> "Sources":
        image_ids, found, done = np.sort(image_ids), [np.empty(0, np.int64)], 0
        with ArrayFile(SourcesHeader, location) as file:
            for block in filter(len, file.blocks("image_ids")):
                inside = image_ids[(block[0] <= image_ids) & (image_ids <= block[-1])]
                found.append(done + np.searchsorted(block, inside))
                done += len(block)
            rows = np.concatenate(found)
            base, *paths = file.texts("paths", np.r_[0, rows + 1])
            keys = file.take("keys", rows) if "keys" in file else 0
            packing = columns.texts_of(file.whole("packing")) if "packing" in file else []
        return cls(image_ids, base, paths, keys, packing)


class Images:
    """All of a version's images: those of train, then validation, then test."""

    def __init__(self, dataset: Dataset) -> None:
        self.dataset = dataset
        self.index = np.concatenate([dataset.index(split) for split in SPLITS])
        self.splits = np.repeat(np.arange(len(SPLITS)), [dataset.count(split) for split in SPLITS])
        sources = Sources.of(dataset)
        self._base, self._paths = sources.base, sources.paths
        self._places = columns.positions(sources.image_ids, self.index["image_id"])

    def rows_of(self, split: str) -> np.ndarray:
        return np.flatnonzero(self.splits == SPLITS.index(split))

    def path(self, row: int) -> str:
        return located(self._base, self._paths[self._places[row]])

    def short_path(self, row: int) -> str:
        return self._paths[self._places[row]]

    def thumbnails(self, rows: Iterable[int]) -> dict[int, bytes]:
        """Whole images, as small square JPEGs."""
        return self.pictures(rows, _thumbnail)

    def pictures(self, rows: Iterable[int], encode: Callable[[bytes], bytes]) -> dict[int, bytes]:
        """What `encode` makes of each row's stored JPEG."""
        shards = [self.dataset.shard_locations(split) for split in SPLITS]
        by_shard: dict[str, list[int]] = {}
        for row in sorted(set(rows), key=lambda row: self.index["offset"][row]):
            by_shard.setdefault(shards[self.splits[row]][self.index["shard"][row]], []).append(row)

        def read(shard: str) -> dict[int, bytes]:
            found, spans = {}, self.index[["offset", "length"]][by_shard[shard]].tolist()
            for row, (offset, _), record in zip(by_shard[shard], spans, _records(shard, spans), strict=True):
                found[row] = encode(jpeg_of(record, shard, offset))
            return found

        return {
            row: jpeg for found in bounded_map(read, by_shard, SHARDS_AT_ONCE) for row, jpeg in found.items()
        }


def _thumbnail(jpeg: bytes) -> bytes:
    square = transforms.centre_square(jpeg, THUMBNAIL_SIDE, fit="pad")
    return simplejpeg.encode_jpeg(square, THUMBNAIL_QUALITY, colorsubsampling="420")


def _records(shard: str, spans: list[tuple[int, int]]) -> Iterator[bytes]:
    if len(spans) <= MOST_SINGLE_READS:
        yield from (storage.read_range(shard, offset, length) for offset, length in spans)
        return
    with storage.open_read(shard) as file:
        for offset, length in spans:
            file.seek(offset)
            yield file.read(length)
