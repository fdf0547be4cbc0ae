"""Checks on the limits. They set small ones of their own, and ask for only a few times as much."""

from ..result import Status
from .check import Target, check, evaluate, expect


@check
def time_limit(target: Target) -> None:
    """Code that ignores every interruption is stopped at the timeout."""
    stubborn = """
import signal, time
signal.signal(signal.SIGINT, signal.SIG_IGN)
time.sleep(4)
open('finished', 'w')"""
    with target.open(timeout=0.3) as box:
        result = box.python(stubborn)
        expect(result.status is Status.TIMEOUT and not result.files, f"it ran on, and ended {result.status}")


@check
def memory_limit(target: Target) -> None:
    """The memory limit holds for all the sandbox's processes together."""
    four_of_sixty = """
import os, time
children = []
for _ in range(4):
    if not (pid := os.fork()):
        held = b'x' * (60 << 20)
        time.sleep(2)
        os._exit(0)
    children.append(pid)
[os.waitpid(pid, 0)[1] for pid in children]"""
    with target.open(memory_mb=128) as box:
        result = box.python(four_of_sixty)
        expect(result.status is Status.OUT_OF_MEMORY, f"240 MB under a limit of 128 ended {result.status}")


@check
def process_limit(target: Target) -> None:
    """No more processes start than the limit allows."""
    forty = """
import os, time
started = 0
try:
    for _ in range(40):
        if not os.fork():
            time.sleep(2)
            os._exit(0)
        started += 1
        print('started')
except OSError:
    pass"""
    with target.open(processes=12) as box:
        started = box.python(forty).stdout.count("started")
        # Docker's cap has a few places for the sandbox's own processes, not all of which are always taken.
        expect(0 < started <= 13, f"{started} processes started under a limit of 12")


@check
def disk_limit(target: Target) -> None:
    """The disk limit holds for all the sandbox's files together."""
    twenty_four = """
import os, tempfile
for number in range(24):
    with open(os.path.join(tempfile.gettempdir() if number % 2 else '.', f'fill{number}'), 'wb') as file:
        file.write(bytes(1 << 20))"""
    measure = """
import os, tempfile
entries = [*os.scandir('.'), *os.scandir(tempfile.gettempdir())]
sum(entry.stat().st_size for entry in entries if entry.name.startswith('fill'))"""
    with target.open(disk_mb=8) as box:
        told = "disk limit" in box.python(twenty_four).observation
        kept = evaluate(box, measure)
        expect(told and kept <= 8 << 20, f"{kept >> 20} MB were kept under a limit of 8")


@check
def output_limit(target: Target) -> None:
    """A flood of output reaches the host cut to the limit."""
    with target.open(output_chars=2000) as box:
        result = box.python("for _ in range(20): print('x' * 10_000)")
        longest = max(len(result.stdout), len(result.observation))
        expect(0 < len(result.stdout) <= longest <= 2000, f"{longest} characters came under a limit of 2,000")
