"""A sandbox tells the host's time, however the host's zone is set."""

import dataclasses
import shutil
from pathlib import Path

import pytest
import tzdata
from support import need

from sandbox import Sandbox, backends
from sandbox.backends import zones

KNOWN = Path(tzdata.__file__).with_name("zoneinfo")
# 15 January and 15 July 2024, at noon in UTC.
CLOCKS = """
import datetime, time, pandas
moments = 1705320000, 1721044800
print(*(time.strftime('%H:%M', time.localtime(each)) for each in moments))
print(*(f'{pandas.Timestamp.fromtimestamp(each):%H:%M}' for each in moments))
"""


@pytest.fixture
def zone_files(tmp_path, monkeypatch):
    """A system that lacks the old names, and whose Etc/UTC was mounted over, as in many a container."""
    folder = tmp_path / "zoneinfo"
    copies = {"Asia/Tokyo": "Asia/Tokyo", "Etc/UTC": "Asia/Kathmandu", "../copy": "America/New_York"}
    for name, source in copies.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(KNOWN / source, folder / name)
    (tmp_path / "link").symlink_to(folder / "Asia/Tokyo")
    (tmp_path / "covered").symlink_to(folder / "Etc/UTC")
    (tmp_path / "own").write_bytes((KNOWN / "Asia/Tokyo").read_bytes().replace(b"\nJST-9\n", b"\nOWN-9:10\n"))
    monkeypatch.setenv("TZDIR", str(folder))
    return tmp_path


@pytest.mark.parametrize(
    ("setting", "zone"),
    [
        ("US/Pacific", "America/Los_Angeles"),
        (":Asia/Calcutta", "Asia/Kolkata"),
        ("Europe/Amsterdam", "Europe/Amsterdam"),
        ("posix/Europe/Kiev", "Europe/Kyiv"),
        ("Asia/Tokyo", "Asia/Tokyo"),
        (":{}/link", "Asia/Tokyo"),
        ("{}/zoneinfo/Asia/Tokyo", "Asia/Tokyo"),
        ("{}/copy", "America/New_York"),
        ("{}/covered", "Asia/Kathmandu"),
        ("{}/own", "OWN-9:10"),
        ("CET-1CEST,M3.5.0,M10.5.0/3", "CET-1CEST,M3.5.0,M10.5.0/3"),
        ("", "UTC"),
    ],
)
def test_every_way_to_set_the_zone_gives_a_portable_one(setting, zone, zone_files, monkeypatch):
    monkeypatch.setenv("TZ", setting.format(zone_files))
    assert zones.host_zone() == zones.checked_zone(zone) == zone


@pytest.mark.parametrize(
    "zone", ["", "Mars/Base", "../../etc/passwd", ":/etc/localtime", "UTC0\n", "UTC\0", "Asia"]
)
def test_what_is_no_zone_is_refused(zone):
    with pytest.raises(ValueError, match="There is no time zone"):
        zones.checked_zone(zone)


def assert_pacific_time(box):
    assert box.python(CLOCKS).stdout == "04:00 05:00\n" * 2
    assert box.shell("date -d @1705320000 +%R; date -d @1721044800 +%R").stdout == "04:00\n05:00\n"


@pytest.mark.parametrize("name", backends.NAMES)
def test_an_old_name_gives_the_hosts_time(name, monkeypatch):
    monkeypatch.setenv("TZ", "US/Pacific")
    with Sandbox(need(name)) as box:
        assert_pacific_time(box)
        code = (
            "import zoneinfo; print(pandas.Timestamp(0, tz='Asia/Calcutta'), zoneinfo.ZoneInfo('US/Pacific'))"
        )
        assert box.python(code).stdout == "1970-01-01 05:30:00+05:30 US/Pacific\n"


@pytest.mark.parametrize("backend", ["docker", "restricted"])
def test_a_given_zone_wins_even_where_the_system_has_no_zone_files(backend, tmp_path, monkeypatch):
    monkeypatch.setenv("TZ", "Asia/Tokyo")
    monkeypatch.setattr(zones, "SYSTEM_ZONES", str(tmp_path))

    def launch(name, spec):
        return backends.launch(name, dataclasses.replace(spec, time_zone="US/Pacific"))

    with Sandbox(need(backend), launcher=launch) as box:
        assert box.shell("printenv TZ").stdout == "PST8PDT,M3.2.0,M11.1.0\n"
        assert_pacific_time(box)
