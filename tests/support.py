import functools
import os
import time
from pathlib import Path

import pytest

from sandbox.doctor import probe
from sandbox.guest.linux import processes

CASES = Path(__file__).parent / "cases"
why_not = functools.cache(probe)


def missing(reason):
    """Skips the test; in CI, where everything is installed, fails it."""
    (pytest.fail if os.environ.get("CI") else pytest.skip)(reason)


def need(backend):
    if reason := why_not(backend):
        missing(f"{backend}: {reason}")
    return backend


def eventually(condition, seconds=15):
    deadline = time.monotonic() + seconds
    while not condition() and time.monotonic() < deadline:
        time.sleep(0.02)
    return condition()


def kill_supervisor(box):
    """As an out-of-memory killer or an engine's restart would, behind the host's back."""
    jail = box._guest.channel._jail
    if box.backend == "docker":
        jail._api.kill(jail._id)
        return
    pids = [jail.pid, *(process.pid for process in processes.descendants(jail.pid))]
    processes.kill(pids)
    assert eventually(lambda: not any(map(processes.living_parent, pids)))
