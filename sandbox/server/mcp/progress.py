"""Sends a running call's output to the client, as MCP's progress notifications."""

import asyncio
import contextlib
import itertools
from collections.abc import AsyncIterator
from typing import Any

from mcp.server.mcpserver import Context

from ...text import printable

_GATHER_SECONDS = 0.05
_QUIET_SECONDS = 10  # a client may give up on a request that it hears nothing of


def wants_progress(context: Context[Any, Any]) -> bool:
    return (context.request_context.meta or {}).get("progress_token") is not None


class LiveOutput:
    """One call's output on its way out. The call never waits for it, and `Limits.output_chars` bounds it."""

    def __init__(self) -> None:
        self._loop = asyncio.get_running_loop()
        self._unsent: list[str] = []
        self._has_news = asyncio.Event()
        self._numbers = itertools.count(1)

    def put(self, stream: str, text: str) -> None:
        """Queues a piece of output. Any thread may call it."""
        self._loop.call_soon_threadsafe(self._add, text)

    @contextlib.asynccontextmanager
    async def sent_to(self, context: Context[Any, Any]) -> AsyncIterator[None]:
        """Sends the output during the block, and all that is left at its end."""
        is_over = asyncio.Event()
        sending = asyncio.create_task(self._keep_sending(context, is_over))
        try:
            yield
            is_over.set()
            self._has_news.set()
            await sending
        finally:
            sending.cancel()

    def _add(self, text: str) -> None:
        self._unsent.append(text)
        self._has_news.set()

    async def _keep_sending(self, context: Context[Any, Any], is_over: asyncio.Event) -> None:
        while self._unsent or not is_over.is_set():
            await _wait(self._has_news, _QUIET_SECONDS)
            self._has_news.clear()
            text = "".join(self._unsent)
            self._unsent.clear()
            if text or not is_over.is_set():
                await context.report_progress(next(self._numbers), message=printable(text) or None)
                await _wait(is_over, _GATHER_SECONDS)


async def _wait(event: asyncio.Event, seconds: float) -> None:
    with contextlib.suppress(TimeoutError):
        async with asyncio.timeout(seconds):
            await event.wait()
