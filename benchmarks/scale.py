"""Holds many live sandboxes under mixed calls, one in ten failing on purpose, and checks every result."""

import argparse
import glob
import os
import random
import tempfile
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from sandbox import Limits, Sandbox
from sandbox.guest.linux import processes

FAILURES = {
    "timeout": "count = -1\nsum(range(10**10))",
    "crashed": "count = -1\nimport faulthandler\nfaulthandler._sigsegv()",
    "out_of_memory": "count = -1\nimport time\nfill = [b'x' * 10**7 for _ in range(12)]\ntime.sleep(5)",
}


def megabytes(pids: list[int]) -> float:
    shares = (processes.read(f"/proc/{pid}/smaps_rollup").partition(b"\nPss:")[2].split() for pid in pids)
    return sum(int(share[0]) for share in shares if share) / 1024


def children() -> list[int]:
    started = (processes.read(path).split() for path in glob.glob("/proc/self/task/*/children"))
    roots = [int(pid) for pids in started for pid in pids]
    return roots + [process.pid for root in roots for process in processes.descendants(root)]


def held() -> dict[str, int]:
    return {
        "descriptors": len(os.listdir("/proc/self/fd")),
        "threads": threading.active_count(),
        "processes": len(children()),
        "folders": len(list(Path(tempfile.gettempdir()).glob("sandcell-" + "?" * 16))),
    }


def exercise(box: Sandbox, calls: int, seed: int) -> int:
    """Returns how many results were wrong."""
    chance, wrong = random.Random(seed), 0
    box.python("count = 0")
    count = 0
    for number in range(calls):
        if (number + seed) % 10 == 0:
            status = chance.choice(list(FAILURES))
            result = box.python(FAILURES[status], timeout=0.2 if status == "timeout" else None)
            right = result.status == status and result.state == "rolled_back"
        elif chance.random() < 0.2:
            right = (result := box.shell(f"echo {seed} {number} | tr ' ' -")).stdout == f"{seed}-{number}\n"
        else:
            count += 1
            right = (result := box.python("count += 1\ncount")).value == str(count)
        if not right:
            wrong += 1
            print("wrong:", result)
    return wrong


def crowd(backend: str, size: int, calls: int) -> int:
    wrong = 0
    with ThreadPoolExecutor(4) as threads:
        boxes = list(threads.map(lambda _: Sandbox(backend, limits=Limits(memory_mb=64)), range(size)))
        try:
            for each in (calls // 10 // size, calls // size):
                started = time.monotonic()
                wrong += sum(threads.map(exercise, boxes, [each] * size, range(size)))
                print(
                    f"{each * size} calls on {size} sandboxes: {time.monotonic() - started:.1f} s, "
                    f"{wrong} wrong, host {megabytes([os.getpid()]):.1f} MB, "
                    f"sandboxes {megabytes(children()):.0f} MB"
                )
            busy = [int(Path("/proc/stat").read_text().split()[4])]
            time.sleep(5)
            idle = (int(Path("/proc/stat").read_text().split()[4]) - busy[0]) / os.sysconf("SC_CLK_TCK") / 5
            print(f"idle: the machine uses {(os.cpu_count() or 1) - idle:.2f} cores")
        finally:
            list(threads.map(Sandbox.close, boxes))
    return wrong


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--backend", default="bubblewrap")
    parser.add_argument("--sandboxes", type=int, default=200)
    parser.add_argument("--calls", type=int, default=10_000)
    parser.add_argument("--rounds", type=int, default=1000, help="of opening and closing one")
    options = parser.parse_args()
    before = held()
    wrong = crowd(options.backend, options.sandboxes, options.calls) if options.sandboxes else 0
    for _ in range(options.rounds):
        with Sandbox(options.backend) as box:
            wrong += box.python("6 * 7").value != "42"
    print(f"before: {before}\nafter {options.rounds} more rounds of open and close: {held()}")
    raise SystemExit(wrong > 0 or held() != before)
