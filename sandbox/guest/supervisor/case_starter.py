"""The locked process that forks each case of one Python program, and waits for it.

It compiles the program and never runs it, so each fork is a clean interpreter. Starting Python anew would
take several times as long, and so would forking the supervisor and locking the copy.
"""

import _signal  # type: ignore[import-not-found]  # `signal`'s enums would be more pages to copy in each fork
import _socket
import gc
import marshal
import mmap
import os
from collections.abc import Callable

from ...wire.messages import CASE_OUTCOMES, CaseOutcome, GuestConfig
from ..linux import kernel, seccomp, syscalls
from . import starter

# Given the test's code, if there is one, and a function that takes the outcome. It ends the process.
RunScript = Callable[[str | None, Callable[[CaseOutcome], None]], object]


def encode_case(test: str | None) -> bytes:
    return marshal.dumps(test)


def serve(config: GuestConfig, load: Callable[[], RunScript]) -> None:
    """Runs in the starter's process. `load` is called once the first case's streams are in place."""
    gc.freeze()  # the supervisor's garbage has sockets, whose numbers mean others here
    line = starter.open_line()
    own_filter = _filter_for_cases(config)
    running = starter.end_with_the_supervisor()
    run = None
    while received := starter.receive(line):
        encoded, streams = received
        for number, fd in enumerate(streams):
            os.dup2(fd, number)
            os.close(fd)
        run = run or load()
        test = marshal.loads(encoded)
        # Memory, and not a descriptor that a program could write to blindly.
        with mmap.mmap(-1, 1) as outcome:
            if not (pid := os.fork()):
                line.close()
                _become_case(own_filter)
                run(test, _writer_to(outcome))
            running.append(pid)
            ending = starter.await_end(pid)
            running.clear()
            starter.report(line, ending, outcome[0])


def _filter_for_cases(config: GuestConfig) -> bytes:
    """Where only a container's filter is in force, returns ours, and closes this process to its forks.

    A container's own filter lets a case trace its parent, and leave System V memory behind for the next.
    """
    if config.socket_families is not None or os.uname().machine not in syscalls.ARCHITECTURES:
        return b""
    kernel.prctl(kernel.PR_SET_DUMPABLE, 0)
    return seccomp.build((_socket.AF_UNIX, _socket.AF_INET, _socket.AF_INET6), frozenset())


def _become_case(own_filter: bytes) -> None:
    os.setpgid(0, 0)
    _signal.signal(_signal.SIGHUP, _signal.SIG_DFL)
    if own_filter:
        kernel.prctl(kernel.PR_SET_DUMPABLE, 1)  # or the supervisor could not measure it
        seccomp.install(own_filter, brokered=False)


def _writer_to(page: mmap.mmap) -> Callable[[CaseOutcome], None]:
    """Returns a function that notes this process's outcome. In a fork of the program's, it does nothing."""
    getpid = os.getpid  # a program may patch it
    case = getpid()

    def write(outcome: CaseOutcome) -> None:
        if getpid() == case:
            page[0] = CASE_OUTCOMES.index(outcome)

    return write
