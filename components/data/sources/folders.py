"""Class folders, with or without ready splits and wrapping folders."""

from collections import Counter

from components.data.sources.rows import NO_SPLIT, Rows, is_companion, split_named, split_within, words_of
from trainer.errors import InputError
from trainer.storage import Entry


def read_folders(base: str, files: list[Entry]) -> Rows:
    folders = {file.path.rpartition("/")[0] for file in files if not is_companion(file.path)}
    places = _places(base, {tuple(folder.split("/")) for folder in folders if folder})
    rows = Rows(base)
    outside: Counter[str] = Counter()
    for file in files:
        folder, _, name = file.path.rpartition("/")
        if place := places.get(folder):
            rows.add(file.path, file.size, file.stamp, *place)
        elif "." in name and not is_companion(name):
            rows.reject(file.path, "no label: not inside a class folder", unreadable=False)
            outside[folder or "."] += 1
    rows.warnings += [
        f"Left out {count:,} file(s) in '{folder}' that are inside no class folder."
        for folder, count in outside.most_common(5)
    ]
    if outside and not places:
        raise InputError(
            f"{base} has images but no classes: it is at most one class. Pass a folder that holds a folder "
            "for each of at least two classes, as in DATA/cat/1.jpg and DATA/dog/2.jpg, or a label table."
        )
    return rows


def _places(base: str, folders: set[tuple[str, ...]]) -> dict[str, tuple[str, int]]:
    """The class and split of each folder that has them."""
    depth = _wrapping_depth(folders, 0)
    tops = {folder[depth] for folder in folders if len(folder) > depth}
    splits = _split_folders(base, tops, {folder[depth] for folder in folders if len(folder) > depth + 1})
    if not splits:
        _refuse_unnamed_splits(base, {folder[depth:] for folder in folders})
        return {
            "/".join(folder): (folder[depth], _split_inside_class(folder[depth + 1 :]))
            for folder in folders
            if len(folder) > depth
        }
    places: dict[str, tuple[str, int]] = {}
    for top, split in splits.items():
        inside = {folder for folder in folders if folder[depth : depth + 1] == (top,)}
        # Unpacking an archive often doubles the name, as in train/train/cat.
        level = depth + 1 + all(_wraps_split(folder[depth + 1 :], top) for folder in inside)
        places |= {"/".join(folder): (folder[level], split) for folder in inside if len(folder) > level}
    return places


def _wrapping_depth(folders: set[tuple[str, ...]], depth: int) -> int:
    below = [folder for folder in folders if len(folder) > depth]
    names = {folder[depth] for folder in below}
    if len(names) == 1 and any(len(folder) > depth + 1 for folder in below):
        return _wrapping_depth(folders, depth + 1)
    return depth


def _wraps_split(rest: tuple[str, ...], top: str) -> bool:
    return bool(rest) and rest[0].lower() in (top.lower(), "images")


def _split_folders(base: str, tops: set[str], nested: set[str]) -> dict[str, int]:
    """Nothing when the folders are classes, one of which may well be called `train`."""
    splits = {top: split for top in tops if (split := split_named(top)) != NO_SPLIT}
    decorated = {top: split for top in tops if (split := split_within(top)) != NO_SPLIT}
    # seg_train and seg_test are splits; "freight train" and "test tube" are not.
    if (
        len({tuple(word for word in words_of(top) if split_named(word) == NO_SPLIT) for top in decorated})
        == 1
    ):
        splits = decorated
    if len(set(splits.values())) < 2:
        if len(splits) < len(tops) <= 3 and nested and nested == splits.keys():
            raise _mixed(base, splits, tops)
        return {}
    if not nested & splits.keys():
        return splits if len(splits) == len(tops) else {}
    if others := nested - splits.keys():
        raise _mixed(base, splits, others)
    if len(tops) > 2 * len(splits):
        raise _mixed(base, splits, tops)
    return {top: splits[top] for top in splits.keys() & nested}


def _refuse_unnamed_splits(base: str, folders: set[tuple[str, ...]]) -> None:
    """Refuses holdout/cat beside train/cat. Among many folders, `train` is a class like the others."""
    inside: dict[str, set[str]] = {}
    for folder in folders:
        if names := {
            name for name in folder[1:] if name.lower() != "images" and split_named(name) == NO_SPLIT
        }:
            inside.setdefault(folder[0], set()).update(names)
    splits = {top: split for top in inside if (split := split_within(top)) != NO_SPLIT}
    if len(inside) <= len(splits) + 3:
        for top, split in sorted(splits.items()):
            if alike := {other for other in inside if other != top and inside[other] & inside[top]}:
                raise _mixed(base, {top: split}, alike)


def _split_inside_class(rest: tuple[str, ...]) -> int:
    """For sets laid out as cat/train/1.jpg."""
    return split_named(rest[0]) if rest else NO_SPLIT


def _mixed(base: str, splits: dict[str, int], others: set[str]) -> InputError:
    return InputError(
        f"{base} is ambiguous: it has split folders ({', '.join(sorted(splits))}) beside other folders "
        f"({', '.join(sorted(others - splits.keys())[:5])}). Name each split train, validation or test, "
        "and move the rest out of the data; or, if these are all classes, list the images in a label table."
    )
