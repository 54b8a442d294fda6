"""Settles a workspace's pixel mapping, and refuses images that it would leave without their signal."""

import contextlib
import itertools
import math
from collections.abc import Sequence
from dataclasses import replace

import numpy as np
from PIL import ImageColor

from components.datasets.convert import OUT_OF_RANGE, PixelRules, Source, conversion_key, loaded, sources_of
from components.datasets.listing import Listing
from components.datasets.state import State, StateHeader
from trainer import storage
from trainer.data.dataset import Manifest
from trainer.data.images import UnreadableImage, to_pixels
from trainer.data.pixel_values import SIXTEEN_BITS, Levels, Signal
from trainer.errors import InputError, remedy
from trainer.host import machine, progress
from trainer.host.parallel import bounded_map
from trainer.pixel_mapping import NO_MAPPING, PixelMapping, ValueRange, range_text
from trainer.settings import Settings

SAMPLE, POOL = 200, 200_000  # the sample is drawn from a pool of evenly spread rows
STRAY_SPANS = 8  # an image this many times the usual span away has no say in the range
MARGIN = 0.1  # of the span, on each side
BAND_SHARE = 0.05
TWELVE_BITS, MOSTLY, FEWEST_DARK = 4095, 0.75, 4
_BACKGROUND = Settings.model_fields["background"].default

Sample = Sequence[tuple[int, Signal]]  # each image's label, and what it holds


class Survey:
    """Decides the mapping from a sample of the images. Until one needs it, no file is read."""

    def __init__(self, listing: Listing, settings: Settings, last: StateHeader) -> None:
        self._listing, self._settings, self._last = listing, settings, last
        self._plain = conversion_key(settings, last.restart_markers, NO_MAPPING)
        self._stored = last.mapping  # the one that gives the pixels that are stored
        self.value_range, self.usual_values = last.value_range, last.usual_values or last.value_range
        alpha, names_background = settings.alpha, settings.background.lower() != _BACKGROUND
        self.has_transparency = alpha == "transparency" or (alpha == "auto" and last.has_transparency)
        # Naming a background says that the fourth band is transparency.
        self.ignores_alpha = alpha == "ignore" or (
            alpha == "auto" and last.ignores_alpha and not names_background
        )
        self.seeks_band = not (self.has_transparency or self.ignores_alpha or names_background)
        self._doubtful: list[str] = []  # the sampled files whose fourth band may be a measurement
        if last.value_range and settings.typed_range not in (None, last.value_range):
            self._settle_range(self._sample(self._not_jpegs()), last.value_range)

    @property
    def mapping(self) -> PixelMapping:
        return PixelMapping(value_range=self.value_range, ignores_alpha=self.ignores_alpha)

    @property
    def rules(self) -> PixelRules:
        return PixelRules(self.mapping, self.usual_values, self.seeks_band)

    @property
    def conversion(self) -> str:
        """The conversion's key. Images that were stored rightly without a mapping keep the key that they have."""
        if self._last.conversion == self._plain and self.mapping == self._stored:
            return self._plain
        return conversion_key(self._settings, self._last.restart_markers, self.mapping)

    def settle(self, rows: np.ndarray) -> None:
        """Completes the mapping for these rows of the listing, which could not be converted without it."""
        sample = self._sample(rows)
        if not self.value_range:
            self._settle_range(sample, are_few=2 * len(rows) < self._listing.count)
        if self.seeks_band and any(signal.alpha == "band" for _, signal in sample):
            self._settle_alpha(self._sample(np.arange(len(self._listing.column("allowed")))))

    def look_ahead(self) -> None:
        """Settles what a sample shows to be needed, before any image is converted."""
        rows = self._not_jpegs()
        sample = self._sample(rows)
        deep = sum(bool(signal.levels) for _, signal in sample)
        if deep and not self.value_range:
            self._settle_range(sample, are_few=2 * deep * len(rows) < len(sample) * self._listing.count)
        if self.seeks_band and any(signal.alpha == "band" for _, signal in sample):
            self._settle_alpha(sample)

    def check_stored(self) -> None:
        """Settles the mapping for images that were stored without being measured."""
        rows = self._not_jpegs()
        sample = self._sample(rows)
        invisible = [label for label, signal in sample if signal.is_invisible]
        if self.seeks_band:
            self._settle_alpha(sample)
        if not self.ignores_alpha and self._are_many(invisible, [label for label, _ in sample]):
            raise self._invisible_error("Many images")
        if self.value_range:
            return
        levels = [signal.levels for _, signal in sample if signal.levels]
        self._settle_range(sample, are_few=2 * len(levels) * len(rows) < len(sample) * self._listing.count)
        if levels and all(of_image.of_type == self.value_range for of_image in levels):
            self._stored = PixelMapping(value_range=self.value_range)

    def refuse_unused_range(self) -> None:
        if self._settings.typed_range and not self.value_range:
            raise InputError(
                f"value_range does not apply to {self._listing.data}, where no image has over 8 bits. Leave it out.",
                remedies=[remedy("Do without value_range.", value_range="auto")],
            )

    def refuse_fewer_bits(self, new: np.ndarray) -> None:
        """Refuses `new` rows of 12 bits among images that fill 16. One class alone may simply be dark."""
        if self._last.value_range != SIXTEEN_BITS or self._settings.typed_range:
            return
        sample = [(label, signal.levels) for label, signal in self._sample(new) if signal.levels]
        dark = [label for label, levels in sample if levels.extent[1] <= TWELVE_BITS]
        if len(set(dark)) > 1 and len(dark) >= MOSTLY * len(sample) >= FEWEST_DARK:
            raise InputError(
                f"The new images in {self._listing.data}, such as {self._first_of(new)}, have values of "
                "at most 12 bits, while the earlier ones fill 16, so they would be nearly black. Multiply their "
                "values by 16, or leave them out with exclude. If they are meant to be dark, set value_range=0:65535.",
                remedies=[remedy("Keep the range, since the new images are dark.", value_range="0:65535")],
            )

    def refuse_invisible(self, rows: np.ndarray) -> None:
        if len(rows) and self._are_many((labels := self._listing.column("label"))[rows], labels):
            raise self._invisible_error(f"{len(rows):,} image(s), such as {self._first_of(rows)},")

    def refuse_out_of_range(self, rows: np.ndarray, new: np.ndarray) -> None:
        """`rows` lie far outside the range, and only the `new` ones count. A stray one is only left out."""
        if not len(rows := rows[np.isin(rows, new)]):
            return
        labels = self._listing.column("label")
        if not self._are_many(labels[rows], labels[new]):
            return
        assert self.value_range
        found = [signal.levels.extent for _, signal in self._sample(rows) if signal.levels]
        wider = range_text(_rounded(_covering(self.value_range, *found)))
        raise InputError(
            f"{len(rows):,} image(s), such as {self._first_of(rows)}, have {OUT_OF_RANGE}, which is "
            f"{range_text(self.value_range)} for this model, and would be clipped to black or white. If they are in "
            f"the same units as the others, set value_range={wider}, which converts every image again. Otherwise "
            "convert them, or leave them out with exclude.",
            remedies=[remedy("Widen the range to hold the new images.", value_range=wider)],
        )

    def _invisible_error(self, images: str) -> InputError:
        background = self._settings.background
        is_grey = all(64 < level < 192 for level in ImageColor.getrgb(background))
        other = "#ff00ff" if is_grey else "#808080"  # grey shows both white and black shapes
        return InputError(
            f"{images} are shapes on transparency in the colour of the background, {background}, so nothing of them "
            f"would be seen. Set background={other}, or another colour that the shapes do not have.",
            remedies=[remedy("Put another colour behind the shapes.", background=other)],
        )

    def _are_many(self, some: Sequence[int] | np.ndarray, labels: Sequence[int] | np.ndarray) -> bool:
        """Whether `some` of the `labels` are over the share that may be left out, or most of a class."""
        if not len(some):
            return False
        counts, limit = np.bincount(some), self._settings.max_reject_fraction
        is_most = (counts > 1) & (counts > max(0.5, limit) * np.bincount(labels)[: len(counts)])
        return len(some) > limit * len(labels) or bool(is_most.any())

    def _settle_range(self, sample: Sample, known: ValueRange | None = None, are_few: bool = False) -> None:
        levels = [(label, signal.levels) for label, signal in sample if signal.levels]
        found, typed = _range_of(levels, are_few) if levels else known, self._settings.typed_range
        if found is None:
            return
        if typed and levels and (typed[0] >= found[1] or typed[1] <= found[0]):
            raise InputError(
                f"value_range={range_text(typed)} would make every image black or white: their values lie in "
                f"{range_text(found)}. Set that, or a part of it.",
                remedies=[remedy("Use the range of the images.", value_range=range_text(found))],
            )
        self.value_range = typed or found
        progress.say(f"Images of over 8 bits are read with value_range={range_text(self.value_range)}")
        # A typed range may be a window, as on CT scans, which is meant to clip what these images hold.
        self.usual_values = _covering(self.value_range, found)

    def _settle_alpha(self, sample: Sample) -> None:
        """Takes the fourth band for transparency if few images look otherwise. Smoke and infrared look the same."""
        kinds = [signal.alpha for _, signal in sample]
        if kinds.count("band") > max(kinds.count("transparency"), BAND_SHARE * len(kinds)):
            example = min(self._doubtful)
            remedies = [
                remedy("Take it for transparency, with the background behind it.", alpha="transparency"),
                remedy("Take it for a measurement, and use only the first three bands.", alpha="ignore"),
            ]
            raise InputError(
                f"{kinds.count('band')} of {len(kinds)} sampled images, such as {example}, have a fourth band that is "
                "seldom opaque. It may be soft transparency, as of smoke or glass, or a measurement such as "
                "infrared. Set alpha=transparency, or alpha=ignore to use only the first three bands.",
                remedies=remedies[::-1] if example.lower().endswith((".tif", ".tiff")) else remedies,
            )
        self.seeks_band = False

    def _not_jpegs(self) -> np.ndarray:
        marks = [~np.fromiter(map(_is_jpeg, part.paths), bool) for part in self._listing.parts()]
        return np.flatnonzero(np.concatenate(marks))

    def _first_of(self, rows: np.ndarray) -> str:
        return self._listing.take(rows[:1]).location(0)

    def _sample(self, rows: np.ndarray) -> Sample:
        """Measures some of these rows. The classes take turns, so that a rare one has its say."""
        if not len(rows):
            return []
        pool = self._listing.take(rows[:: 1 + len(rows) // POOL])
        listed = pool.rows
        order = np.lexsort((listed["name"], listed["label"]))
        labels = listed["label"][order]
        turns = np.arange(len(order)) - np.searchsorted(labels, labels)
        chosen = order[np.argsort(turns, kind="stable")[:SAMPLE]]

        def measure(source: Source) -> Sample:
            signals: list[Signal] = []
            with contextlib.suppress(UnreadableImage):
                data, settings = loaded(source).data or b"", self._settings
                to_pixels(data, settings.shorter_side, settings.background, NO_MAPPING, signals.append)
                if signals and signals[0].alpha == "band":
                    self._doubtful.append(source.location)
                label = int(listed["label"][source.row])
                return [(label, signals[0] if signals else Signal(None, "none", False))]
            return []

        sources = sources_of(pool, chosen)
        return list(itertools.chain.from_iterable(bounded_map(measure, sources, machine.thread_count())))


class Settled(Survey):
    """The mapping of a dataset version, for other images that must be stored as its own are. They have no say in it."""

    def __init__(self, listing: Listing, settings: Settings, manifest: Manifest) -> None:
        fields = manifest.model_dump(include={"restart_markers", *PixelMapping.model_fields})
        super().__init__(listing, settings.model_copy(update={"value_range": "auto"}), StateHeader(**fields))
        self.ignores_alpha, self.seeks_band = manifest.ignores_alpha, False

    def settle(self, rows: np.ndarray) -> None:
        """Images that need another mapping stay unread."""

    def look_ahead(self) -> None:
        """There is nothing to settle."""


def is_stored_wrongly(listing: Listing, settings: Settings, datasets: str) -> bool:
    """Whether unchanged data must be prepared again, because its images were stored without the mapping they need."""
    if all(all(map(_is_jpeg, part.paths)) for part in listing.parts()):
        return False
    state, generation = State.read(datasets)
    if state.header.is_measured or not state.header.conversion:
        return False
    survey = Survey(listing, settings, state.header)
    before = survey.conversion
    survey.check_stored()
    if survey.conversion != before:
        return True
    if before == state.header.conversion:
        settled = {
            "is_measured": True,
            "value_range": survey.value_range,
            "usual_values": survey.usual_values,
        }
        with contextlib.suppress(storage.Conflict):  # saved, so that the next run need not look
            replace(state, header=state.header.model_copy(update=settled)).commit(datasets, generation)
    return False


def _is_jpeg(path: str) -> bool:
    return path.lower().endswith((".jpg", ".jpeg"))


def _range_of(sample: Sequence[tuple[int, Levels]], are_few: bool) -> ValueRange:
    """The range for these images. `are_few` says that most images beside them have 8 bits."""
    labels = np.array([label for label, _ in sample])
    lows, highs = np.array([levels.extent for _, levels in sample]).T
    low = min(np.quantile(lows[labels == label], 0.1, method="higher") for label in set(labels))
    high = max(np.quantile(highs[labels == label], 0.9, method="lower") for label in set(labels))
    reach = STRAY_SPANS * (high - low) if high > low else math.inf
    low, high = float(lows[lows >= low - reach].min()), float(highs[highs <= high + reach].max())

    black, white = _covering(*(levels.of_type for _, levels in sample))
    # A few 16-bit photos among ordinary ones say little about how bright the next will be.
    least = 1 / 16 if are_few and (black, white) == SIXTEEN_BITS else 1 / 4
    if black <= low and high <= white and (high - low > least * white or high == low):
        return black, white
    if all(levels.are_integers for _, levels in sample) and 0 <= low <= high / 4:
        return 0.0, 2.0 ** int(high).bit_length() - 1  # such as 12 bits in 16
    margin = MARGIN * (high - low) or 1
    return _rounded((low - margin, high + margin))


def _covering(*ranges: ValueRange) -> ValueRange:
    return min(low for low, _ in ranges), max(high for _, high in ranges)


def _rounded(value_range: ValueRange) -> ValueRange:
    """Widens a range to numbers that are short to type."""
    low, high = value_range
    digits = 1 - math.floor(math.log10(high - low))
    scale = 10.0**digits
    return round(math.floor(low * scale) / scale, digits), round(math.ceil(high * scale) / scale, digits)
