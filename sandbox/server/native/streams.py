"""Joins each stream that a client opens to one that the server opens to the session's guest.

Each half has its own flow control, so a client that does not read costs the server one window of memory.
A stream that the guest opens ends at the server, which is the guest's host.
"""

import asyncio
import contextlib
import errno
from collections.abc import Callable

from ...host.streams import Stream, Streams, splice
from ...wire import messages as wire
from ...wire.frames import FrameError, FrameReader, encode
from ..session import ServerSession

# What a client may open. The server passes these on unjudged, so none of them may start a program.
RELAYED: tuple[type[wire.StreamTarget], ...] = (wire.LocalPort,)
_ANSWER_SECONDS = 10  # for a client to take up a question
_MAX_ANSWER = 8 << 20


class StreamRelay:
    """One client's streams. `post` adds a frame to its outbox. Use it only on the event loop."""

    def __init__(self, session: ServerSession, post: Callable[[bytes], None]) -> None:
        self._session = session
        self._post = post
        self._loop = asyncio.get_running_loop()
        self._given_up: set[int] = set()
        self._client = Streams(self._send_from_thread, first_number=2)
        for kind in RELAYED:
            self._client.serve(kind, self._join)

    @property
    def has_streams(self) -> bool:
        return bool(self._client.by_number)

    def hear(self, message: wire.StreamMessage) -> None:
        """Takes a message from the client. Raises FrameError."""
        self._client.hear(message)

    def give_up(self) -> None:
        """Cuts every stream short. The client's last word of each is in the outbox when this returns."""
        for number, stream in list(self._client.by_number.items()):
            self._given_up.add(number)
            stream.end(errno.ECONNRESET)
            self._post(encode(wire.StreamClosed(stream=number, errno=errno.ECONNRESET)))

    def ask_client(self, question: wire.JobCheck) -> wire.Message | None:
        """Returns the client's answer, or None if it gives none. Call it on a thread of the job's own."""
        reader = FrameReader()
        size = 0
        with contextlib.suppress(OSError, FrameError), self._client.open(question, _ANSWER_SECONDS) as stream:
            while size < _MAX_ANSWER and (data := stream.recv()):
                size += len(data)
                reader.feed(data)
                if answer := reader.pop():
                    return answer
        return None

    def _join(self, stream: Stream, target: wire.StreamTarget) -> None:
        guests = asyncio.run_coroutine_threadsafe(self._streams_of_guest(), self._loop).result()
        with guests.open(target) as to_guest:
            stream.accept()
            splice(stream, to_guest)

    async def _streams_of_guest(self) -> Streams:
        async with self._session.use() as box:
            return box.core.connection.channel.streams

    def _send_from_thread(self, message: wire.StreamMessage) -> None:
        try:
            self._loop.call_soon_threadsafe(self._send, message)
        except RuntimeError:
            raise ConnectionResetError(errno.ECONNRESET, "The server has stopped") from None

    def _send(self, message: wire.StreamMessage) -> None:
        if message.stream not in self._given_up:
            self._post(encode(message))
