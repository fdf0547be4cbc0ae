"""The threads that wait on sandboxes for the event loop, and the return of their memory."""

import asyncio
import ctypes
from concurrent.futures import ThreadPoolExecutor

_SHIFT_SECONDS = 5
_trim = getattr(ctypes.CDLL(None), "malloc_trim", None)  # only glibc has it


async def work_in_shifts(most: int) -> None:
    """Gives the loop a new default executor every few seconds. What the old one has begun, it finishes.

    An executor's threads never end by themselves, and glibc keeps freed blocks for each until it does. That
    cache fills slowly, to 240 KB a thread, so one lasting executor would grow for hours after a crowd came.
    """
    loop = asyncio.get_running_loop()
    while True:
        loop.set_default_executor(threads := ThreadPoolExecutor(most, "sandcell-server"))
        await asyncio.sleep(_SHIFT_SECONDS)
        threads.shutdown(wait=False)
        if _trim:
            _trim(ctypes.c_size_t(0))
