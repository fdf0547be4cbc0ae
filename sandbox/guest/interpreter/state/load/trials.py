"""Finds the steps of a load that end the process or never return, by trying the load in forks."""

import _signal  # type: ignore[import-not-found]
import mmap
import os
from collections.abc import Callable

from ...rollback.standby import fork_quietly, reap

_FINISHED = -1


class TrialSteps:
    """Counts the steps at which unpickling may run an object's own code, and refuses the fatal ones."""

    def __init__(self) -> None:
        self._count = 0
        self._fatal: dict[int, Exception] = {}
        self._reached = memoryview(mmap.mmap(-1, 8)).cast("q")  # shared with the forks
        self._stall_seconds = 0.0  # only a fork has any

    def begin_next(self) -> None:
        self._count += 1
        if self._count in self._fatal:
            raise self._fatal[self._count]
        if self._stall_seconds:
            self._reached[0] = self._count
            _signal.setitimer(_signal.ITIMER_REAL, self._stall_seconds)  # the kernel then ends the process

    def find_fatal(self, load: Callable[[], object], stall_seconds: float) -> None:
        """Runs `load` in one fork after another, until one gets through. Each step has `stall_seconds`."""
        while True:
            self._reached[0] = 0
            if not (pid := fork_quietly()):
                self._try(load, stall_seconds)
            status = reap(pid)
            if (step := self._reached[0]) == _FINISHED:
                return
            if not step:
                raise RuntimeError("the process that was loading them ended")
            if os.WIFSIGNALED(status) and os.WTERMSIG(status) == _signal.SIGALRM:
                self._fatal[step] = TimeoutError(f"unpickling it made no progress for {stall_seconds:g} s")
            else:
                self._fatal[step] = RuntimeError("unpickling it crashed the process")

    def end(self) -> None:
        """Stops counting, so that no step is blamed for what happens from here on."""
        if self._stall_seconds:
            self._reached[0] = 0
            _signal.setitimer(_signal.ITIMER_REAL, 0)

    def _try(self, load: Callable[[], object], stall_seconds: float) -> None:
        """Tries the load in the fork, and never returns."""
        try:
            self._stall_seconds = stall_seconds
            _held = load()  # a finalizer could remove the session's files
            self._reached[0] = _FINISHED
        finally:
            os._exit(0)
