"""What this process and its descendants hold of the machine."""

import gc
import os
import tempfile
import threading
import time
from pathlib import Path

from sandbox import backends
from sandbox.guest.linux import processes


def _figure(path: str, name: str) -> int:
    return int((processes.read(path).partition(f"\n{name}:".encode())[2].split() or [b"0"])[0])


def megabytes(pids: list[int]) -> float:
    """Their proportional set size, which counts a shared page once."""
    return sum(_figure(f"/proc/{pid}/smaps_rollup", "Pss") for pid in pids) / 1024


def own_megabytes() -> float:
    """Of this process, without the files that it maps."""
    return _figure("/proc/self/status", "RssAnon") / 1024


def available_megabytes() -> float:
    return _figure("/proc/meminfo", "MemAvailable") / 1024


def switches(pids: list[int]) -> int:
    """How often their threads have gone to sleep."""
    tasks = (f"/proc/{pid}/task/{task}/status" for pid in pids for task in processes.tasks(pid))
    return sum(_figure(task, "voluntary_ctxt_switches") for task in tasks)


def children() -> list[int]:
    listings = (f"/proc/self/task/{task}/children" for task in processes.tasks(os.getpid()))
    roots = {int(pid) for path in listings for pid in processes.read(path).split()}
    return list(roots | {process.pid for root in roots for process in processes.descendants(root)})


def held() -> dict[str, int]:
    backends.end_unused_templates()
    gc.collect()
    time.sleep(0.1)  # for the thread that tended them
    return {
        "descriptors": len(os.listdir("/proc/self/fd")),
        "threads": threading.active_count(),
        "processes": len(children()),
        "folders": len(list(Path(tempfile.gettempdir()).glob("sandcell-*"))),
    }
