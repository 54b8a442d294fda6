"""Reads a table of who rated what and when, and splits it by time."""

import csv
import io
import re
import sys
import zlib
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from datetime import timezone
from typing import NamedTuple

from dateutil.parser import isoparse

from trainer import storage
from trainer.errors import InputError

# Case, spaces, punctuation and a final "id" do not count, so "movie" also finds movieId and "Movie ID".
COLUMNS = {
    "user": ["user", "customer", "visitor", "reviewer", "member"],
    "item": ["item", "movie", "product", "book", "article", "track", "asin", "isbn", "sku"],
    "time": ["timestamp", "datetime", "createdat", "ratedat", "eventtime", "date", "time"],
}
TEST_SHARE, MAX_TEST_RATINGS = 0.2, 100_000
HALF_LIFE = 0.1  # a rating counts half once this share of all ratings is newer


class Rating(NamedTuple):
    time: float
    user: str
    item: str


def read_ratings(data: str, heartbeat: Callable[[], object] = lambda: None) -> list[Rating]:
    """Each user's first rating of each item, oldest first. `data` is a CSV file, or a folder with ratings.csv."""
    location = data if storage.stat(data) else storage.join(data, "ratings.csv")
    if not storage.stat(location):
        raise InputError(f"{data} holds no ratings.csv. Pass the table's own path.")
    with io.TextIOWrapper(storage.open_read(location), encoding="utf-8-sig", newline="") as text:
        try:
            ratings = list(_rows(text, location, heartbeat))
        except UnicodeDecodeError:
            raise InputError(
                f"{location} is not UTF-8 text. Save it as an uncompressed CSV in UTF-8."
            ) from None
    # Equal times are shuffled by a hash. In the order of their ids, a model could learn what comes next.
    ratings.sort(key=lambda rating: (rating.time, zlib.crc32(f"{rating.user} {rating.item}".encode())))
    first: dict[tuple[str, str], Rating] = {}
    for rating in ratings:
        first.setdefault((rating.user, rating.item), rating)
    return list(first.values())


def split(ratings: list[Rating]) -> tuple[list[Rating], list[Rating]]:
    """The past and the test period. One moment divides them for all users, so no model learns from the future."""
    held_out = min(int(len(ratings) * TEST_SHARE), MAX_TEST_RATINGS)
    past = [rating for rating in ratings if held_out and rating.time < ratings[-held_out].time]
    if not past:
        raise InputError(
            f"The table's {len(ratings):,} ratings cannot be split by time. Add some from other times."
        )
    return past, ratings[len(past) :]


def by_user(ratings: Iterable[Rating]) -> dict[str, list[str]]:
    """The items that each user rated, in order."""
    histories: dict[str, list[str]] = {}
    for rating in ratings:
        histories.setdefault(rating.user, []).append(rating.item)
    return histories


def recent_popularity(ratings: list[Rating]) -> dict[str, float]:
    """Counts each item's ratings, the newer ones for more, since tastes drift. The most popular item comes first."""
    counts: Counter[str] = Counter()
    for age, rating in enumerate(reversed(ratings)):
        counts[rating.item] += 0.5 ** (age / len(ratings) / HALF_LIFE)
    return dict(counts.most_common())


def _rows(text: io.TextIOWrapper, location: str, heartbeat: Callable[[], object]) -> Iterator[Rating]:
    first_line = text.readline()
    rows = csv.reader(text, delimiter=max(",;\t|", key=first_line.count), skipinitialspace=True, strict=True)
    try:
        header = next(csv.reader([first_line], rows.dialect))
        columns = [_column(header, role) for role in Rating._fields]
        for row in rows:
            if rows.line_num % 100_000 == 0:  # or a long table would be taken for a stall
                heartbeat()
            if not "".join(row).strip():
                continue
            if len(row) <= max(columns) or "".join(row[len(header) :]).strip():
                raise ValueError(
                    f"The row has {len(row)} cells and the header {len(header)}. Correct the row."
                )
            time, user, item = (row[column].strip() for column in columns)
            if not (time and user and item):
                raise ValueError("The user, the item or the time is empty. Fill it in or remove the row.")
            yield Rating(_seconds(time), _id(user), _id(item))
    except UnicodeDecodeError:
        raise
    except ValueError as error:
        raise InputError(f"{location}, line {rows.line_num + 1}: {error}") from None
    except csv.Error as error:
        raise InputError(f"{location}, line {rows.line_num + 1}: {error}. Check the quotes.") from None


def _column(header: list[str], role: str) -> int:
    names = [re.sub(r"[\W_]", "", name.lower()) for name in header]
    for wanted in (word + ending for ending in ("id", "") for word in COLUMNS[role]):
        if wanted in names:
            return names.index(wanted)
    raise ValueError(f"No column of {header!s:.200} gives the {role}. Make line 1 a header with '{role}'.")


def _id(text: str) -> str:
    """pandas writes 7 as 7.0 in a column that once had a gap. Interning keeps one copy of each id in memory."""
    return sys.intern(text[:-2] if text.endswith(".0") and text[:-2].isdigit() else text)


def _seconds(text: str) -> float:
    if re.fullmatch(r"\d{1,11}(\.\d+)?", text):
        return float(text)
    if re.fullmatch(r"\d{12,13}", text):  # milliseconds
        return int(text) / 1000
    try:
        moment = isoparse(text.removesuffix(" UTC"))
    except ValueError:
        raise ValueError(
            f"Cannot read the time {text!r}. Write 2024-03-31 18:05:00, or seconds since 1970."
        ) from None
    return moment.replace(tzinfo=moment.tzinfo or timezone.utc).timestamp()
