"""A saved session as one file: a zip of its index and its blocks."""

import contextlib
import os
import zipfile
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import IO

from .. import atomic
from ..errors import RestoreFailed, SandboxError, SaveFailed, StateDamaged
from ..wire.messages import BLOCK_SIZE
from . import saved
from .saved import Blocks, SavedState

_INDEX = "index.json"


class Archive:
    """Blocks in a zip. Nothing is ever extracted from it by name."""

    def __init__(self, file: zipfile.ZipFile) -> None:
        self._file = file

    def has(self, name: str) -> bool:
        return f"blocks/{name}" in self._file.NameToInfo

    def put(self, name: str, data: bytes) -> None:
        self._file.writestr(f"blocks/{name}", data)

    def get(self, name: str) -> bytes:
        return self.read(f"blocks/{name}", BLOCK_SIZE)

    def read(self, name: str, max_bytes: int) -> bytes:
        try:
            member = self._file.getinfo(name)
            if member.file_size > max_bytes or member.compress_type not in (
                zipfile.ZIP_STORED,
                zipfile.ZIP_DEFLATED,
            ):
                raise saved.damaged(f"{name} is too large, or packed in an unknown way")
            with self._file.open(member) as stream:
                return stream.read(max_bytes)
        except SandboxError:
            raise
        except Exception:  # zipfile has a kind for each way that a file can be bad
            raise saved.damaged(f"{name} cannot be read") from None


def write(file: IO[bytes], save: Callable[[Blocks], SavedState]) -> SavedState:
    with zipfile.ZipFile(file, "w") as archive:
        state = save(Archive(archive))
        archive.writestr(_INDEX, saved.to_bytes(state))
    return state


def write_atomically(path: Path, save: Callable[[Blocks], SavedState]) -> SavedState:
    """Saves to a file that only its owner may read.

    Whenever this stops, `path` is the old file or the new.
    """
    try:
        path = path.resolve()
        if path.exists() and not path.is_file():
            raise OSError("it is not a regular file")
        with atomic.replacing(path) as file:
            state = write(file, save)
            file.flush()
            os.fsync(file.fileno())
    except OSError as error:
        raise SaveFailed(f"Cannot save to {path}: {error.strerror or error}.") from None
    return state


@contextlib.contextmanager
def opened(source: Path | IO[bytes]) -> Iterator[tuple[SavedState, Blocks]]:
    """Yields a saved file's state and its blocks. Raises StateDamaged, NewerFormat or RestoreFailed."""
    if isinstance(source, Path) and not source.is_file():
        raise RestoreFailed(f"Cannot load {source}: there is no such file.")
    try:
        file = zipfile.ZipFile(source)
    except PermissionError:
        raise RestoreFailed(f"Cannot load {source}: permission denied.") from None
    except Exception:
        raise StateDamaged(f"{source} is not a saved session, or is damaged.") from None
    with file:
        archive = Archive(file)
        yield saved.from_bytes(archive.read(_INDEX, saved.MAX_INDEX_BYTES)), archive
