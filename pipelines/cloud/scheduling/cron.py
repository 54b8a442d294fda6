"""A cron expression with its time zone, in the form that Vertex takes."""

import re
import zoneinfo
from datetime import datetime

from cronsim import CronSim, CronSimError

from trainer.errors import InputError, did_you_mean

EXAMPLE = 'Give five fields in quotes: minute, hour, day, month, weekday. "0 2 * * 1" is Mondays at 02:00.'


def zoned_cron(cron: str, time_zone: str | None) -> str:
    """The zone may also stand before the fields, as TZ=Europe/Paris. Without one it is UTC."""
    fields = cron.split()
    if fields and (prefix := re.fullmatch(r"(?:CRON_)?TZ=(.*)", fields[0], re.IGNORECASE)):
        if time_zone and time_zone.lower() != prefix[1].lower():
            raise InputError(f"--cron names the time zone {prefix[1]} and --time-zone {time_zone}. Keep one.")
        time_zone, fields = prefix[1], fields[1:]
    if len(fields) != 5:
        raise InputError(f"Cannot read the cron expression {cron!r}. {EXAMPLE}")
    try:
        CronSim(" ".join(fields), datetime.now())
    except CronSimError as error:
        raise InputError(f"{error} in the cron expression {cron!r}. {EXAMPLE}") from None
    return f"TZ={_zone(time_zone or 'UTC')} {' '.join(fields)}"


def _zone(typed: str) -> str:
    zones = {zone.lower(): zone for zone in zoneinfo.available_timezones()}
    if typed.lower() not in zones:
        raise InputError(
            f"Unknown time zone '{typed}'.{did_you_mean(typed, zones.values())} "
            "Use a name such as Europe/Paris."
        )
    return zones[typed.lower()]
