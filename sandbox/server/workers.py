"""The threads that wait on sandboxes for the event loop, and the return of their memory."""

import asyncio
import ctypes
import platform
from concurrent.futures import ThreadPoolExecutor

_SHIFT_SECONDS = 5
_M_ARENA_MAX = -8
_glibc = ctypes.CDLL(None) if platform.libc_ver()[0] == "glibc" else None


def share_one_heap() -> None:
    """Call it before threads start. glibc would make 8 heaps a core, and trims the top of only the first."""
    if _glibc:
        _glibc.mallopt(_M_ARENA_MAX, 1)


async def work_in_shifts(most: int) -> None:
    """Gives the loop a new default executor every few seconds. What the old one has begun, it finishes.

    An executor's threads never end by themselves, and glibc keeps freed blocks for each until it does. That
    cache fills slowly, to 240 KB a thread, so a lasting executor grows long after its crowd first came.
    """
    loop = asyncio.get_running_loop()
    while True:
        loop.set_default_executor(threads := ThreadPoolExecutor(most, "sandcell-server"))
        await asyncio.sleep(_SHIFT_SECONDS)
        threads.shutdown(wait=False)
        if _glibc:
            _glibc.malloc_trim(ctypes.c_size_t(0))
