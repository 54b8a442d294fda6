"""Gives every listed file its image: finds what is new, settles the pixel mapping, and converts."""

import itertools
from collections.abc import Iterator

import numpy as np

from components.datasets import data_report
from components.datasets.catalogue import Catalogue, listing_of, put_listing
from components.datasets.convert import INVISIBLE, NO_IDS, OUT_OF_RANGE, UNSETTLED, Conversion, convert
from components.datasets.engine import Engine, table_of
from components.datasets.listing import Listing
from components.datasets.mapping import Survey
from components.datasets.state import State
from components.sources.rows import Reject, is_companion, located, refuse_many_rejects
from components.sources.unsupported import remedies_for
from trainer import storage
from trainer.errors import InputError
from trainer.host import progress
from trainer.settings import Settings

# A first run on more images settles the mapping beforehand, so that workers can convert those that need one.
SURVEYED_FIRST = 20_000
# A renamed file is not decoded again while the ids of the stored images are few enough to give to each process.
MOST_KNOWN_IDS = 5_000_000
_UNREAD = "identified WHERE image_id = 0 AND NOT is_faulty"


class Intake:
    """The engine's table `wanted` has the rows that are to be converted next, at first all the unread ones."""

    def __init__(
        self,
        engine: Engine,
        listing: Listing,
        settings: Settings,
        datasets: str,
        last: State,
        survey: Survey | None = None,
    ) -> None:
        self._engine, self._listing, self._settings = engine, listing, settings
        self._datasets, self._last = datasets, last
        self.converted = 0  # distinct images
        put_listing(engine, listing)
        last.load("records", "last_records", engine, datasets)
        self.survey = survey = survey or Survey(listing, settings, last.header)
        if not last.header.conversion and listing.count > SURVEYED_FIRST:
            survey.look_ahead()
        self.catalogue = self._open_catalogue()
        if self.catalogue.has_unmeasured:
            survey.check_stored()
        self.are_hashes_stale = (
            survey.conversion != self.catalogue.conversion or survey.mapping != last.header.mapping
        ) and survey.conversion != last.header.conversion
        if survey.conversion != self.catalogue.conversion:
            self.catalogue = self._open_catalogue()
        self.catalogue.identify()
        self.want(_UNREAD)

    def want_lost_too(self) -> None:
        """Also wants the last version's images that have no pixels now, as after a change of `stored_size`."""
        lost = "SELECT image_id FROM last_records ANTI JOIN pixels USING (image_id)"
        self.want(f"{_UNREAD} OR image_id IN ({lost})")

    def want(self, rows: str) -> int:
        """`rows` is what follows FROM in a query with the column `row`. Returns how many they are."""
        self._engine.make("wanted", f'SELECT "row" FROM {rows}')
        return self._engine.count("wanted")

    @property
    def conversion(self) -> Conversion:
        catalogue = self.catalogue
        return Conversion(self._datasets, catalogue.conversion, catalogue.restart_markers, self.survey.rules)

    def wanted_parts(self, size: int = 0) -> Iterator[Listing]:
        """Packed images come in their files' order, and others in the order in which shards hold them."""
        order = '"row"' if self._listing.is_packed else 'name, "row"'
        batches = self._engine.batches(
            f'FROM listed SEMI JOIN wanted USING ("row") ORDER BY {order}', size=size
        )
        return (listing_of(self._listing, batch) for batch in batches)

    def known_ids(self) -> np.ndarray:
        """The sorted ids of the images that need no decoding."""
        if self._engine.count("pixels") > MOST_KNOWN_IDS:
            return NO_IDS
        return self._engine.column("SELECT image_id FROM pixels ORDER BY ALL")

    def convert_wanted(self) -> None:
        """Those images that need a mapping wait until it has been settled on a sample of them."""
        if not self._engine.count("wanted"):
            return
        survey = self.survey
        self._convert()
        while len(unsettled := self._rows_with(self.catalogue.passing, UNSETTLED)):
            before = survey.rules
            survey.settle(unsettled)
            if survey.rules == before:  # the files have changed meanwhile
                break
            self._engine.put("wanted", table_of(row=unsettled))
            self.catalogue.passing = {
                key: fault for key, fault in self.catalogue.passing.items() if fault != UNSETTLED
            }
            # A first range changes no image that was converted without one.
            self.catalogue.conversion = survey.conversion
            self._convert()
        self.catalogue.identify()

    def checked_rejects(self) -> list[Reject]:
        """The files that were left out. Refuses the data if they are too many, or if images lost their signal."""
        self._refuse_lost_signal()
        listing, engine, faults = self._listing, self._engine, self.catalogue.faults | self.catalogue.passing
        rejects = list(listing.rejects)
        unread = (
            'SELECT key, path FROM listed WHERE "row" IN (SELECT "row" FROM identified WHERE image_id = 0)'
        )
        for key, path in engine.rows(unread).tolist():
            rejects.append(
                Reject(located(listing.base, path), faults[key], unreadable=not is_companion(path))
            )
        rejects.sort()
        readable = engine.count("identified WHERE image_id > 0")
        full_list = storage.join(self._datasets, data_report.LEFT_OUT)
        try:
            refuse_many_rejects(rejects, readable, self._settings.max_reject_fraction, full_list)
        except InputError as error:
            error.remedies = [*remedies_for(rejects, self._settings), *error.remedies]
            data_report.write_left_out(full_list, rejects, [])
            raise
        return list(dict.fromkeys(rejects))  # a table may list a file twice

    def _open_catalogue(self) -> Catalogue:
        return Catalogue(self._engine, self._datasets, self._last, self.survey.conversion)

    def _convert(self) -> None:
        engine, conversion = self._engine, self.conversion
        before, known = engine.count("pixels"), self.known_ids()
        with progress.bar("Converting images", engine.count("wanted")) as advance:
            chunks = (
                convert(part, conversion, self._settings, advance, known) for part in self.wanted_parts()
            )
            self.catalogue.add(itertools.chain.from_iterable(chunks))
        self.converted += engine.count("pixels") - before

    def _rows_with(self, faults: dict[int, str], fault: str) -> np.ndarray:
        if not (keys := [key for key, reason in faults.items() if reason == fault]):
            return np.empty(0, np.int64)
        self._engine.put("keys", table_of(key=np.array(keys, np.uint64)))
        return self._engine.column('SELECT "row" FROM listed SEMI JOIN keys USING (key) ORDER BY ALL')

    def _refuse_lost_signal(self) -> None:
        survey, engine, faults = self.survey, self._engine, self.catalogue.faults
        survey.refuse_unused_range()
        survey.refuse_invisible(self._rows_with(faults, INVISIBLE))
        if survey.value_range:
            self._last.load("files", "known", engine, self._datasets)
            engine.add("known", table_of(key=np.array(list(self._last.header.faults), np.uint64)))
            new = engine.column('SELECT "row"::INTEGER FROM listed ANTI JOIN known USING (key) ORDER BY ALL')
            survey.refuse_out_of_range(self._rows_with(faults, OUT_OF_RANGE), new)
            survey.refuse_fewer_bits(new)
