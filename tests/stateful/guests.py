"""Finds the processes and containers of a host that a test has started."""

import contextlib
import os
from pathlib import Path


def parents():
    """The parent of each live process."""
    found = {}
    for pid in filter(str.isdigit, os.listdir("/proc")):
        with contextlib.suppress(OSError, ValueError):
            state, parent, *_ = Path(f"/proc/{pid}/stat").read_bytes().rpartition(b")")[2].split()
            found |= {} if state == b"Z" else {int(pid): int(parent)}
    return found


def descendants(root):
    table, found = parents(), {root}
    while more := {pid for pid, parent in table.items() if parent in found} - found:
        found |= more
    return found - {root}


@contextlib.contextmanager
def containers(backend, host):
    """The containers of the process `host`."""
    if backend != "docker":
        yield []
        return
    import docker

    with contextlib.closing(docker.from_env()) as client:
        yield client.containers.list(all=True, filters={"label": f"sandcell={host}"}, sparse=True)
