"""The data of a custom loop: TFRecord files that are trained on as they are."""

from dataclasses import dataclass

from trainer import storage
from trainer.data.record_set import GZIP_MAGIC, fingerprint, record_files, refuse_compressed


@dataclass(frozen=True)
class OwnRecords:
    fingerprint: str
    count: int  # of files
    total_bytes: int

    @classmethod
    def scan(cls, data: str) -> "OwnRecords":
        entries = record_files(data)
        first = storage.join(data, entries[0].path)
        with storage.open_read(first) as stream:
            refuse_compressed(stream.read(len(GZIP_MAGIC)), first)
        return cls(fingerprint(entries), len(entries), sum(entry.size for entry in entries))
