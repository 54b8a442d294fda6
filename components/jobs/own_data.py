"""The data of a custom loop: a file or a folder that is trained on as it is."""

from dataclasses import dataclass

from trainer import storage
from trainer.data.own_files import own_files
from trainer.data.record_set import check_start, fingerprint, is_record_file, record_files
from trainer.data.records import HEADER_BYTES
from trainer.errors import InputError
from trainer.host.parallel import bounded_map

THREADS = 16


@dataclass(frozen=True)
class OwnData:
    """A summary of the user's files, made after checking that each TFRecord file begins with a whole record."""

    fingerprint: str
    records_fingerprint: str  # of the TFRecord files alone, which `session.records` checks; blank without any
    count: int  # of files
    total_bytes: int
    source: str = ""  # how the data was read, which only a listing of images has to explain

    @classmethod
    def scan(cls, data: str, root: str = "") -> "OwnData":
        """`root` is where runs are kept, which is no data even if it lies inside."""
        single, entries = storage.stat(data), own_files(data, root)
        if not any(entry.size for entry in entries):
            raise InputError(f"There is no data at {data}. Name the file or folder that your loop reads.")
        records = [] if single or not any(map(is_record_file, entries)) else record_files(data)

        def check(entry: storage.Entry) -> None:
            location = storage.join(data, entry.path)
            check_start(storage.read_start(location, HEADER_BYTES), entry.size, location)

        list(bounded_map(check, records, THREADS))
        size = sum(entry.size for entry in entries)
        return cls(fingerprint(entries), fingerprint(records) if records else "", len(entries), size)

    @property
    def files(self) -> str:
        return f"{self.count:,} file{'s' * (self.count != 1)}"
