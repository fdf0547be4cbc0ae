"""Bodies that arrive or leave a piece at a time."""

import asyncio
import time
from collections.abc import AsyncIterator, Callable, Mapping

from starlette.requests import ClientDisconnect, Request
from starlette.responses import StreamingResponse
from starlette.types import Receive, Scope, Send

from ..refusals import RequestRefused, TooSlow

_QUIET_SECONDS = 60
_LEAST_BYTES_A_SECOND = 16 << 10


class ClosingStream(StreamingResponse):
    """A response that calls `on_end` however it ends, which a generator's `finally` would not do at once."""

    def __init__(
        self,
        pieces: AsyncIterator[bytes],
        on_end: Callable[[], object],
        headers: Mapping[str, str],
        media_type: str,
    ) -> None:
        super().__init__(pieces, headers=headers, media_type=media_type)
        self._on_end = on_end

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        try:
            await super().__call__(scope, receive, send)
        finally:
            self._on_end()


async def pieces_of(request: Request) -> AsyncIterator[bytes]:
    """Yields a body as it arrives. Raises RequestRefused if it breaks off, pauses for long or trickles."""
    pieces = request.stream()
    deadline = time.monotonic() + _QUIET_SECONDS
    try:
        while piece := await asyncio.wait_for(anext(pieces, b""), deadline - time.monotonic()):
            yield piece
            earned = len(piece) / _LEAST_BYTES_A_SECOND
            deadline = min(deadline + earned, time.monotonic() + _QUIET_SECONDS)
    except TimeoutError:
        raise TooSlow(
            f"The file must arrive at {_LEAST_BYTES_A_SECOND >> 10} KB a second or more. Nothing was changed."
        ) from None
    except ClientDisconnect:
        raise RequestRefused("The file did not arrive whole. Nothing was changed.") from None
