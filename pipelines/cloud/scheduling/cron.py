"""A cron expression with its time zone, in the form that Vertex takes."""

import re
import zoneinfo

from trainer.errors import InputError, did_you_mean

MONTHS = ("jan", "feb", "mar", "apr", "may", "jun", "jul", "aug", "sep", "oct", "nov", "dec")
DAYS = ("sun", "mon", "tue", "wed", "thu", "fri", "sat")
# Each field's name, lowest and highest number, and the words that may stand for the numbers.
FIELDS = (
    ("minute", 0, 59, ()),
    ("hour", 0, 23, ()),
    ("day of the month", 1, 31, ()),
    ("month", 1, 12, MONTHS),
    ("day of the week", 0, 7, DAYS),
)
EXAMPLE = 'Give five fields in quotes: minute, hour, day, month, weekday. "0 2 * * 1" is Mondays at 02:00.'


def zoned_cron(cron: str, time_zone: str | None) -> str:
    """The zone may also stand before the fields, as TZ=Europe/Paris. Without one it is UTC."""
    fields = cron.split()
    if fields and (prefix := re.fullmatch(r"(?:CRON_)?TZ=(.*)", fields[0], re.IGNORECASE)):
        if time_zone and time_zone.lower() != prefix[1].lower():
            raise InputError(f"--cron names the time zone {prefix[1]} and --time-zone {time_zone}. Keep one.")
        time_zone, fields = prefix[1], fields[1:]
    if len(fields) != len(FIELDS):
        raise InputError(f"Cannot read the cron expression {cron!r}. {EXAMPLE}")
    for field, (name, lowest, highest, words) in zip(fields, FIELDS, strict=True):
        numbers = {word: lowest + place for place, word in enumerate(words)}
        if not all(_is_range(part, lowest, highest, numbers) for part in field.lower().split(",")):
            raise InputError(
                f"In {cron!r}, the {name} cannot be {field!r}: it goes from {lowest} to {highest}."
            )
    return f"TZ={_zone(time_zone or 'UTC')} {' '.join(fields)}"


def _is_range(part: str, lowest: int, highest: int, numbers: dict[str, int]) -> bool:
    found = re.fullmatch(r"(?:\*|(\w+)(?:-(\w+))?)(?:/[1-9]\d*)?", part, re.ASCII)
    if not found:
        return False
    ends = [int(end) if end.isdigit() else numbers.get(end, -1) for end in found.groups() if end]
    return ends == sorted(ends) and all(lowest <= end <= highest for end in ends)


def _zone(typed: str) -> str:
    zones = {zone.lower(): zone for zone in zoneinfo.available_timezones()}
    if typed.lower() not in zones:
        raise InputError(
            f"Unknown time zone '{typed}'.{did_you_mean(typed, zones.values())} "
            "Use a name such as Europe/Paris."
        )
    return zones[typed.lower()]
