import functools
import os
import time
from pathlib import Path

import pytest

from sandbox.backends import probe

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
