"""Replaces a file of the host's whole, or not at all."""

import contextlib
import os
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import IO


@contextlib.contextmanager
def replacing(path: Path) -> Iterator[IO[bytes]]:
    """Yields a new file, which takes the place of `path` if the block ends well. Raises OSError.

    Only its owner may read it, unless the block changes the mode of `file.name`.
    """
    prefix = f".{path.name[:50]}."
    file = tempfile.NamedTemporaryFile(dir=path.parent, prefix=prefix, suffix=".part", delete=False)  # noqa: SIM115
    try:
        with file:
            yield file
        os.replace(file.name, path)
    except BaseException:
        with contextlib.suppress(OSError):
            os.unlink(file.name)
        raise


def write(path: Path, data: bytes) -> None:
    """Replaces the file with one that holds `data`, and that only its owner may read. Raises OSError."""
    with replacing(path) as file:
        file.write(data)
