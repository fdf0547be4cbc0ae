"""The wire format: two lengths, a JSON object, then raw bytes. Both ends distrust what they read."""

import json
import struct
from typing import Any

Message = dict[str, Any]
MAX_FRAME = 64 << 20
_LENGTHS = struct.Struct(">II")
# Our own, because the interpreter shares the json module with snippets, which may patch it.
_to_json, _from_json = json.JSONEncoder().encode, json.JSONDecoder().decode


class FrameError(ValueError):
    """The bytes are not a frame. The stream cannot be read any further."""


def encode(message: Message, payload: bytes = b"") -> bytes:
    header = _to_json(message).encode()
    if len(header) + len(payload) > MAX_FRAME:
        raise FrameError(f"a message is larger than {MAX_FRAME >> 20} MB")
    return _LENGTHS.pack(len(header), len(payload)) + header + payload


class FrameReader:
    def __init__(self) -> None:
        self._buffer = bytearray()

    def feed(self, data: bytes) -> None:
        self._buffer += data

    def pop(self) -> Message | None:
        """The next whole message, with its raw bytes under "payload". Raises FrameError."""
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
            message = _from_json(self._buffer[_LENGTHS.size : middle].decode())
        except (ValueError, RecursionError):
            raise FrameError("a frame is not JSON") from None
        if not isinstance(message, dict) or not isinstance(message.get("op"), str):
            raise FrameError("a frame names no operation")
        message["payload"] = bytes(self._buffer[middle:end])
        del self._buffer[:end]
        return message
