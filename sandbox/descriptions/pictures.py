"""The pictures that a step made, for a client that shows them."""

import re

from ..box import Sandbox
from ..result import Result
from .figures import Picture, picture_of

MAX_BYTES = 4 << 20  # of one file on its way out


def made_by(result: Result) -> list[str]:
    """Returns the paths of the pictures that a call made, with figure-2 before figure-10."""
    paths = [path for path in result.files if path.lower().endswith((".png", ".jpg", ".jpeg"))]
    return sorted(paths, key=lambda path: re.sub("[0-9]+", lambda number: number[0].zfill(9), path))


def read(box: Sandbox, path: str) -> Picture | None:
    """The picture as it is, for a person. None if it is gone, too large or no picture."""
    try:
        data = box.read_file(path, head=MAX_BYTES + 1)
    except (OSError, ValueError):
        return None
    return picture_of(data) if len(data) <= MAX_BYTES else None
