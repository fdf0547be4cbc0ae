"""The idempotency keys whose requests a session has begun, in a file that outlasts a kill of the server.

In format 1, the first line is `sandcell keys 1`. Each later line has a hash of a key, a space and a hash of
its request, oldest first. A line that a full disk has cut short stands for a request that never began.
"""

import hashlib
import re
from pathlib import Path

from ... import atomic
from ...errors import NewerFormat
from .errors import AlreadyRan, KeyReused

KEPT = 4096  # a session remembers at least so many of its latest keys, and at most twice as many
_FILE = "keys"
_HEADER = b"sandcell keys 1"


def digest(data: bytes) -> bytes:
    return hashlib.sha256(data).hexdigest()[:24].encode()


def claim(folder: Path, key: bytes, request: bytes) -> None:
    """Records that a request is about to begin. Both are given as their `digest`. Call it in turn.

    Raises:
        AlreadyRan, KeyReused: the key has been claimed before.
        NewerFormat, OSError: it cannot be recorded, so the request must not begin.
    """
    path = folder / _FILE
    line = _line(key, request)
    try:
        lines = path.read_bytes()
    except FileNotFoundError:
        folder.mkdir(0o700, exist_ok=True)
        return atomic.write(path, _HEADER + line)
    if (version := re.match(rb"sandcell keys (\d+)", lines)) and version[0] != _HEADER:
        raise NewerFormat("A newer Sandcell stored this session's idempotency keys. Upgrade.")
    if key in lines and (earlier := re.search(rb"\n%s (\w{%d})" % (key, len(request)), lines)):
        if earlier[1] != request:
            raise KeyReused
        raise AlreadyRan(
            "A request with this Idempotency-Key has begun before, so it is not run again. Its reply is "
            "gone, as the server has restarted or needed the room. The next result says if anything was lost."
        )
    if len(lines) > 2 * KEPT * len(line):
        return atomic.write(path, b"\n".join([_HEADER, *lines.split(b"\n")[-KEPT:]]) + line)
    with path.open("ab") as file:
        file.write(line)


def release(folder: Path, key: bytes, request: bytes) -> None:
    """Takes back the `claim` of a request that was refused. Call it in the same turn. Raises OSError."""
    path = folder / _FILE
    atomic.write(path, path.read_bytes().replace(_line(key, request), b""))


def _line(key: bytes, request: bytes) -> bytes:
    return b"\n%s %s" % (key, request)
