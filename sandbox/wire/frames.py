"""A message as bytes: two lengths, a JSON object, then the payload. Every reader distrusts what it reads."""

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
    fields = as_json(message)
    fields.pop("payload", None)
    header = _to_json(fields).encode()
    if len(header) + len(message.payload) > MAX_FRAME:
        raise FrameError(f"a message is larger than {MAX_FRAME >> 20} MB")
    return _LENGTHS.pack(len(header), len(message.payload)) + header + message.payload


class FrameReader:
    def __init__(self) -> None:
        self._buffer = bytearray()

    def feed(self, data: bytes) -> None:
        self._buffer += data

    @property
    def wanted(self) -> int:
        """A good size for the next read."""
        return 1 << (20 if len(self._buffer) > 1 << 15 else 16)

    def pop(self) -> Message | None:
        """The next whole message, with every field of its declared type. Raises FrameError."""
        if len(self._buffer) < _LENGTHS.size:
            return None
        header_size, payload_size = _LENGTHS.unpack_from(self._buffer)
        if header_size + payload_size > MAX_FRAME:
            raise FrameError(f"a frame claims {header_size + payload_size} bytes")
        middle = _LENGTHS.size + header_size
        end = middle + payload_size
        if len(self._buffer) < end:
            return None
        try:
            message: Message = checked(jsontext.read(self._buffer[_LENGTHS.size : middle].decode()), Message)
        except Malformed as error:
            raise FrameError(str(error)) from None
        except ValueError:
            raise FrameError("a frame is not JSON") from None
        if payload_size:
            with memoryview(self._buffer) as view:
                message.payload = bytes(view[middle:end])
        del self._buffer[:end]
        return message
