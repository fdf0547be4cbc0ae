"""Code at a server runs in the zone of its client, of which the model is told."""

import time

import pytest
from serving import ByHand, Served
from support import eventually

from sandbox.agent.prompting.briefing import today

ZONE = "from datetime import datetime; print(f'{datetime.now().astimezone():in time zone %Z (UTC%z).}')"


@pytest.fixture(scope="module")
def in_tokyo(any_backend):
    with Served("--backend", any_backend, "--idle-seconds", 0.5, env={"TZ": "Asia/Tokyo"}) as server:
        yield server


@pytest.fixture(params=["US/Pacific", "Asia/Calcutta", "UTC", "Asia/Tokyo", "<+0330>-3:30"])
def zone(request):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("TZ", request.param)
        time.tzset()
        yield request.param
    time.tzset()


def test_code_runs_in_the_zone_that_the_model_is_told_also_after_a_sleep(in_tokyo, zone):
    told = today().rpartition(", ")[2] + "\n"
    with in_tokyo.box() as box:
        assert box.python(ZONE).stdout == told
        assert box.shell("date '+in time zone %Z (UTC%z).'").stdout == told
        if zone == "US/Pacific":
            assert eventually(lambda: in_tokyo.sessions("awake") == 0)
            assert box.python(ZONE).stdout == told


def test_the_model_is_told_a_zone_that_the_host_has_no_file_of(zone, tmp_path):
    told = today()
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("TZDIR", str(tmp_path))
        for each in "UTC0", zone:  # the C library reads it again only once it has changed
            patch.setenv("TZ", each)
            time.tzset()
        assert today().rpartition(", ")[2] == told.rpartition(", ")[2]


@pytest.mark.parametrize(
    "bad", ["Mars/Olympus", "../../etc/passwd", ":/etc/hostname", "UTC\nA=1", "A" * 9999]
)
def test_what_is_no_zone_is_refused_before_a_session_is_made(in_tokyo, bad):
    with ByHand(in_tokyo, time_zone=bad) as client:
        assert "There is no time zone" in client.greeting.reason and len(client.greeting.reason) < 200
    assert eventually(lambda: in_tokyo.sessions("awake") + in_tokyo.sessions("asleep") == 0)
