import functools
import os
import shutil
import time
from pathlib import Path

import pytest

from sandbox.doctor import probe
from sandbox.guest.linux import processes
from sandbox.host.installed import missing_programs

CASES = Path(__file__).parent / "cases"
why_not = functools.cache(probe)


def missing(reason):
    """Skips the test; in CI, where everything is installed, fails it."""
    (pytest.fail if os.environ.get("CI") else pytest.skip)(reason)


def need(backend):
    if reason := why_not(backend):
        missing(f"{backend}: {reason}")
    return backend


def need_programs(*names):
    """For programs that the test runs on the host."""
    if absent := [name for name in names if not shutil.which(name)]:
        missing(f"not installed: {', '.join(absent)}")


def need_programs_in(box, *names):
    """For programs that it runs in a sandbox. Docker's are the image's, and the others' are the host's."""
    if box.backend != "docker" and (absent := box.call_isolated(missing_programs, list(names))):
        missing(f"not installed: {', '.join(absent)}")


def eventually(condition, seconds=15):
    deadline = time.monotonic() + seconds
    while not condition() and time.monotonic() < deadline:
        time.sleep(0.02)
    return condition()


def kill_supervisor(box):
    """As an out-of-memory killer or an engine's restart would, behind the host's back."""
    killer_of(box)()


def killer_of(box):
    """Gives a function that does that. Only finding the processes at a server needs the sandbox's turn."""
    jail = box.core.connection.channel._jail
    at_the_server = processes_at_the_server(box) if box.backend == "remote" else None

    def kill():
        if box.backend == "docker":
            return jail._api.kill(jail._id)
        pids = at_the_server or [jail.pid, *(process.pid for process in processes.descendants(jail.pid))]
        processes.kill(pids)
        assert eventually(lambda: not any(map(processes.living_parent, pids)))

    return kill


def processes_at_the_server(box):
    """Those in its process namespace, for a server that these tests started."""

    def namespace(pid="self"):
        import os

        try:
            return os.readlink(f"/proc/{pid}/ns/pid")
        except OSError:
            return None

    if box.core.server.backend != "bubblewrap":
        missing("only bubblewrap's processes can be told from the server's")
    theirs = box.call_isolated(namespace)
    assert theirs and theirs != namespace()
    return [each.pid for each in processes.descendants(os.getpid()) if namespace(each.pid) == theirs]
