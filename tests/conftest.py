import signal

import pytest
from serving import Served
from support import missing, need, why_not

from sandbox import Sandbox
from sandbox.backends import NAMES


def pytest_addoption(parser):
    parser.addoption("--model", action="store_true", help="also run the tests that use the real 1.7B model")


def pytest_configure():
    """A run started with `&` or `nohup` ignores signals that the tests send, and so would its children."""
    for number in signal.Signals:
        if number.name in ("SIGINT", "SIGHUP", "SIGTERM") and signal.getsignal(number) is signal.SIG_IGN:
            signal.signal(number, signal.default_int_handler if number is signal.SIGINT else signal.SIG_DFL)


def pytest_runtest_setup(item):
    if item.get_closest_marker("model") and not item.config.getoption("--model"):
        pytest.skip("downloads a 3.4 GB model; run with --model")


@pytest.fixture(params=NAMES)
def backend(request):
    return need(request.param)


@pytest.fixture
def box(backend):
    with Sandbox(backend) as box:
        yield box


@pytest.fixture(scope="session")
def any_backend():
    working = (name for name in ("bubblewrap", "restricted", "docker") if not why_not(name))
    return next(working, None) or missing("no backend works here; see `sandcell doctor`")


@pytest.fixture
def any_box(any_backend):
    with Sandbox(any_backend) as box:
        yield box


@pytest.fixture(scope="session")
def server(any_backend):
    """Its ceilings are high, so that a client's own options decide."""
    limits = "--timeout 600 --memory-mb 16384 --processes 4096 --disk-mb 16384 --output-chars 600000"
    with Served("--backend", any_backend, "--shell", "all", *limits.split()) as server:
        yield server
