"""Answers the sandbox's DNS queries, without asking anyone.

Every name gets an address of a reserved range, which only stands for that name in a later `connect`. So a
look-up carries nothing out of the sandbox, and the host hears a name only together with its port.
"""

import struct
import zlib

_HEADER = struct.Struct(">6H")  # an id, flags, and the counts of questions and of three kinds of records
_IS_REPLY = 0x8000
_OPCODE = 0x7800
_WANTS_RECURSION = 0x100
_HAS_RECURSION = 0x80
_NO_SUCH_NAME = 3
_A = 1
_PTR = 12
_INTERNET = 1
_FIRST_ADDRESS = 240 << 24
_ADDRESSES = 15 << 24  # 240.0.0.0 to 254.255.255.255, which no machine has
_MAX_NAMES = 10_000
_LOOPBACK = bytes([127, 0, 0, 1])


class Names:
    """The names that have been looked up, by the four bytes of their addresses."""

    def __init__(self) -> None:
        self.by_address: dict[bytes, str] = {}

    def reply_to(self, query: bytes) -> bytes | None:
        """Gives the reply to a datagram, or None if that is no query."""
        if not (question := read_question(query)):
            return None
        name, kind, end = question
        number, flags = _HEADER.unpack_from(query)[:2]
        flags = _IS_REPLY | _HAS_RECURSION | flags & _WANTS_RECURSION
        record = b""
        if kind == _PTR:
            flags |= _NO_SUCH_NAME
        elif kind == _A:
            address = _LOOPBACK if name in ("localhost", "sandbox") else self._address_for(name)
            record = struct.pack(">HHHIH4s", 0xC000 | _HEADER.size, _A, _INTERNET, 60, 4, address)
        return _HEADER.pack(number, flags, 1, 1 if record else 0, 0, 0) + query[_HEADER.size : end] + record

    def _address_for(self, name: str) -> bytes:
        """Gives a name's address: a hash, so that one in a restored variable leads to no other name."""
        offset = zlib.crc32(name.encode())
        while (
            self.by_address.get(address := (_FIRST_ADDRESS + offset % _ADDRESSES).to_bytes(4), name) != name
        ):
            offset += 1
        self.by_address.pop(address, None)
        self.by_address[address] = name
        if len(self.by_address) > _MAX_NAMES:
            del self.by_address[next(iter(self.by_address))]
        return address


def read_question(query: bytes) -> tuple[str, int, int] | None:
    """Gives a query's one name, the kind of record that it wants, and where its question ends."""
    if len(query) < _HEADER.size:
        return None
    _, flags, questions, *_ = _HEADER.unpack_from(query)
    labels = []
    at = _HEADER.size
    while at < len(query) and 0 < query[at] < 64:
        labels.append(query[at + 1 : at + 1 + query[at]])
        at += 1 + query[at]
    name = b".".join(labels)
    if flags & (_IS_REPLY | _OPCODE) or questions != 1 or len(query) < at + 5 or query[at] or len(name) > 253:
        return None
    return name.lower().decode("latin-1"), int.from_bytes(query[at + 1 : at + 3]), at + 5
