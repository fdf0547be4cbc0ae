import gc
import os
import signal

import pytest
from serving import Served
from support import missing, need, why_not

from sandbox import Sandbox
from sandbox.backends import NAMES

# The `backend` fixture also leads through a server, but not for these, nor for a test with "mount" in its name.
ONLY_LOCAL = """
    test_nothing_is_left_however_the_host_ends
    test_a_package_and_what_it_needs_can_be_imported_read_only_and_again_offline
    test_wheels_are_for_the_guests_python_and_win_over_its_own
    test_an_idle_sandbox_wakes_for_nothing_and_then_goes_on
    test_a_session_comes_back_on_its_own_backend_and_on_another
    test_drawn_sequences_match_the_model
"""


def pytest_collection_modifyitems(items):
    def is_left_out(item):
        is_remote = hasattr(item, "callspec") and item.callspec.params.get("backend") == "remote"
        return is_remote and ("mount" in item.name or item.originalname in ONLY_LOCAL.split())

    items[:] = [item for item in items if not is_left_out(item)]


def pytest_collection_finish():
    """What is imported by now stays, and each later collection would spend a large part of a second on it."""
    gc.collect()
    gc.freeze()


def pytest_addoption(parser):
    parser.addoption("--model", action="store_true", help="also run the tests that use the real 1.7B model")


def pytest_configure():
    """A run started with `&` or `nohup` ignores signals that the tests send, and so would its children."""
    os.environ.pop("SANDCELL_URL", None)  # no test may reach a server that it did not start
    for number in signal.Signals:
        if number.name in ("SIGINT", "SIGHUP", "SIGTERM") and signal.getsignal(number) is signal.SIG_IGN:
            signal.signal(number, signal.default_int_handler if number is signal.SIGINT else signal.SIG_DFL)


def pytest_runtest_setup(item):
    if item.get_closest_marker("model") and not item.config.getoption("--model"):
        pytest.skip("downloads a 3.4 GB model; run with --model")


@pytest.fixture(params=[*NAMES, "remote"])
def backend(request, monkeypatch):
    if request.param != "remote":
        return need(request.param)
    server = request.getfixturevalue("server")
    monkeypatch.setenv("SANDCELL_URL", server.url)
    monkeypatch.setenv("SANDCELL_TOKEN", server.token)
    return "remote"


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
    limits += " --function-calls 100000 --request-mb 60"
    with Served("--backend", any_backend, "--shell", "all", *limits.split()) as server:
        yield server


@pytest.fixture
def no_settings(monkeypatch, tmp_path):
    """No key, address or .env of whoever runs the tests."""
    for name in list(os.environ):
        if name.startswith(("OPENAI_", "OLLAMA_", "DEEPSEEK_", "DASHSCOPE_", "ANTHROPIC_", "SANDCELL_")):
            monkeypatch.delenv(name)
    monkeypatch.chdir(tmp_path)
