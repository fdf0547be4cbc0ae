"""A message as bytes: two lengths, a JSON object, then the payload. Every reader distrusts what it reads."""

import io
import struct

from . import jsontext
from .messages import Message
from .records import Malformed, as_json, checked

MAX_FRAME = 64 << 20
_LENGTHS = struct.Struct(">II")
_to_json = jsontext.writer(as_json)


class FrameError(ValueError):
    """The bytes are not a frame. The stream cannot be read any further."""


def encode(message: Message) -> bytes:
    return head_of(message) + message.payload


def head_of(message: Message) -> bytes:
    """Returns the frame up to its payload, for a sender that would not copy that."""
    fields = as_json(message)
    fields.pop("payload", None)
    header = _to_json(fields).encode()
    if len(header) + len(message.payload) > MAX_FRAME:
        raise FrameError(f"a message is larger than {MAX_FRAME >> 20} MB")
    return _LENGTHS.pack(len(header), len(message.payload)) + header


class FrameReader:
    """Turns a stream of bytes into checked messages."""

    def __init__(self) -> None:
        self._buffer = bytearray()
        # A message whose payload is still coming. That is put together in place: pieces to be joined would
        # take twice the memory, which malloc hands back to the kernel and faults in anew for every frame.
        self._begun: Message | None = None
        self._payload: io.BytesIO | None = None
        self._lacking = 0

    @property
    def wanted(self) -> int:
        """A good size for the next read."""
        return min(max(self._lacking, 1 << 16), 1 << 18)

    def feed(self, data: bytes) -> None:
        if self._payload and self._lacking:
            self._lacking -= (taken := self._payload.write(memoryview(data)[: self._lacking]))
            data = data[taken:]
        self._buffer += data

    def pop(self) -> Message | None:
        """Returns the next whole message, with every field of its declared type. Raises FrameError."""
        message = self._begun or self._begin()
        if message is None or self._lacking:
            self._begun = message
            return None
        if self._payload:
            message.payload = self._payload.getvalue()
            self._payload = None
        self._begun = None
        return message

    def _begin(self) -> Message | None:
        if len(self._buffer) < _LENGTHS.size:
            return None
        header_size, payload_size = _LENGTHS.unpack_from(self._buffer)
        if header_size + payload_size > MAX_FRAME:
            raise FrameError(f"a frame claims {header_size + payload_size} bytes")
        middle = _LENGTHS.size + header_size
        if len(self._buffer) < middle:
            return None
        try:
            message: Message = checked(jsontext.read(self._buffer[_LENGTHS.size : middle].decode()), Message)
        except Malformed as error:
            raise FrameError(str(error)) from None
        except ValueError:
            raise FrameError("a frame is not JSON") from None
        if payload_size:
            self._payload = io.BytesIO(bytes(payload_size))  # a large one takes no memory until it is written
            self._lacking = payload_size - self._payload.write(self._buffer[middle : middle + payload_size])
        del self._buffer[: middle + payload_size]
        return message
