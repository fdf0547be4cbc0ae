"""Runs a reader that is written in native code in a process of its own.

calamine takes memory for every cell up to a sheet's furthest, heeds no signal meanwhile, and ends its process
if it gets none. That must cost only the one file its lines.
"""

import json
import os
import resource
import signal
from collections.abc import Callable

from .failures import FILE_SECONDS, TOO_LARGE, TOO_SLOW, told

_MOST_BYTES = 400_000_000


def run_apart(describe: Callable[[], list[str]]) -> list[str]:
    """The lines that `describe` gives, or one that says why it gave none."""
    reader, writer = os.pipe()
    if not (child := os.fork()):
        try:
            resource.setrlimit(resource.RLIMIT_DATA, (_MOST_BYTES, _MOST_BYTES))
            resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
            signal.signal(signal.SIGPROF, signal.SIG_DFL)
            signal.setitimer(signal.ITIMER_PROF, FILE_SECONDS)
            try:
                lines = describe()
            except BaseException as error:  # a panic in Rust is no Exception
                lines = [told(error)]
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
