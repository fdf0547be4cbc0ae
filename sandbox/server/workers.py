"""Runs blocking work on worker threads, and gives freed memory back to the system.

glibc keeps a cache of freed blocks for each thread until the thread ends. The cache fills slowly, to 240 KB,
and asyncio's own threads never end, so a server that used them would grow long after a crowd had come.
anyio's threads end after ten idle seconds.
"""

import asyncio
import ctypes
import functools
import platform
from collections.abc import Callable
from typing import ParamSpec, TypeVar

import anyio.to_thread

_TRIM_SECONDS = 5
_M_ARENA_MAX = -8
_glibc = ctypes.CDLL(None) if platform.libc_ver()[0] == "glibc" else None

Arguments = ParamSpec("Arguments")
Value = TypeVar("Value")


async def in_thread(
    work: Callable[Arguments, Value], *args: Arguments.args, **kwargs: Arguments.kwargs
) -> Value:
    """Calls `work` on a worker thread. If the caller is cancelled, work that has begun runs on."""
    return await anyio.to_thread.run_sync(functools.partial(work, *args, **kwargs), abandon_on_cancel=True)


def allow_threads(count: int) -> None:
    """Sets how many calls of `in_thread` the running event loop may have under way at once."""
    anyio.to_thread.current_default_thread_limiter().total_tokens = count


def share_one_heap() -> None:
    """Makes all threads use one heap. Call it before any starts.

    glibc would make 8 heaps for each core, and it trims the top of only the first.
    """
    if _glibc:
        _glibc.mallopt(_M_ARENA_MAX, 1)


async def keep_trimming_heap() -> None:
    """Returns the heap's free pages to the system every few seconds, until it is cancelled."""
    while _glibc:
        await asyncio.sleep(_TRIM_SECONDS)
        _glibc.malloc_trim(ctypes.c_size_t(0))
