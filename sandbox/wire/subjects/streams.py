"""Streams of bytes that share the channel with the calls, and go on between them.

Either end sends OpenStream, and the other answers with StreamOpened or StreamClosed. Each end may then send
STREAM_WINDOW bytes, and more only as the other gives credit for what it has passed on. So each end can always
read the channel, and a stream that nobody reads holds up no other stream, no call and no stop.

The host's streams have odd numbers and the guest's even ones, and none is used twice. A message about a
stream that has gone is dropped. The two ends are `host/streams.py` and `guest/supervisor/streams.py`.
"""

from ..records import Record
from .base import Message

STREAM_WINDOW = 1 << 20
STREAM_PIECE = 1 << 18  # the most in one frame, behind which an Interrupt may have to wait
MAX_STREAMS = 256  # open at once


class StreamTarget(Record):
    """What a stream leads to, at the end that did not open it. Each kind of stream is a subclass."""


class LocalPort(StreamTarget):
    """A TCP port on the sandbox's own loopback. The host opens it."""

    port: int


class Dial(StreamTarget):
    """A TCP connection that the sandbox's code wants. The guest opens it, and the host decides.

    The host sends StreamOpened twice: when it has allowed the connection, and when it has made it.
    """

    host: str
    port: int
    is_loopback: bool = False
    is_served_inside: bool = (
        False  # the sandbox has a server there, which gets it unless the list says otherwise
    )


class StreamMessage(Message):
    """The class of all messages about a stream."""

    stream: int


class OpenStream(StreamMessage):
    """Asks the other end for a new stream."""

    target: StreamTarget


class StreamOpened(StreamMessage):
    """Accepts a stream."""


class StreamData(StreamMessage):
    """Carries the stream's next bytes as its payload."""


class StreamCredit(StreamMessage):
    """Lets the other end send `size` more bytes."""

    size: int


class StreamEnd(StreamMessage):
    """Says that the sender has no more to send. It still receives."""


class StreamClosed(StreamMessage):
    """Refuses a stream, or says that the sender has given it up. What it has sent still counts."""

    errno: int = 0  # Linux's number for why it was refused or cut short
