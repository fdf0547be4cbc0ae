"""Jupyter's messages, in the two framings that its WebSocket has."""

import itertools
import json
import secrets
import struct
from datetime import UTC, datetime
from typing import Any, NamedTuple

PROTOCOL = "5.3"
V1 = "v1.kernel.websocket.jupyter.org"  # the binary framing; a client that does not ask for it gets JSON
_MOST_HEADER = 2000  # characters; every answer repeats it

Content = dict[str, Any]


class Request(NamedTuple):
    channel: str
    id: str
    kind: str
    header: str  # as JSON
    content: Content
    size: int


class Message(NamedTuple):
    """Its parts are JSON already, so that many readers can share them."""

    channel: str
    id: str
    kind: str
    header: str
    parent: str
    content: str

    @property
    def size(self) -> int:
        return len(self.header) + len(self.parent) + len(self.content) + 400  # with Python's own overhead

    def renamed(self, kind: str) -> "Message":
        return self._replace(kind=kind, header=json.dumps(json.loads(self.header) | {"msg_type": kind}))

    def as_json(self) -> str:
        return (
            f'{{"channel":"{self.channel}","msg_id":"{self.id}","msg_type":"{self.kind}",'
            f'"header":{self.header},"parent_header":{self.parent},"metadata":{{}},'
            f'"content":{self.content},"buffers":[]}}'
        )

    def as_v1(self) -> bytes:
        parts = [self.channel, self.header, self.parent, "{}", self.content]  # all of them ASCII
        offsets = list(itertools.accumulate(map(len, parts), initial=8 * (len(parts) + 2)))
        return struct.pack(f"<{len(offsets) + 1}Q", len(offsets), *offsets) + "".join(parts).encode()


def timestamp(moment: datetime) -> str:
    """The one form that jupyter_server's gateway client reads."""
    return moment.isoformat(timespec="microseconds").removesuffix("+00:00") + "Z"


class Author:
    """Signs one run of a kernel: by a new `session`, a client knows that it has restarted."""

    def __init__(self) -> None:
        self._session, self._numbers = secrets.token_hex(16), itertools.count()

    def write(self, channel: str, kind: str, content: Content, parent: Request | None) -> Message:
        name = f"{self._session}_{next(self._numbers)}"
        header = (
            f'{{"msg_id":"{name}","msg_type":"{kind}","session":"{self._session}","username":"sandcell",'
            f'"date":"{timestamp(datetime.now(UTC))}","version":"{PROTOCOL}"}}'
        )
        return Message(channel, name, kind, header, parent.header if parent else "{}", json.dumps(content))

    def request(self, kind: str) -> Request:
        """One of the server's own, for what a client asked for by REST."""
        message = self.write("control", kind, {}, None)
        return Request(message.channel, message.id, kind, message.header, {}, 0)


def read(frame: str | bytes, is_v1: bool) -> Request:
    """Raises ValueError, in words that fit a close frame. Buffers, which only comms have, are dropped."""
    try:
        fields = _fields(frame, is_v1)
        name, kind, content = fields["header"]["msg_id"], fields["header"]["msg_type"], fields.get("content")
        header = json.dumps(fields["header"], allow_nan=False)
    except (ValueError, LookupError, TypeError, RecursionError, struct.error):
        raise ValueError("A message is JSON, with a header that has msg_id and msg_type.") from None
    if len(header) > _MOST_HEADER:
        raise ValueError(f"A header has at most {_MOST_HEADER:,} characters.")
    if not (isinstance(kind, str) and kind.isascii() and kind.isidentifier()):
        raise ValueError("msg_type must be a plain name.")
    if not isinstance(content, dict | None):
        raise ValueError("content must be an object.")
    channel = "control" if fields.get("channel") == "control" else "shell"
    return Request(channel, str(name), kind, header, content or {}, len(frame))


def _fields(frame: str | bytes, is_v1: bool) -> Any:
    if isinstance(frame, str):
        return json.loads(frame)
    if is_v1:
        offsets = struct.unpack_from("<6Q", frame, 8)
        channel, header, _, _, content = (frame[start:end] for start, end in itertools.pairwise(offsets))
        return {"channel": channel.decode(), "header": json.loads(header), "content": json.loads(content)}
    count, start, end = struct.unpack_from(">3I", frame)
    return json.loads(frame[start : end if count > 1 else None])
