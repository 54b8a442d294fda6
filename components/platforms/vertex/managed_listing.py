"""Lists a Vertex AI managed dataset, by exporting its labels and reading them as one table."""

import json
import os
import re
from collections.abc import Callable, Iterable

from components.datasets.listing import Listing, scan
from components.platforms.locations import data_location, is_managed
from components.platforms.vertex import datasets
from trainer import storage
from trainer.errors import InputError
from trainer.host import progress
from trainer.host.temporary import TemporaryFolder
from trainer.settings import Settings
from trainer.workspace import Workspace

_TABLE = "export.jsonl"
_READ = ("classificationAnnotation", "classificationAnnotations", "dataItemResourceLabels")


def scan_any(
    data: str, settings: Settings, roots: Iterable[str], scan: Callable[[str, Settings], Listing] = scan
) -> Listing:
    """Lists `data` with `scan`. A managed dataset is exported through the first of `roots` that is in a bucket."""
    data = data_location(data)
    if not is_managed(data):
        return scan(data, settings)
    root = next(filter(datasets.is_gcs, roots), None)
    if root is None:
        raise InputError(
            f"Vertex AI exports the labels of {data} only to a bucket. Set bucket in shardline.toml, or pass "
            "--out gs://BUCKET/FOLDER."
        )
    labels = datasets.check(data)
    progress.say(f"Exporting the labels of {data}")
    exports = storage.join(Workspace.of(root, settings.model_name).location, "exports")
    with datasets.exported(labels.name, exports) as files:
        lines = sorted(_image(data, line) for file in files for line in _lines(file))
    if not any('"displayName"' in line for line in lines):
        raise InputError(f"{data} has no image with a class. Label some in the console; boxes are not read.")
    with TemporaryFolder() as scratch:
        table = os.path.join(storage.absolute(scratch), _TABLE)
        storage.write_bytes(table, "\n".join(lines).encode())
        try:
            listing = scan(table, settings)
        except InputError as error:
            raise InputError(_in_users_terms(str(error), table, data), remedies=error.remedies) from None
    return listing.with_fields(
        data=data,
        base=data,
        warnings=[_in_users_terms(warning, table, data) for warning in listing.warnings],
        rejects=[one._replace(reason=_in_users_terms(one.reason, table, data)) for one in listing.rejects],
        source=f"Read {data} as the managed dataset '{labels.title}': {listing.source.partition(': ')[2]}",
    )


def _in_users_terms(message: str, table: str, data: str) -> str:
    """Rewrites a message about the exported table, which the user never sees, as one about the dataset."""
    message = re.sub(f"named on line [\\d,]+ of {_TABLE}", "named in the dataset", message)
    return re.sub(r", (?:the first on )?line \d+(?:,\d{3})*,?", "", message).replace(table, data)


def _lines(file: str) -> list[bytes]:
    return [line for line in storage.read_bytes(file).splitlines() if line.strip()]


def _image(data: str, line: bytes) -> str:
    """One exported line in a canonical form, so that the listing depends on neither the export's order nor its
    files.
    """
    try:
        item = json.loads(line)
        return json.dumps(
            {"imageGcsUri": item["imageGcsUri"]} | {key: item[key] for key in _READ if key in item}
        )
    except (ValueError, KeyError, TypeError):
        raise InputError(f"The export of {data} has a line that names no image: {line[:200]!r}.") from None
