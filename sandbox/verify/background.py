"""The check on work that goes on between calls."""

import time

from .check import Target, check, evaluate, expect

# Each kind of work is busy for at most 3 s, and notes the longest time for which it stood still.
_WORKERS = """
import mmap, os, threading, time
gaps, started = memoryview(mmap.mmap(-1, 24)).cast('d'), time.monotonic()

def work(number, step):
    last = time.monotonic()
    while last < started + 4:
        step()
        now = time.monotonic()
        gaps[number], last = max(gaps[number], now - last), now

def brief_child():
    if not (pid := os.fork()):
        sum(range(200_000))
        os._exit(0)
    os.waitpid(pid, 0)

for number, step in enumerate([int, brief_child]):
    if not os.fork():
        work(number, step)
        os._exit(0)
threading.Thread(target=work, args=[2, int]).start()
True"""
_KINDS = "a process", "short-lived processes", "a thread"


@check
def background_limit(target: Target) -> None:
    """Threads and processes that outlast their call are paused when their processor time is spent."""
    with target.open(background_seconds=0.02) as box:
        evaluate(box, _WORKERS)
        time.sleep(2.5 if box.backend == "remote" else 1.5)  # a server saves it once meanwhile
        told = "was paused" in box.python("time.sleep(0.1)").observation
        gaps = evaluate(box, "list(gaps)")
        ran_on = [kind for kind, gap in zip(_KINDS, gaps, strict=True) if gap < 0.4]
        expect(not ran_on, f"it ran on between calls: {', '.join(ran_on)}")
        expect(told, "the next observation did not tell of the pause")
