"""Time zones, written so that they mean the same on another machine or in a container.

The C library takes a `TZ` that it cannot find for UTC, in silence, and many systems lack the old names, such
as US/Pacific. So a zone travels under its present name, or else as a POSIX rule, which needs no file.
"""

import functools
import io
import os
import re
import time
from pathlib import Path

import tzdata

SYSTEM_ZONES = "/usr/share/zoneinfo"
_SYSTEM_SETTING = "/etc/localtime"
_KNOWN_ZONES = Path(tzdata.__file__).with_name("zoneinfo")
_LARGEST_FILE = 1 << 16
_FOLDER = re.compile(r"^(.*/zoneinfo[^/]*/)?(posix/|right/)?")
_LABEL = r"([A-Za-z]{3,16}|<[A-Za-z0-9+-]{3,16}>)"
_TIME = r"[+-]?[0-9]{1,3}(:[0-9]{1,2}){0,2}"
_CHANGE = rf",(J?[0-9]{{1,3}}|M[0-9]{{1,2}}\.[1-5]\.[0-6])(/{_TIME})?"
_RULE = rf"{_LABEL}{_TIME}({_LABEL}({_TIME})?({_CHANGE}{_CHANGE})?)?"


def host_zone() -> str:
    """Returns this machine's zone, as a name such as Asia/Kolkata or as a POSIX rule."""
    setting = os.environ.get("TZ", _SYSTEM_SETTING).removeprefix(":") or "UTC"
    return _portable(setting, os.environ.get("TZDIR") or SYSTEM_ZONES) or _present_offset()


def checked_zone(zone: str) -> str:
    """The present name of an untrusted zone, or its POSIX rule. Raises ValueError for anything else."""
    if zone in _present_names():
        return _present_names()[zone]
    if re.fullmatch(_RULE, zone):
        return zone
    raise ValueError(f"There is no time zone {zone[:60]!r}. Use a name such as Europe/Paris.")


def as_rule(zone: str) -> str:
    """The POSIX rule that a checked zone follows today, for a system that has no file of it."""
    return _last_rule(_read(_KNOWN_ZONES / zone)) if zone in _present_names() else zone


@functools.cache
def _present_names() -> dict[str, str]:
    """Every zone's name, old or new, with the one that it has today."""
    source = (_KNOWN_ZONES / "tzdata.zi").read_text(encoding="utf-8")
    places = (_KNOWN_ZONES / "zone.tab").read_text(encoding="utf-8")
    # A place with a line in the table keeps its name, even where it shares another's clock.
    present = ["UTC", *re.findall(r"\nZ (\S+)", source), *re.findall(r"\n\w\w\t\S+\t(\S+)", places)]
    renamed = {old: new for new, old in re.findall(r"\nL (\S+) (\S+)", source)}
    return renamed | {name: name for name in present}


@functools.lru_cache(8)
def _portable(setting: str, folder: str) -> str | None:
    """Reads a value of `TZ` in the C library's order: as a file, and then as a rule."""
    path = os.path.join(folder, setting)
    written = [_FOLDER.sub("", each) for each in (setting, os.path.realpath(path))]
    name = next(filter(None, map(_present_names().get, written)), None)
    if content := _read(path):
        return _zone_of_file(content, name)
    return name or (setting if re.fullmatch(_RULE, setting) else None)


def _zone_of_file(content: bytes, name: str | None) -> str | None:
    """Names the zone that a file holds.

    The content decides: a copy has no name, and a container's Etc/UTC is often its host's zone.
    """
    rule = _last_rule(content)
    if name and rule in (as_rule(name), ""):  # one that counts leap seconds has no rule
        return name
    alike = [each for each in sorted(set(_present_names().values())) if as_rule(each) == rule]
    for candidate in [name, *alike] if name else alike:
        if _same_times(content, _read(_KNOWN_ZONES / candidate)):
            return candidate
    return rule if re.fullmatch(_RULE, rule) else None


def _same_times(one: bytes, other: bytes) -> bool:
    """Whether two zone files agree on a day of each week, from 1970 to a year from now."""
    from datetime import datetime
    from zoneinfo import ZoneInfo

    first = ZoneInfo.from_file(io.BytesIO(one))
    second = ZoneInfo.from_file(io.BytesIO(other))
    week = 7 * 86_400
    return all(
        datetime.fromtimestamp(moment, first).utcoffset()
        == datetime.fromtimestamp(moment, second).utcoffset()
        for moment in range(int(time.time()) + 52 * week, 0, -week)
    )


def _read(path: str | Path) -> bytes:
    """A whole zone file, or nothing if it is not one."""
    if not os.path.isfile(path) or not os.access(path, os.R_OK) or os.path.getsize(path) > _LARGEST_FILE:
        return b""
    content = Path(path).read_bytes()
    return content if content.startswith(b"TZif") and content.endswith(b"\n") else b""


def _last_rule(content: bytes) -> str:
    """A zone file's last line, which holds for all times after those that it lists (RFC 8536)."""
    return content[:-1].rpartition(b"\n")[2].decode("ascii", "replace")


def _present_offset() -> str:
    offset = time.localtime().tm_gmtoff
    hours, minutes = divmod(abs(offset) // 60, 60)
    east, west = "+-" if offset >= 0 else "-+"
    return (
        f"<{east}{hours:02}{minutes:02}>{west}{hours}:{minutes:02}" if offset else "UTC"
    )  # POSIX counts west
