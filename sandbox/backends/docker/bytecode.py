"""Keeps the guest's code as an image's Python compiled it, which takes longer than the rest of its start.

The guest compiles it before any snippet runs. The host never opens it, and only hands it back to a container
of the same image on the same engine.
"""

import contextlib
import hashlib
import os
from pathlib import Path

from ... import atomic
from ...packages.cache import cache_folder, digest
from .. import booting
from ..jail import Jail

_MAX_KEPT = 8


def boot(jail: Jail, engine_address: str, image_id: str) -> None:
    """Like `booting.boot`. A cache that cannot be read or written only costs time."""
    path = cache_folder("bytecode") / digest(engine_address, image_id, booting.sources())
    earlier = b""
    with contextlib.suppress(OSError):
        checksum, _, kept = path.read_bytes().partition(b"\n")
        earlier = kept if checksum == _checksum(kept) else b""
    if compiled := booting.boot(jail, earlier):
        with contextlib.suppress(OSError):
            _keep(path, compiled)


def _checksum(data: bytes) -> bytes:
    return hashlib.sha256(data).hexdigest().encode()


def _keep(path: Path, compiled: bytes) -> None:
    path.parent.mkdir(0o700, parents=True, exist_ok=True)
    for old in sorted(path.parent.iterdir(), key=os.path.getmtime)[: 1 - _MAX_KEPT]:
        old.unlink()
    atomic.write(path, b"%b\n%b" % (_checksum(compiled), compiled))
