"""The class of all messages, and the replies that any request may get."""

from ..records import Record


class Message(Record):
    """A record that travels in a frame of its own: a request, a reply, or news of a running call."""

    id: int = 0  # of the request that it is, or is about
    payload: bytes = b""  # travels beside the JSON


class Done(Message):
    """The reply to a request that worked and has nothing to return."""

    pass


class Failed(Message):
    """The reply to a request that raised OSError."""

    errno: int
    reason: str
    path: str | None = None


class Unserved(Message):
    """A server's refusal, in place of any reply: the request was not begun."""

    reason: str
