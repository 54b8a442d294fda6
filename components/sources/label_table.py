"""A table that names image files: Vertex's import files, and those of Kaggle, Roboflow and spreadsheets."""

from collections.abc import Collection, Iterator

from components.sources import table_formats, workbook
from components.sources.finder import AmbiguousName, Finder, in_mask_folder, looks_like_image, remote_store
from components.sources.label_sets import rows_for
from components.sources.meaning import Item, meaning_of
from components.sources.rows import NO_SPLIT, TRAIN, Rows, split_of_folders, split_of_list
from components.sources.table_layout import NotALabelTable, find_layout
from components.sources.table_text import LIST_SEPARATOR
from trainer import storage
from trainer.errors import Remedy, remedy
from trainer.settings import Settings
from trainer.storage import Entry


class LabelTable:
    def __init__(
        self, location: str, finder: Finder, settings: Settings, classes: Collection[str] = ()
    ) -> None:
        self.location, self.finder, self._settings = location, finder, settings
        self.name = location.removeprefix(finder.base.rstrip("/") + "/")
        self._folder = storage.parent(location)
        self.is_respelled = False  # its cells name files only once lost zeros and the like are mended
        self._table = table_formats.open_table(location, settings, self._may_name_file)
        try:
            self.layout = find_layout(location, self._table.rows(), self._file_named, settings, classes)
        except NotALabelTable:
            self.is_respelled = True
            self.layout = find_layout(location, self._table.rows(), self._file_named, settings, classes)
        if location.lower().endswith(workbook.ENDINGS):
            self.layout.applied.add("sheet")
        self.meaning = meaning_of(self._table, self.layout, settings, self._may_name_file)
        # As in train/_classes.csv or val.csv.
        self.own_split = split_of_list(location.removeprefix(finder.base))
        self.default_split = NO_SPLIT if settings.split_column == "none" else self.own_split

    @property
    def has_splits_or_groups(self) -> bool:
        return self.layout.split is not None or self.layout.group is not None

    @property
    def names_by_extension(self) -> bool:
        return any(map(looks_like_image, self.layout.paths))

    @property
    def is_guesswork(self) -> bool:
        """Neither its names nor its header say that it labels images, so its ids may fit them by chance."""
        return self.layout.label_is_guessed and not self.names_by_extension

    @property
    def description(self) -> str:
        layout = self.layout
        if not layout.header and not layout.by_number:
            return self._table.description
        return f"{self._table.description} (columns {layout.titles(layout.used)})"

    @property
    def how_to_use(self) -> tuple[str, Remedy]:
        """The advice, and its remedy. Passed by itself, a table in a subfolder may not reach the images."""
        says, column = f"Take the labels from {self.name}.", self.layout.path + 1
        if "/" in self.name:
            return f"set path_column={column}", remedy(says, path_column=column)
        return "pass it in place of the folder", remedy(says, self.location)

    def first_mask(self) -> str | None:
        """A file that lies among annotations, and that a cell without an extension was taken to mean."""
        cell = next((cell for cell in self.layout.paths if not looks_like_image(cell)), "")
        path = self._file_named(cell)
        return path if path and in_mask_folder(f"{storage.name(self.finder.base)}/{path}") else None

    def new_rows(self, base: str) -> Rows:
        return rows_for(base, self._settings)

    def read_into(self, rows: Rows, default_split: int = NO_SPLIT) -> None:
        rows.accounted_for.add(self.location)
        self.meaning.begin(rows)
        by_folders = self.layout.split is None and self._settings.split_column == "auto"
        for item, file, split in self.found(default_split):
            if file:
                if split == NO_SPLIT and by_folders:
                    split = split_of_folders(file.path, item.label.strip(LIST_SEPARATOR))
                self.meaning.add(rows, item, file.path, file.size, file.stamp, split)
            elif item.path and not item.path.startswith("#") and (item.label or looks_like_image(item.path)):
                where = f"named on line {item.line:,} of {storage.name(self.location)}"
                store = remote_store(item.path)
                reason = (
                    f"on {store}, which is not read, so download it: {where}"
                    if store
                    else f"missing: {where}"
                )
                rows.reject(
                    item.path.replace("\\", "/"), reason, unreadable=bool(item.label), label=item.label
                )
        self.meaning.finish(rows)

    def found(self, default_split: int = NO_SPLIT) -> Iterator[tuple[Item, Entry | None, int]]:
        """Each row that is not excluded, with its file and its split."""
        if any(map(storage.is_bucket, (self._folder, *self.layout.paths))) or not self.layout.header:
            self.finder.fetch((item.path for item in self.meaning.items()), self._folder)
        for item in self.meaning.items():
            split = default_split if item.split == NO_SPLIT else item.split
            hint = self.own_split if split == NO_SPLIT else split
            label = item.label.strip(LIST_SEPARATOR)
            file = self.finder.find(item.path, self._folder, hint, label) if item.path else None
            if file:
                self.finder.require_in_part(item.path, self._folder, file)
            if file and self.own_split == hint == TRAIN and self.finder.strays_into_test(item.path, file):
                file = None
            if not self.finder.is_excluded(file.path if file else item.path):
                yield item, file, split

    def _may_name_file(self, cell: str) -> bool:
        try:
            return storage.is_bucket(cell) or self.finder.find(cell, self._folder) is not None
        except AmbiguousName:
            return True

    def _file_named(self, cell: str) -> str | None:
        find = self.finder.find if self.is_respelled else self.finder.find_as_written
        if storage.is_bucket(cell):
            return ""
        try:
            file = find(cell, self._folder) if cell else None
        except AmbiguousName:
            return ""
        return file.path if file else None
