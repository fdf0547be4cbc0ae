"""Stops all that a revoked token has set going, and keeps its sessions for whoever gets its name next."""

import asyncio
import logging
import time
from collections.abc import Callable

from ..errors import SandboxError
from .manager import Manager
from .session import ServerSession
from .workers import in_thread

_POLL_SECONDS = 0.02
_PATIENCE_SECONDS = 10  # for a session's requests to end, before it is put to sleep under them
_log = logging.getLogger("sandcell")


class Revocations:
    """Carries out revocations. `disconnect` closes the connections of the token with a given name."""

    def __init__(self, manager: Manager, disconnect: Callable[[str], None]) -> None:
        self._manager = manager
        self._disconnect = disconnect

    def revoke(self, owner: str) -> None:
        """Refuses the token's waiting requests from now on, and begins to stop its sessions."""
        self._manager.revoking[owner] += 1
        self._disconnect(owner)
        for callback in self._manager.on_revoke:
            callback(owner)
        self._manager.spawn(self._stop_all(owner))

    async def wait_for(self, owner: str) -> None:
        """Holds a request with the name's new token back until the old one's work has stopped."""
        while self._manager.revoking[owner]:
            await asyncio.sleep(_POLL_SECONDS)

    async def _stop_all(self, owner: str) -> None:
        manager = self._manager
        _log.warning("The token of %s is revoked. Its sessions are stopped, and kept.", owner)
        try:
            await asyncio.gather(self._record(owner), *map(self._stop, manager.all_sessions(owner)))
            await asyncio.sleep(_POLL_SECONDS)  # for what its connections had already brought in
        finally:
            manager.revoking[owner] -= 1

    async def _record(self, owner: str) -> None:
        try:
            await in_thread(self._manager.factory.record_act, "revoke", "", owner)
        except SandboxError as error:  # the token must go all the same
            _log.error("%s", error)

    async def _stop(self, session: ServerSession) -> None:
        try:
            deadline = time.monotonic() + _PATIENCE_SECONDS
            while session.is_running_a_call or (session.is_busy and time.monotonic() < deadline):
                session.interrupt()
                await asyncio.sleep(_POLL_SECONDS)
            await session.kill_jobs()  # now, as the save may take long or fail
            if not session.is_asleep:
                async with self._manager.saving[session.owner]:
                    await session.sleep(even_if_busy=True)
        except (SandboxError, OSError) as error:
            _log.warning("A session of %s stays awake, as it cannot be saved: %s", session.owner, error)
