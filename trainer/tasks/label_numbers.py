"""Label names that are numbers. Each number has one spelling, so that 2, 2.0 and 2,0 are one label."""

import re
import unicodedata
from collections.abc import Sequence

import numpy as np

DIGITS = 7  # as many as a 32-bit float has, which Parquet and TFRecords would pad with noise
LARGEST = 1e15
MOST_GRADES = 20  # so few distinct numbers are grades, each of which is worth a look of its own
RANGES = 10
_NUMBER = re.compile(r"[+-]?([0-9]+([.,][0-9]*)?|[.,][0-9]+)([eE][+-]?[0-9]+)?")


def number_in(text: str) -> float | None:
    """The number that a text spells, with a point or a comma. NaN and infinity are none."""
    text = unicodedata.normalize("NFKC", text).strip().replace("\N{MINUS SIGN}", "-")
    if not _NUMBER.fullmatch(text) or abs(number := float(text.replace(",", "."))) > LARGEST:
        return None
    return number


def number_name(number: float) -> str:
    if float(number).is_integer():
        return str(int(number))
    return np.format_float_positional(number, DIGITS, fractional=False, trim="-")


def numbers_of(names: Sequence[str]) -> np.ndarray:
    return np.array(names, float)


def ranges_of(numbers: np.ndarray, repeats: np.ndarray | None = None) -> np.ndarray:
    """Each number's range: its grade, or among many distinct ones its tenth of the images."""
    distinct, places = np.unique(numbers, return_inverse=True)
    if len(distinct) <= MOST_GRADES:
        return places
    counts = np.bincount(places, repeats)
    return (RANGES * (np.cumsum(counts) - counts / 2) / counts.sum()).astype(np.int64)[places]
