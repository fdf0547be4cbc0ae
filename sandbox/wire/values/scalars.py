"""The standard library's single values, each spelled as text that a person can read and edit."""

import ipaddress
import re
from collections.abc import Callable
from datetime import date, datetime, time, timedelta, timezone, tzinfo
from decimal import Decimal
from fractions import Fraction
from typing import Any, NamedTuple
from uuid import UUID

from .stream import CannotCross, refusal

# Making an int of a larger Decimal, or reducing a longer fraction, could hold the host for minutes.
_MAX_EXPONENT = 200_000
_LONGEST_FRACTION = 20_000
ZONE_KEY = re.compile(r"[A-Za-z][\w+-]{0,30}(/[\w+-]{1,30}){0,3}", re.ASCII)


def spell_zone(zone: tzinfo) -> str:
    """Returns a zone's key, such as "Europe/Oslo", or else its offset and any name, such as "+01:00 CET"."""
    if not isinstance(zone, timezone):
        # These are zoneinfo's, pytz's and dateutil's.
        key = getattr(zone, "key", None) or getattr(zone, "zone", None) or getattr(zone, "_filename", "")
        if ZONE_KEY.fullmatch(key := str(key).rpartition("zoneinfo/")[2]):
            return key
    if (offset := zone.utcoffset(None)) is None:
        raise refusal(zone, "Use a zoneinfo.ZoneInfo, or a datetime.timezone.")
    unnamed = timezone(offset)
    spelled = time(tzinfo=unnamed).isoformat().removeprefix("00:00:00")
    name = zone.tzname(None)
    return spelled if name in (None, unnamed.tzname(None)) else f"{spelled} {name}"


def parse_zone(text: str) -> tzinfo:
    if ZONE_KEY.fullmatch(text):  # a key is a file's name, so nothing else may pass for one
        import zoneinfo

        try:
            return zoneinfo.ZoneInfo(text)
        except (zoneinfo.ZoneInfoNotFoundError, OSError, ValueError):
            raise CannotCross(f"the time zone {text} is not installed") from None
    offset, has_name, name = text.partition(" ")
    if (found := time.fromisoformat(f"00:00:00{offset}").utcoffset()) is None:
        raise ValueError("it has a time zone with no offset")
    return timezone(found, name) if has_name else timezone(found)


def _spell_moment(moment: datetime | time) -> str:
    """ISO 8601, then "~" for the second of two equal clock times, then any zone in brackets."""
    text = datetime.isoformat(moment) if isinstance(moment, datetime) else time.isoformat(moment)
    if moment.fold:
        text += "~"
    zone = moment.tzinfo
    if zone is None or (type(zone) is timezone and len(zone.__getinitargs__()) == 1):  # type: ignore[attr-defined]
        return text
    return f"{text}[{spell_zone(zone)}]"


def _parse_time(text: str) -> time:
    clock, _, zone = text.partition("[")
    moment = time.fromisoformat(clock.removesuffix("~")).replace(fold=clock.endswith("~"))
    return moment.replace(tzinfo=parse_zone(zone[:-1])) if zone else moment


def _parse_datetime(text: str) -> datetime:
    if text[-1] not in "~]":
        return datetime.fromisoformat(text)
    clock, _, zone = text.partition("[")
    moment = datetime.fromisoformat(clock.removesuffix("~")).replace(fold=clock.endswith("~"))
    if not zone:
        return moment
    zoned = moment.replace(tzinfo=parse_zone(zone[:-1]))
    # pytz has no fold, and two machines' rules for a zone may differ. The instant is what must hold.
    return zoned if moment.utcoffset() in (None, zoned.utcoffset()) else moment.astimezone(zoned.tzinfo)


def _parse_timedelta(text: str) -> timedelta:
    days, seconds, microseconds = text.split()
    return timedelta(int(days[:-1]), int(seconds[:-1]), int(microseconds[:-2]))


def _parse_decimal(text: str) -> Decimal:
    number = Decimal(text)
    if abs(number.adjusted()) > _MAX_EXPONENT or len(text) > 2 * _MAX_EXPONENT:
        raise CannotCross(f"a Decimal with more than {_MAX_EXPONENT:,} places cannot cross")
    return number


def _parse_fraction(text: str) -> Fraction:
    if len(text) > _LONGEST_FRACTION:
        raise CannotCross(f"a Fraction with more than {_LONGEST_FRACTION:,} digits cannot cross")
    numerator, denominator = text.split("/")
    return Fraction(int(numerator, 0), int(denominator, 0))


def _spell_int(number: int) -> str:
    """Spells an int, and a long one in hexadecimal, as Python reads long decimals slowly or not at all."""
    return int.__repr__(number) if number.bit_length() <= 2000 else hex(number)


class Kind(NamedTuple):
    type: Any
    spell: Callable[[Any], str]
    parse: Callable[[str], Any]


_ADDRESSES = [f"IPv{version}{what}" for what in ("Interface", "Address", "Network") for version in (4, 6)]
# A subclass comes before its base. `range` is left out: its few bytes could stand for any number of items.
KINDS = {
    "int": Kind(int, _spell_int, lambda text: int(text, 16 if "0x" in text[:3] else 10)),
    "complex": Kind(complex, complex.__repr__, complex),
    "Decimal": Kind(Decimal, Decimal.__str__, _parse_decimal),
    "Fraction": Kind(Fraction, lambda it: "/".join(map(_spell_int, it.as_integer_ratio())), _parse_fraction),
    "datetime": Kind(datetime, _spell_moment, _parse_datetime),
    "date": Kind(date, date.isoformat, date.fromisoformat),
    "time": Kind(time, _spell_moment, _parse_time),
    "timedelta": Kind(
        timedelta, lambda it: f"{it.days}d {it.seconds}s {it.microseconds}us", _parse_timedelta
    ),
    "tzinfo": Kind(tzinfo, spell_zone, parse_zone),
    "UUID": Kind(UUID, str, UUID),
    **{name: Kind(getattr(ipaddress, name), str, getattr(ipaddress, name)) for name in _ADDRESSES},
}
NAMES = {kind.type: name for name, kind in KINDS.items()}


def name_of(kind: type) -> str | None:
    return NAMES.get(kind) or next(
        (name for name, each in KINDS.items() if issubclass(kind, each.type)), None
    )
