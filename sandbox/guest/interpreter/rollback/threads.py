"""Keeps libraries working in a fork that has lost their native threads."""

import contextlib
import ctypes
import os
import signal
import sys
from typing import Any

from ...linux import kernel

_TRIAL_SECONDS = 3
_are_lost = False


def are_lost() -> bool:
    return _are_lost


def recover(lost: int) -> bool:
    """Repairs what it can. Returns whether the variables must move to a new interpreter all the same."""
    global _are_lost
    _are_lost = True
    _stand_in_for(lost)
    for module in list(sys.modules.values()):
        with contextlib.suppress(Exception):
            if (path := vars(module).get("__file__") or "").endswith(".so") and "lib-dynload" not in path:
                # OpenMP would wait for its old team. A team of one needs none.
                ctypes.CDLL(path, os.RTLD_NOLOAD).omp_set_num_threads(1)
    return "polars" in sys.modules  # its pool starts once for each process, and every query waits for it


def reduce_without_pool(polars: Any, value: Any) -> tuple[Any, ...] | None:
    """Reduces a polars frame by columns, as polars would join a whole frame's chunks on its lost pool."""
    if type(value) is polars.DataFrame:
        return polars.DataFrame, (value.get_columns(),)
    if type(value) is polars.Series:
        return polars.Series, (), value.rechunk().__getstate__()
    if type(value) is polars.LazyFrame:  # it may hold frames, and only trying tells
        if not (pid := os.fork()):
            try:
                signal.signal(signal.SIGALRM, signal.SIG_DFL)
                signal.alarm(_TRIAL_SECONDS)
                value.__getstate__()
            finally:
                os._exit(0)
        if os.waitpid(pid, 0)[1]:
            raise TypeError("this query holds frames, and polars has lost the threads that would save them")
    return None


def _stand_in_for(lost: int) -> None:
    """Starts threads in place of the lost ones, which duckdb, for one, joins on closing or else crashes.

    After a fork, glibc hands that memory to the next new threads. These end at once and are left unjoined.
    """
    for _ in range(lost):
        kernel.libc.pthread_create(ctypes.byref(ctypes.c_ulong()), None, kernel.libc.getpid, None)
