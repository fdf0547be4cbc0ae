"""Sends a series of requests with a few always on their way, so that neither end waits for the other."""

import contextlib
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from typing import TypeVar

from ..wire.messages import Message
from .channel import Channel

Reply = TypeVar("Reply")
_AHEAD = 8  # requests on their way at once


def pipelined(
    channel: Channel, requests: Iterable[Message], await_reply: Callable[[Message], Reply]
) -> Iterator[Reply]:
    """Yields what `await_reply` gives for each request, in order. Raises ChannelClosed."""
    sent: deque[tuple[Message, contextlib.ExitStack]] = deque()

    def oldest() -> Reply:
        request, awaited = sent.popleft()
        with awaited:
            return await_reply(request)

    try:
        for request in requests:
            sent.append((request, awaited := contextlib.ExitStack()))
            awaited.enter_context(channel.expecting(request))
            channel.send(request)
            if len(sent) == _AHEAD:
                yield oldest()
        while sent:
            yield oldest()
    finally:
        for _, awaited in sent:
            awaited.close()
