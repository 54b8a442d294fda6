"""Lays a selection out in shards, writing only those that changed, and publishes it as a version.

The layout follows from the last version and the listing alone, and not from who converted an image, or when.
Either function that gives it makes the engine's table `records`, with the fields of RECORD.
"""

import hashlib
import itertools
import math
from collections.abc import Iterator, Sequence

import numpy as np

from components.datasets.catalogue import Catalogue
from components.datasets.engine import BATCH_ROWS, Engine, table_of
from components.datasets.listing import Listing
from components.datasets.state import RECORD, StateHeader
from trainer import storage
from trainer.data.dataset import INDEX_ROW, MANIFEST, SPLITS, Manifest, Shard, Split, image_record, jpeg_of
from trainer.host import progress
from trainer.host.parallel import bounded_map
from trainer.settings import Settings
from trainer.storage import columns
from trainer.tasks.label_sets import LabelSets

SHARD_BYTES = 64 << 20
# When a split that gains images has this many small shards, they are merged.
SMALL_SHARDS, SMALL_SHARD_BYTES = 8, 8 << 20
TRANSFERS, READS_FOR_EACH = 3, 8
READ_BYTES, GAP_BYTES = 16 << 20, 256 << 10  # records that are no further apart are fetched together
# Packed images are often sorted by class. They are mixed in runs, since fetching each alone would be slow.
RUN = 16

Filled = list[tuple[np.void, bytes]]  # a new shard's rows of `stored`, each with its JPEG


def existing_layout(location: str, catalogue: Catalogue) -> list[Shard] | None:
    """The shards of a stored version with exactly the selected content, if there is one and it is whole."""
    engine, manifest = catalogue.engine, Manifest.find(storage.join(location, MANIFEST))
    if manifest is None:
        return None
    shards: list[Shard] = []
    engine.put("indexed", np.empty(0, INDEX_ROW))
    for name in SPLITS:
        index, checksum = storage.join(location, f"{name}.index"), hashlib.sha256()
        if not storage.exists(index):
            return None
        with storage.open_read(index) as file:
            while data := file.read(BATCH_ROWS * INDEX_ROW.itemsize):
                checksum.update(data)
                rows = np.frombuffer(data, INDEX_ROW, len(data) // INDEX_ROW.itemsize).copy()
                rows["shard"] += len(shards)
                engine.add("indexed", rows)
        if checksum.hexdigest() != manifest.splits[name].index_sha256:
            return None
        shards += manifest.splits[name].shards
    engine.make("records", "SELECT indexed.*, name, split FROM indexed JOIN selected USING (image_id)")
    engine.drop("indexed")
    return shards if all(catalogue.shard_sizes.get(shard.name) == shard.size for shard in shards) else None


def write_layout(
    listing: Listing,
    classes: list[str],
    label_sets: LabelSets,
    catalogue: Catalogue,
    last: StateHeader,
    names: Sequence[str] = (),
) -> list[Shard]:
    """Stores the engine's `selected` images. `label_sets` has the class ids for each value of their `label`.

    Where labels are numbers, a record's text is its number, which `names` has for each of those values.
    """
    engine, shards = catalogue.engine, list(last.shards)
    engine.make(
        "stored",
        f"""SELECT image_id, "offset", length, shard, selected.label, height, width, selected.name, selected.split,
            "row", least(shard, {len(shards)}) AS old_shard,
            (selected.label, selected.name, selected.split) = (pixels.label, pixels.name, pixels.split) AS is_same
        FROM selected JOIN pixels USING (image_id)""",
    )
    # Under another task, the same numbers stand for other labels.
    intact = np.flatnonzero(_intact(engine, last.shards) & (last.task == listing.task.name))
    engine.put("intact", table_of(old_shard=intact))
    engine.make("records", f"SELECT {_quoted(RECORD)} FROM stored SEMI JOIN intact USING (old_shard)")
    engine.make("stored", "FROM stored ANTI JOIN intact USING (old_shard)")

    def write(members: Filled) -> tuple[Shard, np.ndarray]:
        members.sort(key=lambda member: member[0]["image_id"])
        rows, framed = np.array([row for row, _ in members]), []
        for (_, jpeg), (height, width, label, path) in zip(
            members, rows[["height", "width", "label", "path"]].tolist(), strict=True
        ):
            ids = label_sets.of_image(label)
            texts = [names[label]] if listing.task.is_numeric else [classes[id_] for id_ in ids]
            framed.append(image_record(jpeg, height, width, ids, texts, path))
        members.clear()
        data, records = b"".join(framed), table_of(**{name: rows[name] for name in RECORD.names or ()})
        records["length"] = list(map(len, framed))
        records["offset"] = np.cumsum(records["length"]) - records["length"]
        name = f"{SPLITS[rows['split'][0]]}-{hashlib.sha256(data).hexdigest()[:24]}.tfrecord"
        storage.write_bytes(storage.join(catalogue.datasets, "shards", name), data)
        return Shard(name=name, records=len(rows), size=len(data)), records

    with progress.bar("Writing shards", engine.count("stored")) as advance:
        for shard, records in bounded_map(write, _filled_shards(catalogue, listing, len(shards)), TRANSFERS):
            records["shard"] = len(shards)
            shards.append(shard)
            engine.add("records", records)
            advance(len(records))
    engine.drop("stored")
    used = np.r_[intact, len(last.shards) : len(shards)].astype(int)
    engine.put("used", table_of(old=used, new=np.arange(len(used), dtype=np.uint32)))
    engine.make("records", "SELECT records.* REPLACE (new AS shard) FROM records JOIN used ON old = shard")
    return [shards[number] for number in used]


def publish(location: str, engine: Engine, header: StateHeader, settings: Settings) -> None:
    """Writes the indexes of the engine's `records`, and the manifest. Racing runs write the same bytes."""
    splits = {}
    for split, name in enumerate(SPLITS):
        records, checksum = f"FROM records WHERE split = {split}", hashlib.sha256()
        used = engine.column(f"SELECT DISTINCT shard {records} ORDER BY ALL")
        with open(file := engine.file(f"{name}.index"), "wb") as index:
            for rows in engine.batches(f"SELECT {_quoted(INDEX_ROW)} {records} ORDER BY image_id", INDEX_ROW):
                rows["shard"] = np.searchsorted(used, rows["shard"])
                checksum.update(rows.tobytes())
                index.write(rows.tobytes())
        engine.upload(file, storage.join(location, f"{name}.index"))
        splits[name] = Split(
            shards=[header.shards[number] for number in used], index_sha256=checksum.hexdigest()
        )
    Manifest(
        fingerprint=header.fingerprint,
        task=header.task,
        classes=header.classes,
        shorter_side=settings.shorter_side,
        background=settings.background.lower(),
        restart_markers=header.restart_markers,
        value_range=header.value_range,
        ignores_alpha=header.ignores_alpha,
        usual_values=header.usual_values,
        splits=splits,
        label_sets=header.label_sets,
    ).save(storage.join(location, MANIFEST))


def _quoted(kind: np.dtype) -> str:
    return ", ".join(f'"{name}"' for name in kind.names or ())


def _intact(engine: Engine, shards: list[Shard]) -> np.ndarray:
    """Whether each shard of the last version can be used as it is. One more place stands for the staged images."""
    uses = engine.rows("SELECT old_shard, split, count(*) FILTER (is_same) AS same FROM stored GROUP BY ALL")
    unchanged = np.bincount(uses["old_shard"], uses["same"], len(shards) + 1)
    intact = unchanged == [*(shard.records for shard in shards), -1]
    small = np.array([*(shard.size < SMALL_SHARD_BYTES for shard in shards), False])
    for split in np.unique(uses["split"][~intact[uses["old_shard"]]]):
        used = uses["old_shard"][uses["split"] == split]
        merge = used[intact[used] & small[used]]
        if len(merge) >= SMALL_SHARDS:
            intact[merge] = False
    return intact


def _filled_shards(catalogue: Catalogue, listing: Listing, old_shards: int) -> Iterator[Filled]:
    """The new shards, of about equal size within a split, from one pass over the files that hold their images."""
    engine = catalogue.engine
    totals = dict(engine.rows("SELECT split, sum(length)::BIGINT AS size FROM stored GROUP BY ALL").tolist())
    # Loose files were staged in the order of their names' hashes. Multiplying by the golden ratio spreads the runs.
    place = f'("row" // {RUN} * 2654435761 % 4294967296)::UBIGINT' if listing.is_packed else "stored.name"
    query = f"""
        SELECT stored.*, path FROM stored JOIN listed USING ("row")
        ORDER BY old_shard, if(old_shard < {old_shards}, "offset", {place}), "row" """

    def pieces(rows: np.ndarray) -> list[np.ndarray]:
        return np.split(rows, columns.run_starts(np.cumsum(rows["length"], dtype=np.int64) // READ_BYTES))[1:]

    def read(rows: np.ndarray) -> Filled:
        return list(zip(rows, _jpegs(rows, catalogue.locations), strict=True))

    filling: dict[int, Filled] = {split: [] for split in totals}
    ends, parts = dict.fromkeys(totals, 0), dict.fromkeys(totals, 0)
    batches = itertools.chain.from_iterable(map(pieces, engine.batches(query)))
    for member in itertools.chain.from_iterable(bounded_map(read, batches, TRANSFERS)):
        split = int(member[0]["split"])
        ends[split] += int(member[0]["length"])
        part = (ends[split] - 1) * math.ceil(totals[split] / SHARD_BYTES) // totals[split]
        if part != parts[split] and filling[split]:
            yield filling[split]
            filling[split] = []
        parts[split] = part
        filling[split].append(member)
    yield from filling.values()


def _jpegs(rows: np.ndarray, locations: list[str]) -> list[bytes]:
    order = np.lexsort((rows["offset"], rows["shard"]))
    files, starts = rows["shard"][order], rows["offset"][order].astype(np.int64)
    ends = starts + rows["length"][order]
    is_apart = (files[1:] != files[:-1]) | (starts[1:] - ends[:-1] > GAP_BYTES)

    def read(span: np.ndarray) -> list[bytes]:
        location, first = locations[files[span[0]]], int(starts[span[0]])
        data = storage.read_range(location, first, int(ends[span[-1]]) - first)
        bounds = zip(starts[span].tolist(), ends[span].tolist(), strict=True)
        return [jpeg_of(data[start - first : end - first], location, start) for start, end in bounds]

    spans = np.split(np.arange(len(rows)), np.flatnonzero(is_apart) + 1)
    found = list(itertools.chain.from_iterable(bounded_map(read, spans, READS_FOR_EACH)))
    return [found[place] for place in np.argsort(order).tolist()]
