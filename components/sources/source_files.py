"""Lists the files of a source, and the folders around it."""

import functools
import itertools
import re
from collections.abc import Iterator

from components.sources import in_parts, rows
from components.sources.rows import is_companion, too_many_for_memory, too_many_images
from components.sources.spool import Scratch, Spool
from trainer import storage
from trainer.data.images import is_litter
from trainer.storage import Entry
from trainer.typed_text import format_names

# By these, the output of a run is known when it lies inside the data.
_OWN_FILES = re.compile(
    r"(.*/|)(?:datasets/(?:state|staging/\w{32})\.npz|runs/[^/]+/plan\.json|new-labels/answers\.json)"
)
_entry = functools.partial(tuple.__new__, Entry)  # twice as quick as the class itself


class Files:
    """The files below a folder. Many are kept in scratch."""

    def __init__(self, folder: str, scratch: Scratch, most_files: int, most_images: int) -> None:
        self.folder, self.count, self.images = folder, 0, 0
        self._spool, self._held, outputs = Spool(scratch), list[list[Entry]](), set()
        listed = storage.list_files(folder, skip=is_litter)
        while files := list(itertools.islice(listed, in_parts.PART_ROWS)):
            paths = [file.path for file in files if not file.path.endswith((".jpg", ".png"))]
            outputs |= {
                own[1]
                for path in paths
                if path.endswith((".npz", "plan.json", "answers.json"))
                and (own := _OWN_FILES.fullmatch(path))
            }
            self.count += len(files)
            self.images += len(files) - sum(map(is_companion, paths))
            if self.count > most_files or self.images > most_images:
                is_all = most_files > rows.MAX_IMAGES
                raise too_many_images(folder) if is_all else too_many_for_memory(folder)
            self._held.append(files)
            while self.count > in_parts.WHOLE_ROWS and self._held:
                self._spool.add(list(zip(*self._held.pop(0), strict=True)))
        self._outputs = tuple(outputs - {""})

    def chunks(self) -> Iterator[list[Entry]]:
        spooled = (list(map(_entry, zip(*columns, strict=True))) for columns in self._spool)
        for files in itertools.chain(spooled, self._held):
            yield (
                [file for file in files if not file.path.startswith(self._outputs)]
                if self._outputs
                else files
            )


def listed_once(folder: str, limits_images: bool = True) -> Files:
    """The limit on files leaves room for one of annotations beside each image."""
    if not (shared := in_parts.attempts.get()):
        return Files(folder, Scratch(), 2 * rows.MAX_IN_MEMORY, 2 * rows.MAX_IN_MEMORY)
    if folder not in shared.folders:
        most = 2 * rows.MAX_IMAGES
        shared.folders[folder] = Files(
            folder, shared.scratch, most, rows.MAX_IMAGES if limits_images else most
        )
    return shared.folders[folder]


def files_in(folder: str) -> list[Entry]:
    if part := in_parts.view.get():
        inside = folder.rstrip("/") + "/"
        return [
            Entry(location[len(inside) :], *file[1:])
            for location, file in part.files.items()
            if location.startswith(inside)
        ]
    files = listed_once(folder)
    in_parts.stop_if_large(files.count)
    if files.count > 2 * rows.MAX_IN_MEMORY:
        raise too_many_for_memory(folder)
    return list(itertools.chain.from_iterable(files.chunks()))


def files_beside(location: str) -> list[Entry]:
    """Those in the file's own folder. There are none for someone who may read the file and not list its folder."""
    folder = storage.parent(location)
    if in_parts.view.get():
        return [file for file in files_in(folder) if "/" not in file.path]
    try:
        return list(storage.list_files(folder, lambda path: "/" in path or is_litter(path), lambda *_: None))
    except PermissionError:
        return []


def folders_above(location: str) -> Iterator[str]:
    """From the nearest, up to the top of the disk or the bucket."""
    while (above := storage.parent(location)) != location and storage.is_absolute(above):
        yield (location := above)


def patterns_for(paths: list[str]) -> str:
    """A value of `exclude` for these files and the later ones of their kind."""
    names = (re.sub(r"\d{3,}", "*", storage.name(path)) for path in paths)
    return format_names(
        dict.fromkeys(f"*{name[name.rfind('.') :]}" if "." in name else name for name in names)
    )
