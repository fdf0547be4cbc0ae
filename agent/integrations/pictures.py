"""The pictures that a step made, for a client that shows them."""

import base64
import re
from typing import NamedTuple

from sandbox import Result, Sandbox

MOST_BYTES = 4 << 20  # of one file on its way out
_KINDS = {b"\x89PNG": "image/png", b"\xff\xd8\xff": "image/jpeg"}


class Picture(NamedTuple):
    kind: str
    base64: str


def made_by(result: Result) -> list[str]:
    """Their paths, with figure-2 before figure-10."""
    paths = [path for path in result.files if path.lower().endswith((".png", ".jpg", ".jpeg"))]
    return sorted(paths, key=lambda path: re.sub("[0-9]+", lambda number: number[0].zfill(9), path))


def of(data: bytes) -> Picture | None:
    kind = next((kind for magic, kind in _KINDS.items() if data.startswith(magic)), None)
    return Picture(kind, base64.b64encode(data).decode()) if kind else None


def read(box: Sandbox, path: str) -> Picture | None:
    """None if it is gone, too large or no picture."""
    try:
        data = box.read_file(path, head=MOST_BYTES + 1)
    except (OSError, ValueError):
        return None
    return of(data) if len(data) <= MOST_BYTES else None
