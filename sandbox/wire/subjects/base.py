"""The class of all messages, and the replies that any request may get."""

from ..records import Record


class Message(Record):
    id: int = 0  # of the request that it is, or is about
    payload: bytes = b""  # travels beside the JSON


class Done(Message):
    pass


class Failed(Message):
    errno: int
    reason: str
    path: str | None = None


class Unserved(Message):
    """From a server, in place of any reply: the request was not begun."""

    reason: str
