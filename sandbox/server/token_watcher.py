"""Reads the tokens file again when it has changed, or when told to."""

import asyncio
import contextlib
import logging
import os
import stat
from collections.abc import Callable

from .tokens import Tokens, read_tokens
from .workers import in_thread

_LOOK_SECONDS = 0.5  # a file must stay the same from one look to the next, as its writer may not be done
_log = logging.getLogger("sandcell")

_Stamp = tuple[int, ...] | None


class TokenWatcher:
    """Keeps `tokens` the same as the file, for as long as that is sound. Raises ValueError if it is not now.

    It looks at the path and not at an open file, so it follows a rename over it, and a link that is swapped.
    """

    def __init__(self, path: str) -> None:
        self._path = path
        self._read_at = self._stamp()
        self.tokens = Tokens(read_tokens(path))
        self._is_asked = asyncio.Event()

    def read_now(self) -> None:
        self._is_asked.set()

    async def watch(self, revoke: Callable[[str], object]) -> None:
        """Runs until it is cancelled. `revoke` is given each name whose token has stopped being valid."""
        last_seen = self._read_at
        while True:
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(_LOOK_SECONDS):
                    await self._is_asked.wait()
            is_asked = self._is_asked.is_set()
            self._is_asked.clear()
            stamp = self._stamp()
            if is_asked or (stamp == last_seen and stamp != self._read_at):
                await self._read(stamp, revoke)
            last_seen = stamp

    async def _read(self, stamp: _Stamp, revoke: Callable[[str], object]) -> None:
        self._read_at = stamp
        try:
            if stamp is None:  # a pipe has given all that it had, and reading it might never end
                raise ValueError(f"{self._path} is missing, or is not a regular file.")
            listed = await in_thread(read_tokens, self._path)
            if self._stamp() != stamp:
                return
            revoked = self.tokens.replace(listed)
        except ValueError as error:
            return _log.warning("The old tokens stay in force. %s", error)
        for name in revoked:
            revoke(name)
        _log.warning("Read the tokens again: %d in force, %d revoked.", len(self.tokens), len(revoked))

    def _stamp(self) -> _Stamp:
        """Returns what changes whenever the file does, or None if there is no regular file."""
        with contextlib.suppress(OSError):
            status = os.stat(os.path.expanduser(self._path))
            if stat.S_ISREG(status.st_mode):
                return status.st_dev, status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns
        return None
