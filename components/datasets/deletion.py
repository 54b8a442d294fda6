"""Frees the space of dataset versions that nothing needs."""

from collections.abc import Callable

from components.datasets.state import TABLES, State, versions
from components.datasets.unlabelled_copies import FOLDER
from trainer import storage
from trainer.data.dataset import MANIFEST
from trainer.host.parallel import bounded_map
from trainer.workspace import Workspace


def delete_datasets(
    workspace: Workspace,
    keep: set[str],
    dry_run: bool,
    older_than: float,
    confirm: Callable[[], None] = lambda: None,
) -> list[tuple[str, int]]:
    """Removes other versions, of unlabelled images too, the shards that only they use and abandoned staging.

    The latest version and the split history always stay, and so does all that was written after `older_than`.
    `confirm` is called before each deletion, and raises if deleting is no longer safe. Returns each one's size.
    """
    folders = (workspace.datasets, storage.join(workspace.datasets, FOLDER))
    return [removed for folder in folders for removed in _delete(folder, keep, dry_run, older_than, confirm)]


def _delete(
    datasets: str, keep: set[str], dry_run: bool, older_than: float, confirm: Callable[[], None]
) -> list[tuple[str, int]]:
    found = versions(datasets)
    latest = State.read(datasets)[0].header
    # By fingerprint, since one folder has many spellings.
    kept = {storage.name(location) for location in keep} | {latest.fingerprint}
    if found and not latest.fingerprint:
        kept.add(found[-1][0].manifest.fingerprint)
    needed = {shard.name for shard in latest.shards} | set(latest.tables.values())
    folders = []
    for dataset, written in found:
        if dataset.manifest.fingerprint in kept or written >= older_than:
            needed |= {shard.name for split in dataset.manifest.splits.values() for shard in split.shards}
        else:
            folders.append(
                (dataset.location, sum(file.size for file in storage.list_files(dataset.location)))
            )
    files = [
        (storage.join(datasets, folder, file.path), file.size)
        for folder in ("shards", "staging", TABLES)
        for file in storage.list_files(storage.join(datasets, folder))
        if file.path not in needed and file.modified < older_than
    ]

    def delete(location: str) -> None:
        confirm()
        storage.delete(location)

    if not dry_run:
        for location, _ in folders:
            delete(storage.join(location, MANIFEST))  # first, so that no half version looks whole
            storage.delete_folder(location)
        list(bounded_map(delete, [location for location, _ in files], threads=16))
    return folders + files
