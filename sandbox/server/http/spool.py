"""Keeps a file on the server's disk while it is on its way, so that a slow client never holds a session."""

import asyncio
import contextlib
import tempfile
import threading
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from ...errors import StoreFull
from ..refusals import TooMany

_IN_MEMORY = 64 << 10  # bytes; a smaller file never reaches the disk
_WORKSPACES = 4  # one token's files on their way may be as large together as so many full workspaces
_FORKS_AT_ONCE = 2


class Spool:
    """One token's room for files on their way. They have no name, so a kill leaves none behind."""

    def __init__(self, folder: Path, disk_mb: int) -> None:
        self.folder = folder
        self.forking = asyncio.Semaphore(_FORKS_AT_ONCE)  # each needs a file of a session's size
        self._max_mb = _WORKSPACES * disk_mb
        self._used = 0
        self._counting = threading.Lock()

    def take(self, size: int) -> None:
        """Counts so many more bytes, or fewer. Raises TooMany."""
        with self._counting:
            if size > 0 and self._used + size > self._max_mb << 20:
                raise TooMany(
                    f"This token has {self._max_mb:,} MB of files on their way, which is "
                    f"{_WORKSPACES} times --disk-mb. Let some arrive first."
                )
            self._used += size


class SpooledFile(tempfile.SpooledTemporaryFile[bytes]):
    """A file that counts against its spool until it is closed."""

    def __init__(self, spool: Spool) -> None:
        super().__init__(_IN_MEMORY, dir=str(spool.folder))
        self._spool = spool
        self._taken = 0

    def write(self, data: Any) -> int:
        """Raises TooMany or StoreFull, and never an OSError, which would pass for the sandbox's."""
        if (growth := self.tell() + len(data) - self._taken) > 0:
            self._spool.take(growth)
            self._taken += growth
        with _as_store_full():
            size = super().write(data)
            self.flush()
        return size

    def close(self) -> None:
        self._spool.take(-self._taken)
        self._taken = 0
        with contextlib.suppress(OSError):  # what it could not write is not wanted now
            super().close()

    def __exit__(self, *exception: object) -> None:
        self.close()


@contextlib.contextmanager
def _as_store_full() -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise StoreFull(f"The server cannot keep the file on its way: {error.strerror}.") from None
