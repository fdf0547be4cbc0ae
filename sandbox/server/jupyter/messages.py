"""Jupyter's messages, in the two framings that its WebSocket has."""

import itertools
import json
import secrets
import struct
from datetime import UTC, datetime
from typing import Any, NamedTuple

PROTOCOL = "5.3"
V1 = "v1.kernel.websocket.jupyter.org"  # the binary framing; a client that does not ask for it gets JSON
_MAX_HEADER = 2000  # characters; every answer repeats it

JsonObject = dict[str, Any]


class KernelRequest(NamedTuple):
    channel: str
    id: str
    kind: str
    header: str  # as JSON
    content: JsonObject
    size: int


class KernelMessage(NamedTuple):
    """A message from the kernel. Its parts are JSON already, so that many readers can share them."""

    channel: str
    id: str
    kind: str
    header: str
    parent: str
    content: str

    @property
    def size(self) -> int:
        return len(self.header) + len(self.parent) + len(self.content) + 400  # with Python's own overhead

    def renamed(self, kind: str) -> "KernelMessage":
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
    """Formats a time in the one form that jupyter_server's gateway client reads."""
    return moment.isoformat(timespec="microseconds").removesuffix("+00:00") + "Z"


class MessageWriter:
    """Writes the messages of one run of a kernel. A new `session` in them tells clients of a restart."""

    def __init__(self) -> None:
        self._session = secrets.token_hex(16)
        self._numbers = itertools.count()

    def write(
        self, channel: str, kind: str, content: JsonObject, parent: KernelRequest | None
    ) -> KernelMessage:
        name = f"{self._session}_{next(self._numbers)}"
        header = (
            f'{{"msg_id":"{name}","msg_type":"{kind}","session":"{self._session}","username":"sandcell",'
            f'"date":"{timestamp(datetime.now(UTC))}","version":"{PROTOCOL}"}}'
        )
        return KernelMessage(
            channel, name, kind, header, parent.header if parent else "{}", json.dumps(content)
        )

    def request(self, kind: str) -> KernelRequest:
        """Makes a request that stands for what a client asked for by REST."""
        message = self.write("control", kind, {}, None)
        return KernelRequest(message.channel, message.id, kind, message.header, {}, 0)


def read(frame: str | bytes, is_v1: bool) -> KernelRequest:
    """Parses a client's message, and drops its buffers, which only comms have.

    Raises:
        ValueError: it is malformed. The text is short enough for a WebSocket's close frame.
    """
    try:
        fields = _fields(frame, is_v1)
        name = fields["header"]["msg_id"]
        kind = fields["header"]["msg_type"]
        content = fields.get("content")
        header = json.dumps(fields["header"], allow_nan=False)
    except (ValueError, LookupError, TypeError, RecursionError, struct.error):
        raise ValueError("A message is JSON, with a header that has msg_id and msg_type.") from None
    if len(header) > _MAX_HEADER:
        raise ValueError(f"A header has at most {_MAX_HEADER:,} characters.")
    if not (isinstance(kind, str) and kind.isascii() and kind.isidentifier()):
        raise ValueError("msg_type must be a plain name.")
    if not isinstance(content, dict | None):
        raise ValueError("content must be an object.")
    channel = "control" if fields.get("channel") == "control" else "shell"
    return KernelRequest(channel, str(name), kind, header, content or {}, len(frame))


def _fields(frame: str | bytes, is_v1: bool) -> Any:
    if isinstance(frame, str):
        return json.loads(frame)
    if is_v1:
        offsets = struct.unpack_from("<6Q", frame, 8)
        channel, header, _, _, content = (frame[start:end] for start, end in itertools.pairwise(offsets))
        return {"channel": channel.decode(), "header": json.loads(header), "content": json.loads(content)}
    count, start, end = struct.unpack_from(">3I", frame)
    return json.loads(frame[start : end if count > 1 else None])
