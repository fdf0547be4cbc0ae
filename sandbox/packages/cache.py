"""The cache on the host.

An entry is named by all that decides its content, and never changes once it is there.
"""

import contextlib
import hashlib
import json
import os
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path

from ..errors import PackageError


def kept(final: Path, fill: Callable[[Path], object]) -> Path:
    """Gives an entry of the cache, which `fill` makes if it is not there. Raises PackageError."""
    with explained():
        if not final.is_dir():
            final.parent.mkdir(parents=True, exist_ok=True)
            # Under another name until it is whole, so that no sandbox is ever shown half of it.
            with tempfile.TemporaryDirectory(prefix=".", dir=final.parent) as scratch:
                (folder := Path(scratch, "whole")).mkdir()
                fill(folder)
                try:
                    folder.rename(final)
                except OSError:
                    if not final.is_dir():  # or another process was quicker
                        raise
    return final


def replace_file(path: Path, content: bytes) -> None:
    """Writes a file of the cache, whole or not at all. Raises PackageError."""
    with explained():
        path.parent.mkdir(0o700, parents=True, exist_ok=True)
        with tempfile.NamedTemporaryFile(dir=path.parent, delete=False) as file:
            file.write(content)
        os.replace(file.name, path)


def digest(*facts: object) -> str:
    return hashlib.sha256(json.dumps(facts, sort_keys=True).encode()).hexdigest()[:24]


def cache_folder(kind: str) -> Path:
    base = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")
    return Path(base, "sandcell", kind).resolve()


@contextlib.contextmanager
def explained() -> Iterator[None]:
    """Turns a failure to use the cache into a PackageError."""
    try:
        yield
    except OSError as error:
        raise PackageError(
            f"Cannot keep packages in {cache_folder('')}: {error.strerror}. "
            "Set XDG_CACHE_HOME to another folder."
        ) from None
