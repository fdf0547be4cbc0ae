"""Runs a reader that is written in native code in a process of its own.

calamine takes memory for every cell up to a sheet's furthest, heeds no signal meanwhile, and ends its process
if it gets none. That must cost only the one file its lines.
"""

import contextlib
import json
import mmap
import os
import resource
import signal
from collections.abc import Callable

from .failures import FILE_SECONDS, TOO_LARGE, TOO_SLOW, describe_failure

_MAX_BYTES = 400_000_000


def run_in_child(describe: Callable[[], list[str]]) -> list[str]:
    """Runs `describe` in a child process. Returns its lines, or one that says why it gave none."""
    reader, writer = os.pipe()
    if not (child := os.fork()):
        try:
            _limit_memory()
            resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
            signal.signal(signal.SIGPROF, signal.SIG_DFL)
            signal.setitimer(signal.ITIMER_PROF, FILE_SECONDS)
            try:
                lines = describe()
            except BaseException as error:  # a panic in Rust is no Exception
                lines = [describe_failure(error)]
            with open(writer, "w") as pipe:
                json.dump(lines, pipe)
            os._exit(0)
        finally:
            os._exit(1)
    os.close(writer)
    with open(reader) as pipe:
        answer = pipe.read()
    if code := os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]):
        return [TOO_SLOW if code == -signal.SIGPROF else TOO_LARGE]
    return list(json.loads(answer))


def _limit_memory() -> None:
    """Allows `_MAX_BYTES` more than the process has now.

    Libraries such as pyarrow reserve gigabytes that count too. A sandbox may have no /proc to say how many,
    so the limit rises until there is that much room.
    """
    _, hard = resource.getrlimit(resource.RLIMIT_DATA)
    for limit in range(_MAX_BYTES, 1000 * _MAX_BYTES, _MAX_BYTES // 4):
        with contextlib.suppress(OSError, ValueError):
            resource.setrlimit(resource.RLIMIT_DATA, (limit, hard))
            mmap.mmap(-1, _MAX_BYTES, mmap.MAP_PRIVATE).close()
            return
