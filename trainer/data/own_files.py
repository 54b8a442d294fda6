"""The files that count as a custom loop's data."""

from trainer import storage
from trainer.errors import InputError


def own_files(data: str, root: str) -> list[storage.Entry]:
    """`root` is where runs are kept, which is no data even if it lies inside."""
    if single := storage.stat(data):
        return [single]
    folder, root = storage.absolute(data), root and storage.absolute(root)
    if folder == root:
        raise InputError(
            f"{folder} holds both the data and the runs, so it would always be new. Keep them apart."
        )

    def is_no_data(path: str) -> bool:
        is_clutter = any(part.startswith(".") or part == "__pycache__" for part in path.split("/"))
        inside = root.startswith(f"{folder}/") and f"{storage.join(folder, path)}/".startswith(f"{root}/")
        return is_clutter or inside

    return sorted(storage.list_files(folder, skip=is_no_data))
